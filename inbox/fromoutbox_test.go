package inbox_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const (
	enqueueSQL = `SELECT {schema}.enqueue('shop', $1, 'changed', '0', $2, $3)`
	events     = "{schema}.outbox WHERE topic <> ''"
	skipped    = "{schema}.inbox_skipped"
	rewinds    = "{schema}.outbox_rewind"
)

// enqueue commits an event of the topic orders and the key k for each word, which is its biz ID.
func (w *world) enqueue(words string) {
	w.t.Helper()
	for word := range strings.FieldsSeq(words) {
		w.exec(enqueueSQL, "orders", "k", word)
	}
}

// begin is enqueue in a transaction that stays open.
func (w *world) begin(word string) pgx.Tx {
	w.t.Helper()
	tx, err := w.db.Begin(context.Background())
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	_, err = tx.Exec(context.Background(), w.schema.SQL(enqueueSQL), "orders", "k", word)
	require.NoError(w.t, err)
	return tx
}

// reading says how a consumer reads. Its zero value reads the topic orders of the consumer's own schema.
type reading struct {
	inbox.OutboxConfig
	consumer string
	from     *world
	topics   []string
	after    hook
}

func (w *world) read(r reading) *consumer {
	w.t.Helper()
	c := w.build(inbox.Config{Consumer: r.consumer})
	handle(c.Inbox, w.mode, w.schema, changed, r.after)
	pool := c.pool
	if r.from != nil {
		pool, r.Schema = testenv.Connect(w.t, r.from.url), string(r.from.schema)
	}
	if r.topics == nil {
		r.topics = []string{"orders"}
	}
	return c.run(inbox.FromOutboxWith(pool, r.OutboxConfig, r.topics...))
}

// awaitWords waits for as many effects of the key k as there are words, and compares them.
func (w *world) awaitWords(words string) {
	w.t.Helper()
	want := strings.Fields(words)
	testenv.Eventually(w.t, words, func() bool {
		var n int
		err := w.db.QueryRow(context.Background(), w.schema.SQL(`SELECT count(*) FROM {schema}.effects WHERE key = 'k'`)).Scan(&n)
		return err == nil && n >= len(want)
	})
	require.Equal(w.t, want, w.applied("k"))
}

// awaitRead waits until a consumer has reported that it has finished the whole outbox.
func (w *world) awaitRead(consumer string) {
	w.t.Helper()
	w.awaitCount(fmt.Sprintf(`{schema}.outbox_reader WHERE consumer = '%s' AND position = (SELECT max(position) FROM {schema}.outbox)`, consumer), 1)
}

// quietWorld has a server of its own, where no other test's transaction keeps a gap open.
func quietWorld(t *testing.T) *world {
	t.Helper()
	return newWorldAt(t, single, testenv.OwnPostgres(t).URL())
}

func TestCompleteFromOutboxPastOpenAndRolledBackTransactions(t *testing.T) {
	t.Parallel()
	w := quietWorld(t)
	c := w.read(reading{})
	c.awaitReady()
	require.NoError(t, w.begin("never").Rollback(t.Context()))
	slow := w.begin("slow")
	w.enqueue("a")
	w.exec(enqueueSQL, "others", "k", "other")
	require.NoError(t, w.begin("never").Rollback(t.Context()))
	w.enqueue("b")
	w.awaitWords("a b")

	require.NoError(t, c.stop())
	require.NoError(t, slow.Commit(t.Context()))
	w.enqueue("c")
	w.read(reading{})
	w.awaitWords("a b slow c")
	w.awaitRead("stock")
	require.Zero(t, w.count(skipped)+w.count(rewinds)+w.count("{schema}.inbox_gap"))
}

func TestAcknowledgedLastFromOutboxWhileOtherKeysPassASlowOne(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, single), newGate("stuck")
	w.exec(enqueueSQL, "orders", "slow", "stuck")
	w.read(reading{after: g.hook})
	await(t, g.entered)
	w.enqueue("a b")
	w.awaitWords("a b")
	renewed := column[time.Time](w, `SELECT lease_until FROM {schema}.inbox_cursor`)[0]
	testenv.Eventually(t, "a checkpoint", func() bool { return column[bool](w, `SELECT lease_until > $1 FROM {schema}.inbox_cursor`, renewed)[0] })
	require.Equal(t, []int{0, 0}, column[int](w, `SELECT mark FROM {schema}.inbox_cursor UNION ALL SELECT mark FROM {schema}.outbox_reader`))
	g.verdict <- nil
	w.awaitRead("stock")
}

func TestFromOutboxReadsNoFurtherThanItsWindow(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload)
		SELECT n, 'shop', 'orders', 'changed', 'k', n, repeat('0', 1 << 20)::bytea FROM generate_series(1, 40) AS n`)
	var delivered atomic.Int64
	c := w.build(inbox.Config{})
	handle(c.Inbox, w.mode, w.schema, changed, nil)
	c.run(withheld{inbox.FromOutbox(c.pool, "orders"), &delivered})
	testenv.Eventually(t, "a full window", func() bool { return delivered.Load() >= 16 })
	renewed := column[time.Time](w, `SELECT lease_until FROM {schema}.inbox_cursor`)[0]
	testenv.Eventually(t, "a checkpoint", func() bool { return column[bool](w, `SELECT lease_until > $1 FROM {schema}.inbox_cursor`, renewed)[0] })
	require.LessOrEqual(t, delivered.Load(), int64(20))
}

// withheld counts a source's records, and answers for none until their delivery ends.
type withheld struct {
	inbox.Source
	delivered *atomic.Int64
}

func (s withheld) Consume(ctx context.Context, name string, _ func(context.Context, []inbox.Record)) error {
	return s.Source.Consume(ctx, name, func(ctx context.Context, records []inbox.Record) {
		s.delivered.Add(int64(len(records)))
		for _, r := range records {
			context.AfterFunc(ctx, func() { r.Done(ctx.Err()) })
		}
	})
}

func TestFromOutboxHasOneInstanceReadAndAnotherStandBy(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.url = testenv.PgBouncer(t, w.url)
	w.tune = func(c *pgxpool.Config) {
		c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 1, pgx.QueryExecModeSimpleProtocol
	}
	// A lease that ran out during a stall would be warned of.
	long := reading{OutboxConfig: inbox.OutboxConfig{Lease: testenv.Patience / 2}}
	first := w.read(long)
	first.awaitReady()
	w.tune = func(c *pgxpool.Config) { c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 2, pgx.QueryExecModeExec }
	second := w.read(long)
	second.awaitReady()
	require.NoError(t, w.begin("never").Rollback(t.Context()))
	w.enqueue("a")
	w.awaitWords("a")
	require.Contains(t, second.logs.String(), "standing by")

	require.NoError(t, first.stop())
	w.exec(`SELECT {schema}.schedule('shop', 'orders', 'changed', '0', 'k', 'b', delay => '1 ms')`)
	w.awaitWords("a b")
	w.exec(`SELECT {schema}.recur('shop', 'orders', 'changed', 'tick', cron => '@yearly', payload => '0', key => 'k')`)
	w.exec(`UPDATE {schema}.outbox_recurring SET done_until = now() - interval '1 year', next_at = now()`)
	w.awaitWords("a b tick")
	require.NotContains(t, first.logs.String()+second.logs.String(), "level=WARN")
}

func TestFromOutboxKeepsACursorInEachOutbox(t *testing.T) {
	t.Parallel()
	w, east, west := newWorld(t, single), newWorld(t, single), newWorldAt(t, single, testenv.Database(t))
	east.enqueue("a b")
	w.read(reading{from: east})
	w.awaitWords("a b")
	east.awaitRead("stock")
	west.enqueue("c")
	w.read(reading{from: west})
	w.awaitWords("a b c")
	require.Zero(t, west.count(rewinds))
}

func TestCompleteFromOutboxWhenATopicIsAdded(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	run := func(want string, topics ...string) {
		c := w.read(reading{topics: topics})
		w.awaitWords(want)
		w.awaitRead("stock")
		require.NoError(t, c.stop())
		// Without its claim, an event that came again would show.
		w.exec(`DELETE FROM {schema}.inbox`)
	}
	w.exec(enqueueSQL, "refunds", "k", "r1")
	w.enqueue("a")
	run("a", "orders")
	run("a r1", "orders", "refunds")
	w.exec(enqueueSQL, "refunds", "k", "r2")
	w.enqueue("b")
	run("a r1 b", "orders") // an old instance, in a rolling update
	run("a r1 b r2", "refunds", "orders")
	require.Zero(t, w.count(skipped))
}

func TestFromOutboxCleansUpBehindTheSlowestReader(t *testing.T) {
	t.Parallel()
	w := quietWorld(t)
	brief := inbox.OutboxConfig{Retention: time.Second, Archive: true}
	slow := w.read(reading{consumer: "slow", topics: []string{"others"}, OutboxConfig: brief})
	w.enqueue("a b")
	w.awaitRead("slow")
	require.NoError(t, slow.stop())
	w.enqueue("c d")
	w.exec(`UPDATE {schema}.outbox SET created_at = created_at - interval '1 hour'`)
	w.read(reading{OutboxConfig: brief})
	w.awaitWords("a b c d")
	w.awaitCount("{schema}.outbox_archive", 2)
	require.Equal(t, []string{"c", "d"}, column[string](w, `SELECT biz_id FROM `+events+` ORDER BY position`))

	// A rollback just behind what has expired is no loss.
	w.read(reading{consumer: "slow", topics: []string{"others"}, OutboxConfig: brief})
	w.awaitCount(events, 0)
	require.NoError(t, w.begin("never").Rollback(t.Context()))
	w.enqueue("e")
	w.awaitRead("slow")
	late := w.read(reading{consumer: "late", topics: []string{"others"}})
	w.awaitRead("late")
	require.Contains(t, late.logs.String(), "any earlier ones are gone")
	require.Zero(t, w.count(skipped))
}

// A relay of the first release deletes from the old end, and spares only the row at its mark.
func TestLoudFromOutboxWhenOvertaken(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	for name, read := range map[string]string{"after some events": "a b", "before its first event": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorldAt(t, single, server.URL())
			c := w.read(reading{})
			c.awaitReady()
			w.enqueue(read)
			w.awaitWords(read)
			require.NoError(t, c.stop())
			w.enqueue("lost gone kept")
			w.exec(`INSERT INTO {schema}.outbox_published SELECT max(position), now() - interval '1 hour', false FROM {schema}.outbox`)
			w.exec(`DELETE FROM {schema}.outbox WHERE biz_id <> 'kept'`)

			c = w.read(reading{})
			w.awaitWords(read + " kept")
			w.awaitRead("stock")
			require.Equal(t, []int{len(strings.Fields(read)) + 1}, column[int](w, `SELECT first_offset FROM `+skipped))
			require.Contains(t, c.logs.String(), "before this consumer had read them")
			require.Zero(t, w.count(rewinds))
		})
	}
}

func TestLoudFromOutboxWhenADroppedReaderReturns(t *testing.T) {
	t.Parallel()
	w := quietWorld(t)
	brief := inbox.OutboxConfig{Retention: time.Second}
	c := w.read(reading{OutboxConfig: brief})
	w.enqueue("a")
	w.awaitRead("stock")
	require.NoError(t, c.stop())
	w.exec(`DELETE FROM {schema}.outbox_reader`)
	w.exec(`UPDATE {schema}.outbox_cursor SET mark = 1`) // where a relay was dropped
	w.enqueue("lost gone")
	w.read(reading{consumer: "other", topics: []string{"others"}, OutboxConfig: brief})
	w.awaitCount(events, 0)

	w.read(reading{}).awaitReady()
	w.enqueue("b")
	w.awaitWords("a b")
	w.awaitRead("stock")
	require.Equal(t, []int{2}, column[int](w, `SELECT first_offset FROM `+skipped))
	require.Zero(t, w.count(rewinds))
}

func TestFromOutboxNamesAMistake(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	for want, source := range map[string]inbox.Source{
		"pool is nil":            inbox.FromOutbox(nil, "orders"),
		"no topic":               inbox.FromOutbox(w.db),
		"is not a topic name":    inbox.FromOutbox(w.db, "it's"),
		"OutboxConfig.Lease":     inbox.FromOutboxWith(w.db, inbox.OutboxConfig{Lease: 6}, "orders"),
		"OutboxConfig.Retention": inbox.FromOutboxWith(w.db, inbox.OutboxConfig{Retention: 7}, "orders"),
		"OutboxConfig.Schema":    inbox.FromOutboxWith(w.db, inbox.OutboxConfig{Schema: "a b"}, "orders"),
		"not migrated":           inbox.FromOutboxWith(w.db, inbox.OutboxConfig{Schema: testenv.Name()}, "orders"),
	} {
		c := w.build(inbox.Config{})
		handle(c.Inbox, w.mode, w.schema, changed, nil)
		require.ErrorContains(t, c.Run(t.Context(), source), want)
	}
}

func TestFromOutboxParksARowThatWasWrittenWrongly(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, headers, payload) VALUES ('x', 'shop', 'orders', 'changed', 'x', 'x', '[1]', '0')`)
	w.enqueue("a")
	w.read(reading{})
	w.awaitWords("a")
	w.awaitCount(parkedRows, 1)
}
