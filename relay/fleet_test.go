package relay_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

// tenants is outboxes in one database whose schemas match one pattern, and the
// publisher that they share. Payloads must differ between them.
type tenants struct {
	*testing.T
	url, prefix string
	pool        *pgxpool.Pool
	out         *recorder
	rigs        []*rig
}

func newTenants(t *testing.T, url string, n int) *tenants {
	t.Helper()
	ts := &tenants{T: t, url: url, prefix: testenv.Name() + "_", pool: testenv.Connect(t, url), out: &recorder{}}
	for range n {
		ts.add()
	}
	return ts
}

// schemaName returns the name of a schema that matches, which is dropped when the test ends.
func (ts *tenants) schemaName(suffix string) string {
	name := ts.prefix + suffix
	ts.Cleanup(func() { _, _ = ts.pool.Exec(context.Background(), "DROP SCHEMA IF EXISTS "+name+" CASCADE") })
	return name
}

func (ts *tenants) add() *rig {
	ts.Helper()
	name := ts.schemaName(fmt.Sprint(len(ts.rigs)))
	require.NoError(ts, migrations.Apply(ts.Context(), ts.pool, migrations.Config{Schema: name}))
	box, err := outbox.New(outbox.Config{Source: "test", Schema: name})
	require.NoError(ts, err)
	ts.rigs = append(ts.rigs, &rig{T: ts.T, pool: ts.pool, schema: name, box: box, out: ts.out})
	return ts.rigs[len(ts.rigs)-1]
}

type runningFleet struct {
	*relay.Fleet
	logs *testenv.Logs
	stop func()
}

// quick makes the rounds six times as frequent as they are by default.
var quick = relay.Config{Lease: time.Second}

func (ts *tenants) start(cfg relay.Config) runningFleet {
	ts.Helper()
	return startFleet(ts.T, map[string]*pgxpool.Pool{"db": testenv.Connect(ts.T, ts.url+"&pool_max_conns=4")}, ts.prefix+"*", ts.out, cfg)
}

func startFleet(t *testing.T, pools map[string]*pgxpool.Pool, pattern string, publisher message.Publisher, cfg relay.Config) runningFleet {
	t.Helper()
	var logs *testenv.Logs
	cfg.Logger, logs = testenv.Logger(t)
	fleet, err := relay.NewFleet(pools, []string{pattern}, publisher, cfg)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var done sync.WaitGroup
	done.Go(func() { assert.NoError(t, fleet.Run(ctx)) })
	stop := func() { cancel(); done.Wait() }
	t.Cleanup(stop)
	return runningFleet{fleet, logs, stop}
}

func (f runningFleet) awaitActive(t *testing.T, n int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%d active outboxes", n), func() bool { return f.Active() == n })
}

func (f runningFleet) awaitLog(t *testing.T, text string) {
	t.Helper()
	testenv.Eventually(t, "the log to say "+text, func() bool { return strings.Contains(f.logs.String(), text) })
}

func TestFleetServesEachSchemaThatMatches(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 0)
	fleet := ts.start(quick)
	fleet.awaitLog(t, "no schema matches "+ts.prefix+"*")
	testenv.Eventually(t, "readiness", func() bool { return fleet.Ready() == nil })

	a, b := ts.add(), ts.add()
	a.exec("CREATE SCHEMA " + ts.schemaName("other"))
	fleet.awaitLog(t, ts.prefix+"other holds no outbox")
	fleet.awaitActive(t, 2)

	// A late commit, a scheduled event and an operator's retry each need another cue.
	late := a.begin()
	a.enqueue(late, "late1")
	a.commit("a1", "a2")
	ts.out.failWith(func(_, name string) error {
		if name == "b1" {
			return relay.ErrRejected
		}
		return nil
	})
	b.commit("b1", "b2")
	b.awaitCount(2, "{s}.outbox_aside")
	b.awaitCount(1, "{s}.outbox_aside WHERE parked_at IS NOT NULL")
	scheduled := named("t", "scheduled1")
	scheduled.Delay = 300 * time.Millisecond
	a.commitEvents(scheduled)
	a.await("a1", "a2", "scheduled1")
	require.NoError(t, late.Commit(t.Context()))
	ts.out.failWith(nil)
	b.exec("UPDATE {s}.outbox_aside SET parked_at = NULL")
	a.await("a1", "a2", "scheduled1", "late1", "b1", "b2")

	b.exec("SELECT {s}.recur('test', 't', 'test', 'tick', every => '1 second')")
	b.awaitCount(1, "(SELECT FROM {s}.outbox WHERE biz_id = 'tick' LIMIT 1) AS tick")

	b.exec("DROP SCHEMA {s} CASCADE")
	fleet.awaitLog(t, "no longer serving this schema")
	require.NoError(t, migrations.Apply(t.Context(), ts.pool, migrations.Config{Schema: b.schema}))
	b.commit("b3")
	testenv.Eventually(t, "the new schema's event", func() bool { return slices.Contains(ts.out.firsts(), "b3") })
}

// statementCounter counts each statement that a pool sends, also within a batch.
// reads counts the reads of the first outbox's log, each of which is several statements.
type statementCounter struct {
	firstSchema       string
	own, looks, reads atomic.Int64
}

func (c *statementCounter) count(sql string) {
	if strings.Contains(sql, "outbox_look_at(") {
		c.looks.Add(1)
	} else if strings.Contains(sql, `"test_`) && !strings.Contains(sql, "outbox_await_position") {
		c.own.Add(1)
	}
	if strings.Contains(sql, "pg_snapshot_xip(") && strings.Contains(sql, c.firstSchema) {
		c.reads.Add(1)
	}
}

func (c *statementCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, d pgx.TraceQueryStartData) context.Context {
	c.count(d.SQL)
	return ctx
}

func (c *statementCounter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, d pgx.TraceBatchStartData) context.Context {
	for _, q := range d.Batch.QueuedQueries {
		c.count(q.SQL)
	}
	return ctx
}

func (*statementCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*statementCounter) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*statementCounter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

func (ts *tenants) startCounted(relayConfig relay.Config) (runningFleet, *statementCounter) {
	ts.Helper()
	counter := &statementCounter{firstSchema: ts.rigs[0].schema}
	cfg, err := pgxpool.ParseConfig(ts.url + "&pool_max_conns=4")
	require.NoError(ts, err)
	cfg.ConnConfig.Tracer = counter
	pool, err := pgxpool.NewWithConfig(ts.Context(), cfg)
	require.NoError(ts, err)
	ts.Cleanup(pool.Close)
	return startFleet(ts.T, map[string]*pgxpool.Pool{"db": pool}, ts.prefix+"*", ts.out, relayConfig), counter
}

func TestIdleOutboxesOfAFleetRunNoStatementsOfTheirOwn(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 2)
	// Neither a parked event nor a scheduled one is a reason to poll.
	ts.out.failWith(func(string, string) error { return relay.ErrRejected })
	ts.rigs[0].commit("a1")
	future := named("t", "b1")
	future.Delay = time.Hour
	ts.rigs[1].commitEvents(future)

	fleet, counter := ts.startCounted(quick)
	fleet.awaitActive(t, 2)
	ts.rigs[0].awaitCount(1, "{s}.outbox_aside")

	// Twelve rounds are two leases, so the looks must have renewed them.
	var own, quietFrom int64
	testenv.Eventually(t, "twelve rounds with nothing else", func() bool {
		if now := counter.own.Load(); now != own {
			own, quietFrom = now, counter.looks.Load()
		}
		return counter.looks.Load() >= quietFrom+12
	})
	for _, r := range ts.rigs {
		r.awaitCount(1, "{s}.outbox_cursor WHERE term = 1 AND lease_until > now()")
	}
}

func TestContainedWhenOutboxesOfAFleetBreak(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 4)
	// The broken ones come first, so the shared statements call their functions.
	first, second, third, sound := ts.rigs[0], ts.rigs[1], ts.rigs[2], ts.rigs[3]
	fleet := ts.start(relay.Config{Lease: 2 * time.Second})
	fleet.awaitActive(t, 4)
	var sent []string
	flows := func(r *rig) {
		t.Helper()
		sent = append(sent, fmt.Sprintf("%s-%d", r.schema, len(sent)))
		r.commit(sent[len(sent)-1])
		r.await(sent...)
	}

	locks := sound.begin()
	for _, statement := range []string{
		first.sql("ALTER SEQUENCE {s}.outbox_position CACHE 1"), first.sql("LOCK {s}.outbox"),
		second.sql("LOCK {s}.outbox_cursor"), third.sql("DROP SCHEMA {s} CASCADE"),
	} {
		_, err := locks.Exec(t.Context(), statement)
		require.NoError(t, err)
	}
	testenv.Eventually(t, "the locked outboxes to stop", func() bool {
		flows(sound)
		return fleet.Active() == 1
	})
	fleet.awaitLog(t, "another transaction keeps the outbox locked")
	require.NoError(t, fleet.Ready())
	require.NoError(t, locks.Rollback(t.Context()))
	fleet.awaitActive(t, 4)

	first.exec("REVOKE USAGE ON SCHEMA {s} FROM current_user")
	second.exec("DELETE FROM {s}.schema_version WHERE version_id > 11")
	third.exec("DROP SCHEMA {s} CASCADE")
	fleet.awaitActive(t, 1)
	fleet.awaitLog(t, first.schema+" is forbidden")
	fleet.awaitLog(t, second.schema+" is not migrated")
	flows(sound)
	first.exec("GRANT USAGE ON SCHEMA {s} TO current_user")
	flows(first)
	assert.Equal(t, 1, sound.count("{s}.outbox_cursor WHERE term = 1"), "the sound outbox's term has ended")
}

func TestContainedWhenBusyOutboxesOfAFleetAreLocked(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 3)
	fleet, counter := ts.startCounted(relay.Config{Lease: time.Minute})
	fleet.awaitActive(t, 3)
	// Two readers wake for events that they cannot read, and the pool has two connections for the outboxes' own statements.
	locks := ts.rigs[0].begin()
	for _, r := range ts.rigs[:2] {
		_, err := locks.Exec(t.Context(), r.sql("LOCK {s}.outbox"))
		require.NoError(t, err)
		r.enqueue(locks, r.schema+"-1")
	}
	looks := counter.looks.Load()
	testenv.Eventually(t, "a whole round", func() bool { return counter.looks.Load() >= looks+2 })
	ts.rigs[2].commit("a1")
	ts.rigs[2].await("a1")
	assert.NotContains(t, fleet.logs.String(), "not publishing", "the event had to wait until a locked outbox gave up")
	require.NoError(t, locks.Commit(t.Context()))
	ts.rigs[2].await("a1", ts.rigs[0].schema+"-1", ts.rigs[1].schema+"-1")
}

func TestContainedWhenOnlyASequenceIsLocked(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 2)
	locked, sound := ts.rigs[0], ts.rigs[1]
	fleet, counter := ts.startCounted(quick)
	fleet.awaitActive(t, 2)
	sound.commit("a1")
	sound.await("a1")
	// This stops the watch from reading the sequence, but not the outbox's own reads.
	_, err := locked.begin().Exec(t.Context(), locked.sql("ALTER SEQUENCE {s}.outbox_position CACHE 1"))
	require.NoError(t, err)

	both := locked.sql("ARRAY['{s}.outbox_position', '") + sound.sql("{s}.outbox_position']::regclass[]")
	assert.Equal(t, 2, sound.count("unnest({s}.outbox_await_position("+both+", '{0,0}', '1ms', '1ms'))"), "the locked one hides the one that has moved")

	// A look causes one read, after which the watch causes one more. That holds at any speed,
	// but a few looks from before the count may still be on their way to the reader.
	const readsPerLook, onTheirWay = 2, 5
	looksBefore, readsBefore := counter.looks.Load(), counter.reads.Load()
	var reads, looks int64
	testenv.Eventually(t, "eight rounds and as many reads", func() bool {
		reads, looks = counter.reads.Load()-readsBefore, counter.looks.Load()-looksBefore
		return min(reads, looks) >= 8
	})
	assert.LessOrEqual(t, reads, readsPerLook*(looks+onTheirWay), "the watch keeps waking the locked outbox")
}

func TestLoudWhenAStandbyOfAFleetSeesARewind(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 1)
	r := ts.rigs[0]
	r.commit("a1", "a2")
	r.exec(`UPDATE {s}.outbox_cursor SET holder = 'another', lease_until = now() + interval '5 minutes', revision = 2, mark = 2,
		mark_id = (SELECT id FROM {s}.outbox WHERE position = 2), newest = now()`)
	fleet := ts.start(quick)
	fleet.awaitLog(t, "standing by")
	r.exec("DELETE FROM {s}.outbox WHERE position = 2; UPDATE {s}.outbox_cursor SET revision = 1, mark = 1")
	r.awaitCount(1, "{s}.outbox_rewind WHERE read_up_to = 2 AND rewound_to = 1")
}

func TestFleetsSpreadTheOutboxesAndTakeThemOver(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 5)
	// No lease may run out while the machine stalls, but one that was not freed must end in time.
	cfg := relay.Config{Lease: testenv.Patience / 2}
	single := ts.rigs[0].startWith(ts.pool, ts.out, cfg)
	testenv.Eventually(t, "the single relay", single.Active)
	first := ts.start(cfg)
	first.awaitActive(t, 4)

	second := ts.start(cfg)
	var sent []string
	commitToAll := func() {
		for i, r := range ts.rigs {
			sent = append(sent, fmt.Sprintf("k%d-%d", i, len(sent)))
			r.commit(sent[len(sent)-1])
		}
	}
	testenv.Eventually(t, "two outboxes each", func() bool {
		commitToAll()
		return first.Active() == 2 && second.Active() == 2
	})
	ts.rigs[0].await(sent...)
	assert.Len(t, ts.out.all(), len(sent), "handing over made duplicates")
	assert.Equal(t, 1, ts.rigs[0].count("{s}.outbox_cursor WHERE term = 1"), "the single relay has lost its lease")

	first.stop()
	single.stop()
	second.awaitActive(t, 5)
	excluded := ts.rigs[0].start()
	ts.rigs[0].awaitReady(excluded)
	commitToAll()
	ts.rigs[0].await(sent...)
	assert.False(t, excluded.Active())
}

// hoarder is a publisher that never answers for the topic "backlog".
type hoarder struct {
	*recorder
	ended atomic.Int64
}

func (h *hoarder) PublishBatch(ctx context.Context, topic string, messages []*message.Message) []error {
	if topic != "backlog" {
		return slices.Repeat([]error{h.Publish(topic, messages...)}, len(messages))
	}
	<-ctx.Done()
	h.ended.Add(1)
	return slices.Repeat([]error{ctx.Err()}, len(messages))
}

func TestBacklogsOfAFleetShareOneRelaysWindow(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 3)
	publisher := &hoarder{recorder: ts.out}
	startFleet(t, map[string]*pgxpool.Pool{"db": testenv.Connect(t, ts.url+"&pool_max_conns=4")}, ts.prefix+"*", publisher, relay.Config{}).awaitActive(t, 3)
	// Each backlog is under half of a whole window, 16 MB, and over half of a half.
	fill := `INSERT INTO {s}.outbox (id, source, topic, type, key, biz_id, payload)
		SELECT i, 'test', 'backlog', 'test', i, i, convert_to(repeat('x', 1000000), 'UTF8') FROM generate_series(1, 6) AS i`
	ts.rigs[0].exec(fill)
	ts.rigs[1].exec(fill)
	ts.rigs[2].commit("a1")
	ts.rigs[2].await("a1")
	// A window that is half full is emptied into outbox_aside. Else that takes until the call times out.
	testenv.Eventually(t, "a backlog to be set aside", func() bool {
		return ts.rigs[0].count("{s}.outbox_aside")+ts.rigs[1].count("{s}.outbox_aside") > 0
	})
	assert.Zero(t, publisher.ended.Load())
}

func TestFleetBehindPgBouncerCleansUpAndNoticesAReset(t *testing.T) {
	t.Parallel()
	ts := newTenants(t, testenv.DatabaseURL(t), 1)
	r := ts.rigs[0]
	ts.url = testenv.PgBouncer(t, ts.url) + "&default_query_exec_mode=cache_describe"
	fleet := ts.start(relay.Config{Lease: time.Second, Retention: time.Millisecond})
	r.commit("a1", "a2")
	r.await("a1", "a2")
	r.awaitCount(0, "{s}.outbox WHERE topic <> ''")

	// A sequence that is unused has no value for the watch to see, so a look must notice.
	r.exec("ALTER SEQUENCE {s}.outbox_position RESTART")
	fleet.awaitLog(t, "relay repair")
	testenv.Eventually(t, "readiness to name the schema", func() bool { return strings.Contains(fmt.Sprint(fleet.Ready()), r.schema) })
}

func TestNewFleetNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	url := testenv.DatabaseURL(t)
	pools := map[string]*pgxpool.Pool{"db": testenv.Connect(t, url)}
	for _, pattern := range []string{"", "tenant_%", "a'; DROP SCHEMA public; --", "pg_*", "a,b", "[a]", strings.Repeat("a", 64)} {
		_, err := relay.NewFleet(pools, []string{pattern}, &recorder{}, relay.Config{})
		require.ErrorContains(t, err, "such as tenant_*", pattern)
	}
	_, err := relay.NewFleet(map[string]*pgxpool.Pool{"db": testenv.Connect(t, url+"&pool_max_conns=2")}, []string{"a"}, &recorder{}, relay.Config{})
	require.ErrorContains(t, err, "pool_max_conns=4")
	_, err = relay.NewFleet(pools, []string{"a"}, &recorder{}, relay.Config{Schema: "b"})
	require.ErrorContains(t, err, "Config.Schema")
	_, err = relay.NewFleet(nil, []string{"a"}, &recorder{}, relay.Config{})
	require.ErrorContains(t, err, "pass a pool")
}
