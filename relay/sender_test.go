package relay_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// stalling is a batch publisher whose calls for the topic "slow" wait, whatever
// their deadline, for a turn or for turns to be closed.
type stalling struct {
	*recorder
	turns chan struct{}
}

func (s stalling) PublishBatch(_ context.Context, topic string, messages []*message.Message) []error {
	if topic == "slow" {
		<-s.turns
	}
	errs, stopped := make([]error, len(messages)), map[string]bool{}
	for i, m := range messages {
		key := m.Metadata["ce_partitionkey"]
		if errs[i] = errBroken; !stopped[key] {
			errs[i] = s.Publish(topic, m)
		}
		stopped[key] = errs[i] != nil
	}
	return errs
}

func TestContainedTopicThatGetsNoAnswerHoldsNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	out := stalling{r.out, make(chan struct{})}
	defer close(out.turns)
	r.out.failWith(rejecting("p1"))
	r.commitTo("slow", "p1", "p2")
	// Each flood is more than the relay keeps in memory.
	slow := series("s", 7, 44_000)
	r.commitTo("slow", slow[:22_000]...)
	r.commit("a1")
	r.startWith(r.pool, out, relay.Config{})
	r.await("a1")

	// The late answer counts. The next call, for events set aside, hangs too.
	out.turns <- struct{}{}
	r.awaitCount(1, parked+" AND position = 1")
	r.commitTo("slow", slow[22_000:]...)
	r.commit("a2")
	testenv.Eventually(t, "the other topic", func() bool { return slices.Contains(r.out.firsts(), "a2") })

	testenv.Eventually(t, "the slow topic", func() bool {
		select {
		case out.turns <- struct{}{}:
		default:
		}
		return r.count(anyAside) == 2 && len(r.out.all()) >= len(slow)+2
	})
	r.await(append(slow, "a1", "a2")...)
	require.Len(t, r.out.all(), len(slow)+2, "an acknowledged event was sent again")
}

// growing is a cluster whose topics get a third partition once they were asked about.
// The key "s" has a broker to itself, whose calls stall.
type growing struct {
	stalling
	asked *atomic.Int64
}

func (g growing) Partitions(context.Context, string) ([]string, func(string) int, error) {
	leaders := []string{"silent", "healthy"}
	if g.asked.Add(1) > 1 {
		leaders = append(leaders, "healthy")
	}
	return leaders, func(key string) int {
		if key == named("", "s").Key {
			return 0
		}
		return len(leaders) - 1
	}, nil
}

func (growing) PingBrokers(context.Context) map[string]error { return nil }

func (g growing) PublishBatch(ctx context.Context, topic string, messages []*message.Message) []error {
	if messages[0].Metadata["ce_partitionkey"] == named("", "s").Key {
		topic = "slow"
	}
	return g.stalling.PublishBatch(ctx, topic, messages)
}

func TestContainedTopicThatGrowsWhileABrokerIsSilentHoldsNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	out := growing{stalling{r.out, make(chan struct{})}, new(atomic.Int64)}
	answer := sync.OnceFunc(func() { close(out.turns) })
	defer answer()
	r.startWith(r.pool, out, relay.Config{})
	names := []string{"s1"}
	r.commit(names...)
	testenv.Eventually(t, "the relay to ask again", func() bool {
		names = append(names, fmt.Sprint("k", len(names)))
		r.commit(names[len(names)-1])
		return out.asked.Load() > 1
	})

	flood := series("f", 7, 22_000) // More than the relay keeps in memory.
	r.commit(flood...)
	r.commitTo("other", "a1")
	testenv.Eventually(t, "the other topic", func() bool { return slices.Contains(r.out.firsts(), "a1") })
	answer()
	r.await(slices.Concat(names, flood, []string{"a1"})...)
}

func TestReadyOnceTheEventsThatFailAreDiscarded(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(string, string) error { return errBroken })
	r.commit("a1")
	rl := r.start()
	r.awaitCount(1, anyAside)
	r.awaitUnready(rl, errBroken.Error())
	r.exec("DELETE FROM " + anyAside)
	r.awaitReady(rl)
}

func TestLeaseIsRenewedWhileASenderWrites(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(rejecting("a1"))
	rl := r.startWith(r.pool, r.out, relay.Config{Lease: time.Second})
	testenv.Eventually(t, "the lease", rl.Active)
	// The sender's insert waits for this one, in the middle of its transaction.
	blocker := r.begin()
	_, err := blocker.Exec(t.Context(), r.sql("INSERT INTO {s}.outbox_aside (position, topic, key) VALUES (1, '', '')"))
	require.NoError(t, err)
	r.commit("a1")
	blocked := fmt.Sprintf("pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))", blocker.Conn().PgConn().PID())
	r.awaitCount(1, blocked)

	revision := r.count("generate_series(1, (SELECT revision FROM {s}.outbox_cursor))")
	r.awaitCount(1, fmt.Sprintf("{s}.outbox_cursor WHERE revision > %d", revision+1))
	require.Equal(t, 1, r.count("{s}.outbox_cursor WHERE term = 1"))

	// The next term does wait for the sender.
	next := r.begin()
	_, err = next.Exec(t.Context(), r.sql("SET LOCAL lock_timeout = '500ms'; UPDATE {s}.outbox_cursor SET term = term + 1"))
	require.ErrorContains(t, err, "lock timeout")
}
