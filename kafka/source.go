package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// drainTimeout is how long a partition that is being given up waits for Done calls.
	drainTimeout = 4500 * time.Millisecond
	// shutdownTimeout leaves time after that to store places, commit offsets and
	// leave the group. The inbox waits half a second longer for its source.
	shutdownTimeout = 6 * time.Second
)

var _ inbox.Source = (*Source)(nil)

// SourceConfig says what a Source reads. Only Topics is required.
type SourceConfig struct {
	// Topics need not exist yet.
	Topics []string
	// Group is the consumer group. The default is the inbox's consumer name.
	Group string
	// StartAt is where to begin in a partition that the group has never read:
	// at its first record from that time on, else at its end. The default is
	// the earliest record. A group's offset or a stored place always wins.
	StartAt time.Time
	// SessionTimeout is how long a dead member keeps its partitions. The default
	// is 10 seconds; a stock broker accepts 6 seconds to 30 minutes.
	SessionTimeout time.Duration
	// BufferBytes is the memory for records that are fetched and not yet done,
	// shared evenly by the assigned partitions. Fetches under way may add about
	// 2 MiB to each share. The default is 64 MiB.
	BufferBytes int
	// Cooperative makes a rebalance stop only the partitions that move, instead
	// of all. It takes effect once every member of the group has it, so it can
	// be turned on in one rolling update.
	Cooperative bool
}

// Source reads topics for an inbox, as a member of a consumer group.
type Source struct {
	*subscription
	running atomic.Pointer[consumption]
}

// subscription is a Source's checked arguments. config stays behind a second
// pointer, because fmt follows only the first. So printing a Source never shows a password.
type subscription struct {
	config  *Config
	options SourceConfig
}

// NewSource checks its arguments and returns a source that connects in Consume.
func NewSource(config Config, options SourceConfig) (*Source, error) {
	checked, err := config.check()
	if err != nil {
		return nil, err
	}
	var topics []string
	for _, topic := range options.Topics {
		if topic = strings.TrimSpace(topic); !slices.Contains(topics, topic) {
			topics = append(topics, topic)
		}
	}
	if err := wire.CheckTopics(topics...); err != nil {
		return nil, fmt.Errorf("SourceConfig.Topics: %w", err)
	}
	options.Topics = topics
	options.SessionTimeout = cmp.Or(options.SessionTimeout, defaultSessionTimeout)
	options.BufferBytes = cmp.Or(options.BufferBytes, 64<<20)
	switch {
	case len(topics) == 0:
		return nil, errors.New("SourceConfig.Topics is empty: name at least one topic")
	case options.SessionTimeout < time.Second || options.SessionTimeout > time.Hour:
		return nil, errors.New("SourceConfig.SessionTimeout must be from a second to an hour, or 0 for the default")
	case options.BufferBytes < 0:
		return nil, errors.New("SourceConfig.BufferBytes must be positive, or 0 for the default")
	case !options.StartAt.IsZero() && options.StartAt.Unix() < 0:
		return nil, errors.New("SourceConfig.StartAt is before 1970: leave it zero to start at the earliest record")
	}
	return &Source{subscription: &subscription{config: checked, options: options}}, nil
}

// Topics implements [inbox.Source].
func (s *Source) Topics() []string { return slices.Clone(s.options.Topics) }

// Ready returns nil while the source is in its group and Kafka answers, and
// otherwise the reason. A silent broker shows within about 15 seconds.
func (s *Source) Ready() error {
	if c := s.running.Load(); c != nil {
		return c.ready()
	}
	return errors.New("the Kafka source is not running")
}

// Consume implements [inbox.Source]. It returns about 6 seconds at most after
// the end of ctx. Until it has first joined its group, wrong credentials are an
// error that wraps [ErrAccessDenied]; later it waits for them to be mended.
func (s *Source) Consume(ctx context.Context, consumer string, deliver func(context.Context, []inbox.Record)) error {
	group := cmp.Or(s.options.Group, consumer)
	if group == "" {
		return errors.New("SourceConfig.Group is empty, and so is the consumer's name")
	}
	c := newConsumption(s.subscription, group, place.StoreOf(ctx), deliver)
	if !s.running.CompareAndSwap(nil, c) {
		return errors.New("the Kafka source is already running: give each inbox its own")
	}
	defer s.running.Store(nil)

	deadline, cancel := pace.Linger(ctx, shutdownTimeout)
	defer cancel()
	err := c.run(ctx, deadline)
	// Each reader has waited for its own records. But a handler that outlasted an
	// earlier rebalance may still be running, and has yet to call Done.
	for ctx.Err() != nil && c.awaitingDone.Load() > 0 && pace.Sleep(deadline, 10*time.Millisecond) {
	}
	return err
}
