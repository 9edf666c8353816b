package kafka

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/place"
)

// leaveTimeout bounds leaving the group. If that fails, the group drops the member after its session timeout.
const leaveTimeout = 2 * time.Second

// member is one membership of the group, through any number of rebalances.
//
// One client takes part in the group and fetches nothing. The fetcher has
// another, which reads the partitions that it is told to. So a partition can
// stop, wait for the database and start at another offset without a rebalance.
type member struct {
	*consumption
	// interrupt ends the membership.
	interrupt context.CancelCauseFunc
	client    *kgo.Client
	fetcher   *fetcher
	// share is each assigned partition's part of the buffer, in bytes.
	share atomic.Int64
	// toStart has a value when a partition may be without a reader.
	toStart chan struct{}
	// checkpointing has a value while a checkpoint runs.
	checkpointing chan struct{}

	mu       sync.Mutex
	assigned map[place.Partition]*assignment
}

// assignment is a partition for as long as the group leaves it with this member.
type assignment struct {
	place.Partition
	ctx    context.Context
	revoke context.CancelFunc
	// reader is the latest, and nil before the first. member.mu guards the field.
	reader *reader
}

func newMember(c *consumption, interrupt context.CancelCauseFunc) *member {
	return &member{
		consumption: c, interrupt: interrupt, assigned: map[place.Partition]*assignment{},
		toStart: make(chan struct{}, 1), checkpointing: make(chan struct{}, 1),
	}
}

// run returns why the membership ended. Its connections stay open until the
// context life ends, which is after ctx. Calling cut ends life at once.
func (m *member) run(ctx, life context.Context, cut func(), topics []string) (err error) {
	if m.fetcher, err = newFetcher(life, m); err != nil {
		return err
	}
	defer m.fetcher.client.Close()

	session := m.options.SessionTimeout
	m.client, err = m.config.franz(life, func() time.Duration { return 0 },
		kgo.ConsumerGroup(m.group), kgo.ConsumeTopics(topics...), kgo.Balancers(m.balancers()...), kgo.DisableAutoCommit(),
		kgo.WithHooks(m), kgo.SessionTimeout(session), kgo.HeartbeatInterval(min(session/4, time.Second)),
		// The broker answers a join only when every member has drained or expired.
		kgo.RebalanceTimeout(max(session, drainTimeout)+checkpointTimeout+time.Second),
		kgo.OnPartitionsAssigned(func(_ context.Context, _ *kgo.Client, added map[string][]int32) { m.assign(ctx, added) }),
		kgo.OnPartitionsRevoked(func(_ context.Context, _ *kgo.Client, gone map[string][]int32) { m.release(life, gone, true) }),
		kgo.OnPartitionsLost(func(_ context.Context, _ *kgo.Client, gone map[string][]int32) { m.release(life, gone, false) }),
		kgo.AdjustFetchOffsetsFn(func(context.Context, map[string]map[int32]kgo.Offset) (map[string]map[int32]kgo.Offset, error) {
			return nil, nil // Given no offsets, this client fetches nothing.
		}))
	if err != nil {
		return err
	}

	var loops sync.WaitGroup
	loops.Go(func() { m.fetcher.run(ctx) })
	loops.Go(func() { m.keepStarting(ctx) })
	loops.Go(func() { m.keepCheckpointing(ctx) })
	m.listen(ctx)

	// Closing the client would release the partitions too, but it first waits for
	// any join that is under way. A cooperative member still has its partitions during
	// a join, so that wait could use up the time to save their progress.
	m.stopReading(life, m.unassign(func(place.Partition) bool { return true }), true)
	defer time.AfterFunc(leaveTimeout, cut).Stop()
	m.client.Close()
	cut()
	loops.Wait()
	return context.Cause(ctx)
}

// balancers lists the strategies on offer, the favourite first. A group needs
// one that every member offers, also members that are not pgonce.
func (m *member) balancers() []kgo.GroupBalancer {
	eager := []kgo.GroupBalancer{kgo.RangeBalancer(), kgo.RoundRobinBalancer(), kgo.StickyBalancer()}
	if m.options.Cooperative {
		return slices.Insert(eager, 0, kgo.CooperativeStickyBalancer())
	}
	return eager
}

// OnBrokerConnect is franz-go's hook, and the only place where it tells why it
// cannot connect or log in.
func (m *member) OnBrokerConnect(broker kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	// Bootstrap addresses have negative IDs, and need not all be reachable.
	op, _ := errors.AsType[*net.OpError](err)
	if unreachable := op != nil && op.Op == "dial"; isBrokersFault(err) && (broker.NodeID >= 0 || !unreachable) {
		m.noteRetry(fmt.Errorf("connect to broker %s:%d: %w", broker.Host, broker.Port, err))
	}
}

// listen takes the group's errors until ctx ends. The client joins again by itself.
func (m *member) listen(ctx context.Context) {
	for ctx.Err() == nil {
		m.client.PollFetches(ctx).EachError(func(_ string, _ int32, err error) {
			ended, ok := errors.AsType[*kgo.ErrGroupSession](err)
			if !ok {
				return
			}
			if err = explainFranz(ended.Err); m.misconfigured(err) {
				m.interrupt(err)
				return
			}
			m.membership.Fail(err)
			m.warnRetrying(err)
		})
	}
}

func (m *member) assign(ctx context.Context, added map[string][]int32) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for topic, numbers := range added {
		for _, number := range numbers {
			if p := (place.Partition{Topic: topic, Number: number}); m.assigned[p] == nil {
				ctx, revoke := context.WithCancel(ctx)
				m.assigned[p] = &assignment{Partition: p, ctx: ctx, revoke: revoke}
			}
		}
	}
	m.shareBuffer()
	m.joined.Store(true)
	m.membership.Clear()
	m.log.Debug("joined the consumer group", "partitions", len(m.assigned))
	wake(m.toStart)
}

func (m *member) shareBuffer() {
	m.share.Store(int64(max(m.options.BufferBytes/max(len(m.assigned), 1), 1)))
}

// release gives up partitions. inGroup is false if the group has dropped this
// member, whose offsets Kafka would then refuse.
func (m *member) release(ctx context.Context, gone map[string][]int32, inGroup bool) {
	m.stopReading(ctx, m.unassign(func(p place.Partition) bool { return slices.Contains(gone[p.Topic], p.Number) }), inGroup)
}

// unassign ends the assignments that match, and returns their readers.
func (m *member) unassign(match func(place.Partition) bool) (readers []*reader) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.assigned, func(p place.Partition, a *assignment) bool {
		if !match(p) {
			return false
		}
		if a.revoke(); a.reader != nil {
			readers = append(readers, a.reader)
		}
		return true
	})
	m.shareBuffer()
	return readers
}

// stopReading waits for readers that have been told to stop, and saves their progress.
func (m *member) stopReading(ctx context.Context, readers []*reader, inGroup bool) {
	for _, r := range readers {
		<-r.ended
	}
	m.checkpoint(ctx, readers, inGroup)
}

// readers returns the latest reader of each assigned partition that has had one.
func (m *member) readers() (readers []*reader) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range m.assigned {
		if a.reader != nil {
			readers = append(readers, a.reader)
		}
	}
	return readers
}
