package place_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/place"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestHealingRefusesTheCheckpointOfAStaleReader(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), testenv.Pool(t)
	name := schema.Name(testenv.Migrated(t, pool))
	store := place.StoreOf(place.WithStore(ctx, pool, name, "stock"))
	group, p := place.Group{ClusterID: "cluster", Name: "stock"}, place.Partition{Topic: "orders", Number: 3}
	read := func() (int64, int64) {
		places, epoch, err := store.Read(ctx, group, []string{"orders"})
		require.NoError(t, err)
		return places[p].Offset, epoch
	}
	take := func(epoch int64) (place.Lease, error) {
		return store.Take(ctx, group, epoch, []place.Place{{Partition: p}}, nil)
	}
	move := func(lease place.Lease, offset int64) bool {
		moved, err := store.Move(ctx, group, []place.Move{{Partition: p, Position: place.Position{Offset: offset}, Lease: lease}})
		require.NoError(t, err)
		return moved[p]
	}

	_, epoch := read()
	former, err := take(epoch)
	require.NoError(t, err)
	current, err := take(epoch)
	require.NoError(t, err)
	require.True(t, move(current, 5))
	require.False(t, move(former, 7), "the partition has another reader")

	// This is what restoring a dump does.
	_, err = pool.Exec(ctx, name.SQL(`TRUNCATE {schema}.inbox`))
	require.NoError(t, err)
	require.False(t, move(current, 9), "it may cover claims that are lost")
	_, err = take(epoch)
	require.ErrorIs(t, err, place.ErrRewound)
	offset, later := read()
	require.EqualValues(t, 5, offset)
	require.NotEqual(t, epoch, later)

	for _, other := range []place.Group{{ClusterID: "other", Name: "stock"}, {ClusterID: "cluster", Name: "other"}} {
		places, _, err := store.Read(ctx, other, []string{"orders"})
		require.NoError(t, err)
		require.Empty(t, places)
	}
}
