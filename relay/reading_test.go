package relay_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

func TestEventTravelsAsACloudEvent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.commitEvents(outbox.Event{
		Topic: "t", Type: "order.placed", BizID: "order-1", Payload: []byte{0, 0xff},
		ContentType: "application/x-protobuf", Headers: map[string]string{"tenant": "é"},
	})
	r.start()
	r.await("\x00\xff")

	m := r.out.all()[0]
	require.Equal(t, 1, r.count(fmt.Sprintf("{s}.outbox WHERE id = '%s' AND created_at = '%s'", m.UUID, m.Metadata["ce_time"])))
	require.Equal(t, message.Metadata{
		"ce_specversion": "1.0", "ce_id": m.UUID, "ce_source": "test", "ce_type": "order.placed", "ce_time": m.Metadata["ce_time"],
		"ce_bizid": "order-1", "ce_partitionkey": "order-1", "content-type": "application/x-protobuf", "tenant": "é",
	}, m.Metadata)
}

func TestContainedOpenTransactionHoldsNobodyAndIsNotLost(t *testing.T) {
	t.Parallel()
	r := newQuietRig(t)
	first := r.startWith(r.pool, r.out, relay.Config{Lease: time.Second})
	slow := r.begin()
	r.enqueue(slow, "a1")
	r.commit("b1")
	r.await("b1")
	// Many renewals are many leases, polls and proofs.
	r.awaitCount(1, "{s}.outbox_cursor WHERE revision > 12")
	first.stop()

	r.start()
	r.commit("b2")
	r.await("b1", "b2")
	require.NoError(t, slow.Commit(t.Context()))
	r.await("a1", "b1", "b2")
	r.awaitCount(0, "{s}.outbox_gap")
	require.Len(t, r.out.all(), 3, "a clean stop makes no duplicates")
	require.Equal(t, 1, r.count("{s}.outbox_published WHERE late AND position = 1"))
}

func TestAtomicRollbacksPublishNothingAndTheirGapsAreDropped(t *testing.T) {
	t.Parallel()
	r := newQuietRig(t)
	r.start()
	idle := r.begin()
	_, err := idle.Exec(t.Context(), "SELECT pg_current_xact_id()")
	require.NoError(t, err)

	whole := r.begin()
	r.enqueue(whole, "a1")
	require.NoError(t, whole.Rollback(t.Context()))
	partly := r.begin()
	r.enqueue(partly, "b1")
	savepoint, err := partly.Begin(t.Context())
	require.NoError(t, err)
	r.enqueue(savepoint, "b2")
	require.NoError(t, savepoint.Rollback(t.Context()))
	r.enqueue(partly, "b3")
	require.NoError(t, partly.Commit(t.Context()))

	r.await("b1", "b3")
	r.awaitCount(2, "{s}.outbox_gap")
	require.NoError(t, idle.Rollback(t.Context()))
	r.awaitCount(0, "{s}.outbox_gap")
	r.await("b1", "b3")
}

// The proof that drops a gap rests on this order.
func TestWriterTakesItsTransactionIDBeforeItsPosition(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	// The trigger runs after the default and before the row is written, which takes an id too.
	r.exec(`CREATE FUNCTION {s}.note() RETURNS trigger LANGUAGE plpgsql AS $$
			BEGIN NEW.occurrence := coalesce(pg_current_xact_id_if_assigned()::text, 'none'); RETURN NEW; END $$;
		CREATE TRIGGER note BEFORE INSERT ON {s}.outbox FOR EACH ROW EXECUTE FUNCTION {s}.note()`)
	for _, name := range series("a", 1, 5) { // Now and then nextval takes an id itself.
		r.commit(name)
	}
	require.Equal(t, 5, r.count("{s}.outbox WHERE occurrence ~ '^[0-9]+$'"))
}

func TestContainedWriterInAnotherDatabaseDelaysNothing(t *testing.T) {
	t.Parallel()
	other := newRigOn(t, testenv.Database(t))
	other.enqueue(other.begin(), "x1")

	r := newRig(t)
	r.start()
	r.commit("a1")
	r.await("a1")
}

func TestOrderedByTheRowLockNotByTransactionID(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.exec("CREATE TABLE {s}.account AS SELECT 0 AS version")
	bump := func(tx pgx.Tx) {
		var version int
		require.NoError(t, tx.QueryRow(t.Context(), r.sql("UPDATE {s}.account SET version = version + 1 RETURNING version")).Scan(&version))
		r.enqueue(tx, "k"+strconv.Itoa(version))
		require.NoError(t, tx.Commit(t.Context()))
	}
	older := r.begin()
	r.enqueue(older, "a1")
	bump(r.begin())
	bump(older)
	r.start()
	r.await("a1", "k1", "k2")
}

func TestOrderedWhenAnOldTransactionFillsAQuietGap(t *testing.T) {
	t.Parallel()
	r := newQuietRig(t)
	r.start()
	old := r.begin()
	r.enqueue(old, "k1")
	others := series("x", 5, 200)
	for _, name := range others {
		r.exec("SELECT nextval('{s}.outbox_position')")
		r.commit(name)
	}
	r.awaitCount(200, "{s}.outbox_gap")
	revision := r.count("generate_series(1, (SELECT revision FROM {s}.outbox_cursor))")
	r.awaitCount(1, fmt.Sprintf("{s}.outbox_cursor WHERE revision > %d", revision))

	require.NoError(t, old.Commit(t.Context()))
	r.commit("k2")
	r.await(append(others, "k1", "k2")...)
}

func TestCompleteAndOrderedUnderConcurrentWriters(t *testing.T) {
	t.Parallel()
	const writers, each, keys = 8, 150, 5
	r := newRig(t)
	r.exec("CREATE TABLE {s}.account AS SELECT id, 0 AS version FROM generate_series(0, 4) AS id")
	r.start()
	var all errgroup.Group
	for w := range writers {
		all.Go(func() error {
			for i := range each {
				if err := bumpAccount(r, (w+i)%keys, i%7 == 0); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, all.Wait())

	rows, _ := r.pool.Query(t.Context(), r.sql("SELECT id || '-' || v FROM {s}.account, generate_series(1, version) AS v ORDER BY v"))
	want, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	r.await(want...)
}

func bumpAccount(r *rig, id int, rollBack bool) error {
	tx, err := r.pool.Begin(r.Context())
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(r.Context()) }()
	var name string
	err = tx.QueryRow(r.Context(), r.sql("UPDATE {s}.account SET version = version + 1 WHERE id = $1 RETURNING id || '-' || version"), id).Scan(&name)
	if err != nil {
		return err
	}
	if _, err := r.box.Enqueue(r.Context(), tx, named("t", name)); err != nil || rollBack {
		return err
	}
	return tx.Commit(r.Context())
}

// counter is a batch publisher that only counts.
type counter struct {
	recorder
	events, largest atomic.Int64
}

func (c *counter) PublishBatch(_ context.Context, _ string, messages []*message.Message) []error {
	var bytes int64
	for _, m := range messages {
		bytes += int64(len(m.Payload))
	}
	c.largest.Store(max(c.largest.Load(), bytes))
	c.events.Add(int64(len(messages)))
	return make([]error, len(messages))
}

// The cost is counted in rows that the server touched, so the test needs no clock.
func TestPollCostStaysLevelUnderAHeldSnapshot(t *testing.T) {
	t.Parallel()
	const events = 1_000_000
	r := newQuietRig(t)
	r.exec("ALTER TABLE {s}.outbox SET (autovacuum_enabled = off)")
	r.exec("VACUUM ANALYZE {s}.outbox")
	held := r.begin()
	_, err := held.Exec(t.Context(), "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
	require.NoError(t, err)

	pool, out := testenv.Connect(t, r.pool.Config().ConnString()+"&plan_cache_mode=force_generic_plan"), &counter{}
	began := time.Now()
	rl := r.startWith(pool, out, relay.Config{})
	r.awaitCount(1, "{s}.outbox_cursor WHERE revision > 0") // Its plans are made on the empty table.
	for range 10 {
		r.exec(`INSERT INTO {s}.outbox (position, id, source, topic, type, key, biz_id, payload)
			SELECT p, p, 's', 't', 'x', 'k', '', '' FROM (SELECT nextval('{s}.outbox_position') AS p FROM generate_series(1, $1)) AS n
			WHERE p % 50 <> 1`, events/10)
		want := int64(r.count("generate_series(1, (SELECT last_value FROM {s}.outbox_position)) AS p WHERE p % 50 = 1")) * 49
		testenv.Eventually(t, "the events", func() bool { return out.events.Load() == want })
	}
	r.awaitCount(events/50, "{s}.outbox_gap")
	revision := r.count("generate_series(1, (SELECT revision FROM {s}.outbox_cursor))")
	r.awaitCount(1, fmt.Sprintf("{s}.outbox_cursor WHERE revision > %d", revision+2)) // Dozens of idle polls.
	rl.stop()
	pool.Close()
	// On a slow machine, the cleanup's audit has run each minute. It reads all
	// that autovacuum has not summarized, which here is the whole table.
	audits := int(time.Since(began) / time.Minute)

	const table = "pg_stat_user_tables WHERE relid = '{s}.outbox'::regclass AND "
	r.awaitCount(1, table+fmt.Sprintf("idx_tup_fetch >= %d", events/50*49))
	var read int
	require.NoError(t, r.pool.QueryRow(t.Context(), r.sql("SELECT seq_tup_read + idx_tup_fetch FROM "+table+"true")).Scan(&read))
	require.Less(t, read, (2+audits)*events, "rows were read again and again")
	require.Equal(t, 1, r.count(table+fmt.Sprintf("idx_scan < %d", 10*events/50)), "gaps were read again and again")
}

func TestBatchesAreBoundedByBytes(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.commitEvents(slices.Repeat([]outbox.Event{{Topic: "t", Type: "x", Payload: make([]byte, 500_000)}}, 40)...)
	out := &counter{}
	r.startWith(r.pool, out, relay.Config{})
	testenv.Eventually(t, "the events", func() bool { return out.events.Load() == 40 })
	require.Less(t, out.largest.Load(), int64(5<<20))
}

func TestOrderedWhereLargeEventsLieAmongSmallOnes(t *testing.T) {
	t.Parallel()
	padding := strings.Repeat("x", 100_000)
	for name, enlarge := range map[string]func(*outbox.Event){
		"a payload":                func(e *outbox.Event) { e.Payload = append([]byte(padding), e.Payload...) },
		"headers that shrink well": func(e *outbox.Event) { e.Headers = map[string]string{"padding": padding} },
	} {
		for _, large := range []int{0, 2} {
			t.Run(fmt.Sprint(name, " at ", large), func(t *testing.T) {
				t.Parallel()
				r := newRig(t)
				events := []outbox.Event{named("t", "a1"), named("t", "a2"), named("t", "a3"), named("t", "a4")}
				enlarge(&events[large])
				events[1].Payload = []byte{}
				r.commitEvents(events...)
				r.start()
				r.awaitStored()
				require.Len(t, r.out.all(), len(events))
				for i, m := range r.out.all() {
					require.Equal(t, []any{string(events[i].Payload), events[i].Headers["padding"]}, []any{string(m.Payload), m.Metadata["padding"]})
				}
			})
		}
	}
}

func TestSchemasAreSeparateWhateverTheSearchPath(t *testing.T) {
	t.Parallel()
	url := testenv.DatabaseURL(t) + "&search_path=unrelated"
	a, b := newRigOn(t, url), newRigOn(t, url)
	a.commit("a1")
	b.exec("SELECT {s}.enqueue(source => 's', topic => 't', type => 'x', payload => 'b1')")
	ra, rb := a.start(), b.start()
	a.await("a1")
	b.await("b1")
	testenv.Eventually(t, "both leases", func() bool { return ra.Active() && rb.Active() })
}
