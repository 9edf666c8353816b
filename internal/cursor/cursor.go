package cursor

import (
	"math"
	"slices"
	"sort"
)

// Gap is a range of positions that were handed out but have not been seen.
type Gap struct {
	First, Last int64
	// proof is a transaction id above that of whoever took these positions, or
	// 0 until there is one.
	proof uint64
}

// Snapshot is PostgreSQL's. Transactions with ids below Xmin have ended, those
// from Xmax on have not, and Running lists the ones between that have not.
type Snapshot struct {
	Xmin, Xmax uint64
	Running    []uint64
}

// Cursor is how far one reader has got.
type Cursor struct {
	mark   int64
	markID string
	// gaps are in position order, and so in the order of their proofs.
	gaps []Gap
	// The first skippable gaps can only be filled by the transactions in running.
	// Until one of those ends, a read need not look at them.
	skippable int
	running   []uint64
	// xmax is that of the last snapshot that passed Check, or 0.
	xmax uint64

	// The newest alwaysRead gaps are read even if they are skippable. Short
	// transactions end all the time, and each would otherwise cost a repeated read.
	alwaysRead int
	// gapsPerRead bounds the cost of one read.
	gapsPerRead int
}

// New returns the cursor that was stored. gaps are in position order.
func New(mark int64, markID string, gaps []Gap) *Cursor {
	return &Cursor{mark: mark, markID: markID, gaps: gaps, alwaysRead: 32, gapsPerRead: 10_000}
}

// Mark is the highest position read.
func (c *Cursor) Mark() int64 { return c.mark }

// MarkID is the ID of the event at the mark. It is empty if there is none.
func (c *Cursor) MarkID() string { return c.markID }

// Position is the one up to which nothing more can appear.
func (c *Cursor) Position() int64 {
	if len(c.gaps) > 0 {
		return c.gaps[0].First - 1
	}
	return c.mark
}

// Gaps counts the gaps, and those of them that wait for a long transaction.
func (c *Cursor) Gaps() (all, skippable int) { return len(c.gaps), c.skippable }

// Query asks for the rows in Gaps and then, if Tail is set, for those above Mark,
// in position order. It is valid until the next call of Advance.
type Query struct {
	Gaps []Gap
	// Tail is false while higher gaps are left for the next read, since their
	// events must come before those above the mark.
	Tail bool
	Mark int64
	// skipped counts the gaps before Gaps.
	skipped int
}

// Next returns what to read now.
func (c *Cursor) Next() Query {
	from := min(c.skippable, max(0, len(c.gaps)-c.alwaysRead))
	to := min(len(c.gaps), from+c.gapsPerRead)
	return Query{Gaps: c.gaps[from:to], Tail: to == len(c.gaps), Mark: c.mark, skipped: from}
}

// Unproved counts the gaps that have no proof yet. They are the last ones.
func (c *Cursor) Unproved() int {
	return len(c.gaps) - sort.Search(len(c.gaps), func(i int) bool { return c.gaps[i].proof == 0 })
}

// Prove takes the id of a transaction that began after the last read.
func (c *Cursor) Prove(xid uint64) {
	start := len(c.gaps) - c.Unproved()
	if start > 0 {
		// After a crash PostgreSQL can hand out ids again. A proof that is too
		// high only keeps its gap longer, and the proofs stay in order.
		xid = max(xid, c.gaps[start-1].proof)
	}
	for i := start; i < len(c.gaps); i++ {
		c.gaps[i].proof = xid
	}
}

// Found is the answer to a Query.
type Found struct {
	Snapshot Snapshot
	// Positions are ascending, and LastID is the ID of the event at the last one.
	Positions []int64
	LastID    string
	// Full says that the read stopped at a limit, so it says nothing about
	// positions above its last.
	Full bool
}

// Advance moves the cursor past what q found.
//
// If ok is false the events must be thrown away, and the next read gets them
// again. Say q skipped the gap at 7, whose transaction then committed just before
// the snapshot. The read may have found 9, enqueued after that commit, without 7.
func (c *Cursor) Advance(q Query, found Found) (p Progress, ok bool) {
	c.noticeEnded(found.Snapshot)
	if c.skippable < q.skipped {
		return Progress{}, false
	}

	inGaps, _ := slices.BinarySearch(found.Positions, c.mark+1)
	p = Progress{Late: found.Positions[:inGaps:inGaps]}
	p.Gaps, p.Dropped = c.shrinkGaps(q, found)
	for _, position := range found.Positions[inGaps:] {
		if position > c.mark+1 {
			c.gaps = append(c.gaps, Gap{First: c.mark + 1, Last: position - 1})
			p.Gaps[c.mark+1] = position - 1
		}
		c.mark, c.markID = position, found.LastID
	}
	p.Mark, p.MarkID = c.mark, c.markID
	return p, true
}

// noticeEnded looks for transactions that have ended since the last snapshot.
// Each may have filled any gap whose proof is above its id, and may have been all
// that kept a gap whose proof is its id. Those gaps are no longer skippable.
func (c *Cursor) noticeEnded(snap Snapshot) {
	for _, xid := range c.running {
		if !slices.Contains(snap.Running, xid) {
			c.skippable = sort.Search(c.skippable, func(i int) bool { return c.gaps[i].proof >= xid })
		}
	}
	c.running = snap.Running
}

// shrinkGaps takes the positions found out of q's gaps. Of what is left, it drops
// the gaps that can never fill, and counts those that are skippable.
func (c *Cursor) shrinkGaps(q Query, found Found) (changes GapChanges, dropped []Gap) {
	snap, positions := found.Snapshot, found.Positions
	readUpTo := int64(math.MaxInt64)
	if found.Full {
		readUpTo = positions[len(positions)-1]
	}
	var kept []Gap
	changes = GapChanges{}
	skippable := q.skipped
	for i, old := range q.Gaps {
		wasSkippable := q.skipped+i < c.skippable
		changes[old.First] = 0
		var pieces []Gap
		pieces, positions = old.without(positions)
		for _, g := range pieces {
			emptyAfterProof := g.proof != 0 && g.Last <= readUpTo
			if emptyAfterProof && g.proof < snap.Xmin {
				dropped = append(dropped, g)
				continue
			}
			// Running lists no id from Xmax on. If the proof is not below Xmax, as
			// while its own transaction is open, the gap's writer may be missing
			// there, and its end would go unnoticed.
			writerIsListed := g.proof < snap.Xmax
			// Only an unbroken run of gaps, from the first on, can be skipped.
			unbroken := skippable == q.skipped+len(kept)
			if unbroken && (wasSkippable || emptyAfterProof && writerIsListed) {
				skippable++
			}
			kept = append(kept, g)
			changes[g.First] = g.Last
		}
		if changes[old.First] == old.Last {
			delete(changes, old.First)
		}
	}
	c.gaps, c.skippable = slices.Replace(c.gaps, q.skipped, q.skipped+len(q.Gaps), kept...), skippable
	return changes, dropped
}

// without splits g around those of the ascending positions that lie in it, and
// returns the positions above it.
func (g Gap) without(positions []int64) (pieces []Gap, rest []int64) {
	for len(positions) > 0 && positions[0] <= g.Last {
		if positions[0] > g.First {
			pieces = append(pieces, Gap{g.First, positions[0] - 1, g.proof})
		}
		g.First, positions = positions[0]+1, positions[1:]
	}
	if g.First <= g.Last {
		pieces = append(pieces, g)
	}
	return pieces, positions
}
