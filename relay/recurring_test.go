package relay_test

import (
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

var yearly = outbox.Recurrence{Cron: "@yearly"}

func (r *rig) recur(bizID, payload string, when outbox.Recurrence) {
	r.Helper()
	require.NoError(r, pgx.BeginFunc(r.Context(), r.pool, func(tx pgx.Tx) error {
		return r.box.Recur(r.Context(), tx, outbox.Event{Topic: "t", Type: "tick", BizID: bizID, Payload: []byte(payload)}, when)
	}))
}

// missYears is an outage of so many years, or a database that has gone back as far.
func (r *rig) missYears(years int) {
	r.exec("UPDATE {s}.outbox_recurring SET done_until = now() - make_interval(years => $1), next_at = now() - make_interval(years => $1)", years)
}

func (r *rig) releaseTicks(limit int) (recurring int64) {
	recurring, err := outboxstore.New(r.pool, schema.Name(r.schema)).ReleaseTicks(r.Context(), time.Time{}, outboxstore.Limit{Events: limit, Bytes: 1 << 20})
	assert.NoError(r, err)
	return recurring
}

func TestCompleteMissedTicksGoOutPastAnInvalidAndALockedOne(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec("SELECT {s}.recur('s', 't', 'tick', 'invalid', cron => '0 0 30 2 *')")
	r.recur("locked", "c1", yearly)
	r.recur("all", "a1", yearly)
	r.recur("latest", "b1", outbox.Recurrence{Cron: "@yearly", SkipMissed: true})
	r.missYears(3)
	stopped, err := r.box.StopRecurring(t.Context(), r.begin(), outbox.Event{Type: "tick", BizID: "locked"})
	require.NoError(t, err)
	require.True(t, stopped)

	r.start()
	r.awaitCount(4, "{s}.outbox")
	r.awaitStored()
	got := map[string][]string{}
	for _, m := range r.out.all() {
		got[m.Metadata["ce_bizid"]] = append(got[m.Metadata["ce_bizid"]], m.Metadata["ce_occurrence"])
	}
	newYear := func(ago int) string {
		return time.Date(time.Now().UTC().Year()-ago, 1, 1, 0, 0, 0, 0, time.UTC).Format("at:2006-01-02T15:04:05.000000Z")
	}
	require.Equal(t, map[string][]string{"all": {newYear(2), newYear(1), newYear(0)}, "latest": {newYear(0)}}, got)
	require.Equal(t, 1, r.count("{s}.outbox_recurring WHERE problem LIKE '%matches no date%'"))
}

func TestOnceEachTickHoweverManyReleaseIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.recur("a", "", yearly)
	r.missYears(50)
	var instances sync.WaitGroup
	for range 4 {
		instances.Go(func() {
			for r.releaseTicks(1) > 0 || r.count("{s}.outbox_recurring WHERE next_at < now()") > 0 && !t.Failed() {
				continue
			}
		})
	}
	instances.Wait()
	require.Equal(t, 50, r.count("{s}.outbox"))
	require.Zero(t, r.count("(SELECT occurrence <= lag(occurrence) OVER (ORDER BY position) AS early FROM {s}.outbox) AS o WHERE early"))

	r.missYears(2)
	r.releaseTicks(10)
	require.Equal(t, 52, r.count("{s}.outbox"))
	require.Equal(t, 50, r.count("(SELECT DISTINCT source, type, biz_id, occurrence FROM {s}.outbox) AS o"), "after a rewind they are duplicates")
}

func TestDeclaringAgainResetsNothingAndAChangeLosesNoTick(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.recur("a", "old", yearly)
	r.missYears(2)
	r.exec("CREATE TABLE {s}.before AS SELECT xmin::text AS version FROM {s}.outbox_recurring")
	r.recur("a", "old", yearly)
	r.exec("SELECT {s}.recur(source, topic, type, biz_id, cron => cron, payload => payload) FROM {s}.outbox_recurring")
	require.Equal(t, 1, r.count("{s}.outbox_recurring AS r JOIN {s}.before ON r.xmin::text = version"))

	r.recur("a", "new", yearly)
	r.releaseTicks(10)
	require.Equal(t, 2, r.count("{s}.outbox WHERE payload = 'new'"))

	r.recur("a", "new", outbox.Recurrence{Every: time.Minute})
	r.releaseTicks(1000)
	require.LessOrEqual(t, r.count("{s}.outbox"), 3, "a new schedule does not reach back to the old one's last tick")
}

func TestOneLongBacklogOfTicksHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.recur("busy", "", outbox.Recurrence{Every: time.Second})
	r.recur("calm", "", yearly)
	r.missYears(1)
	r.releaseTicks(10)
	require.Equal(t, 5, r.count("{s}.outbox WHERE biz_id = 'busy'"))
	require.Equal(t, 1, r.count("{s}.outbox WHERE biz_id = 'calm'"))
}

func TestSQLRefusesAnInvalidRecurringEvent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for arguments, want := range map[string]string{
		`'t', 'x', '', every => '1h'`:                          "biz_id is empty",
		`'t', 'x', 'a'`:                                        "either cron or every",
		`'t', 'x', 'a', cron => 'nightly'`:                     "cron is invalid",
		`'t', 'x', 'a', cron => '* * * * * *'`:                 "cron is invalid",
		`'t', 'x', 'a', cron => '@daily', time_zone => 'Mars'`: "not recognized",
		`'t', 'x', 'a', every => '1 month'`:                    "has months",
		`'t', 'x', 'a', every => '0'`:                          "out of range",
		`'t t', 'x', 'a', every => '1h'`:                       "topic is invalid",
	} {
		_, err := r.pool.Exec(t.Context(), r.sql("SELECT {s}.recur('s', "+arguments+")"))
		require.ErrorContains(t, err, want, arguments)
	}
	r.exec("SELECT {s}.recur({s}.for_tenant('acme', 's'), 't', 'x', 'a', cron => '*/5 9-17 * * MON-FRI', time_zone => 'America/New_York')")
	require.Equal(t, 1, r.count("{s}.outbox_recurring WHERE key = 'pgonce-tenant:acme/a'"))
	require.Zero(t, r.count("{s}.outbox_scheduled"))
}

func TestRecurRefusesAnInvalidDeclarationAndLeavesTheTransactionUsable(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	tx := r.begin()
	require.ErrorContains(t, r.box.Recur(t.Context(), tx, outbox.Event{Topic: "t", Type: "x"}, yearly), "Event.BizID is empty")
	require.ErrorContains(t, r.box.Recur(t.Context(), tx, outbox.Event{Topic: "t", Type: "x", BizID: "a", Delay: time.Hour}, yearly), "each tick has its own")
	require.ErrorContains(t, r.box.Recur(t.Context(), tx, outbox.Event{Type: "x", BizID: "a"}, yearly), "Event.Topic")
	event := outbox.Event{Topic: "t", Type: "x", BizID: "a", Payload: []byte{0, 0xff, '\\'}, Headers: map[string]string{"h": "ä"}}
	require.ErrorContains(t, r.box.Recur(t.Context(), tx, event, outbox.Recurrence{Cron: "61 * * * *"}), "is invalid")
	require.NoError(t, r.box.Recur(t.Context(), tx, event, outbox.Recurrence{Every: time.Second}))
	require.NoError(t, tx.Commit(t.Context()))

	r.start()
	require.Eventually(t, func() bool { return len(r.out.all()) > 0 }, testenv.Patience, 10*time.Millisecond)
	require.Equal(t, event.Payload, []byte(r.out.all()[0].Payload))
	require.Equal(t, "ä", r.out.all()[0].Metadata["h"])
}
