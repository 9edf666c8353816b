package service_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAURLInAnotherClientsFormIsRefusedByName(t *testing.T) {
	t.Parallel()
	for url, part := range map[string]string{
		"jdbc:postgresql://db/shop?user=app&password=hunter2": `"jdbc:postgresql"`,
		"postgresql+asyncpg://app:hunter2@db/shop":            `"postgresql+asyncpg"`,
		"prisma+postgres://db/?api_key=hunter2":               `"prisma+postgres"`,
		"app:hunter2://db":                                    "unknown scheme",
		"psql 'postgresql://app:hunter2@db/shop'":             "text before its scheme",
		`"postgres://app:hunter2@db/shop"`:                    "quotes",
		"DATABASE_URL=postgres://app:hunter2@db/shop":         `"DATABASE_URL="`,
		"Host=db;Username=app;Password=hunter2":               "semicolons",
		"Server=db; User Id=app; Password=hunter2;":           "semicolons",
		"host=db;password=hunter2":                            "semicolons",
		"pgsql:host=db;password=hunter2":                      "semicolons",
		"Host=db Password=hunter2":                            `"Host"`,
		"postgres:/app:hunter2@db/shop?sslmode=disable":       "lacks postgres://",
		"postgres://db/shop&password=hunter2":                 "inside the database's name",
		"postgres://db/shop;user=app;password=hunter2":        "inside the database's name",
		"postgres://app:hunter2@${DB_HOST}/shop":              "placeholder",
		"postgres://app:hunter2@/shop?socket=/cloudsql/db":    `"socket"`,
		"postgres://app:hunter2@db/shop?a=b&options=-c x=y":   "second = in parameter 2",
		"postgres://app:hunter2@db/shop?sslmode=no-verify":    "sslmode",
	} {
		_, err := service.DatabaseConfig(url, "test")
		require.ErrorContains(t, err, part, url)
		require.NotContains(t, err.Error(), "hunter2", url)
	}
}

func TestUnusualURLsThatWorkAreTaken(t *testing.T) {
	t.Parallel()
	for _, url := range []string{
		"password=a;b=c host=db", "host=db password='a;host=b'", "host=db password=postgres://x", "host=/run/postgresql dbname=my-shop",
		"postgres://app:a;b=c&d@db/shop?ssl=true", "postgres://[fe80::1%25eth0],db_2/shop", "postgres:///shop?host=/cloudsql/a:b:c",
		"postgres://db/shop?search_path=a,b&app.url=http://x&options=-c%20a%3Db", "postgres://$unset,db/shop",
	} {
		_, err := service.DatabaseConfig(url, "test")
		require.NoError(t, err, url)
	}
}

// await returns the error with which a program gives up on url.
func await(t *testing.T, url string) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	err := service.Await(ctx, slog.New(slog.DiscardHandler), "PostgreSQL", open(t, url, "").Ping)
	require.True(t, schema.Misconfigured(err), "%v", err)
	return service.WithFix(err)
}

func TestWhatTheServerWillNeverTakeIsNotWaitedFor(t *testing.T) {
	t.Parallel()
	url := testenv.OwnPostgres(t).URL()
	for parameters, fix := range map[string]string{
		"schema=public&connection_limit=5": "connection_limit (use pool_max_conns instead), schema (use --schema",
		"currentSchema=shop":               "currentSchema (use --schema",
		"ssl=false":                        "ssl (use sslmode",
		"statement_timeout=soon":           "them: statement_timeout",
		"max_connections=5":                "them: max_connections",
		"options=nonsense":                 "them: options",
		"sslmode=require":                  "sslmode=disable",
	} {
		require.ErrorContains(t, await(t, url+"&"+parameters), fix)
	}
}

func TestAPoolersRefusalOfASettingIsToldFromItsOtherRefusals(t *testing.T) {
	t.Parallel()
	pooled := testenv.PgBouncer(t, testenv.Database(t))
	require.ErrorContains(t, await(t, pooled+"&schema=public"), "schema (use --schema")

	// This has the same SQLSTATE, and the setting is not its cause.
	err := open(t, pooled+"&timezone=UTC&user=stranger&dbname=absent", "").Ping(t.Context())
	require.Error(t, err)
	require.NotErrorIs(t, service.Diagnose(t.Context(), err), schema.ErrMisconfigured)
}

func TestAnOutageIsNoMistake(t *testing.T) {
	t.Parallel()
	url, proxy := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	proxy.Down()
	err := open(t, url+"&sslmode=require&timezone=UTC", "").Ping(t.Context())
	require.Error(t, err)
	require.False(t, schema.Misconfigured(service.Diagnose(t.Context(), err)))
}

func TestABadSettingIsNamedButBadSyntaxIsNotQuoted(t *testing.T) {
	t.Parallel()
	for url, want := range map[string]string{
		"postgres://app:hunter2@localhost/shop?sslmode=always":     "sslmode is invalid",
		"host=localhost password=hunter2 connect_timeout=soon":     "connect_timeout",
		"postgres://app:hunter2@localhost/shop?pool_max_conns=all": "pool_max_conns",
		"postgres://app:hunter2%zz@localhost/shop":                 "cannot be read as a URL",
		"host=localhost password=my hunter2":                       "cannot be read as a URL",
	} {
		_, err := service.DatabaseConfig(url, "test")
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
