// Package migrations creates and upgrades pgonce's tables.
//
// They live in one schema, "pgonce" unless configured, with a version table of
// their own, so they never meet the application's migrations. Call [Apply] at
// start, or hand the text of [SQL] to another migration tool.
package migrations

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

const (
	// lockWait bounds the wait for another migrator, and for a table that is in use.
	lockWait = 5 * time.Minute
	// maxShards is also the limit of the SQL function shard_inbox.
	maxShards = 64
)

// The lock's transaction idles while another connection migrates. If a timeout
// ended it, a second migrator would start beside the first, so both timeouts are
// turned off. Going through pg_settings skips one that an older server lacks.
const tryLock = `SELECT pg_try_advisory_xact_lock(hashtextextended($1, 0)), count(set_config(name, '0', true))
	FROM pg_settings WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')`

// Config says where the tables go.
type Config struct {
	// Schema is the PostgreSQL schema. The default is "pgonce".
	Schema string
	// InboxShards, from 2 to 64, hash-partitions the inbox table by biz ID. An
	// inbox that holds claims, or has another number of shards, is left as it is,
	// with an error. Zero takes the table as it finds it.
	InboxShards int
}

func (c Config) parse() (schema.Name, error) {
	name, err := schema.Parse(c.Schema)
	if err != nil {
		return "", fmt.Errorf("migrations: Config.Schema: %w", err)
	}
	if c.InboxShards != 0 && (c.InboxShards < 2 || c.InboxShards > maxShards) {
		return "", fmt.Errorf("migrations: Config.InboxShards is %d: use 2 to %d, or 0 for a plain table", c.InboxShards, maxShards)
	}
	return name, nil
}

// Apply brings the schema up to date. Any number of processes may call it at
// once, also behind PgBouncer in transaction mode. Where there is nothing to
// do it only reads, so it needs the privilege to create only on an upgrade.
//
// Producers, relays and consumers may keep running. Apply waits for a table in
// turns of half a second and lets them go on in between, and it builds indexes on
// large tables concurrently. If it is interrupted, the next call carries on.
func Apply(ctx context.Context, pool *pgxpool.Pool, cfg Config) error {
	name, err := cfg.parse()
	if err != nil {
		return err
	}
	if pool == nil {
		return errors.New("migrations: pool is nil: pass a connection pool")
	}
	err = name.Check(ctx, pool)
	if errors.Is(err, schema.ErrNotMigrated) {
		err = upgrade(ctx, pool, name)
	}
	if err == nil && cfg.InboxShards > 0 {
		err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, fmt.Sprintf(name.SQL(shardInbox), cfg.InboxShards))
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("migrate schema %s: %w", name, err)
	}
	return nil
}

func upgrade(ctx context.Context, pool *pgxpool.Pool, name schema.Name) error {
	db := open(pool)
	defer func() { _ = db.Close() }()

	guard, err := lock(ctx, db, name)
	if err != nil {
		return err
	}
	defer func() { _ = guard.Rollback() }()

	// CREATE SCHEMA needs a privilege even with IF NOT EXISTS, which a role
	// that was given its schema may lack.
	var exists bool
	err = db.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)`, string(name)).Scan(&exists)
	if err == nil && !exists {
		_, err = db.ExecContext(ctx, name.SQL(createSchema))
	}
	if err != nil {
		return err
	}
	if _, err := db.ExecContext(ctx, name.SQL(createVersionTable)); err != nil {
		return err
	}

	return applyPending(ctx, db, name)
}

// open connects apart from the pool, which may be too small for the two
// connections that an upgrade needs, and prepares no named statements.
func open(pool *pgxpool.Pool) *sql.DB {
	cfg := pool.Config()
	cfg.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	var options []stdlib.OptionOpenDB
	if cfg.BeforeConnect != nil {
		options = append(options, stdlib.OptionBeforeConnect(cfg.BeforeConnect))
	}
	if cfg.AfterConnect != nil {
		options = append(options, stdlib.OptionAfterConnect(cfg.AfterConnect))
	}
	return stdlib.OpenDB(*cfg.ConnConfig, options...)
}

// lock returns a transaction that holds the schema's migration lock. Unlike a
// session lock it cannot leak behind PgBouncer, and unlike a lock row it ends
// the moment its process dies. Those who wait hold no server connection.
func lock(ctx context.Context, db *sql.DB, name schema.Name) (*sql.Tx, error) {
	pause := pace.Backoff(20*time.Millisecond, 500*time.Millisecond)
	for deadline := time.Now().Add(lockWait); time.Now().Before(deadline); {
		tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return nil, err
		}
		var locked bool
		err = tx.QueryRowContext(ctx, tryLock, "pgonce migrations "+string(name)).Scan(&locked, new(int))
		if err == nil && locked {
			// A statement with arguments keeps its snapshot until the next statement.
			// A concurrent index build waits for all older snapshots, so it would never end.
			if _, err = tx.ExecContext(ctx, `SELECT`); err == nil {
				return tx, nil
			}
		}
		_ = tx.Rollback()
		if err != nil {
			return nil, err
		}
		if !pace.Sleep(ctx, pause.NextBackOff()) {
			return nil, ctx.Err()
		}
	}
	return nil, fmt.Errorf("another migrator has held the lock for %s: let it finish, or end its session", lockWait)
}
