package admin_test

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// books is a schema that a test writes by SQL, to reach states that take days
// or a race to come about. The commands' tests cover the ordinary ones, with
// real relays and consumers.
type books struct {
	*admin.Admin
	t      testing.TB
	pool   *pgxpool.Pool
	schema string
}

func newBooks(t testing.TB) *books { return newBooksOn(t, testenv.Pool(t)) }

func newBooksOn(t testing.TB, pool *pgxpool.Pool) *books {
	t.Helper()
	b := &books{t: t, pool: pool, schema: testenv.Migrated(t, pool)}
	b.Admin = b.admin(pool, admin.Config{})
	b.exec(`INSERT INTO {schema}.inbox_consumer (consumer, topics, handled) VALUES ('stock', '{orders}', '{placed}')`)
	return b
}

func (b *books) admin(pool *pgxpool.Pool, cfg admin.Config) *admin.Admin {
	b.t.Helper()
	cfg.Schema = b.schema
	if cfg.Logger == nil {
		cfg.Logger, _ = testenv.Logger(b.t)
	}
	a, err := admin.New(pool, cfg)
	require.NoError(b.t, err)
	return a
}

func (b *books) sql(statement string) string {
	return strings.ReplaceAll(statement, "{schema}", b.schema)
}

func (b *books) exec(statement string, args ...any) {
	b.t.Helper()
	_, err := b.pool.Exec(b.t.Context(), b.sql(statement), args...)
	require.NoError(b.t, err)
}

const enqueueSQL = `SELECT {schema}.enqueue('shop', 'orders', 'placed', convert_to(name, 'UTF8'), left(name, 1), name) FROM unnest($1::text[]) AS name`

// enqueue commits an event for each biz ID, whose first letter is its key.
func (b *books) enqueue(bizIDs ...string) { b.t.Helper(); b.exec(enqueueSQL, bizIDs) }

// fill appends n events of 256 bytes from the last day. bizID is an expression of i.
func (b *books) fill(n int, bizID string) {
	b.t.Helper()
	b.exec(`INSERT INTO {schema}.outbox (created_at, id, source, topic, type, key, biz_id, payload)
		SELECT now() - interval '1 day' * (1 - i::float8 / ($1::int + 1)), lpad(i::text, 26, '0'), 'shop', 'orders', 'placed', (i % 1000)::text,
			`+bizID+`, repeat('x', 256)::bytea
		FROM generate_series(1, $1::int) AS i`, n)
}

// publishAll moves the cursor past every event, as a relay did an hour ago.
func (b *books) publishAll() {
	b.t.Helper()
	b.exec(`
		INSERT INTO {schema}.outbox_published (position, published_at, late)
		SELECT position, now() - interval '1 hour', false FROM {schema}.outbox
		WHERE position > (SELECT mark FROM {schema}.outbox_cursor) AND (position % 100 = 0 OR position = (SELECT max(position) FROM {schema}.outbox));
		UPDATE {schema}.outbox_cursor SET newest = now(), (mark, mark_id) = (SELECT position, id FROM {schema}.outbox ORDER BY position DESC LIMIT 1)`)
}

// claim gives the consumer stock a claim for the events that match a condition.
func (b *books) claim(where string) {
	b.t.Helper()
	b.exec(`INSERT INTO {schema}.inbox (event_time, biz_id, consumer, source, type, occurrence, message_id)
		SELECT created_at, {schema}.stored_form(biz_id), 'stock', source, type, occurrence, id FROM {schema}.outbox WHERE ` + where)
}

func (b *books) setAside(bizID string, parked bool) {
	b.t.Helper()
	b.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key, parked_at)
		SELECT position, topic, key, CASE WHEN $2 THEN now() END FROM {schema}.outbox WHERE biz_id = $1`, bizID, parked)
}

func (b *books) setAsideInInbox(bizID string, parked, unprovable bool) {
	b.t.Helper()
	b.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, unprovable)
		VALUES ('stock', 'orders', left($1, 1), 'shop', 'placed', $1, '', 'id-' || $1, CASE WHEN $2 THEN now() END, $3)`, bizID, parked, unprovable)
}

func (b *books) status() admin.Status {
	b.t.Helper()
	status, err := b.Status(b.t.Context())
	require.NoError(b.t, err)
	return status
}

func (b *books) texts(query string) []string {
	b.t.Helper()
	rows, _ := b.pool.Query(b.t.Context(), b.sql(query))
	texts, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(b.t, err)
	return texts
}

type sink struct{}

func (sink) Publish(string, ...*message.Message) error { return nil }
func (sink) Close() error                              { return nil }

// relay runs a real relay, whose broker takes everything.
func (b *books) relay(pool *pgxpool.Pool, cfg relay.Config) (stop func()) {
	b.t.Helper()
	cfg.Schema = b.schema
	cfg.Logger, _ = testenv.Logger(b.t)
	r, err := relay.New(pool, sink{}, cfg)
	require.NoError(b.t, err)
	ctx, cancel := context.WithCancel(b.t.Context())
	done := make(chan error, 1)
	go func() { done <- r.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(b.t, <-done)
	})
	b.t.Cleanup(stop)
	return stop
}
