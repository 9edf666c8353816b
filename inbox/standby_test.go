package inbox_test

import (
	"context"
	"errors"
	"iter"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// replicated is a world on a primary of its own, with a standby.
type replicated struct {
	*world
	primary   *stack.Postgres
	standby   *stack.Standby
	superuser *pgxpool.Pool
}

func newReplicated(t *testing.T) *replicated {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	r := &replicated{world: newWorldAt(t, single, primary.URL()), primary: primary, superuser: testenv.Connect(t, primary.AdminURL("postgres"))}
	r.standby = testenv.Standby(t, primary)
	return r
}

// cancelWaits cancels n commits that wait for the standby, as a client's timeout does.
func (r *replicated) cancelWaits(n int, meanwhile func()) {
	r.t.Helper()
	testenv.Eventually(r.t, "commits that wait for the standby", func() bool {
		meanwhile()
		tag, err := r.superuser.Exec(context.Background(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
		require.NoError(r.t, err)
		n -= int(tag.RowsAffected())
		return n <= 0
	})
}

func TestAcknowledgedLastWhileTheSynchronousStandbyIsAway(t *testing.T) {
	r := newReplicated(t)
	require.NoError(t, r.standby.SetSynchronous(t.Context(), true))
	r.url += "&synchronous_commit=off&client_min_messages=error"
	var broken atomic.Bool
	fail := failing("bad-0", &broken, errBroken)
	r.exec(`CREATE PROCEDURE {schema}.hurry() LANGUAGE plpgsql AS $$ BEGIN SET LOCAL synchronous_commit = off; END $$`)
	c := r.start(inbox.Config{MaxAttempts: 1, Filter: memoryFilter(t)}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
		return errors.Join(tx.exec(`CALL {schema}.hurry()`), fail(ctx, tx, m))
	})
	c.send(record("k", 0)).await()

	// The first commit of each is cancelled, so it is visible. Each retry meets a duplicate.
	for _, records := range [][]inbox.Record{series("k", 3)[1:], series("bad", 1)} {
		r.standby.CutReplication()
		sent := c.send(records...)
		r.cancelWaits(3, func() { require.Zero(t, sent.acknowledged.Load()) })
		require.Zero(t, sent.acknowledged.Load())
		r.standby.RestoreReplication()
		sent.await()
	}

	require.NoError(t, r.standby.Promote(t.Context()))
	r.db = testenv.Connect(t, r.standby.URL())
	require.Equal(t, ids("k", 3), r.applied("k"))
	require.Equal(t, 1, r.count(aside))
}

func TestOnceWaitsForTheStandbyToHaveADuplicatesClaim(t *testing.T) {
	r := newReplicated(t)
	c, id := r.build(inbox.Config{}), inbox.Identity{Source: "shop", Type: changed, BizID: "x"}
	r.exec(`SELECT {schema}.claim('stock', 'shop', 'changed', 'x')`)
	require.NoError(t, r.standby.SetSynchronous(t.Context(), true))
	r.standby.CutReplication()

	for name, repeat := range map[string]func(context.Context){
		"Once": func(ctx context.Context) {
			_ = pgx.BeginFunc(ctx, c.pool, func(tx pgx.Tx) error { _, err := c.Once(ctx, tx, id, nothing); return err })
		},
		"claim": func(ctx context.Context) {
			_, _ = c.pool.Exec(ctx, r.schema.SQL(`SELECT {schema}.claim('stock', 'shop', 'changed', 'x')`))
		},
		"Import": func(ctx context.Context) {
			_, _ = c.Import(ctx, iter.Seq2[inbox.Identity, error](func(yield func(inbox.Identity, error) bool) { yield(id, nil) }))
		},
	} {
		done := make(chan struct{})
		go func() { repeat(t.Context()); close(done) }()
		testenv.Eventually(t, name+" to wait for the standby", func() bool {
			select {
			case <-done:
				t.Fatal(name, "did not wait")
			default:
			}
			tag, err := r.superuser.Exec(t.Context(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
			return err == nil && tag.RowsAffected() > 0
		})
		await(t, done)
	}
}

func TestConsumerLeavesAPrimaryThatTurnsReadOnly(t *testing.T) {
	r := newReplicated(t)
	r.url = r.standby.FailoverURL(r.url)
	c := r.start(inbox.Config{MaxAttempts: 1}, nil)
	c.send(interleaved(4, 2)...).await()

	require.NoError(t, r.standby.CatchUp(t.Context()))
	require.NoError(t, r.primary.Set(t.Context(), "default_transaction_read_only", "on"))
	require.NoError(t, r.standby.Promote(t.Context()))
	c.send(interleaved(4, 4)...).await()
	r.db = testenv.Connect(t, r.standby.URL())
	r.requireInterleaved(4, 4)
	require.Zero(t, r.count(aside))
}

func (w *world) epoch() int64 { return column[int64](w, `SELECT {schema}.inbox_epoch()`)[0] }

func TestHealingClaimsNothingUnderAnEpochThatHasPassed(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var broken atomic.Bool
		c := w.start(inbox.Config{MaxAttempts: 1}, failing("bad-0", &broken, errBroken))
		before := place.WithEpoch(t.Context(), w.epoch())
		c.sendUnder(before, record("k", 0)).await()

		w.exec(`TRUNCATE {schema}.inbox, {schema}.effects`) // as a restore does
		stale := c.sendUnder(before, record("k", 1), record("k", 2), record("bad", 0), inbox.Record{Topic: "orders", Key: "no identity"})
		c.sendUnder(place.WithEpoch(t.Context(), w.epoch()), series("k", 3)...).await()
		await(t, stale.all)
		require.Zero(t, stale.acknowledged.Load())
		require.Equal(t, ids("k", 3), w.applied("k"))
		require.Zero(t, w.count(aside))
	})
}

// The consumer has read the key's second row when a restore brings the first one back.
func TestOrderedWhenARestoreBringsBackARowAside(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	var broken atomic.Bool
	first, restored := failing("k-0", &broken, errBroken), make(chan struct{})
	var conflicted atomic.Bool
	c := w.start(inbox.Config{MaxAttempts: 1}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
		if m.BizID == "k-1" && !conflicted.Swap(true) {
			go func() {
				defer close(restored)
				w.exec(`TRUNCATE {schema}.inbox, {schema}.effects;
					INSERT INTO {schema}.inbox_aside OVERRIDING SYSTEM VALUE SELECT * FROM {schema}.backup`)
			}()
			w.awaitBlocked()
			return tx.exec(`DO $$ BEGIN RAISE serialization_failure; END $$`)
		}
		return first(ctx, tx, m)
	})
	c.send(series("k", 2)...).await()
	w.exec(`CREATE TABLE {schema}.backup AS SELECT * FROM {schema}.inbox_aside WHERE biz_id = 'k-0';
		UPDATE {schema}.backup SET parked_at = NULL`)
	broken.Store(false)
	w.retry(false)
	await(t, restored)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("k", 2), w.applied("k"))
}
