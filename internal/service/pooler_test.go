package service_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestStatementsArePreparedOnlyOnADirectConnection(t *testing.T) {
	t.Parallel()
	direct := testenv.Database(t)
	for url, want := range map[string]bool{direct: true, testenv.PgBouncer(t, direct): false} {
		pool, err := service.OpenDatabase(t.Context(), url+"&pool_max_conns=1", "test")
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		var prepared bool
		require.NoError(t, pool.QueryRow(t.Context(), `SELECT EXISTS (SELECT FROM pg_prepared_statements WHERE name <> '')`).Scan(&prepared))
		require.Equal(t, want, prepared)
	}
}
