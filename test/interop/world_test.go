package interop

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
	"github.com/pgonce/pgonce/relay"
)

func TestMain(m *testing.M) {
	// GORM has no way to stop the cleaner of its prepared statements.
	testenv.Main(m, goleak.IgnoreTopFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"))
}

// world is a migrated schema, first in its pool's search path, with a table of effects.
type world struct {
	*pgoncetest.Harness
	t           *testing.T
	url, schema string
	pool        *pgxpool.Pool
	box         *outbox.Outbox
	log         *slog.Logger
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	address, err := url.Parse(testenv.DatabaseURL(t))
	require.NoError(t, err)
	schema, query := testenv.Schema(t), address.Query()
	query.Set("search_path", schema)
	address.RawQuery = query.Encode()
	return worldAt(t, address.String(), schema)
}

func worldAt(t *testing.T, url, schema string) *world {
	w := &world{t: t, url: url, schema: schema, pool: testenv.Connect(t, url)}
	w.Harness = pgoncetest.New(t, w.pool, schema)
	w.log, _ = testenv.Logger(t)
	var err error
	w.box, err = outbox.New(outbox.Config{Source: "shop", Schema: schema})
	require.NoError(t, err)
	w.exec(`CREATE TABLE effects (id bigserial PRIMARY KEY, key text NOT NULL, value text NOT NULL)`)
	return w
}

const insertEffect = `INSERT INTO effects (key, value) VALUES ($1, $2)`

func (w *world) exec(statement string, args ...any) {
	w.t.Helper()
	_, err := w.pool.Exec(w.t.Context(), statement, args...)
	require.NoError(w.t, err)
}

func (w *world) column(query string, args ...any) []string {
	w.t.Helper()
	rows, _ := w.pool.Query(w.t.Context(), query, args...)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(w.t, err)
	return values
}

func (w *world) effects(key string) []string {
	w.t.Helper()
	return w.column(`SELECT value FROM effects WHERE key = $1 ORDER BY id`, key)
}

func (w *world) count(from string) (n int) {
	w.t.Helper()
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `SELECT count(*) FROM `+from).Scan(&n))
	return n
}

func (w *world) awaitRows(from string, least int) {
	w.t.Helper()
	testenv.Eventually(w.t, fmt.Sprintf("%d rows in %s", least, from), func() bool { return w.count(from) >= least })
}

func (w *world) newInbox(cfg inbox.Config) *inbox.Inbox {
	cfg.Consumer, cfg.Schema, cfg.Logger = "stock", w.schema, w.log
	in, err := inbox.New(w.pool, cfg)
	require.NoError(w.t, err)
	return in
}

// background runs fn until the test ends or stop is called.
func (w *world) background(fn func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(w.t.Context())
	result := make(chan error, 1)
	go func() { result <- fn(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(w.t, <-result)
	})
	w.t.Cleanup(stop)
	return stop
}

func (w *world) kafka() kafka.Config {
	return kafka.Config{Brokers: testenv.Brokers(w.t), Logger: w.log}
}

func (w *world) startRelay(partitioner string) {
	config := w.kafka()
	config.Partitioner = partitioner
	publisher, err := kafka.NewPublisher(config)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, publisher.Close()) })
	r, err := relay.New(w.pool, publisher, relay.Config{Schema: w.schema, Logger: w.log})
	require.NoError(w.t, err)
	w.background(r.Run)
}

// awaitConsumed waits until a group has acknowledged all of a topic.
func (w *world) awaitConsumed(group, topic string) {
	w.t.Helper()
	testenv.Eventually(w.t, "group "+group+" to catch up", func() bool {
		lags, err := kafka.GroupLag(w.t.Context(), w.kafka(), group, topic)
		require.NoError(w.t, err)
		var behind int64
		for _, partition := range lags {
			behind += partition.Lag
		}
		return len(lags) > 0 && behind == 0
	})
}
