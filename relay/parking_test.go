package relay_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

const (
	parked   = "{s}.outbox_aside WHERE parked_at IS NOT NULL"
	anyAside = "{s}.outbox_aside"
	retryAll = "UPDATE {s}.outbox_aside SET parked_at = NULL WHERE parked_at IS NOT NULL"
)

var errBroken = errors.New("connection refused")

func rejecting(names ...string) func(string, string) error {
	return func(_, name string) error {
		if slices.Contains(names, name) {
			return fmt.Errorf("%w: too large \x00\xff%s", relay.ErrRejected, strings.Repeat("x", 10_000))
		}
		return nil
	}
}

func TestContainedRejectedEventHoldsOnlyItsKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(rejecting("a2"))
	first := r.start()
	r.commit("a1", "a2", "b1", "a3", "b2")
	r.await("a1", "b1", "b2")
	r.awaitCount(2, anyAside)
	require.Equal(t, 1, r.count(parked+" AND position = 2 AND reason LIKE '%too large%' AND length(reason) < 2100"))
	r.awaitReady(first)
	first.stop()

	// The broker would now take a2 and a4, but only an operator frees the key.
	r.out.failWith(rejecting("a5"))
	r.commit("a4", "a5", "a6", "b3")
	r.start()
	r.await("a1", "b1", "b2", "b3")
	r.commit("b4")
	r.await("a1", "b1", "b2", "b3", "b4")
	r.awaitCount(5, anyAside)

	r.exec(retryAll)
	r.await("a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4")
	r.awaitCount(1, parked+" AND position = 7")

	r.exec("DELETE FROM " + parked)
	r.commit("a7")
	r.await("a1", "a2", "a3", "a4", "a6", "a7", "b1", "b2", "b3", "b4")
	r.awaitCount(0, anyAside)
}

func TestOrderedWhenAKeyWithManyHeldEventsIsRetriedUnderTraffic(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	names := series("hot", 1, 12_000)
	r.out.failWith(rejecting(names[0]))
	r.commit(names[:10_000]...)
	r.start()
	r.awaitCount(10_000, anyAside)

	// The second event fails once, and only after new ones have been read.
	entered, read := make(chan struct{}), make(chan struct{})
	var failed atomic.Bool
	r.out.failWith(func(_, name string) error {
		if name != names[1] || failed.Swap(true) {
			return nil
		}
		close(entered)
		<-read
		return errBroken
	})
	r.exec(retryAll)
	<-entered
	r.commit(names[10_000:11_000]...)
	r.commitTo("other", "a1")
	r.await(names[0], "a1")
	close(read)
	for rest := range slices.Chunk(names[11_000:], 20) {
		r.commit(rest...)
	}
	r.await(append(names, "a1")...)
	r.awaitCount(0, anyAside)
}

func TestContainedBeyondTheKeysThatASenderRemembers(t *testing.T) {
	t.Parallel()
	const keys = 10_500
	r := newRig(t)
	r.out.failWith(func(_, name string) error {
		if strings.HasPrefix(name, "bad") && !strings.HasSuffix(name, "-99999") {
			return relay.ErrRejected
		}
		return nil
	})
	bad := series("bad", keys, keys)
	r.commit(bad...)
	r.start()
	r.awaitCount(keys, parked)
	r.commit(fmt.Sprintf("bad%d-99999", keys-1), "bad9999-99999", "good1")
	r.await("good1")
	r.awaitCount(keys+2, anyAside)
	r.await("good1")
}

func TestContainedUnavailableTopicWaitsAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(topic, _ string) error {
		if topic == "missing" {
			return relay.ErrTopicUnavailable
		}
		return nil
	})
	waiting := series("m", 7, 25_000) // More than the relay keeps in memory.
	r.commitTo("missing", waiting...)
	r.commit("a1")
	first := r.start()
	r.await("a1")
	r.awaitStored()
	require.Zero(t, r.count(parked))
	require.Contains(t, first.logs.String(), "topic=missing")
	r.awaitReady(first)
	first.stop()

	r.start()
	r.out.failWith(nil)
	r.commitTo("missing", "m0-99999")
	r.await(append(waiting, "m0-99999", "a1")...)
	r.awaitCount(0, anyAside)
}

func TestCompleteThroughAnOutageThatParksNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(string, string) error { return errBroken })
	rl := r.start()
	names := series("k", 1, 300)
	r.commit(names[:100]...)
	r.awaitUnready(rl, errBroken.Error())
	r.awaitCount(100, anyAside)
	for _, name := range names[100:] {
		r.commit(name)
	}
	r.awaitStored()
	require.Zero(t, r.count(parked))
	require.Less(t, r.out.failed(), 60, "attempts must follow the back-off, not the traffic")
	require.LessOrEqual(t, rl.logs.Count("cannot publish"), 3)

	r.out.failWith(nil)
	r.await(names...)
	r.awaitReady(rl)
}

func TestContainedUnclassifiedFailureHoldsOnlyItsKey(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(_, name string) error {
		if name == "a1" {
			return errBroken
		}
		return nil
	})
	r.start()
	r.commit("a1", "a2", "b1")
	r.awaitCount(2, anyAside)
	r.commit("a3", "b2")
	r.await("b1", "b2")
	require.Zero(t, r.count(parked))
	r.out.failWith(nil)
	r.await("a1", "a2", "a3", "b1", "b2")
}

func TestRowWithUnreadableHeadersIsParked(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.commit("a1", "a2", "a3", "b1")
	r.exec(`UPDATE {s}.outbox SET headers = '{"n": 1}' WHERE payload = 'a2'`)
	r.start()
	r.await("a1", "b1")
	r.awaitCount(1, parked+" AND reason LIKE '%not a JSON object of strings%'")
}

func TestShutdownLeavesUnconfirmedEventsPending(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	called, never := make(chan struct{}), make(chan struct{})
	defer close(never)
	r.out.failWith(func(string, string) error { close(called); <-never; return errBroken })
	r.commit("a1")
	first := r.start()
	<-called
	first.stop()
	require.Equal(t, 1, r.count("{s}.outbox_cursor WHERE mark = 0 AND holder = ''"))

	r.out.failWith(nil)
	second := r.start()
	r.await("a1")
	testenv.Eventually(t, "the lease", second.Active)
}
