package event

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPayloadIsJSONOfTheAskedSizeAndCarriesItsID(t *testing.T) {
	t.Parallel()
	for _, size := range []int{Size, 500_000} {
		format := NewFormat(size)
		payload := format.Payload(1234567)
		require.Len(t, payload, size)
		require.True(t, json.Valid(payload))
		id, err := format.ID(payload)
		require.NoError(t, err)
		require.Equal(t, 1234567, id)
	}
}

func TestDamagedPayloadIsRefused(t *testing.T) {
	t.Parallel()
	format := NewFormat(Size)
	for i := range Size {
		payload := format.Payload(7)
		_, err := format.ID(payload[:i])
		require.Error(t, err, "cut at %d", i)
		payload[i] = '!'
		_, err = format.ID(payload)
		require.Error(t, err, "changed at %d", i)
	}
}

func tallyOf(t *testing.T, count int, ids ...int) *Tally {
	t.Helper()
	tally := NewTally(count)
	for _, id := range ids {
		_, err := tally.Add(id)
		require.NoError(t, err)
	}
	return tally
}

func TestDuplicateDoesNotStandInForALostEvent(t *testing.T) {
	t.Parallel()
	tally := tallyOf(t, 3, 2, 0, 2)
	require.EqualError(t, tally.All(), "1 of 3 events did not arrive, the first being 1")

	for _, wantFirst := range []bool{true, false} {
		first, err := tally.Add(1)
		require.NoError(t, err)
		require.Equal(t, wantFirst, first)
		require.NoError(t, tally.All())
	}
}

func TestUncommittedEventIsRefused(t *testing.T) {
	t.Parallel()
	_, err := NewTally(3).Add(3)
	require.ErrorContains(t, err, "never committed")
}

func TestRunStoppedEarlyMayHaveNoHole(t *testing.T) {
	t.Parallel()
	require.NoError(t, tallyOf(t, 9, 1, 0, 2).Prefix())
	require.NoError(t, tallyOf(t, 2, 0, 1).Prefix())
	require.ErrorContains(t, tallyOf(t, 9, 0, 2).Prefix(), "event 1 did not arrive")
	require.ErrorContains(t, tallyOf(t, 9).Prefix(), "no event")
}
