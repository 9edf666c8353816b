package stack

import (
	"context"
	"errors"
	"fmt"

	"github.com/IBM/sarama"
)

// CreateTopic creates a topic with the cluster's default replication and any
// topic settings, and returns when every partition's leader answers.
func CreateTopic(ctx context.Context, brokers []string, name string, partitions int, settings map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	detail := &sarama.TopicDetail{NumPartitions: int32(partitions), ReplicationFactor: -1, ConfigEntries: map[string]*string{}}
	for setting, value := range settings {
		detail.ConfigEntries[setting] = &value
	}
	err := withAdmin(brokers, func(client sarama.Client, admin sarama.ClusterAdmin) error {
		if err := admin.CreateTopic(name, detail, false); err != nil {
			return err
		}
		for partition := int32(0); partition < detail.NumPartitions; {
			if _, err := client.GetOffset(name, partition, sarama.OffsetNewest); err == nil {
				partition++
			} else if cause := pause(ctx); cause != nil {
				return errors.Join(cause, err)
			} else {
				_ = client.RefreshMetadata(name)
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("create topic %q: %w", name, err)
	}
	return nil
}

// DeleteTopic deletes a topic if it exists.
func DeleteTopic(brokers []string, name string) error {
	err := withAdmin(brokers, func(_ sarama.Client, admin sarama.ClusterAdmin) error { return admin.DeleteTopic(name) })
	if err != nil && !errors.Is(err, sarama.ErrUnknownTopicOrPartition) {
		return fmt.Errorf("delete topic %q: %w", name, err)
	}
	return nil
}

func withAdmin(brokers []string, fn func(sarama.Client, sarama.ClusterAdmin) error) error {
	config := sarama.NewConfig()
	config.Metadata.AllowAutoTopicCreation = false
	config.Metadata.Retry.Backoff = pollInterval
	config.Admin.Timeout = stopTimeout
	client, err := sarama.NewClient(brokers, config)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	admin, err := sarama.NewClusterAdminFromClient(client)
	if err != nil {
		return err
	}
	return fn(client, admin)
}
