package service

import (
	"context"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// prepareUnlessPooled makes a pool safe behind a pooler in transaction mode,
// where a named statement is lost or clashes, without paying for planning each
// statement anew on a direct connection.
//
// A pooler gives itself away by the process id that it announces, which is not
// the server's. A connection that was opened on the wrong guess is replaced.
func prepareUnlessPooled(cfg *pgxpool.Config) {
	const misjudged = "pgonce.misjudged"
	var direct atomic.Bool
	cfg.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	beforeConnect(cfg, func(conn *pgx.ConnConfig) error {
		if direct.Load() {
			conn.DefaultQueryExecMode = pgx.QueryExecModeCacheStatement
		}
		return nil
	})
	cfg.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		ctx, cancel := context.WithTimeout(ctx, cfg.ConnConfig.ConnectTimeout)
		defer cancel()
		var pid uint32
		if err := conn.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeExec).Scan(&pid); err != nil {
			return err
		}
		isDirect := pid == conn.PgConn().PID()
		direct.Store(isDirect)
		conn.PgConn().CustomData()[misjudged] = isDirect != (conn.Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement)
		return nil
	}
	cfg.PrepareConn = func(_ context.Context, conn *pgx.Conn) (bool, error) {
		return conn.PgConn().CustomData()[misjudged] != true, nil
	}
}
