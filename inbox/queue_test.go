package inbox_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

const queuedEffect = `INSERT INTO {schema}.effects (key, biz_id) VALUES ($1, $2)`

// startQueueing runs a consumer whose handler queues its effect, and then calls then.
func (w *world) startQueueing(cfg inbox.Config, then func(context.Context, pgx.Tx, inbox.Message) error) *consumer {
	c := w.build(cfg)
	one := func(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
		bizID := []byte(m.BizID)
		if err := inbox.Queue(ctx, tx, w.schema.SQL(queuedEffect), []byte(m.Key), bizID); err != nil {
			return err
		}
		clear(bizID) // A caller may reuse its buffer.
		return then(ctx, tx, m)
	}
	if w.mode != batch {
		inbox.Handle(c.Inbox, changed, inbox.Raw, one)
		return c.run(c.feed)
	}
	inbox.HandleBatch(c.Inbox, changed, inbox.Raw, func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, _ [][]byte) error {
		for _, m := range ms {
			if err := one(ctx, tx, m, nil); err != nil {
				return err
			}
		}
		return nil
	})
	return c.run(c.feed)
}

func TestQueuedStatementsAndEventsShareRoundTrips(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		box, err := outbox.New(outbox.Config{Source: "stock", Schema: string(w.schema)})
		require.NoError(t, err)
		tap := w.tapped(5)
		c := w.startQueueing(inbox.Config{Concurrency: 1}, func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
			_, err := box.EnqueueQueued(ctx, tx, outbox.Event{Topic: "replies", Type: "done", Key: m.Key, BizID: m.BizID, Payload: []byte("a reply")})
			return err
		})
		c.send(interleaved(3, 200)...).await()
		w.requireInterleaved(3, 200)
		require.Equal(t, ids("k1", 200), column[string](w, `SELECT biz_id FROM {schema}.outbox WHERE key = 'k1' ORDER BY position`))
		if trips := tap.count("a reply"); w.mode == single {
			require.Equal(t, 600, trips)
		} else {
			require.Less(t, trips, 30)
		}
	})
}

func TestOrderedAQueuedStatementRunsBeforeAnyLaterOne(t *testing.T) {
	t.Parallel()
	w := newWorld(t, shared)
	w.exec(`CREATE TABLE {schema}.later (biz_id bytea UNIQUE)`)
	w.exec(`ALTER TABLE {schema}.effects ADD UNIQUE (biz_id)`)
	w.exec(`ALTER TABLE {schema}.later ADD FOREIGN KEY (biz_id) REFERENCES {schema}.effects (biz_id)`)
	insert := w.schema.SQL(`INSERT INTO {schema}.later VALUES ($1) RETURNING 1`)
	ways := map[string]func(context.Context, pgx.Tx, []byte) error{
		"Exec": func(ctx context.Context, tx pgx.Tx, id []byte) error { _, err := tx.Exec(ctx, insert, id); return err },
		"Query": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			rows, _ := tx.Query(ctx, insert, id)
			rows.Close()
			return rows.Err()
		},
		"QueryRow": func(ctx context.Context, tx pgx.Tx, id []byte) error { return tx.QueryRow(ctx, insert, id).Scan(nil) },
		"SendBatch": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			var b pgx.Batch
			b.Queue(insert, id)
			return tx.SendBatch(ctx, &b).Close()
		},
		"CopyFrom": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			_, err := tx.CopyFrom(ctx, pgx.Identifier{string(w.schema), "later"}, []string{"biz_id"}, pgx.CopyFromRows([][]any{{id}}))
			return err
		},
		"Conn": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			_, err := tx.Conn().Exec(ctx, insert, id)
			return err
		},
		"kept Conn": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			conn := tx.Conn()
			if err := inbox.Queue(ctx, tx, insert, id); err != nil {
				return err
			}
			return conn.QueryRow(ctx, w.schema.SQL(`SELECT 1 FROM {schema}.later WHERE biz_id = $1`), id).Scan(nil)
		},
		"savepoint": func(ctx context.Context, tx pgx.Tx, id []byte) error {
			// The rollback takes back what was queued in the savepoint, and nothing else.
			undone := errors.New("undone")
			err := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errors.Join(inbox.Queue(ctx, tx, insert, id), undone) })
			if !errors.Is(err, undone) {
				return fmt.Errorf("the savepoint: %w", err)
			}
			return inbox.Queue(ctx, tx, insert, id)
		},
	}
	c := w.startQueueing(inbox.Config{MaxAttempts: 1}, func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
		return ways[m.Key](ctx, tx, []byte(m.BizID))
	})
	for way := range ways {
		c.send(series(way, 10)...).await()
		require.Empty(t, column[string](w, `SELECT reason FROM `+parkedRows), way)
		require.Equal(t, ids(way, 10), w.applied(way))
	}
	require.Equal(t, 10*len(ways), w.count("{schema}.later"))
}

func TestAQueuedStatementsFailureIsBlamedOnItsOwnMessage(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		type bad struct {
			sql    string
			args   []any
			reason string
		}
		bads := map[string]bad{
			"k3-0":  {`SELECT 1 / $1::int`, []any{0}, "division by zero"},
			"k10-0": {`SELECT no_such_column`, nil, "no_such_column"},
			"k20-0": {`SELECT $1::int`, []any{struct{}{}}, "encode"},
			"k30-0": {`COMMIT`, nil, "only lent"},
			"k40-0": {`/* done */ commit`, nil, "only lent"},
		}
		c := w.startQueueing(inbox.Config{Concurrency: 1, MaxAttempts: 1}, func(ctx context.Context, tx pgx.Tx, m inbox.Message) error {
			if b, is := bads[m.BizID]; is {
				_ = inbox.Queue(ctx, tx, b.sql, b.args...)
			} else if len(m.Key) == 3 && m.Key[2] == '5' {
				_, _ = tx.Exec(ctx, `SELECT 1`) // It meets a neighbour's error, and hides it.
			}
			return nil
		}).warm()
		c.send(interleaved(50, 1)...).await()
		require.Equal(t, 64+50-len(bads), w.count(effects))
		require.Equal(t, len(bads), w.count(aside))
		for bizID, b := range bads {
			require.Contains(t, column[string](w, `SELECT reason FROM `+parkedRows+` AND biz_id = $1`, bizID)[0], b.reason)
		}
	})
}

func TestAQueueIsSentBeforeItGrowsLarge(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	tap := w.tapped(5)
	c := w.startQueueing(inbox.Config{}, func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error {
		for range 10_000 {
			if err := inbox.Queue(ctx, tx, w.schema.SQL(queuedEffect), []byte("one of many"), nil); err != nil {
				return err
			}
		}
		return nil
	})
	c.send(record("k", 0)).await()
	require.Equal(t, 10_001, w.count(effects))
	require.Equal(t, 11, tap.count("one of many"))
}

func TestQueueRunsAtOnceInATransactionOfTheCallers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	require.NoError(t, pgx.BeginFunc(t.Context(), w.db, func(tx pgx.Tx) error {
		return inbox.Queue(t.Context(), tx, w.schema.SQL(queuedEffect), []byte("k"), []byte("k-0"))
	}))
	require.Equal(t, ids("k", 1), w.applied("k"))
}

func TestQueueingWhileReadingRowsAndReusingABuffer(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`CREATE TABLE {schema}.documents (body jsonb)`)
	c := w.startQueueing(inbox.Config{MaxAttempts: 1}, func(ctx context.Context, tx pgx.Tx, _ inbox.Message) error {
		var n int64
		var document json.RawMessage
		rows, _ := tx.Query(ctx, `SELECT generate_series(1, 3000)`)
		_, err := pgx.ForEachRow(rows, []any{&n}, func() error {
			document = strconv.AppendInt(document[:0], n, 10)
			return inbox.Queue(ctx, tx, w.schema.SQL(`INSERT INTO {schema}.documents VALUES ($1)`), document)
		})
		return err
	})
	c.send(record("k", 0)).await()
	require.Equal(t, []int{3000}, column[int](w, `SELECT count(DISTINCT body) FROM {schema}.documents`))
}
