package inbox_test

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		os.Exit(runChild())
	}
	testenv.Main(m)
}

// mode is a way to run the same handler.
type mode string

const (
	single    mode = "single"
	shared    mode = "shared"
	batch     mode = "batch"
	singleSQL mode = "sql"
	sharedSQL mode = "shared sql"
)

func inModes(t *testing.T, test func(*testing.T, *world), modes ...mode) {
	t.Parallel()
	if len(modes) == 0 {
		modes = []mode{single, shared, batch}
	}
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) {
			t.Parallel()
			test(t, newWorld(t, m))
		})
	}
}

// world is a migrated schema, with a table that records each committed effect.
type world struct {
	t      testing.TB
	mode   mode
	db     *pgxpool.Pool // the test's own way in
	schema schema.Name
	// url is how consumers reach the database; tune changes their pools.
	url  string
	tune func(*pgxpool.Config)
}

func newWorld(t testing.TB, m mode) *world { return newWorldAt(t, m, testenv.DatabaseURL(t)) }

func newWorldAt(t testing.TB, m mode, url string) *world {
	w := &world{t: t, mode: m, db: testenv.Connect(t, url), url: url}
	w.schema = schema.Name(testenv.Migrated(t, w.db))
	w.exec(`CREATE TABLE {schema}.effects (n bigserial, key bytea, biz_id bytea)`)
	if runs(t, withShards) {
		w.exec(`SELECT {schema}.shard_inbox(4)`)
	}
	return w
}

func (w *world) exec(statement string, args ...any) int {
	w.t.Helper()
	tag, err := w.db.Exec(context.Background(), w.schema.SQL(statement), args...)
	require.NoError(w.t, err)
	return int(tag.RowsAffected())
}

func column[T any](w *world, query string, args ...any) []T {
	w.t.Helper()
	rows, _ := w.db.Query(context.Background(), w.schema.SQL(query), args...)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	require.NoError(w.t, err)
	return values
}

func (w *world) count(from string) int {
	w.t.Helper()
	return column[int](w, "SELECT count(*) FROM "+from)[0]
}

func (w *world) awaitCount(from string, want int) {
	w.t.Helper()
	testenv.Eventually(w.t, fmt.Sprintf("%d rows in %s", want, from), func() bool { return w.count(from) == want })
}

const (
	effects    = "{schema}.effects"
	claims     = "{schema}.inbox"
	aside      = "{schema}.inbox_aside"
	parkedRows = aside + " WHERE parked_at IS NOT NULL"
)

// applied lists the biz IDs of a key's effects, in the order of their handlers.
func (w *world) applied(key string) []string {
	w.t.Helper()
	ids := []string{}
	for _, id := range column[[]byte](w, `SELECT biz_id FROM {schema}.effects WHERE key = $1 ORDER BY n`, []byte(key)) {
		ids = append(ids, string(id))
	}
	return ids
}

// The operator's statements, as the migration gives them.

func (w *world) retry(force bool) int {
	return w.exec(`UPDATE {schema}.inbox_aside SET parked_at = NULL, attempts = 0, retry_at = now(), forced = forced OR $1
		WHERE parked_at IS NOT NULL AND (NOT unprovable OR forced OR $1)`, force)
}

func (w *world) discard(bizID string) int {
	return w.exec(`WITH gone AS (DELETE FROM {schema}.inbox_aside WHERE biz_id = $1 RETURNING *)
		INSERT INTO {schema}.inbox_discarded (seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, failure, discarded_by, reason)
		SELECT seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, 'test', 'test' FROM gone`, bizID)
}

// handlerTx is what handlers of all modes can do.
type handlerTx struct {
	exec             func(statement string, args ...any) error
	commit, rollback func() error
}

// hook runs after a message's effect is written, and decides the attempt.
type hook func(context.Context, handlerTx, inbox.Message) error

func failing(bizID string, broken *atomic.Bool, err error) hook {
	broken.Store(true)
	return func(_ context.Context, _ handlerTx, m inbox.Message) error {
		if m.BizID == bizID && broken.Load() {
			return err
		}
		return nil
	}
}

func handle(in *inbox.Inbox, m mode, name schema.Name, typ string, after hook) {
	insert := name.SQL(`INSERT INTO {schema}.effects (key, biz_id) VALUES ($1, $2)`)
	apply := func(ctx context.Context, tx handlerTx, m inbox.Message) error {
		if err := tx.exec(insert, []byte(m.Key), []byte(m.BizID)); err != nil || after == nil {
			return err
		}
		return after(ctx, tx, m)
	}
	viaPgx := func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ int) error {
		return apply(ctx, handlerTx{
			exec:     func(s string, args ...any) error { _, err := tx.Exec(ctx, name.SQL(s), args...); return err },
			commit:   func() error { return tx.Commit(ctx) },
			rollback: func() error { return tx.Rollback(ctx) },
		}, m)
	}
	switch m {
	case single, shared:
		inbox.Handle(in, typ, inbox.JSON[int], viaPgx)
	case singleSQL, sharedSQL:
		inbox.HandleSQL(in, typ, inbox.JSON[int], func(ctx context.Context, tx *sql.Tx, m inbox.Message, _ int) error {
			return apply(ctx, handlerTx{
				exec:   func(s string, args ...any) error { _, err := tx.ExecContext(ctx, name.SQL(s), args...); return err },
				commit: tx.Commit, rollback: tx.Rollback,
			}, m)
		})
	case batch:
		inbox.HandleBatch(in, typ, inbox.JSON[int], func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, values []int) error {
			for i, m := range ms {
				if err := viaPgx(ctx, tx, m, values[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
}

// consumer is one instance, with a pool and a source of its own.
type consumer struct {
	*inbox.Inbox
	*feed
	pool *pgxpool.Pool
	logs *testenv.Logs
	// stop cancels Run, and returns its result.
	stop func() error
}

const changed = "changed"

func (w *world) build(cfg inbox.Config) *consumer {
	w.t.Helper()
	poolConfig, err := pgxpool.ParseConfig(w.url)
	require.NoError(w.t, err)
	poolConfig.MaxConns = 5
	if w.tune != nil {
		w.tune(poolConfig)
	}
	c := &consumer{feed: newFeed(w.t)}
	c.pool, err = pgxpool.NewWithConfig(context.Background(), poolConfig)
	require.NoError(w.t, err)
	w.t.Cleanup(c.pool.Close)

	cfg.Consumer, cfg.Schema = cmp.Or(cfg.Consumer, "stock"), string(w.schema)
	cfg.RetryDelay = cmp.Or(cfg.RetryDelay, time.Millisecond)
	if cfg.Logger == nil {
		cfg.Logger, c.logs = testenv.Logger(w.t)
	}
	if runs(w.t, withFilter) {
		cfg.Filter = memoryFilter(w.t)
	}
	if w.mode == shared || w.mode == sharedSQL {
		cfg.SharedTransaction = 100
	}
	c.Inbox, err = inbox.New(c.pool, cfg)
	require.NoError(w.t, err)
	return c
}

// start runs a consumer that handles the type "changed".
func (w *world) start(cfg inbox.Config, after hook) *consumer {
	w.t.Helper()
	c := w.build(cfg)
	handle(c.Inbox, w.mode, w.schema, changed, after)
	return c.run(c.feed)
}

func (c *consumer) run(source inbox.Source) *consumer {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- c.Run(ctx, source) }()
	c.stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	c.t.Cleanup(func() { require.NoError(c.t, c.stop()) })
	return c
}

func (c *consumer) awaitReady() {
	c.t.Helper()
	testenv.Eventually(c.t, "readiness", func() bool { return c.Ready() == nil })
}

// warm gets a consumer past its slow start, so that messages share transactions.
func (c *consumer) warm() *consumer {
	c.t.Helper()
	c.send(series("warm", 64)...).await()
	return c
}

// record is the nth event of a key. Its biz ID is "key-n".
func record(key string, n int) inbox.Record {
	id := key + "-" + strconv.Itoa(n)
	return inbox.Record{Topic: "orders", Key: key, Payload: []byte(strconv.Itoa(n)), Headers: map[string]string{
		wire.ID: "event-" + id, wire.Source: "shop", wire.Type: changed, wire.BizID: id,
	}}
}

func with(r inbox.Record, header, value string) inbox.Record {
	r.Headers[header] = value
	return r
}

func series(key string, n int) (records []inbox.Record) {
	for i := range n {
		records = append(records, record(key, i))
	}
	return records
}

// ids is what applied returns for a series that ran once and in order.
func ids(key string, n int) (ids []string) {
	for _, r := range series(key, n) {
		ids = append(ids, r.Headers[wire.BizID])
	}
	return ids
}

// interleaved is a series for each of the keys k0, k1 and so on.
func interleaved(keys, each int) (records []inbox.Record) {
	for i := range keys * each {
		records = append(records, record("k"+strconv.Itoa(i%keys), i/keys))
	}
	return records
}

func (w *world) requireInterleaved(keys, each int) {
	w.t.Helper()
	for i := range keys {
		key := "k" + strconv.Itoa(i)
		require.Equal(w.t, ids(key, each), w.applied(key))
	}
}

// feed is a source that the test fills by hand.
type feed struct {
	t       testing.TB
	started chan struct{}
	ctx     context.Context
	deliver func(context.Context, []inbox.Record)
	owed    atomic.Int64
	paid    chan struct{}
}

func newFeed(t testing.TB) *feed {
	return &feed{t: t, started: make(chan struct{}), paid: make(chan struct{}, 1)}
}

func (f *feed) Topics() []string { return []string{"orders"} }

func (f *feed) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	f.ctx, f.deliver = ctx, deliver
	close(f.started)
	<-ctx.Done()
	for f.owed.Load() > 0 {
		<-f.paid
	}
	return nil
}

// receipts counts the answers to one delivery.
type receipts struct {
	t                     testing.TB
	sent                  int64
	acknowledged, givenUp atomic.Int64
	all                   chan struct{}
}

func (f *feed) send(records ...inbox.Record) *receipts {
	f.t.Helper()
	await(f.t, f.started)
	return f.sendUnder(f.ctx, records...)
}

func (f *feed) sendUnder(right context.Context, records ...inbox.Record) *receipts {
	f.t.Helper()
	await(f.t, f.started)
	r := &receipts{t: f.t, sent: int64(len(records)), all: make(chan struct{})}
	var answered atomic.Int64
	done := func(err error) {
		if err == nil {
			r.acknowledged.Add(1)
		} else {
			r.givenUp.Add(1)
		}
		if n := answered.Add(1); n == r.sent {
			close(r.all)
		} else if n > r.sent {
			f.t.Error("Done was called twice")
		}
		if f.owed.Add(-1) == 0 {
			select {
			case f.paid <- struct{}{}:
			default:
			}
		}
	}
	delivery := make([]inbox.Record, len(records))
	for i, rec := range records {
		rec.Done = done
		delivery[i] = rec
	}
	f.owed.Add(r.sent)
	f.deliver(right, delivery)
	return r
}

func (r *receipts) await() {
	r.t.Helper()
	await(r.t, r.all)
	require.Equal(r.t, r.sent, r.acknowledged.Load(), "records acknowledged")
}

func await[T any](t testing.TB, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(testenv.Patience):
		t.Fatal("gave up waiting")
	}
	return value
}

// gate stops the first handler that gets a message, until the test decides how it ends.
type gate struct {
	entered chan struct{}
	verdict chan error
	used    atomic.Bool
	bizID   string
}

func newGate(bizID string) *gate {
	return &gate{entered: make(chan struct{}), verdict: make(chan error, 1), bizID: bizID}
}

func (g *gate) hook(ctx context.Context, _ handlerTx, m inbox.Message) error {
	if m.BizID != g.bizID || g.used.Swap(true) {
		return nil
	}
	close(g.entered)
	select {
	case err := <-g.verdict:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// awaitBlocked waits until a statement on this schema waits for a lock.
func (w *world) awaitBlocked() {
	w.t.Helper()
	testenv.Eventually(w.t, "a blocked claim", func() bool {
		return w.count(`pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%{schema}%'`) > 0
	})
}

var isolationLevels = []string{"read committed", "repeatable read", "serializable"}

func (w *world) isolate(level string) {
	w.tune = func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["default_transaction_isolation"] = level }
}
