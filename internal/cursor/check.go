package cursor

import "errors"

var (
	// ErrReset says that the stored cursor itself does not fit the outbox, so
	// loading it again cannot help.
	ErrReset = errors.New("the sequence is below the cursor, or another event has taken the cursor's position")
	// ErrRewound says that the cursor in memory is ahead of the database.
	ErrRewound = errors.New("the database has gone back in time, or events were deleted as they went out: reloading the cursor")
)

// Head is what a read learns besides its events, on the same snapshot.
type Head struct {
	Snapshot Snapshot
	// StoredMark is the mark as last stored, which may lag the one in memory.
	StoredMark int64
	// LastPosition is the last that the sequence has handed out.
	LastPosition int64
	// IDAtMark is the ID of the event at the Query's mark, and empty if there is none.
	IDAtMark string
}

// Check returns an error unless the cursor fits the database that h came from.
//
// Say the mark is 9, and a failover takes the outbox back to 5. New events then
// take 6 to 9 again, and reading on from 9 would skip them. The event at the mark
// gives that away: it is missing, or it is another one.
//
// It may also be missing because it was published and then deleted. Then the
// database has stored the mark, which a database that went back has not. Check
// passes, and MarkID is empty from then on.
func (c *Cursor) Check(h Head) error {
	missing := h.IDAtMark == ""
	reused := h.LastPosition < c.mark || !missing && h.IDAtMark != c.markID
	justLoaded := c.xmax == 0
	switch {
	case reused && justLoaded:
		return ErrReset
	case reused || h.Snapshot.Xmax < c.xmax || missing && h.StoredMark < c.mark:
		return ErrRewound
	}
	c.xmax, c.markID = h.Snapshot.Xmax, h.IDAtMark
	return nil
}
