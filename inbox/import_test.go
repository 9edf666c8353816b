package inbox_test

import (
	"iter"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
)

func processed(bizIDs ...string) iter.Seq2[inbox.Identity, error] {
	return func(yield func(inbox.Identity, error) bool) {
		for _, bizID := range bizIDs {
			if !yield(inbox.Identity{Source: "shop", Type: changed, BizID: bizID}, nil) {
				return
			}
		}
	}
}

func TestOnceForImportedIdentities(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	odd := []string{"a\x00", "\xff", strings.Repeat("long", 100), `'); --{"\`}
	c := w.start(inbox.Config{}, nil)
	for _, want := range []int64{6, 0} {
		added, err := c.Import(t.Context(), processed(append(odd, "k-0", "k-2", "k-0")...))
		require.NoError(t, err)
		require.Equal(t, want, added)
	}
	records := series("k", 4)
	for _, bizID := range odd {
		records = append(records, with(record("k", 9), wire.BizID, bizID))
	}
	c.send(records...).await()
	require.Equal(t, []string{"k-1", "k-3"}, w.applied("k"))
	require.Zero(t, c.logs.Count("payload differs"))
}

func TestImportCommitsAsItReadsAndResumesAfterAnError(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{})
	added, err := c.Import(t.Context(), func(yield func(inbox.Identity, error) bool) {
		for i := range 5001 {
			yield(inbox.Identity{Source: "shop", Type: changed, BizID: "k-" + strconv.Itoa(i)}, nil)
		}
		require.Equal(t, 5000, w.count(claims))
		yield(inbox.Identity{}, errBroken)
	})
	require.ErrorIs(t, err, errBroken)
	require.EqualValues(t, 5000, added)

	added, err = c.Import(t.Context(), processed(ids("k", 5002)...))
	require.NoError(t, err)
	require.EqualValues(t, 2, added)
}

func TestImportOutlastsADeadlockWithCodeThatClaims(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.isolate("serializable")
	c := w.build(inbox.Config{})
	old, err := w.db.Begin(t.Context())
	require.NoError(t, err)
	defer old.Rollback(t.Context())
	claim := w.schema.SQL(`SELECT {schema}.claim('stock', 'shop', 'changed', $1)`)
	_, err = old.Exec(t.Context(), claim, "b")
	require.NoError(t, err)

	result := make(chan error, 1)
	go func() {
		_, err := c.Import(t.Context(), processed("a", "b", "c"))
		result <- err
	}()
	w.awaitBlocked()
	// The import has waited longer, so it is nearly always the one to give way.
	if _, err = old.Exec(t.Context(), claim, "a"); err == nil {
		require.NoError(t, old.Commit(t.Context()))
	} else {
		require.ErrorContains(t, err, "deadlock")
	}
	require.NoError(t, await(t, result))
	require.Equal(t, 3, w.count(claims))
}

func TestImportNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{})
	_, err := c.Import(t.Context(), processed("a", ""))
	require.ErrorContains(t, err, `identity 2: {"shop" "changed" "" ""} has an empty part`)
	_, err = c.Import(t.Context(), nil)
	require.ErrorContains(t, err, "ids is nil")

	unmigrated, err := inbox.New(w.db, inbox.Config{Consumer: "stock", Schema: testenv.Name()})
	require.NoError(t, err)
	_, err = unmigrated.Import(t.Context(), processed())
	require.ErrorContains(t, err, "relay migrate")
}
