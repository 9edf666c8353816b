package testenv

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// DatabaseURL returns the URL of the database that all tests share. Keep to a Schema in it.
func DatabaseURL(t testing.TB) string {
	t.Helper()
	require.NoError(t, openPostgres())
	return servers.DatabaseURL
}

// Database creates an empty database on the shared server and returns its URL.
func Database(t testing.TB) string {
	t.Helper()
	server, name := DatabaseURL(t), Name()
	url, err := stack.CreateDatabase(t.Context(), server, name)
	require.NoError(t, err)
	atEnd(t, func(ctx context.Context) error { return stack.DropDatabase(ctx, server, name) })
	return url
}

// Schema returns an unused schema name. It does not create the schema, but
// drops it from the shared database when the test ends.
func Schema(t testing.TB) string {
	t.Helper()
	url, name := DatabaseURL(t), Name()
	atEnd(t, func(ctx context.Context) error {
		conn, err := pgx.Connect(ctx, url)
		if err != nil {
			return err
		}
		_, err = conn.Exec(ctx, "DROP SCHEMA IF EXISTS "+name+" CASCADE")
		return errors.Join(err, conn.Close(ctx))
	})
	return name
}

// Pool returns a pool of the test's own on the shared database.
func Pool(t testing.TB) *pgxpool.Pool {
	t.Helper()
	return Connect(t, DatabaseURL(t))
}

// Connect returns a pool that connects on demand, up to 16 times unless the URL
// sets pool_max_conns.
func Connect(t testing.TB, url string) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(url)
	require.NoError(t, err)
	// pgx's default follows the number of cores, which would make tests differ between machines.
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = 16
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	require.NoError(t, err)
	atEnd(t, func(ctx context.Context) error {
		closed := make(chan struct{})
		go func() {
			pool.Close()
			close(closed)
		}()
		select {
		case <-closed:
			return nil
		case <-ctx.Done():
			return errors.New("the pool does not close: a connection, a transaction or rows are still held")
		}
	})
	return pool
}

// OwnPostgres starts a server that the test may stop or crash. Any options
// replace the default, which turns fsync off.
func OwnPostgres(t testing.TB, options ...stack.PostgresOptions) *stack.Postgres {
	t.Helper()
	postgres, err := stack.StartPostgres(t.Context(), append(options, stack.PostgresOptions{NoFsync: true})[0])
	require.NoError(t, err)
	closeAtEnd(t, postgres)
	return postgres
}

// ProxiedDatabase returns a URL that reaches the database at url through a proxy, and that proxy.
func ProxiedDatabase(t testing.TB, url string) (string, *stack.Proxy) {
	t.Helper()
	proxied, proxy, err := stack.ProxyDatabase(url)
	require.NoError(t, err)
	closeAtEnd(t, proxy)
	return proxied, proxy
}

// PgBouncer returns a URL that reaches the database at url through PgBouncer in transaction mode.
func PgBouncer(t testing.TB, url string) string {
	t.Helper()
	bouncer, err := stack.StartPgBouncer(t.Context(), url)
	requireStarted(t, err)
	closeAtEnd(t, bouncer)
	return bouncer.URL()
}
