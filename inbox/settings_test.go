package inbox_test

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestPortableWhateverTheSessionsSettings(t *testing.T) {
	t.Parallel()
	for _, queryMode := range testenv.QueryModes() {
		t.Run(queryMode, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			plain := w.start(inbox.Config{Consumer: "dépôt"}, nil)
			plain.send(record("é", 0)).await()
			require.NoError(t, plain.stop())

			w.url += testenv.OddSettings(queryMode)
			var broken atomic.Bool
			var seen atomic.Pointer[inbox.Message]
			fail := failing("é-1", &broken, errors.New("cassé"))
			c := w.start(inbox.Config{Consumer: "dépôt", MaxAttempts: 1}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
				if m.BizID == "é-1" {
					seen.Store(&m)
				}
				return fail(ctx, tx, m)
			})
			records := series("é", 3)
			records[1].Time, records[1].Headers["x"] = time.Date(2030, 2, 13, 4, 5, 6, 7000, time.UTC), "\\\x00é"
			c.send(records...).await()
			require.Equal(t, 1, w.count(parkedRows+` AND key = 'é' AND reason = 'cassé'`))
			broken.Store(false)
			w.retry(false)
			w.awaitCount(aside, 0)
			require.Equal(t, ids("é", 3), w.applied("é"))
			require.Equal(t, records[1].Time, seen.Load().Time)
			require.Equal(t, records[1].Headers, seen.Load().Headers)

			id := inbox.Identity{Source: "shop", Type: changed, BizID: "é-2"}
			require.False(t, c.once(id))
			db := stdlib.OpenDBFromPool(c.pool)
			defer db.Close()
			tx, err := db.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			defer tx.Rollback()
			ran, err := c.OnceSQL(t.Context(), tx, id, func(context.Context, *sql.Tx) error { return nil })
			require.NoError(t, err)
			require.False(t, ran)
			added, err := c.Import(t.Context(), func(yield func(inbox.Identity, error) bool) { yield(id, nil) })
			require.NoError(t, err)
			require.Zero(t, added)
			require.Equal(t, 3, w.count(claims))
		})
	}
}

func (c *consumer) once(id inbox.Identity) (ran bool) {
	c.t.Helper()
	require.NoError(c.t, pgx.BeginFunc(context.Background(), c.pool, func(tx pgx.Tx) (err error) {
		ran, err = c.Once(context.Background(), tx, id, nothing)
		return err
	}))
	return ran
}

func TestOnceForAClaimThatWasStoredGarbled(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`INSERT INTO {schema}.inbox (consumer, source, type, biz_id) VALUES ('stock', 'shop', 'changed', 'Ã©-0'), ('stock', 'shop', 'changed', 'Ã©-9')`)
	w.url += "&client_encoding=LATIN1"
	c := w.start(inbox.Config{}, nil)
	c.send(series("é", 2)...).await()
	require.Equal(t, []string{"é-1"}, w.applied("é"))
	require.False(t, c.once(inbox.Identity{Source: "shop", Type: changed, BizID: "é-9"}))
}

func TestTheShorterIdleLimitWins(t *testing.T) {
	t.Parallel()
	for preset, want := range map[string]string{"24h": "35s", "20s": "20s"} {
		w := newWorld(t, single)
		w.url += "&idle_in_transaction_session_timeout=" + preset
		w.start(inbox.Config{}, func(_ context.Context, tx handlerTx, _ inbox.Message) error {
			return tx.exec(`UPDATE {schema}.effects SET biz_id = current_setting('idle_in_transaction_session_timeout')::bytea`)
		}).send(record("k", 0)).await()
		require.Equal(t, []string{want}, w.applied("k"))
	}
}

func TestOrderedWhenAPolicyHidesTheRowsAside(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	var broken atomic.Bool
	c := w.start(inbox.Config{MaxAttempts: 1}, failing("k-0", &broken, errBroken))
	c.send(record("k", 0)).await()
	w.exec(`ALTER TABLE {schema}.inbox_aside ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
	sent := c.send(record("k", 1))
	testenv.Eventually(t, "the claim to fail", func() bool { return c.logs.Count("a transaction failed") > 0 || sent.acknowledged.Load() > 0 })
	c.awaitUnready("row-level security")
	require.Empty(t, w.applied("k"))
	w.exec(`ALTER TABLE {schema}.inbox_aside DISABLE ROW LEVEL SECURITY`)
	sent.await()
	require.Equal(t, 2, w.count(aside))
}

func TestAHandlersSettingsReachNoOtherMessage(t *testing.T) {
	t.Parallel()
	const path, tenant = "search_path", "app.tenant"
	for name, c := range map[string]struct{ statement, setting string }{
		"set_config":             {`SELECT set_config('search_path', 'tenant', true)`, path},
		"SET LOCAL":              {"-- name: Choose\nset local app.tenant = 'tenant'", tenant},
		"SET":                    {`SELECT 1; SET app.tenant = 'tenant'`, tenant},
		"set_config for good":    {`SELECT set_config('app.tenant', 'tenant', false)`, tenant},
		"in a function":          {`SELECT {schema}.choose(true)`, path},
		"in a function for good": {`SELECT {schema}.choose(false)`, path},
	} {
		t.Run(name, func(t *testing.T) {
			inModes(t, func(t *testing.T, w *world) {
				w.exec(`CREATE TABLE {schema}.seen (value text, kept text);
					CREATE FUNCTION {schema}.choose(local boolean) RETURNS text LANGUAGE sql AS $$ SELECT set_config('search_path', 'tenant', local) $$`)
				if w.mode == single {
					w.tune = func(c *pgxpool.Config) {
						c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
							_, err := conn.Exec(ctx, `SET work_mem = '7MB'`)
							return err
						}
					}
				} else {
					w.url += "&work_mem=7MB"
				}
				consumer := w.start(inbox.Config{MaxAttempts: 1}, func(_ context.Context, tx handlerTx, m inbox.Message) error {
					if n, _ := strconv.Atoi(string(m.Payload)); m.Key == "warm" {
						return nil
					} else if n%2 == 0 {
						return tx.exec(c.statement)
					}
					return tx.exec(`INSERT INTO {schema}.seen VALUES (current_setting($1, true), current_setting('work_mem'))`, c.setting)
				}).warm()
				consumer.send(series("k", 12)...).await()
				require.Equal(t, ids("k", 12), w.applied("k"))
				require.Equal(t, 6, w.count(`{schema}.seen WHERE value IS DISTINCT FROM 'tenant' AND kept = '7MB'`))
			}, single, shared, sharedSQL)
		})
	}
}

func TestInboxesOnOnePoolLeaveAConnectionFree(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	pool := testenv.Connect(t, w.url+"&pool_max_conns=4")
	var running, most atomic.Int64
	var full sync.WaitGroup
	full.Add(1)
	var consumers []*consumer
	for _, name := range []string{"stock", "billing"} {
		c := &consumer{feed: newFeed(t), pool: pool}
		logger, _ := testenv.Logger(t)
		var err error
		c.Inbox, err = inbox.New(pool, inbox.Config{Consumer: name, Schema: string(w.schema), MaxAttempts: 1, Logger: logger})
		require.NoError(t, err)
		handle(c.Inbox, single, w.schema, changed, func(ctx context.Context, _ handlerTx, _ inbox.Message) error {
			most.Store(max(most.Load(), running.Add(1)))
			defer running.Add(-1)
			full.Wait()
			return pool.Ping(ctx)
		})
		c.run(c.feed).awaitReady()
		consumers = append(consumers, c)
	}
	sent := []*receipts{consumers[0].send(interleaved(6, 1)...), consumers[1].send(interleaved(6, 1)...)}
	testenv.Eventually(t, "handlers to fill the budget", func() bool { return running.Load() >= 3 })
	full.Done()
	for _, s := range sent {
		s.await()
	}
	require.EqualValues(t, 3, most.Load())
	require.Equal(t, 12, w.count(effects))
}

func TestAChangedTableCostsNoAttempt(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"cache_statement", "cache_describe", "prepared by name"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			w.exec(`CREATE TABLE {schema}.stock AS SELECT 1 AS n`)
			query := w.schema.SQL(`SELECT * FROM {schema}.stock WHERE n = $1`)
			w.tune = func(c *pgxpool.Config) {
				switch how {
				case "cache_describe":
					c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
					w.exec(`ALTER TABLE {schema}.stock ADD COLUMN name text`)
				case "prepared by name":
					c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error { _, err := conn.Prepare(ctx, query, query); return err }
				}
			}
			c := w.build(inbox.Config{MaxAttempts: 1})
			inbox.Handle(c.Inbox, changed, inbox.Raw, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, _ []byte) error {
				rows, _ := tx.Query(ctx, query, 1)
				_, err := pgx.CollectRows(rows, pgx.RowToMap)
				return err
			})
			c.run(c.feed).send(interleaved(4, 4)...).await()
			w.exec(`ALTER TABLE {schema}.stock ADD COLUMN colour text`)
			c.send(interleaved(4, 8)...).await()
			require.Zero(t, w.count(aside))
		})
	}
}
