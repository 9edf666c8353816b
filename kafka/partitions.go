package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
)

// A broker that has answered any request within answeredLately needs no ping.
const answeredLately = time.Second

// Partitions implements [relay.ClusterPublisher]. It creates no topic.
func (p *Publisher) Partitions(ctx context.Context, topic string) (leaders []string, partitionOf func(key string) int, err error) {
	if leaders, err = p.leaders(ctx, topic, false); err != nil {
		return nil, nil, err
	}
	partitioner, partitions := p.cluster.config.partitioner()(topic), int32(len(leaders))
	bytes := sarama.ByteEncoder{}
	keyed := &sarama.ProducerMessage{Key: &bytes}
	return slices.Clone(leaders), func(key string) int {
		bytes = append(bytes[:0], key...)
		partition, _ := partitioner.Partition(keyed, partitions) // Hashing bytes cannot fail.
		return int(partition)
	}, nil
}

// PingBrokers implements [relay.ClusterPublisher]. Until a broker has said which
// others there are, it reports on the bootstrap addresses.
func (p *Publisher) PingBrokers(ctx context.Context) map[string]error {
	c := p.cluster
	asked, inTouch := c.lastBrokers()
	if !inTouch { // The brokers are not known yet, or may all have moved.
		asked = slices.Compact(slices.Sorted(slices.Values(slices.Concat(asked, c.config.Brokers))))
	}
	results := c.pingAll(ctx, asked)

	// The answers have said which brokers there are now.
	brokers, _ := c.lastBrokers()
	if len(brokers) > 0 {
		maps.DeleteFunc(results, func(addr string, _ error) bool { return !slices.Contains(brokers, addr) })
	}
	if ctx.Err() == nil {
		maps.Copy(results, c.pingAll(ctx, slices.DeleteFunc(brokers, func(addr string) bool { return slices.Contains(asked, addr) })))
	}
	return results
}

// lastBrokers returns the addresses in the latest metadata, and whether any of them still answers.
func (c *cluster) lastBrokers() (brokers []string, inTouch bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.brokers), slices.ContainsFunc(c.brokers, func(addr string) bool {
		return c.pools[addr] != nil && time.Since(c.pools[addr].answered) < networkTimeout
	})
}

func (c *cluster) pingAll(ctx context.Context, brokers []string) map[string]error {
	errs := make([]error, len(brokers))
	var pings sync.WaitGroup
	for i, addr := range brokers {
		pings.Go(func() {
			if errs[i] = c.ping(ctx, addr); isHangUp(errs[i]) {
				errs[i] = c.ping(ctx, addr) // The connection may only have been stale.
			}
		})
	}
	pings.Wait()
	results := make(map[string]error, len(brokers))
	for i, addr := range brokers {
		results[addr] = errs[i]
	}
	return results
}

// ping does not wait for one of the pool's slots, or a busy broker would seem to be silent.
func (c *cluster) ping(ctx context.Context, addr string) error {
	p := c.pool(addr)
	c.mu.Lock()
	answered := p.answered
	c.mu.Unlock()
	if time.Since(answered) < answeredLately {
		return nil
	}
	var response *sarama.MetadataResponse
	err := c.use(ctx, p, addr, networkTimeout, askMetadata(false, nil, &response))
	c.rank(addr, response, err)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errSilent
	}
	if err != nil {
		return fmt.Errorf("broker %s: %w", addr, explain(err))
	}
	return nil
}

func addressesIn(response *sarama.MetadataResponse) []string {
	addrs := make([]string, len(response.Brokers))
	for i, broker := range response.Brokers {
		addrs[i] = broker.Addr()
	}
	return addrs
}
