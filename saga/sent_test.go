package saga_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

const commandIDs = `SELECT biz_id FROM {schema}.outbox WHERE topic = 'commands' ORDER BY position`

// loseSteps returns the biz IDs of the commands, and takes the database back to before any step.
func (a *agency) loseSteps() []string {
	sent := a.texts(commandIDs)
	a.exec(`DELETE FROM {schema}.saga; DELETE FROM {schema}.inbox; DELETE FROM {schema}.outbox; DELETE FROM {schema}.outbox_scheduled`)
	return sent
}

func TestACommandIsTheSameWhicheverStepSendsIt(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	source := a.run(a.with(func(g *saga.Saga[trip]) {
		join := func(s *step, n note) error {
			assert.Equal(t, 1, s.Message.Try)
			if s.State.Seen = append(s.State.Seen, n.Text); len(s.State.Seen) < 2 {
				return nil
			}
			saga.Compensate(s, command, note{"refunds", "refund"})
			return saga.Send(s, command, note{s.ID, "charge"})
		}
		saga.Start(g, planned, func(*step, note) error { return nil })
		saga.On(g, booked, join)
		saga.On(g, paid, join)
		saga.On(g, abandoned, func(s *step, _ note) error { return s.Fail("") })
		saga.OnLate(g, paid, func(s *step, _ note) error { return saga.Send(s, command, note{"refunds", "refund"}) })
	}))
	play := func(start string, kinds ...event.Kind[note]) {
		for _, kind := range kinds {
			text := kind.Type()
			if text == "planned" {
				text = start
			}
			require.NoError(t, <-source.give(kind, "rome", text))
		}
	}
	play("first", planned, booked, paid, abandoned)
	assert.Equal(t, []string{"romepaid", "romeabandoned"}, a.texts(`SELECT headers ->> '`+wire.Cause+`' FROM {schema}.outbox ORDER BY position`))
	first := a.loseSteps()
	require.Len(t, first, 2)

	play("first", planned, paid, booked, abandoned)
	assert.Equal(t, first, a.loseSteps(), "the replies in another order")
	play("first", paid, booked, planned, abandoned)
	assert.Equal(t, first, a.loseSteps(), "the replies before the start")
	play("first", planned, booked, abandoned, paid)
	assert.Equal(t, first[1:], a.loseSteps(), "the refund from OnLate")
	play("second", planned, booked, paid, abandoned)
	assert.NotContains(t, a.loseSteps(), first[0], "a new saga with the same ID")
}

func TestADeadlineThatIsSetAgainSendsTheSameCommand(t *testing.T) {
	t.Parallel()
	var sent [2][]string
	for i := range sent {
		a := newAgency(t)
		a.Start(a.with(func(g *saga.Saga[trip]) {
			saga.Start(g, planned, func(s *step, _ note) error { s.SetDeadline("d", time.Hour); return nil })
			saga.OnDeadline(g, "d", func(s *step) error { return saga.Send(s, command, note{s.ID, "remind"}) })
		}), topics...)
		a.apply(planned, "rome", "", func(e *outbox.Event) { e.BizID = "the start" })
		require.NoError(t, a.Advance(2*time.Hour))
		sent[i] = a.texts(commandIDs)
	}
	assert.Len(t, sent[0], 1)
	assert.Equal(t, sent[0], sent[1])
}

func TestEventsStayDistinctWhenThereAreTooManyToCount(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	made := map[string]bool{}
	makeFor := func(keys int) func(*step, note) error {
		return func(s *step, _ note) error {
			for key := range keys {
				e, err := command.Event(s.Context(), note{Trip: fmt.Sprint(key)})
				made[e.BizID] = assert.NoError(t, err)
			}
			return nil
		}
	}
	source := a.run(a.with(func(g *saga.Saga[trip]) {
		saga.Start(g, planned, makeFor(10))
		saga.On(g, booked, makeFor(2000))
	}))
	for i, kind := range []event.Kind[note]{planned, booked, booked, booked} {
		require.NoError(t, <-source.give(kind, "rome", fmt.Sprint(i)))
	}
	assert.Len(t, made, 6010)
	assert.Less(t, len(a.texts(`SELECT pending::text FROM {schema}.saga`)[0]), 1000)
}

func TestADeadlineFindsItsSagaWhateverTenantAHookGivesIt(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	var err error
	a.box, err = outbox.New(outbox.Config{Source: "agency", Schema: a.schema})
	require.NoError(t, err)
	a.box.OnEnqueue(func(_ context.Context, e *outbox.Event) error {
		if e.Topic == "saga.trip" {
			e.Tenant = "system"
		}
		return nil
	})
	a.Start(a.with(func(g *saga.Saga[trip]) {
		saga.Start(g, planned, func(s *step, _ note) error { s.SetDeadline("d", time.Hour); return nil })
		saga.OnDeadline(g, "d", func(s *step) error { return saga.Send(s, command, note{s.ID, "remind"}) })
	}), topics...)
	for _, tenant := range []string{"", "acme", "lost"} {
		a.apply(planned, "rome", "", ofTenant(tenant))
	}
	a.exec(`DELETE FROM {schema}.saga WHERE tenant = 'lost'`)
	require.NoError(t, a.Advance(2*time.Hour))
	assert.ElementsMatch(t, []string{"", "acme"}, a.texts(`SELECT {schema}.tenant_of(source) FROM {schema}.outbox WHERE topic = 'commands'`))
	assert.Contains(t, a.logs.String(), "its saga does not exist")
}
