package inbox_test

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
)

func identities(bizIDs ...string) (ids []inbox.Identity) {
	for _, bizID := range bizIDs {
		ids = append(ids, inbox.Identity{Source: "bank", Type: "paid", BizID: bizID})
	}
	return ids
}

func numberedIdentities(n int) (ids []inbox.Identity) {
	for i := range n {
		ids = append(ids, identities(strconv.Itoa(i))...)
	}
	return ids
}

// onceMany commits a call of OnceMany whose function returns verdict.
func (w *world) onceMany(c *consumer, ids []inbox.Identity, verdict error) (applied []int, err error) {
	ctx := w.t.Context()
	commitErr := pgx.BeginFunc(ctx, w.db, func(tx pgx.Tx) error {
		applied, err = c.OnceMany(ctx, tx, ids, func(ctx context.Context, tx pgx.Tx, fresh []int) error {
			_, err := tx.Exec(ctx, w.schema.SQL(`INSERT INTO {schema}.effects (n) SELECT unnest($1::int[])`), fresh)
			return errors.Join(err, verdict)
		})
		return nil
	})
	return applied, errors.Join(err, commitErr)
}

func TestContainedManyClaimsTakeOneSubtransaction(t *testing.T) {
	t.Parallel()
	for _, n := range []int{200, 20_000} {
		w := newWorld(t, single)
		applied, err := w.onceMany(w.build(inbox.Config{}), numberedIdentities(n), nil)
		require.NoError(t, err)
		require.Len(t, applied, n)
		require.Equal(t, n, w.count(claims))
		require.Equal(t, []int{1}, column[int](w, `SELECT count(DISTINCT xmin::text) FROM `+claims))
	}
}

func TestOnceManyRunsOnlyWhatIsNew(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{})
	awkward := identities("z", "é", `"q\`, "nul\x00", "bad\xff", "null", "z", "<a>")

	broken := errors.New("broken")
	_, err := w.onceMany(c, awkward, broken)
	require.ErrorIs(t, err, broken)
	require.Zero(t, w.count(claims)+w.count(effects), "a failure is undone, though the caller commits")

	for _, i := range []int{1, 3} {
		applied, err := w.onceMany(c, awkward[i:i+1], nil)
		require.NoError(t, err)
		require.Equal(t, []int{0}, applied)
	}
	applied, err := w.onceMany(c, awkward, nil)
	require.NoError(t, err)
	require.Equal(t, []int{0, 2, 4, 5, 7}, applied)

	for _, nothingNew := range [][]inbox.Identity{awkward, nil} {
		applied, err = w.onceMany(c, nothingNew, broken)
		require.NoError(t, err)
		require.Empty(t, applied)
	}
	_, err = w.onceMany(c, identities("a", ""), nil)
	require.ErrorContains(t, err, "ids[1].BizID is empty")

	db := stdlib.OpenDBFromPool(w.db)
	defer db.Close()
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	applied, err = c.OnceManySQL(t.Context(), tx, identities("z", "new"), func(context.Context, *sql.Tx, []int) error { return nil })
	require.NoError(t, err)
	require.Equal(t, []int{1}, applied)
}

func TestOnceManyInOppositeOrdersDoesNotDeadlock(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{})
	forwards, backwards := numberedIdentities(20_000), numberedIdentities(20_000)
	slices.Reverse(backwards)
	var both errgroup.Group
	for _, ids := range [][]inbox.Identity{forwards, backwards} {
		both.Go(func() error { _, err := w.onceMany(c, ids, nil); return err })
	}
	require.NoError(t, both.Wait())
	require.Equal(t, 20_000, w.count(effects))
}
