package cursor

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

var (
	seeds     = flag.Uint64("seeds", 4000, "how many interleavings to simulate")
	firstSeed = flag.Uint64("first-seed", 0, "the first of them")
)

const (
	stepsWithFault = 250
	stepsToFinish  = 1000
)

// TestSimulation runs the real cursor in two relays, a step at a time in a seeded
// order, against a model of PostgreSQL and a broker.
func TestSimulation(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		if err := simulate(seed); err != nil {
			t.Fatalf("%v\nRepeat it with -first-seed %d -seeds 1.", err, seed)
		}
	}
}

// relay is what one relay has in memory during a term. Outside one, cursor is nil.
type relay struct {
	holder, term, revision int
	cursor                 *Cursor
	read                   events
	// gaps adds up the progress of every read, as the checkpoints will.
	gaps     map[int64]int64
	inFlight []read
	settled  Progress
}

type read struct {
	unsent   []row
	progress Progress
}

type world struct {
	*rand.Rand
	db        *database
	relays    [2]relay
	published events
	// Small limits make a few events reach the cases that otherwise take thousands.
	alwaysRead, gapsPerRead, rowsPerRead int
	// writers is about how many transactions are open at once.
	writers int
	// broken is the first promise that was broken.
	broken error
}

func simulate(seed uint64) error {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), db: newDatabase()}
	w.writers = 2 + w.IntN(4)
	w.alwaysRead, w.gapsPerRead, w.rowsPerRead = w.IntN(5)/2, 3+w.IntN(6), 1+w.IntN(8)
	w.takeLease(0)

	// Each seed has its own mix of steps, and leaves some out. A rare case often
	// needs a long stretch without one kind of step, which an even mix never has.
	var mix []func()
	for _, step := range []struct {
		least, most int
		run         func()
	}{
		{0, 2, func() { w.db.begin() }},
		{2, 12, func() { w.db.enqueue(w.anyOpen()) }},
		{1, 8, func() { w.db.end(w.anyOpen(), true) }},
		{0, 3, func() { w.db.end(w.anyOpen(), false) }},
		{0, 2, func() { w.db.savepoint(w.anyOpen()) }},
		{0, 2, w.otherTransactions},
		{0, 8, func() { w.prove(w.anyRelay()) }},
		{0, 4, func() { w.anyRelay().cursor.Prove(w.db.begin().xid) }}, // a proof whose transaction stays open
		{3, 16, func() { w.poll(w.anyRelay()) }},
		{2, 10, func() { w.publish(w.anyRelay()) }},
		{0, 4, func() { w.checkpoint(w.anyRelay()) }},
		{0, 1, func() { w.db.standby = w.db.clone() }},
		{0, 1, func() { w.db.restart(w.db.disk) }},
		{0, 1, func() { w.db.restart(w.db.standby) }},
		{0, 1, func() { w.takeLease(w.IntN(2)) }}, // after a crash, or from a relay that is frozen
		{0, 1, w.deletePublished},
	} {
		if step.least > 0 || w.IntN(2) == 0 {
			mix = append(mix, slices.Repeat([]func(){step.run}, max(1, step.least+w.IntN(step.most-step.least+1)))...)
		}
	}
	for i := 0; i < stepsWithFault && w.broken == nil; i++ {
		mix[w.IntN(len(mix))]()
		w.checkStoredCursor()
	}

	for len(w.db.open) > 0 {
		w.db.end(w.db.open[w.IntN(len(w.db.open))], w.IntN(2) == 0)
	}
	for i := 0; i < stepsToFinish && w.broken == nil; i++ {
		r := w.anyRelay()
		w.otherTransactions()
		w.prove(r)
		w.poll(r)
		w.publish(r)
		w.checkpoint(r)
		w.checkStoredCursor()
		if eventsOf(w.db.rows)&^w.published == 0 && len(w.db.cursor.gaps) == 0 {
			return w.broken
		}
	}
	w.breaks("Complete: the faults have ended, but events stay unpublished or gaps stay open")
	return w.broken
}

func (w *world) breaks(format string, args ...any) {
	if w.broken == nil {
		w.broken = fmt.Errorf(format, args...)
	}
}

// anyOpen returns an open transaction, which may be a new one.
func (w *world) anyOpen() *transaction {
	if i := w.IntN(max(len(w.db.open), w.writers)); i < len(w.db.open) {
		return w.db.open[i]
	}
	return w.db.begin()
}

// anyRelay returns a relay that believes it has the lease, rightly or not.
func (w *world) anyRelay() *relay {
	i := w.IntN(2)
	if w.relays[i].cursor == nil && w.relays[1-i].cursor != nil {
		i = 1 - i
	} else if w.relays[i].cursor == nil {
		w.takeLease(i)
	}
	return &w.relays[i]
}

// otherTransactions have nothing to do with the outbox, but use up ids.
func (w *world) otherTransactions() {
	for range 1 + w.IntN(20) {
		w.db.takeXID()
	}
}

// deletePublished is somebody's own cleanup, which may take the event at the mark.
func (w *world) deletePublished() {
	w.db.rows = slices.DeleteFunc(w.db.rows, func(r row) bool { return w.db.cursor.passed(r.position) })
}

func (w *world) takeLease(i int) {
	s := &w.db.cursor
	s.holder, s.term, w.db.loggedXID = i, s.term+1, w.db.takeXID()
	c := New(s.mark, s.markID, s.sortedGaps())
	c.alwaysRead, c.gapsPerRead = w.alwaysRead, w.gapsPerRead
	w.relays[i] = relay{
		holder: i, term: s.term, revision: s.revision, cursor: c, gaps: maps.Clone(s.gaps), settled: Progress{Mark: s.mark, MarkID: s.markID},
	}
}

func (w *world) prove(r *relay) {
	if r.cursor.Unproved() > 0 {
		r.cursor.Prove(w.db.takeXID())
	}
}

func (w *world) poll(r *relay) {
	if s := w.db.cursor; s.holder != r.holder || s.term != r.term {
		*r = relay{}
		return
	}
	q := r.cursor.Next()
	rows, head := w.db.read(q, w.rowsPerRead)
	if err := r.cursor.Check(head); err != nil {
		if errors.Is(err, ErrReset) {
			w.breaks("Complete: the relay stops for a repair, although the sequence was never reset")
		}
		*r = relay{}
		return
	}
	found := Found{Snapshot: head.Snapshot, Full: len(rows) == w.rowsPerRead}
	for _, row := range rows {
		found.Positions, found.LastID = append(found.Positions, row.position), row.id()
	}
	progress, ok := r.cursor.Advance(q, found)
	if !ok {
		return
	}
	if r.read&eventsOf(rows) != 0 {
		w.breaks("Once: one term has read an event twice, among the positions %v", found.Positions)
	}
	r.read |= eventsOf(rows)
	r.inFlight = append(r.inFlight, read{rows, progress})

	maps.Copy(r.gaps, progress.Gaps)
	maps.DeleteFunc(r.gaps, func(_, last int64) bool { return last == 0 })
	if len(r.gaps) != len(r.cursor.gaps) || slices.ContainsFunc(r.cursor.gaps, func(g Gap) bool { return r.gaps[g.First] != g.Last }) {
		w.breaks("Complete: the gaps to be stored are %v, but the cursor has %v", r.gaps, r.cursor.gaps)
	}
	w.checkCursor("in memory", stored{mark: progress.Mark, gaps: r.gaps}, w.published|r.read)
}

// publish sends a few events. A relay that has lost the lease does so too, until it finds out.
func (w *world) publish(r *relay) {
	for n := 1 + w.IntN(6); n > 0 && len(r.inFlight) > 0; {
		oldest := &r.inFlight[0]
		if len(oldest.unsent) == 0 {
			r.settled.Add(oldest.progress)
			r.inFlight = r.inFlight[1:]
			continue
		}
		row := oldest.unsent[0]
		if row.after&^w.published != 0 {
			w.breaks("Ordered: position %d has overtaken an earlier event", row.position)
		}
		w.published |= row.event()
		oldest.unsent, n = oldest.unsent[1:], n-1
	}
}

func (w *world) checkpoint(r *relay) {
	if r.cursor != nil && w.db.checkpoint(r.holder, r.term, r.revision, r.settled.Take()) {
		r.revision++
	} else {
		*r = relay{}
	}
}

func (w *world) checkStoredCursor() { w.checkCursor("that is stored", w.db.cursor, w.published) }

// checkCursor checks that s has passed no event but those that are safe to pass.
func (w *world) checkCursor(which string, s stored, safe events) {
	for _, r := range w.db.rows {
		if r.event()&safe == 0 && s.passed(r.position) {
			w.breaks("Complete: the cursor %s has skipped position %d", which, r.position)
		}
	}
	for _, tx := range w.db.open {
		for _, r := range tx.rows {
			if s.passed(r.position) {
				w.breaks("Atomic: the cursor %s counts position %d as read, which has not committed", which, r.position)
			}
		}
	}
}
