package follow

import (
	"time"

	"github.com/pgonce/pgonce/internal/cursor"
)

// SequenceWatch is what a follower knows of the positions above the mark. It only
// decides when to read, so a mistake here could delay an event but not lose it.
//
// A writer takes its position before it commits. So while the sequence is above
// the mark, an event may appear without the sequence moving again, and the follower
// must poll. If the writer has rolled back, that would go on for ever. A proof
// ends it, in the same way as it drops a gap.
type SequenceWatch struct {
	// Last is the last position that was handed out.
	Last int64
	// Changed is when a read last found events, or a new last position.
	Changed time.Time
	// unseen says that positions above the mark may yet commit.
	unseen bool
	// proof is a transaction id taken after Last was seen, or 0.
	proof uint64
}

// note takes in a read, which has left the cursor at mark.
func (w *SequenceWatch) note(head cursor.Head, mark int64, found bool) {
	if found || head.LastPosition != w.Last {
		*w = SequenceWatch{Last: head.LastPosition, Changed: time.Now()}
	}
	w.unseen = w.Last > mark && (w.proof == 0 || w.proof >= head.Snapshot.Xmin)
}

func (w *SequenceWatch) needsProof() bool {
	return w.unseen && w.proof == 0 && time.Since(w.Changed) >= proveEvery
}
