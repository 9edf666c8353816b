package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/relay"
)

// publishTimeout is how long Publish retries while nothing is acknowledged.
const publishTimeout = 15 * time.Second

var _ relay.ClusterPublisher = (*Publisher)(nil)

// Publisher sends messages to Kafka, keeping each key's order through any
// failure. It is safe for concurrent use, and promises no order between calls
// that overlap.
type Publisher struct {
	cluster *cluster

	mu     sync.Mutex
	routes map[string]route
	// swept is when old routes were last removed.
	swept time.Time
}

// route is the address of each partition's leader, as last seen.
type route struct {
	leaders []string
	seen    time.Time
}

// NewPublisher checks config and returns a publisher that connects on first use.
func NewPublisher(config Config) (*Publisher, error) {
	checked, err := config.check()
	if err != nil {
		return nil, err
	}
	return &Publisher{cluster: newCluster(checked), routes: map[string]route{}}, nil
}

// Ping returns nil if a broker answers. Its error wraps [ErrAccessDenied] where
// credentials or certificates are at fault.
func (p *Publisher) Ping(ctx context.Context) error {
	if _, err := p.cluster.metadata(ctx, false); err != nil {
		return fmt.Errorf("reach Kafka: %w", err)
	}
	return nil
}

// Close fails the calls in progress and closes the connections, at once.
func (p *Publisher) Close() error {
	p.cluster.close()
	return nil
}

// PublishBatch implements [relay.BatchPublisher]. It makes one attempt, and a
// second at once where a leader has moved or a connection has gone stale. It
// sizes its requests to what the broker takes, and waits out throttle times. If
// ctx leaves too little time for all messages, it returns early with those that
// were acknowledged. A broker may be silent for 10 seconds, and up to a minute
// after a large request.
func (p *Publisher) PublishBatch(ctx context.Context, topic string, messages []*message.Message) []error {
	results := make([]error, len(messages))
	if len(messages) == 0 {
		return results
	}
	leaders, err := p.leaders(ctx, topic, true)
	if err != nil {
		return slices.Repeat([]error{unavailable(err)}, len(messages))
	}
	encoding := encoders.Get().(*encoder)
	defer encoding.release()
	entries := encoding.encode(messages)
	markOversized(entries, p.cluster.config.MaxRequestBytes)
	queues := split(entries, p.cluster.config.partitioner()(topic), len(leaders), results)
	p.send(ctx, topic, leaders, queues)

	var stale []*partitionQueue
	for _, q := range queues {
		if q.err != nil {
			p.forget(topic)
			if ctx.Err() == nil && q.worthResending() {
				stale = append(stale, q)
			}
		}
	}
	if len(stale) > 0 {
		moved, err := p.leaders(ctx, topic, true)
		for _, q := range stale {
			q.err = err
		}
		if err == nil {
			p.send(ctx, topic, moved, stale)
		}
	}
	for _, q := range queues {
		q.failRemaining()
	}
	return results
}

// Publish implements Watermill's Publisher. It retries until nothing has been
// acknowledged for 15 seconds, or the first message's context is done. After an
// error, some of the messages may have been stored.
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return context.Cause(p.cluster.life)
	}
	if err := wire.CheckTopics(topic); err != nil {
		return fmt.Errorf("%w: %w", relay.ErrTopicUnavailable, err)
	}
	ctx, cancel := context.WithCancel(messages[0].Context())
	defer cancel()
	defer context.AfterFunc(p.cluster.life, cancel)()

	var last error
	progressed := time.Now()
	for waits := pace.Backoff(50*time.Millisecond, time.Second); ; {
		var failed []*message.Message
		var first error
		for i, err := range p.PublishBatch(ctx, topic, messages) {
			if isAny(err, relay.ErrRejected, ErrAccessDenied, errClosed) {
				return err
			}
			if err != nil {
				failed, first = append(failed, messages[i]), cmp.Or(first, err)
			}
		}
		if first == nil {
			return nil
		}
		// The attempt that time cuts short says less than the one before it.
		if last == nil || ctx.Err() == nil {
			last = first
		}
		if len(failed) < len(messages) {
			progressed = time.Now()
		}
		if messages = failed; time.Since(progressed) >= publishTimeout || !pace.Sleep(ctx, waits.NextBackOff()) {
			return last
		}
	}
}

// leaders returns the address of each partition's leader. With create, a broker
// that creates topics on first use does so.
func (p *Publisher) leaders(ctx context.Context, topic string, create bool) ([]string, error) {
	p.mu.Lock()
	known := p.routes[topic]
	p.mu.Unlock()
	if time.Since(known.seen) < metadataAge {
		return known.leaders, nil
	}
	if err := wire.CheckTopics(topic); err != nil {
		return nil, fmt.Errorf("%w: %w", relay.ErrTopicUnavailable, err)
	}
	response, err := p.cluster.metadata(ctx, create, topic)
	if err != nil {
		return nil, topicError(topic, err)
	}
	described, err := topicIn(response, topic)
	if errors.Is(err, sarama.ErrUnknownTopicOrPartition) {
		return nil, fmt.Errorf("%w: %q does not exist; create it", relay.ErrTopicUnavailable, topic)
	} else if err != nil {
		return nil, topicError(topic, err)
	}
	leaders := leadersOf(response, described)

	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.swept) >= metadataAge {
		maps.DeleteFunc(p.routes, func(_ string, other route) bool { return time.Since(other.seen) >= metadataAge })
		p.swept = time.Now()
	}
	p.routes[topic] = route{leaders: leaders, seen: time.Now()}
	return leaders, nil
}

func (p *Publisher) forget(topic string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.routes, topic)
}

func topicError(topic string, err error) error {
	switch {
	case errors.Is(err, sarama.ErrTopicAuthorizationFailed):
		return fmt.Errorf("%w: %q is forbidden; grant this user Write on it: %w", relay.ErrTopicUnavailable, topic, err)
	case errors.Is(err, sarama.ErrInvalidTopic):
		return fmt.Errorf("%w: the broker takes no records for %q: %w", relay.ErrTopicUnavailable, topic, err)
	}
	return fmt.Errorf("publish to topic %q: %w", topic, err)
}
