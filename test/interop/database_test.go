package interop

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"
	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

var errRefused = errors.New("refused")

// Effect is the libraries' model of the table.
type Effect struct {
	ID         int64
	Key, Value string
}

func gormOn(ctx context.Context, db *gorm.DB, tx *sql.Tx) *gorm.DB {
	db = db.Session(&gorm.Session{NewDB: true, Context: ctx})
	db.Statement.ConnPool = tx
	return db
}

func (w *world) gorm(prepare bool) *gorm.DB {
	db, err := gorm.Open(postgres.Open(w.url), &gorm.Config{Logger: logger.Discard, PrepareStmt: prepare})
	require.NoError(w.t, err)
	pool, err := db.DB()
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, pool.Close()) })
	return db
}

func TestAtomicWithGORM(t *testing.T) {
	w := newWorld(t)
	ctx, box := t.Context(), w.box
	for _, prepare := range []bool{false, true} {
		db := w.gorm(prepare)
		for _, verdict := range []error{errRefused, nil} {
			event := outbox.Event{Topic: "orders", Type: "order.placed", BizID: fmt.Sprint(prepare, verdict), Payload: []byte{0, 0xff}}
			require.Equal(t, verdict, db.Transaction(func(tx *gorm.DB) error {
				require.NoError(t, tx.Create(&Effect{Key: event.BizID}).Error)
				_, err := box.EnqueueSQL(ctx, tx.Statement.ConnPool.(outbox.SQLTx), event)
				require.NoError(t, err)
				return verdict
			}))
			if verdict == nil {
				w.Enqueued(event)
				require.Len(t, w.effects(event.BizID), 1)
			} else {
				w.NotEnqueued(event)
				require.Empty(t, w.effects(event.BizID))
			}
		}
	}
}

func (w *world) sqlDB() *sql.DB {
	db := stdlib.OpenDBFromPool(w.pool)
	w.t.Cleanup(func() { require.NoError(w.t, db.Close()) })
	return db
}

func TestAtomicWithSqlxAndBun(t *testing.T) {
	w := newWorld(t)
	viaSqlx := sqlx.NewDb(w.sqlDB(), "pgx").MustBegin()
	defer viaSqlx.Rollback()
	viaBun, err := bun.NewDB(w.sqlDB(), pgdialect.New()).Begin()
	require.NoError(t, err)
	defer viaBun.Tx.Rollback()
	for name, tx := range map[string]interface {
		outbox.SQLTx
		Commit() error
	}{"sqlx": viaSqlx, "bun": viaBun.Tx} {
		event := outbox.Event{Topic: "orders", Type: "order.placed", BizID: name}
		_, err := w.box.EnqueueSQL(t.Context(), tx, event)
		require.NoError(t, err)
		w.NotEnqueued(event)
		require.NoError(t, tx.Commit())
		w.Enqueued(event)
	}
}

func TestOnceWithGORM(t *testing.T) {
	w := newWorld(t)
	db := w.gorm(false)
	in, id := w.newInbox(inbox.Config{}), inbox.Identity{Source: "psp", Type: "payment", BizID: "1"}
	for i, verdict := range []error{errRefused, nil, nil} {
		require.NoError(t, db.Transaction(func(tx *gorm.DB) error {
			applied, err := in.OnceSQL(t.Context(), tx.Statement.ConnPool.(*sql.Tx), id, func(ctx context.Context, tx *sql.Tx) error {
				return errors.Join(gormOn(ctx, db, tx).Create(&Effect{Key: "k", Value: fmt.Sprint(i)}).Error, verdict)
			})
			require.ErrorIs(t, err, verdict)
			require.Equal(t, i == 1, applied)
			return nil
		}))
	}
	require.Equal(t, []string{"1"}, w.effects("k"))
}

// pgxQueries and sqlQueries have the shape of sqlc's output for each driver.
type pgxQueries struct {
	db interface {
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		Query(context.Context, string, ...any) (pgx.Rows, error)
		QueryRow(context.Context, string, ...any) pgx.Row
		CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
		SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
	}
}

func (*pgxQueries) WithTx(tx pgx.Tx) *pgxQueries { return &pgxQueries{tx} }

func (q *pgxQueries) AddEffect(ctx context.Context, key, value string) error {
	var id int64
	return q.db.QueryRow(ctx, insertEffect+" RETURNING id", key, value).Scan(&id)
}

type sqlQueries struct {
	db interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		PrepareContext(context.Context, string) (*sql.Stmt, error)
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
		QueryRowContext(context.Context, string, ...any) *sql.Row
	}
}

func (*sqlQueries) WithTx(tx *sql.Tx) *sqlQueries { return &sqlQueries{tx} }

func (q *sqlQueries) AddEffect(ctx context.Context, key, value string) error {
	var id int64
	return q.db.QueryRowContext(ctx, insertEffect+" RETURNING id", key, value).Scan(&id)
}

func TestOnceAndOrderedThroughParkingWithEachLibrary(t *testing.T) {
	t.Parallel()
	type verdict func(inbox.Message) error
	withGORM := func(prepare bool) func(*world, *inbox.Inbox, verdict) {
		return func(w *world, in *inbox.Inbox, then verdict) {
			db := w.gorm(prepare)
			inbox.HandleSQL(in, "changed", inbox.Raw, func(ctx context.Context, tx *sql.Tx, m inbox.Message, _ []byte) error {
				db := gormOn(ctx, db, tx)
				nested := db.Transaction(func(db *gorm.DB) error {
					return errors.Join(db.Create(&Effect{Key: m.Key, Value: "undone"}).Error, errRefused)
				})
				if !errors.Is(nested, errRefused) {
					return fmt.Errorf("the nested transaction: %w", nested)
				}
				return errors.Join(db.Create(&Effect{Key: m.Key, Value: m.BizID}).Error, then(m))
			})
		}
	}
	for name, handle := range map[string]func(*world, *inbox.Inbox, verdict){
		"GORM":          withGORM(false),
		"GORM prepared": withGORM(true),
		"Bun": func(w *world, in *inbox.Inbox, then verdict) {
			db := bun.NewDB(w.sqlDB(), pgdialect.New())
			inbox.HandleSQL(in, "changed", inbox.Raw, func(ctx context.Context, tx *sql.Tx, m inbox.Message, _ []byte) error {
				_, err := db.NewInsert().Conn(tx).Model(&Effect{Key: m.Key, Value: m.BizID}).Column("key", "value").Exec(ctx)
				return errors.Join(err, then(m))
			})
		},
		"sqlx": func(w *world, in *inbox.Inbox, then verdict) {
			db := sqlx.NewDb(w.sqlDB(), "pgx")
			inbox.HandleSQL(in, "changed", inbox.Raw, func(ctx context.Context, tx *sql.Tx, m inbox.Message, _ []byte) error {
				query, args, err := db.BindNamed(`INSERT INTO effects (key, value) VALUES (:key, :value) RETURNING id`, Effect{Key: m.Key, Value: m.BizID})
				if err == nil {
					err = (&sqlx.Tx{Tx: tx, Mapper: db.Mapper}).GetContext(ctx, &Effect{}, query, args...)
				}
				return errors.Join(err, then(m))
			})
		},
		"sqlc pgx": func(w *world, in *inbox.Inbox, then verdict) {
			queries := &pgxQueries{w.pool}
			inbox.Handle(in, "changed", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
				return errors.Join(queries.WithTx(tx).AddEffect(ctx, m.Key, m.BizID), then(m))
			})
		},
		"sqlc sql": func(_ *world, in *inbox.Inbox, then verdict) {
			queries := &sqlQueries{}
			inbox.HandleSQL(in, "changed", inbox.Raw, func(ctx context.Context, tx *sql.Tx, m inbox.Message, _ []byte) error {
				return errors.Join(queries.WithTx(tx).AddEffect(ctx, m.Key, m.BizID), then(m))
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			w.exec(`SELECT enqueue('shop', 'orders', 'changed', '', key, key || n)
				FROM generate_series(1, 2) AS copy, generate_series(1, 3) AS n, unnest('{a,b}'::text[]) AS key ORDER BY copy, n`)
			var mended atomic.Bool
			in := w.newInbox(inbox.Config{})
			handle(w, in, func(m inbox.Message) error {
				if m.BizID == "a2" && !mended.Load() {
					return inbox.Permanent(errRefused)
				}
				return nil
			})
			require.ErrorContains(t, w.Pump(in, "orders"), `"a2" of type "changed" is parked: refused`)
			require.Equal(t, []string{"a1"}, w.effects("a"))
			require.Equal(t, []string{"b1", "b2", "b3"}, w.effects("b"))

			mended.Store(true)
			w.exec(`UPDATE inbox_aside SET parked_at = NULL, attempts = 0`)
			testenv.Eventually(t, "the retry", func() bool { return w.Pump(in, "orders") == nil })
			require.Equal(t, []string{"a1", "a2", "a3"}, w.effects("a"))
		})
	}
}
