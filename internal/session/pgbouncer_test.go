package session_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAnOverdueCommitDoesNotCrashPgBouncer(t *testing.T) {
	t.Parallel()
	server, network := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	url := testenv.PgBouncer(t, server)
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	_, err = conn.Exec(t.Context(), "begin")
	require.NoError(t, err)

	// The server's silence keeps the commit's cancel request under way too.
	network.Blackhole()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, session.Commit(ctx, conn), context.DeadlineExceeded)
	require.True(t, conn.IsClosed())

	network.Restore()
	pool := testenv.Connect(t, url)
	testenv.Eventually(t, "PgBouncer to answer", func() bool { return pool.Ping(t.Context()) == nil })
}
