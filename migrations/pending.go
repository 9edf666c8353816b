package migrations

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

const (
	// While a migration waits for a table, everyone who comes later queues behind it.
	// One long transaction would thus stop all handlers. So the migration gives up
	// soon, and tries again when the queue has passed.
	waitBriefly = "SET LOCAL lock_timeout = '500ms';\n"

	// A table of up to a megabyte is indexed in milliseconds. That is better done under
	// a lock, as a concurrent build waits for every older snapshot in the database.
	// The second column is NULL if the index does not exist.
	indexState = `SELECT pg_relation_size($1::text::regclass) <= 1 << 20,
		(SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass($2::text))`

	gooseUp = "-- +goose Up\n"
)

// A migration says CREATE INDEX CONCURRENTLY for an index on a released table. That
// cannot run in a transaction, so it is taken out and run before the rest of the
// file. The index's columns must therefore come from an earlier migration.
var concurrentIndex = regexp.MustCompile(`(?m)^CREATE INDEX CONCURRENTLY (\w+) ON (\S+) [^;]+;`)

// inTransaction makes ordinary index builds of the concurrent ones.
func inTransaction(statements string) string {
	return strings.ReplaceAll(statements, "CREATE INDEX CONCURRENTLY", "CREATE INDEX")
}

// index is one that is built apart from its migration's transaction.
type index struct{ name, table, create string }

// applyPending runs the migrations that the schema lacks, each in a transaction of its own.
func applyPending(ctx context.Context, db *sql.DB, name schema.Name) error {
	files, err := render(name)
	if err != nil {
		return err
	}
	indexes := map[string][]index{}
	for path, file := range files {
		text := string(file.Data)
		for _, match := range concurrentIndex.FindAllStringSubmatch(text, -1) {
			indexes[path] = append(indexes[path], index{name: name.SQL("{schema}." + match[1]), table: match[2], create: match[0]})
		}
		file.Data = []byte(strings.Replace(concurrentIndex.ReplaceAllString(text, ""), gooseUp, gooseUp+waitBriefly, 1))
	}
	store, err := database.NewStore(database.DialectPostgres, name.SQL(`{schema}.schema_version`))
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectCustom, db, files,
		goose.WithStore(createdStore{store}), goose.WithDisableGlobalRegistry(true))
	if err != nil {
		return err
	}
	current, err := provider.GetDBVersion(ctx)
	if err != nil {
		return err
	}
	for _, migration := range provider.ListSources() {
		if migration.Version <= current {
			continue
		}
		for _, index := range indexes[migration.Path] {
			if err := retryWhileInUse(ctx, func() error { return index.build(ctx, db) }); err != nil {
				return fmt.Errorf("build index %s: %w", index.name, err)
			}
		}
		if err := retryWhileInUse(ctx, func() error { _, err := provider.UpByOne(ctx); return err }); err != nil {
			return err
		}
	}
	return nil
}

// build creates the index, unless an earlier run has.
func (i index) build(ctx context.Context, db *sql.DB) error {
	var small bool
	var valid sql.NullBool
	if err := db.QueryRowContext(ctx, indexState, i.table, i.name).Scan(&small, &valid); err != nil || valid.Bool {
		return err
	}
	// A concurrent build that was interrupted leaves an index that no query can use.
	if exists := valid.Valid; exists {
		if _, err := db.ExecContext(ctx, "DROP INDEX CONCURRENTLY "+i.name); err != nil {
			return err
		}
	}
	create := i.create
	if small {
		create = waitBriefly + inTransaction(create)
	}
	_, err := db.ExecContext(ctx, create)
	return err
}

// retryWhileInUse calls try until it no longer fails for want of a lock.
func retryWhileInUse(ctx context.Context, try func() error) error {
	pause := pace.Backoff(time.Second, 3*time.Second)
	for deadline := time.Now().Add(lockWait); ; {
		err := try()
		refusal, ok := errors.AsType[*pgconn.PgError](err)
		if !ok || refusal.Code != pgerrcode.LockNotAvailable && refusal.Code != pgerrcode.DeadlockDetected {
			return err
		}
		if time.Now().After(deadline) || !pace.Sleep(ctx, pause.NextBackOff()) {
			return fmt.Errorf("a table stayed in use: end the long transaction, dump or vacuum that pg_stat_activity shows, "+
				"or stop consumers with slow handlers for a moment, and migrate again: %w", errors.Join(err, ctx.Err()))
		}
	}
}

// createdStore tells goose that the version table exists. Its own check does
// not understand a quoted schema.
type createdStore struct{ database.Store }

func (createdStore) TableExists(context.Context, database.DBTxConn) (bool, error) { return true, nil }
