package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	brokerCount = 3
	partitions  = 12
	sizeSetting = "max.message.bytes"
)

// sizeLimit is the topic's limit as a round begins. It only ever rises, so a
// repeat of an event that was once allowed is not refused.
func sizeLimit(round int) int { return (128 + 32*round) << 10 }

// relayListeners has a listener's name for each relay. Brokers tell a client the
// addresses of the listener that it came by, so each relay stays on its own.
var relayListeners = []string{"RELAY0", "RELAY1"}

// cluster is Apache Kafka with a proxy before each listener of each broker.
type cluster struct {
	*stack.Kafka
	// proxies has, for each broker, those that all its clients pass.
	proxies [brokerCount]proxies
	// routes has, for each relay's listener, a further proxy before each broker. So
	// lifting a broker's fault does not reconnect a relay that is cut off.
	routes map[string]proxies
}

func (c *cluster) start(ctx context.Context) (err error) {
	listeners := map[string]string{}
	for _, name := range relayListeners {
		listeners[name] = "PLAINTEXT"
	}
	c.routes = map[string]proxies{}
	c.Kafka, err = stack.StartKafka(ctx, stack.KafkaOptions{
		Brokers: brokerCount,
		// A restarted broker soon takes its partitions back, which moves leaders once more.
		Properties: map[string]string{"leader.imbalance.check.interval.seconds": "10"},
		Listeners:  listeners, Advertise: c.addProxy, AdvertiseListener: c.addRoute,
	})
	if err != nil {
		return err
	}
	return stack.CreateTopic(ctx, c.DirectBrokers(), workload.Topic, partitions, map[string]string{sizeSetting: strconv.Itoa(sizeLimit(0))})
}

func (c *cluster) addProxy(broker int, addr string) (string, error) {
	proxy, err := stack.StartProxy(addr)
	if err != nil {
		return "", err
	}
	c.proxies[broker] = append(c.proxies[broker], proxy)
	return proxy.Addr(), nil
}

func (c *cluster) addRoute(listener string, broker int, addr string) (string, error) {
	addr, err := c.addProxy(broker, addr)
	if err != nil {
		return "", err
	}
	proxy, err := stack.StartProxy(addr)
	if err != nil {
		return "", err
	}
	c.routes[listener] = append(c.routes[listener], proxy)
	return proxy.Addr(), nil
}

func (c *cluster) allProxies() proxies { return slices.Concat(c.proxies[:]...) }

func (c *cluster) close() (err error) {
	err = c.allProxies().close()
	for _, route := range c.routes {
		err = errors.Join(err, route.close())
	}
	if c.Kafka != nil {
		err = errors.Join(err, c.Close())
	}
	return err
}

// ask calls fn with a new client, which has no stale view and no dead connection.
func (c *cluster) ask(fn func(sarama.Client, sarama.ClusterAdmin) error) error {
	config := sarama.NewConfig()
	config.Version = sarama.V3_6_0_0
	config.Net.ReadTimeout = 10 * time.Second
	client, err := sarama.NewClient(c.DirectBrokers(), config)
	if err != nil {
		return err
	}
	defer client.Close()
	admin, err := sarama.NewClusterAdminFromClient(client)
	if err != nil {
		return err
	}
	return fn(client, admin)
}

// configure changes a setting of the topic.
func (c *cluster) configure(setting string, value int) error {
	return c.ask(func(_ sarama.Client, admin sarama.ClusterAdmin) error {
		return admin.IncrementalAlterConfig(sarama.TopicResource, workload.Topic, map[string]sarama.IncrementalAlterConfigsEntry{
			setting: {Operation: sarama.IncrementalAlterConfigsOperationSet, Value: new(strconv.Itoa(value))},
		}, false)
	})
}

// whole returns nil if every partition has three replicas in sync.
func (c *cluster) whole() error {
	return c.ask(func(client sarama.Client, _ sarama.ClusterAdmin) error {
		for partition := range int32(partitions) {
			replicas, err := client.InSyncReplicas(workload.Topic, partition)
			if err != nil {
				return err
			}
			if len(replicas) != brokerCount {
				return fmt.Errorf("partition %d has %d replicas in sync", partition, len(replicas))
			}
		}
		return nil
	})
}

// places has an offset for each partition.
type places [partitions]int64

// ends returns where each partition's next record will go.
func (c *cluster) ends() (ends places, err error) {
	err = c.ask(func(client sarama.Client, _ sarama.ClusterAdmin) error {
		for partition := range int32(partitions) {
			if ends[partition], err = client.GetOffset(workload.Topic, partition, sarama.OffsetNewest); err != nil {
				return err
			}
		}
		return nil
	})
	return ends, err
}

// acknowledged returns the offsets that the consumers have committed.
func (c *cluster) acknowledged() (offsets places, err error) {
	err = c.ask(func(_ sarama.Client, admin sarama.ClusterAdmin) error {
		group, err := admin.ListConsumerGroupOffsets(workload.Consumer, nil)
		if err != nil {
			return err
		}
		for partition := range int32(partitions) {
			if block := group.GetBlock(workload.Topic, partition); block != nil {
				offsets[partition] = max(block.Offset, 0)
			}
		}
		return nil
	})
	return offsets, err
}

// offsets counts the topic's records, and by partition those that the consumers have not acknowledged.
func (c *cluster) offsets() (records int64, unread map[int]int64, err error) {
	acknowledged, err := c.acknowledged()
	if err != nil {
		return 0, nil, err
	}
	ends, err := c.ends()
	unread = map[int]int64{}
	for partition, end := range ends {
		records += end
		if end > acknowledged[partition] {
			unread[partition] = end - acknowledged[partition]
		}
	}
	return records, unread, err
}

// events returns the biz IDs of the records from one set of offsets up to another, each once.
func (c *cluster) events(ctx context.Context, from, to places) ([]string, error) {
	events, unfinished := map[string]bool{}, map[int32]kgo.Offset{}
	for partition := range int32(partitions) {
		if from[partition] < to[partition] {
			unfinished[partition] = kgo.NewOffset().At(from[partition])
		}
	}
	if len(unfinished) == 0 {
		return nil, nil
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(c.DirectBrokers()...), kgo.FetchMaxWait(100*time.Millisecond), kgo.MetadataMinAge(pollPause),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{workload.Topic: maps.Clone(unfinished)}))
	if err != nil {
		return nil, err
	}
	defer client.Close()
	for len(unfinished) > 0 {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, fmt.Errorf("read the topic: %w", err)
		}
		for record := range fetches.RecordsAll() {
			if record.Offset+1 >= to[record.Partition] {
				delete(unfinished, record.Partition)
			}
			for _, header := range record.Headers {
				if header.Key == "ce_bizid" && record.Offset < to[record.Partition] {
					events[string(header.Value)] = true
				}
			}
		}
	}
	return slices.Collect(maps.Keys(events)), nil
}
