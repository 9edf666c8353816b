package relay

import (
	"context"
	"fmt"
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
