package kafka

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/relay"
)

// adminTimeout bounds EnsureTopics, DescribeTopics and GroupLag.
const adminTimeout = 30 * time.Second

// EnsureTopics creates those of the topics that are absent, with the broker's
// default replication, and returns once every partition of them has a leader.
// It changes no existing topic, is safe when many call it at once, and gives up
// in an outage or after 30 seconds.
func EnsureTopics(ctx context.Context, config Config, partitions int, topics ...string) error {
	if partitions < 1 || partitions > math.MaxInt32 {
		return fmt.Errorf("a topic cannot have %d partitions: give 1 or more", partitions)
	}
	_, err := administer(ctx, config, topics, func(a *administration) (struct{}, error) {
		for _, topic := range topics {
			if err := a.ensure(topic, int32(partitions)); err != nil {
				return struct{}{}, fmt.Errorf("create topic %q: %w", topic, err)
			}
		}
		return struct{}{}, nil
	})
	return err
}

// TopicInfo is what bears on a topic's durability and limits.
type TopicInfo struct {
	Name string
	// Err says why the topic, or only its settings, could not be read. It wraps
	// relay.ErrTopicUnavailable if the topic is missing or forbidden.
	Err        error
	Partitions int
	// Replicas is the lowest replica count among the partitions.
	Replicas          int
	MinInSyncReplicas int
	MaxMessageBytes   int
	// Retention is negative where no record is deleted for its age.
	Retention time.Duration
	// RetentionBytes is the size at which a partition's oldest records are deleted,
	// however young they are. It is nil where there is no such limit.
	RetentionBytes *int64
	// Compacted says that of a key's records only the latest is sure to be kept.
	Compacted bool
	// UncleanElections says that a replica which lacks records may become the leader.
	UncleanElections bool
}

// DescribeTopics returns a TopicInfo for each topic, in order. It creates none.
func DescribeTopics(ctx context.Context, config Config, topics ...string) ([]TopicInfo, error) {
	return administer(ctx, config, topics, func(a *administration) ([]TopicInfo, error) {
		infos := make([]TopicInfo, len(topics))
		for i, topic := range topics {
			infos[i].Name = topic
			infos[i].Err = a.describe(&infos[i])
		}
		return infos, nil
	})
}

type administration struct {
	ctx     context.Context
	cluster *cluster
	client  sarama.Client
	admin   sarama.ClusterAdmin
	// metadata describes the topics asked for, as they were at the start.
	metadata *sarama.MetadataResponse
}

func administer[T any](ctx context.Context, config Config, topics []string, fn func(*administration) (T, error)) (none T, err error) {
	checked, err := config.check()
	if err != nil {
		return none, err
	}
	if err := wire.CheckTopics(topics...); err != nil {
		return none, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, adminTimeout, fmt.Errorf("no result from Kafka within %s", adminTimeout))
	defer cancel()
	a := &administration{ctx: ctx, cluster: newCluster(checked)}
	defer a.cluster.close()
	if a.metadata, err = a.cluster.metadata(ctx, false, topics...); err != nil {
		return none, fmt.Errorf("reach Kafka: %w", err)
	}
	settings, err := checked.sarama(ctx)
	if err != nil {
		return none, err
	}
	settings.Metadata.AllowAutoTopicCreation = false
	result, err := detach.Call(ctx, 0, func() (_ T, err error) {
		// sarama would try the bootstrap addresses at random, waiting out each silent one.
		if a.client, err = sarama.NewClient([]string{a.cluster.responsive()}, settings); err != nil {
			return none, err
		}
		defer func() { _ = a.client.Close() }()
		if a.admin, err = sarama.NewClusterAdminFromClient(a.client); err != nil {
			return none, fmt.Errorf("reach Kafka: %w", err)
		}
		return fn(a)
	})
	if errors.Is(err, detach.ErrLeftRunning) {
		return none, context.Cause(ctx)
	}
	return result, explain(err)
}

func (a *administration) ensure(topic string, partitions int32) error {
	// Asking first spares a user who may not create topics.
	_, err := topicIn(a.metadata, topic)
	if errors.Is(err, sarama.ErrUnknownTopicOrPartition) {
		err = a.admin.CreateTopic(topic, &sarama.TopicDetail{NumPartitions: partitions, ReplicationFactor: -1}, false)
	} else if err == nil {
		return nil
	}
	if errors.Is(err, sarama.ErrTopicAuthorizationFailed) {
		return fmt.Errorf("%w: create it beforehand and grant this user Describe, or grant Create", ErrAccessDenied)
	}
	if err != nil && !isAny(err, sarama.ErrTopicAlreadyExists, sarama.ErrLeaderNotAvailable) {
		return err
	}
	for !a.led(topic) {
		if !pace.Sleep(a.ctx, 50*time.Millisecond) {
			return context.Cause(a.ctx)
		}
	}
	return nil
}

// led reports whether each of a topic's leaders answers for it.
func (a *administration) led(topic string) bool {
	if a.client.RefreshMetadata(topic) != nil {
		return false
	}
	partitions, err := a.client.Partitions(topic)
	return err == nil && !slices.ContainsFunc(partitions, func(partition int32) bool {
		_, err := a.client.GetOffset(topic, partition, sarama.OffsetNewest)
		return err != nil
	})
}

func (a *administration) describe(info *TopicInfo) error {
	topic, err := topicIn(a.metadata, info.Name)
	if isAny(err, sarama.ErrUnknownTopicOrPartition, sarama.ErrTopicAuthorizationFailed) {
		return fmt.Errorf("%w: %q: %w", relay.ErrTopicUnavailable, info.Name, err)
	} else if err != nil {
		return fmt.Errorf("describe topic %q: %w", info.Name, err)
	}
	info.Partitions, info.Replicas = len(topic.Partitions), math.MaxInt
	for _, partition := range topic.Partitions {
		info.Replicas = min(info.Replicas, len(partition.Replicas))
	}
	results, err := a.admin.DescribeConfigs([]*sarama.ConfigResource{{Type: sarama.TopicResource, Name: info.Name}}, sarama.DescribeConfigsOptions{})
	if err == nil && len(results) != 1 {
		err = sarama.ErrIncompleteResponse
	} else if err == nil && !errors.Is(results[0].ErrorCode, sarama.ErrNoError) {
		err = results[0].ErrorCode
	}
	if err != nil {
		return fmt.Errorf("read the settings of topic %q, which takes DescribeConfigs: %w", info.Name, err)
	}
	settings := map[string]string{}
	for _, entry := range results[0].Configs {
		settings[entry.Name] = strings.ToLower(strings.TrimSpace(entry.Value))
	}
	info.readSettings(settings)
	return nil
}

func (info *TopicInfo) readSettings(settings map[string]string) {
	// A service that only speaks Kafka's protocol may leave any setting out.
	number := func(name string, absent int64) int64 {
		if value, err := strconv.ParseInt(settings[name], 10, 64); err == nil {
			return value
		}
		return absent
	}
	info.MinInSyncReplicas = int(number("min.insync.replicas", 0))
	info.MaxMessageBytes = int(number("max.message.bytes", 0))
	info.Retention = time.Duration(min(number("retention.ms", 0), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
	if limit := number("retention.bytes", -1); limit >= 0 {
		info.RetentionBytes = &limit
	}
	info.UncleanElections = settings["unclean.leader.election.enable"] == "true"
	policy, known := settings["cleanup.policy"]
	info.Compacted = strings.Contains(policy, "compact")
	if known && !strings.Contains(policy, "delete") {
		// The broker then applies neither limit.
		info.Retention, info.RetentionBytes = -time.Millisecond, nil
	}
}
