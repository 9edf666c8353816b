package cursor

import "maps"

// Progress is what to store of one or more reads.
type Progress struct {
	Mark   int64
	MarkID string
	Gaps   GapChanges
	// Late lists the positions that were found in gaps.
	Late []int64
	// Dropped lists the gaps that one read has found never to fill. Add leaves it out.
	Dropped []Gap
}

// GapChanges maps the first position of a gap to its last, or to 0 where no gap
// starts there any more.
type GapChanges map[int64]int64

// Add appends the progress of the next read.
func (p *Progress) Add(next Progress) {
	p.Mark, p.MarkID = next.Mark, next.MarkID
	if p.Gaps == nil {
		p.Gaps = GapChanges{}
	}
	maps.Copy(p.Gaps, next.Gaps)
	p.Late = append(p.Late, next.Late...)
}

// Take returns the progress so far, and keeps only the mark.
func (p *Progress) Take() Progress {
	taken := *p
	p.Gaps, p.Late = nil, nil
	return taken
}

// Columns returns the changes as arguments for SQL: the first positions of the gaps
// that are gone, and both ends of those that are new or shorter. None is nil.
func (c GapChanges) Columns() (closed, firsts, lasts []int64) {
	closed, firsts, lasts = []int64{}, []int64{}, []int64{}
	for first, last := range c {
		if last == 0 {
			closed = append(closed, first)
		} else {
			firsts, lasts = append(firsts, first), append(lasts, last)
		}
	}
	return closed, firsts, lasts
}
