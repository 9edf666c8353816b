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
// A pooler announces a process id of its own, which differs from pg_backend_pid().
// That shows only once a connection is open, but pgx fixes the mode before. So each
// connection takes the mode that suited the last one, and is replaced if that was wrong.
func prepareUnlessPooled(cfg *pgxpool.Config) {
	const wrongMode = "pgonce.wrongMode"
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
		conn.PgConn().CustomData()[wrongMode] = isDirect != (conn.Config().DefaultQueryExecMode == pgx.QueryExecModeCacheStatement)
		return nil
	}
	cfg.PrepareConn = func(_ context.Context, conn *pgx.Conn) (bool, error) {
		return conn.PgConn().CustomData()[wrongMode] != true, nil
	}
}
