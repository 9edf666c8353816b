package schedule

import (
	"cmp"
	"slices"
	"time"
)

// mostWanted bounds the gates that a Room remembers for their rows alone.
const mostWanted = 10_000

// Room shares out an instance's slots for leased rows among the gates at which rows wait.
// The gate that holds the fewest is served first, and equals take turns.
type Room struct {
	slots, used int
	// keepsSpare is for work that may hold its slots for long, such as a call to a system that hangs.
	keepsSpare bool
	gates      map[string]*gate
}

type gate struct {
	name string
	held int
	// wantedAt is from when it should be asked for rows. It is zero if it has none.
	wantedAt time.Time
}

// Offer lets a gate's rows take up to Slots.
type Offer struct {
	Gate  string
	Slots int
}

// NewRoom returns a room whose slots may all go to one gate.
func NewRoom(slots int) *Room { return &Room{slots: slots, gates: map[string]*gate{}} }

// NewRoomWithSpare returns a room that keeps slots free for gates that have no rows
// yet. A quarter is only for gates that hold none, a slot each. The rest is split as
// if one more gate wanted its share.
func NewRoomWithSpare(slots int) *Room {
	r := NewRoom(slots)
	r.keepsSpare = true
	return r
}

// Want has a gate offered slots at a time, or as soon after it as there are any.
func (r *Room) Want(name string, at time.Time) {
	if r.gates[name] == nil && r.Crowded() {
		return
	}
	if g := r.gate(name); g.wantedAt.IsZero() || at.Before(g.wantedAt) {
		g.wantedAt = at
	}
}

// Crowded reports that Want ignores new gates, until others have been served.
func (r *Room) Crowded() bool { return len(r.gates) >= mostWanted+r.slots }

// Hold takes slots for a gate or, if they are negative, gives them back.
func (r *Room) Hold(name string, slots int) {
	g := r.gate(name)
	g.held, r.used = g.held+slots, r.used+slots
	r.forgetIfIdle(g)
}

func (r *Room) gate(name string) *gate {
	if r.gates[name] == nil {
		r.gates[name] = &gate{name: name}
	}
	return r.gates[name]
}

func (r *Room) forgetIfIdle(g *gate) {
	if g.held == 0 && g.wantedAt.IsZero() {
		delete(r.gates, g.name)
	}
}

// Deal makes offers to up to most of the gates that are wanted by now. They stop being wanted.
// next is when another gate is wanted, or zero.
func (r *Room) Deal(now time.Time, most int) (offers []Offer, next time.Time) {
	var due []*gate
	held := 0
	for _, g := range r.gates {
		switch {
		case g.wantedAt.IsZero():
		case !g.wantedAt.After(now):
			due, held = append(due, g), held+g.held
		case next.IsZero() || g.wantedAt.Before(next):
			next = g.wantedAt
		}
	}
	free, reserved, shares := r.slots-r.used, 0, len(due)
	if free <= 0 || len(due) == 0 {
		return nil, next
	}
	if r.keepsSpare {
		reserved, shares = r.slots/4, shares+1
	}
	share := (free - reserved + held + shares - 1) / shares
	slices.SortFunc(due, func(a, b *gate) int { return cmp.Or(a.held-b.held, a.wantedAt.Compare(b.wantedAt)) })
	for _, g := range due[:min(most, len(due))] {
		slots := min(share-g.held, free-reserved)
		if g.held == 0 {
			slots = max(slots, min(free, 1))
		}
		if slots <= 0 {
			break
		}
		offers, free, g.wantedAt = append(offers, Offer{g.name, slots}), free-slots, time.Time{}
		r.forgetIfIdle(g)
	}
	return offers, next
}
