package schedule_test

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

// greedy has a gate take all that it is offered, and want more.
func greedy(r *schedule.Room, name string) (took int) {
	r.Want(name, noon)
	offers, _ := r.Deal(noon, 1000)
	for _, o := range offers {
		r.Hold(o.Gate, o.Slots)
		r.Want(o.Gate, noon)
		if o.Gate == name {
			took = o.Slots
		}
	}
	return took
}

func TestHangingGatesLeaveASlotForEachNewcomer(t *testing.T) {
	r := schedule.NewRoomWithSpare(2048)
	require.Equal(t, 768, greedy(r, "first"))
	require.Zero(t, greedy(r, "first"))
	for i := range 500 {
		require.Positive(t, greedy(r, strconv.Itoa(i)), "gate %d", i)
	}
}

func TestGatesTakeTurnsForOneSlot(t *testing.T) {
	r, now := schedule.NewRoom(1), noon
	for _, name := range []string{"a", "b", "c"} {
		now = now.Add(time.Second)
		r.Want(name, now)
	}
	var served string
	for range 6 {
		now = now.Add(time.Second)
		offers, _ := r.Deal(now, 10)
		require.Len(t, offers, 1)
		served += offers[0].Gate
		r.Want(offers[0].Gate, now)
	}
	require.Equal(t, "abcabc", served)
}

func TestAGateIsNotOfferedSlotsEarly(t *testing.T) {
	r := schedule.NewRoom(5)
	r.Want("a", noon.Add(time.Second))
	offers, next := r.Deal(noon, 10)
	require.Empty(t, offers)
	offers, _ = r.Deal(next, 10)
	require.Equal(t, []schedule.Offer{{Gate: "a", Slots: 5}}, offers)
}

func TestOffersNeverExceedTheRoom(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		slots := 1 + random.IntN(100)
		r := []func(int) *schedule.Room{schedule.NewRoom, schedule.NewRoomWithSpare}[seed%2](slots)
		held, used := map[string]int{}, 0
		for range 100 {
			name := strconv.Itoa(random.IntN(12))
			back := random.IntN(held[name] + 1)
			r.Hold(name, -back)
			held[name], used = held[name]-back, used-back
			r.Want(name, noon)
			offers, _ := r.Deal(noon, 5)
			require.False(t, held[name] == 0 && used < slots && len(offers) == 0, "seed %d: a gate with nothing waits beside a free slot", seed)
			for _, o := range offers {
				r.Hold(o.Gate, o.Slots)
				held[o.Gate], used = held[o.Gate]+o.Slots, used+o.Slots
			}
			require.LessOrEqual(t, used, slots, "seed %d", seed)
		}
	}
}
