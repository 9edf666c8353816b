package saga_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
)

func TestStateFromOtherCodeIsUpgradedOrWaitsButIsNeverMisread(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	a.Start(a.with(defineTrip, saga.Options[trip]{Version: 2, Upgrade: func(version int, stored []byte) (trip, error) {
		var old struct{ Last string }
		err := json.Unmarshal(stored, &old)
		return trip{[]string{fmt.Sprint(old.Last, " from ", version)}}, err
	}}), topics...)
	a.exec(`INSERT INTO {schema}.saga (name, tenant, consumer, status, id, version, state) SELECT 'trip', '', 'agency', 'running', * FROM (VALUES
		('older', 1, '{"Last": "plan"}'::json), ('newer', 3, '{"Seen": []}'), ('reshaped', 2, '{"Last": "plan"}')) AS stored`)
	for _, id := range []string{"older", "newer", "reshaped"} {
		a.enqueue(booked, id, "hotel")
	}
	err := a.Settle()
	require.ErrorContains(t, err, `is waiting for a retry: saga trip "newer": its state is of version 3`)
	require.ErrorContains(t, err, `is waiting for a retry: saga trip "reshaped": its state does not fit`)
	assert.Equal(t, []string{"plan from 1", "hotel"}, a.seen("older"))
	assert.Equal(t, 2, a.saga("older").Version)
	assert.JSONEq(t, `{"Last": "plan"}`, string(a.saga("reshaped").State))
}

func TestHistoryKeepsItsFirstEntryAndItsNewest(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	source := a.run(a.with(defineTrip))
	give := func(from, to int) {
		for i := from; i < to; i++ {
			require.NoError(t, <-source.give(booked, "rome", fmt.Sprint("-", i)))
		}
	}
	give(0, 30) // The start then adds 31 entries at once.
	require.NoError(t, <-source.give(planned, "rome", ""))
	give(30, 35)
	g := a.saga("rome")
	require.Len(t, g.History, 50)
	assert.Equal(t, 16, g.HistoryOmitted)
	assert.Equal(t, []string{"rome-0", "rome-17", "rome-34"}, []string{g.History[0].BizID, g.History[1].BizID, g.History[49].BizID})
}

func TestRetentionLeavesAMarkThatParksLateEvents(t *testing.T) {
	t.Parallel()
	a := running(t)
	ages := map[string]int{"recent": 29, "old": 31, "forgotten": 91, "running": 0}
	for id := range ages {
		if a.enqueue(planned, id, ""); id != "running" {
			a.enqueue(abandoned, id, "")
		}
	}
	require.NoError(t, a.Settle())
	a.exec(`UPDATE {schema}.saga SET started_at = now() - interval '1 year', stepped_at = now() - interval '1 year', status = CASE id WHEN 'forgotten' THEN 'expired' ELSE status END`)
	for id, days := range ages {
		a.exec(fmt.Sprintf(`UPDATE {schema}.saga SET ended_at = ended_at - interval '%d days' WHERE id = '%s'`, days, id))
	}
	a.run(a.with(defineTrip)) // An inbox cleans up as it starts.
	const kept = `SELECT concat_ws(' ', id, status, state IS NOT NULL, cardinality(history) > 0) FROM {schema}.saga ORDER BY id`
	testenv.Eventually(t, "the oldest to be removed", func() bool { return len(a.texts(kept)) == 3 })
	assert.Equal(t, []string{"old expired f f", "recent failed t t", "running running t t"}, a.texts(kept))

	a.enqueue(planned, "old", "again")
	require.ErrorContains(t, a.Settle(), `is parked: saga trip "old": it has ended and is expired`)
}

func TestStuckSagasAreCountedListedAndInTheVerdict(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	in := a.with(defineTrip, saga.Options[trip]{StuckAfter: 10 * time.Minute})
	saga.Start(saga.New(in, a.box, "unhurried", saga.Options[trip]{StuckAfter: -1}), abandoned, func(*step, note) error { return nil })
	a.Start(in, topics...)
	for _, id := range []string{"rome", "oslo", "bonn"} {
		a.enqueue(planned, id, "")
	}
	a.enqueue(booked, "never planned", "")
	a.apply(abandoned, "bonn", "")
	a.exec(`UPDATE {schema}.saga SET stepped_at = stepped_at - interval '11 minutes', stuck_at = stuck_at - interval '11 minutes'`)
	a.apply(booked, "oslo", "")          // A step is progress,
	a.apply(planned, "rome", "")         // but a second start is not,
	a.apply(booked, "never planned", "") // nor another early event.

	counts, err := a.admin.CountSagas(t.Context())
	require.NoError(t, err)
	var lines []string
	for _, c := range counts {
		lines = append(lines, fmt.Sprintf("%s %s %q %d %d", c.Name, c.Status, c.Step, c.Count, c.Stuck))
	}
	assert.Equal(t, []string{
		`trip running "after booked" 1 0`, `trip running "payment" 1 1`, `trip unstarted "start" 1 1`, `trip failed "" 1 0`, `unhurried running "after abandoned" 1 0`,
	}, lines)

	for sel, want := range map[admin.SagaSelector][]string{
		{Stuck: true}: {"rome", "never planned"}, {IdleFor: 5 * time.Minute}: {"rome", "never planned", "bonn"}, {IdleFor: time.Hour}: nil,
		{Status: "failed"}: {"bonn"}, {Name: "trip", Step: "payment"}: {"rome"}, {Tenant: "acme"}: nil,
	} {
		found, err := a.admin.Sagas(t.Context(), sel, 10)
		require.NoError(t, err)
		var ids []string
		for _, g := range found {
			ids = append(ids, g.ID)
		}
		assert.ElementsMatch(t, want, ids, "%+v", sel)
	}

	status, err := a.admin.Status(t.Context())
	require.NoError(t, err)
	last := status.Verdict.Problems[len(status.Verdict.Problems)-1]
	assert.Equal(t, `saga trip has 2 stuck, most at step "payment"`, last.Summary)
	assert.Equal(t, "relay sagas list --name trip --stuck --schema "+a.schema, last.Command)
}

func TestEraseReachesStateHistoryAndKeptEvents(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	in := a.inbox(inbox.Config{})
	g := saga.New[trip](in, a.box, "trip")
	defineTrip(g)
	// These sagas have the event's key in their history, but not as their ID.
	saga.FindBy(g, booked, func(n note) (string, bool) { return n.Text[len("secret "):], true })
	a.Start(in, topics...)
	a.enqueue(planned, "ann", "secret")
	a.enqueue(planned, "ann", "of another tenant", ofTenant("acme"))
	a.enqueue(planned, "rome", "")
	a.enqueue(booked, "ann", "secret rome")
	a.enqueue(booked, "ann", "secret unstarted")
	a.enqueue(planned, "bob", "")
	require.NoError(t, a.Settle())
	a.apply(paid, "ann", "")
	a.exec(`DELETE FROM {schema}.outbox`)

	request := admin.EraseOptions{Key: "ann", By: "test", Reason: "asked"}
	report, err := a.admin.Erase(t.Context(), request)
	require.ErrorContains(t, err, "2 sagas not ended")
	assert.EqualValues(t, 3, report.Sagas)
	assert.Equal(t, "completed", a.texts(`SELECT status FROM {schema}.saga WHERE id = 'ann' AND tenant = ''`)[0])

	request.Discard = true
	report, err = a.admin.Erase(t.Context(), request)
	require.NoError(t, err)
	assert.Equal(t, []int64{3, 2}, []int64{report.Sagas, report.OpenSagas})
	assert.Equal(t, []string{"acme ann", " bob"},
		a.texts(`SELECT tenant || ' ' || id FROM {schema}.saga WHERE state IS NOT NULL OR pending IS NOT NULL OR cardinality(history) > 0 ORDER BY id`))

	// The erased saga's deadline does nothing, and its reply is parked.
	require.NoError(t, a.Advance(2*time.Hour))
	a.enqueue(paid, "rome", "")
	require.ErrorContains(t, a.Settle(), "it has ended and is erased")
}

func TestEraseFindsKeptEventsAndNamesTheHistoriesThatItCannotSearch(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	a.Start(a.with(func(g *saga.Saga[trip]) {
		saga.Start(g, planned, func(s *step, n note) error {
			saga.Compensate(s, command, note{Trip: n.Text})
			return nil
		})
		saga.On(g, paid, func(s *step, _ note) error { return s.Finish() })
		saga.FindBy(g, booked, func(n note) (string, bool) { return n.Text, true })
	}), topics...)
	a.enqueue(planned, "compensates", "ann")
	a.enqueue(planned, "of another tenant", "ann", ofTenant("acme"))
	a.enqueue(booked, "ann", "early by key")
	a.enqueue(booked, "bob", "early by biz ID", func(e *outbox.Event) { e.BizID = "booking-7" })
	a.enqueue(planned, "long", "bob")
	a.apply(planned, "long and ended", "bob")
	a.apply(paid, "long and ended", "")
	a.exec(`UPDATE {schema}.saga SET history = '{}' WHERE id LIKE 'early%' OR id LIKE 'long%'`) // as if dropped

	for _, c := range []struct {
		request           admin.EraseOptions
		sagas, unsearched int
	}{
		{admin.EraseOptions{BizID: "booking-7"}, 1, 3}, {admin.EraseOptions{Key: "ann", DryRun: true}, 2, 2}, {admin.EraseOptions{Key: "ann"}, 2, 2},
	} {
		c.request.By, c.request.Reason, c.request.Discard = "test", "asked", true
		report, err := a.admin.Erase(t.Context(), c.request)
		require.NoError(t, err)
		assert.EqualValues(t, c.sagas, report.OpenSagas)
		named := strings.Join(report.OutOfReach, "\n")
		assert.Equal(t, c.unsearched, strings.Count(named, "dropped entries"))
		assert.Contains(t, named, `saga trip "long and ended"`)
	}
	assert.Equal(t, []string{"long", "long and ended", "of another tenant"}, a.texts(`SELECT id FROM {schema}.saga WHERE status <> 'erased' ORDER BY id`))
}

func TestEraseTakesWhatAStepSendsMeanwhile(t *testing.T) {
	t.Parallel()
	a := newAgency(t)
	stepping, goOn := make(chan uint32, 1), make(chan struct{})
	source := a.run(a.with(func(g *saga.Saga[trip]) {
		saga.Start(g, planned, func(*step, note) error { return nil })
		saga.On(g, booked, func(s *step, _ note) error {
			var pid uint32
			assert.NoError(t, s.Tx().QueryRow(s.Context(), `SELECT pg_backend_pid()`).Scan(&pid))
			stepping <- pid
			select {
			case <-goOn:
			case <-t.Context().Done():
			}
			return saga.Send(s, command, note{s.ID, "secret"})
		})
	}))
	require.NoError(t, <-source.give(planned, "ann", ""))
	stepped, erased := source.give(booked, "ann", ""), make(chan error, 1)
	blocked := fmt.Sprintf(`SELECT pid::text FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))`, <-stepping)
	go func() {
		_, err := a.admin.Erase(t.Context(), admin.EraseOptions{Key: "ann", By: "test", Reason: "asked", Discard: true})
		erased <- err
	}()
	testenv.Eventually(t, "the erasure to wait for the step", func() bool { return len(a.texts(blocked)) > 0 })
	close(goOn)
	require.NoError(t, <-stepped)
	require.NoError(t, <-erased)
	assert.Empty(t, a.commands())
}
