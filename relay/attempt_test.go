package relay

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/pace"
)

func TestEventThatTakesLongerThanAnAttemptGetsMoreTime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var needs time.Duration
		s := &sender{term: &term{Relay: &Relay{publish: func(ctx context.Context, _ string, _ []*message.Message) []error {
			pace.Sleep(ctx, needs)
			return []error{ctx.Err()}
		}}}}
		c := &call{}
		for _, step := range []struct{ needs, gets time.Duration }{
			{100, 30}, {100, 60}, {100, 100}, {100, 100}, {1000, 120}, {1000, 120}, {1, 1}, {1000, 30},
		} {
			needs = step.needs * time.Second
			began := time.Now()
			s.attempt(t.Context(), c, []*message.Message{{}})
			require.Equal(t, step.gets*time.Second, time.Since(began))
		}
	})
}

func TestBusyBrokerIsNoFailure(t *testing.T) {
	t.Parallel()
	events := []*event{{}, {}}
	o := sortResults(events, []error{nil, fmt.Errorf("%w: throttled", pace.ErrBusy)})
	require.Equal(t, outcome{acknowledged: events[:1], unsent: events[1:]}, o)
}

// The failed events are dropped. If the sender went on, later ones of their keys would overtake them.
func TestOrderedWhenAnAnswerComesAsTheTermEnds(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	s := &sender{term: &term{window: &follow.Window{}}}
	unsent := []*event{{}}
	s.window.Add(follow.Batch{Events: unsent})
	failed := &part{lane: &lane{}, outcome: outcome{unsent: unsent, err: ctx.Err()}}
	require.ErrorIs(t, s.settleCall(ctx, &call{parts: []*part{failed}}), context.Canceled)
}

// hanging is a plain publisher whose calls for any topic but "sound" last until end is closed.
type hanging struct {
	message.Publisher
	end   chan struct{}
	calls atomic.Int64
}

func (h *hanging) Publish(topic string, _ ...*message.Message) error {
	if topic != "sound" {
		h.calls.Add(1)
		<-h.end
	}
	return nil
}

func TestOutboxesShareTheLimitOnCallsThatHang(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		publisher := &hanging{end: make(chan struct{})}
		defer close(publisher.end)
		newRelay, err := relayMaker(publisher, Config{})
		require.NoError(t, err)
		var batch []*message.Message
		for i := range keysAtOnce {
			batch = append(batch, &message.Message{Metadata: message.Metadata{"ce_partitionkey": fmt.Sprint(i)}})
		}
		publish := func(topic string) error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return newRelay().publish(ctx, topic, batch)[0]
		}
		for range maxCalls / keysAtOnce {
			require.Error(t, publish("stuck"))
		}
		require.EqualValues(t, maxCalls/2, publisher.calls.Load())
		require.NoError(t, publish("sound"))
		for i := range maxCalls / keysAtOnce {
			require.Error(t, publish(fmt.Sprint("stuck", i)))
		}
		require.EqualValues(t, maxCalls, publisher.calls.Load())
	})
}
