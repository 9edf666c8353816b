package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/schema"
)

var (
	errTopicsChanged = errors.New("the topics have changed")
	errNotJoined     = errors.New("the Kafka source has not joined its group yet")
)

// consumption is one run of a Source: a series of group memberships, each with
// fresh clients, beside a watch on the cluster.
type consumption struct {
	*subscription
	group string
	// store is nil where the source runs without an inbox.
	store   *place.Store
	deliver func(context.Context, []inbox.Record)
	log     *slog.Logger

	// awaitingDone counts the records whose Done has not been called.
	awaitingDone atomic.Int64
	// joined is set once the source has joined its group, and started once it has begun to read a partition.
	joined, started atomic.Bool
	// reach is the watch's last result, membership the group's, and starting
	// that of the search for where to read the assigned partitions.
	reach, membership, starting pace.Trouble
	// retrying is the last error that the client is retrying by itself. It reports
	// no recovery, so one counts as over when it has not been repeated for a while.
	retrying atomic.Pointer[datedError]
	// warnings limits how often the errors above are logged. storing does so for failed checkpoints.
	warnings, storing pace.Trouble

	mu sync.Mutex
	// readable are the topics that exist and are not forbidden.
	readable []string
	// interrupt ends the current membership, or the wait for one.
	interrupt context.CancelCauseFunc
}

type datedError struct {
	err error
	at  time.Time
}

func newConsumption(s *subscription, group string, store *place.Store, deliver func(context.Context, []inbox.Record)) *consumption {
	return &consumption{
		subscription: s, group: group, store: store, deliver: deliver,
		log: s.config.Logger.With("group", group), interrupt: func(error) {},
	}
}

func (c *consumption) ready() error {
	if err := cmp.Or(c.reach.Err(), c.membership.Err(), c.starting.Err()); err != nil {
		return err
	}
	if last := c.retrying.Load(); last != nil && time.Since(last.at) < metadataAge {
		return last.err
	}
	if !c.joined.Load() {
		return errNotJoined
	}
	return nil
}

func (c *consumption) warnRetrying(err error) {
	if c.warnings.Fail(err) {
		c.log.Warn("cannot read from Kafka; retrying", "error", err)
	}
}

// noteRetry records an error that the client is retrying by itself.
func (c *consumption) noteRetry(err error) {
	err = explainFranz(err)
	c.retrying.Store(&datedError{err: err, at: time.Now()})
	c.warnRetrying(err)
}

// misconfigured reports whether err is a mistake in the settings that should end
// Consume. Once the source has worked, the same error is retried: it may be a password that is being changed.
func (c *consumption) misconfigured(err error) bool {
	return !c.joined.Load() && isAny(err, ErrAccessDenied, sarama.ErrInvalidSessionTimeout, sarama.ErrInvalidGroupId) ||
		!c.started.Load() && schema.Misconfigured(err)
}

// run consumes until parent ends, and returns by deadline.
func (c *consumption) run(parent, deadline context.Context) error {
	var watcher sync.WaitGroup
	defer watcher.Wait()
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	watcher.Go(func() { fail(c.watch(ctx)) })

	waits := pace.Backoff(100*time.Millisecond, 5*time.Second)
	for ctx.Err() == nil {
		began := time.Now()
		err := c.attempt(ctx, deadline)
		if ctx.Err() != nil || errors.Is(err, errTopicsChanged) {
			continue
		}
		if errors.Is(err, sarama.ErrInvalidSessionTimeout) {
			err = fmt.Errorf("%w (keep SourceConfig.SessionTimeout within the broker's limits)", err)
		}
		err = fmt.Errorf("consume as group %q: %w", c.group, err)
		if c.misconfigured(err) {
			return err
		}
		c.membership.Fail(err)
		c.warnRetrying(err)
		if time.Since(began) > time.Minute {
			waits.Reset()
		}
		pace.Sleep(ctx, waits.NextBackOff())
	}
	if parent.Err() != nil {
		return nil
	}
	return context.Cause(ctx)
}

// attempt is one membership of the group, and says why it ended.
func (c *consumption) attempt(ctx, deadline context.Context) error {
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	c.mu.Lock()
	topics := c.readable
	c.interrupt = interrupt
	c.mu.Unlock()
	if len(topics) == 0 {
		<-ctx.Done()
		return context.Cause(ctx)
	}
	life, cut := pace.Linger(ctx, shutdownTimeout)
	defer cut()
	// A rollback on a database that does not answer can outlast the deadline. Consume
	// must return on time, so the member is then left to end by itself.
	_, err := detach.Call(deadline, 0, func() (struct{}, error) {
		return struct{}{}, newMember(c, interrupt).run(ctx, life, cut, topics)
	})
	return err
}

// watch asks for the topics' metadata until ctx ends or the answer shows a mistake in the settings.
// It has a connection of its own, so that the clients' retries hide no stall.
func (c *consumption) watch(ctx context.Context) error {
	cluster := newCluster(c.config)
	defer cluster.close()
	waits := pace.Backoff(100*time.Millisecond, metadataAge)
	missing := map[string]bool{}
	for {
		response, err := cluster.metadata(ctx, false, c.options.Topics...)
		if err != nil {
			err = fmt.Errorf("reach Kafka: %w", err)
		} else {
			err = c.updateReadable(response, missing)
		}
		wait := metadataAge
		switch {
		case ctx.Err() != nil:
			return nil
		case c.misconfigured(err):
			return err
		case err != nil:
			c.reach.Fail(err)
			c.warnRetrying(err)
			wait = waits.NextBackOff()
		default:
			c.reach.Clear()
			waits.Reset()
			if c.ready() == nil && c.warnings.Clear() {
				c.log.Info("reading from Kafka again")
			}
		}
		if !pace.Sleep(ctx, wait) {
			return nil
		}
	}
}

// updateReadable notes which topics can be read, and fails if none can. It logs a
// topic when it goes missing, and remembers in missing which ones it has logged.
func (c *consumption) updateReadable(response *sarama.MetadataResponse, missing map[string]bool) error {
	var readable []string
	for _, topic := range c.options.Topics {
		_, err := topicIn(response, topic)
		unavailable := isAny(err, sarama.ErrUnknownTopicOrPartition, sarama.ErrTopicAuthorizationFailed, sarama.ErrInvalidTopic)
		if !unavailable {
			readable = append(readable, topic)
		} else if !missing[topic] {
			c.log.Warn("waiting for a topic that is missing or forbidden", "topic", topic, "error", err)
		}
		missing[topic] = unavailable
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(readable, c.readable) {
		c.readable = readable
		c.interrupt(errTopicsChanged)
	}
	if len(readable) == 0 {
		return fmt.Errorf("topics %q are missing or forbidden: create them, or grant this user Read", c.options.Topics)
	}
	return nil
}
