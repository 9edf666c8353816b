package machine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/schema"
)

type cleanup struct {
	schema    schema.Name
	column    string
	retention time.Duration
}

const forgetSQL = `
	WITH gone AS (
		DELETE FROM {schema}.machine_history WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.machine_history
			WHERE ` + operatordb.InStretch + ` AND table_name = @table AND column_name = @column AND moved_at < now() - make_interval(secs => @seconds::float8)
			LIMIT 2000 FOR UPDATE SKIP LOCKED))
		RETURNING 1
	) SELECT count(*) FROM gone`

// CleanUp removes this machine's moves that are older than Config.HistoryRetention
// from the history, and returns how many, also after an error. Without a retention
// it does nothing.
//
// It reads the whole history, in short transactions, so call it from a timer about once a day.
func (m *Machine) CleanUp(ctx context.Context, pool *pgxpool.Pool) (removed int64, err error) {
	if pool == nil {
		return 0, errors.New("machine: the pool is nil: pass one")
	}
	if m.cleanup.retention <= 0 {
		return 0, nil
	}
	args := pgx.NamedArgs{"table": m.table, "column": m.cleanup.column, "seconds": m.cleanup.retention.Seconds()}
	if removed, err = operatordb.New(pool, m.cleanup.schema).ChangeIn(ctx, "machine_history", false, forgetSQL, args); err != nil {
		return removed, fmt.Errorf("machine: clean up the history of %s: %w", m.table, err)
	}
	return removed, nil
}
