package outboxreader

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/place"
)

// begin chooses where a term starts, and stores that in both databases.
func (r *Reader) begin(ctx context.Context, lease *place.CursorLease, stored place.Cursor) (*term, error) {
	if err := follow.CheckSequences(ctx, r.store); err != nil {
		return nil, err
	}
	name := outboxstore.ReaderName{Consumer: r.Places.Consumer(), Inbox: stored.Inbox}
	atMark, err := r.store.Probe(ctx, stored.Mark)
	if err != nil {
		return nil, err
	}
	reported, err := r.store.ReaderPlace(ctx, name)
	if err != nil {
		return nil, err
	}
	start, rewound := fit(stored, atMark, reported, r.foundSkipped.Load())
	if err := r.noticeRewind(ctx, stored, rewound); err != nil {
		return nil, err
	}
	finished := outboxstore.ReaderPlace{Position: start.Position(), Newest: start.Newest}
	start = withTopics(start, r.Topics)
	if start.Mark != stored.Mark {
		at, err := r.store.Probe(ctx, start.Mark)
		if err != nil {
			return nil, err
		}
		start.MarkID = at.ID
	}
	start.Server = atMark.Server.Started

	// Once the reader is registered, retention waits, and the oldest event stays the oldest.
	log, err := r.store.RegisterReader(ctx, name, r.outbox, r.Topics,
		outboxstore.ReaderPlace{Position: start.Position(), Mark: start.Mark, MarkID: start.MarkID, Newest: start.Newest}, r.Retention, atMark.Server)
	if err != nil {
		return nil, fmt.Errorf("register with the outbox: %w", err)
	}
	if start.First == 0 || start.Mark != stored.Mark {
		oldest, _, err := r.store.OldestKept(ctx)
		if err != nil {
			return nil, err
		}
		start.First = firstPosition(stored, reported, rewound, oldest)
		if added := without(r.Topics, stored.Topics); len(added) > 0 && oldest > 1 {
			r.Log.Warn("new topics are read from the oldest event that the outbox still has; any earlier ones are gone", "topics", added, "position", oldest)
		}
	}
	if err := lease.Start(ctx, start); err != nil {
		return nil, err
	}
	r.foundSkipped.Store(false)
	return newTerm(r, lease, log, start, finished), nil
}

// fit returns the stored cursor if it fits the outbox, and otherwise an earlier one that does.
func fit(c place.Cursor, atMark outboxstore.Probe, reported outboxstore.ReportedPlace, foundSkipped bool) (_ place.Cursor, rewound bool) {
	if c.Mark == 0 && !foundSkipped {
		return c, false
	}
	var diverged bool
	if atMark.ID == "" || atMark.ID != c.MarkID {
		rewound = atMark.ID != "" || atMark.LastPosition < c.Mark
		// A report from beyond a mark that is another event's is of another history than the cursor.
		diverged = rewound && reported.Mark >= c.Mark || reported.Exists && !reported.Fits
		// An event that is merely missing was deleted, if the outbox has a report from
		// beyond it. If not, it may have been lost.
		if rewound || reported.Mark < c.Mark {
			rewound = rewound || reported.Exists && atMark.Server.Started != c.Server
			c.Mark, c.Gaps, c.Finished = min(reported.Position, c.Position()), nil, nil
		}
	}
	if diverged || atMark.LastPosition < c.Mark || foundSkipped {
		c.Mark, c.Gaps, c.Finished, c.Newest, rewound = 0, nil, nil, time.Unix(0, 0), true
	}
	return c, rewound
}

// noticeRewind says so if the outbox has lost events that this consumer may have applied.
// The stored cursor may fit although events beyond it are lost, so it also looks for
// the last event that this instance has read.
func (r *Reader) noticeRewind(ctx context.Context, lost place.Cursor, rewound bool) error {
	if r.seen.Outbox == r.outbox && r.seen.MarkID != "" && r.seen.Mark > lost.Mark && !r.sameDatabase {
		at, err := r.store.Probe(ctx, r.seen.Mark)
		if err != nil {
			return err
		}
		if at.ID != r.seen.MarkID && (at.ID != "" || at.LastPosition < r.seen.Mark || at.Server.Started != r.seen.Server) {
			lost, rewound = r.seen, true
		}
	}
	if rewound {
		r.Log.Error("the outbox's database was rewound, or its sequence reset: events may have been applied whose transactions are lost; see `relay status`",
			"read_up_to", lost.Mark, "lost_event", lost.MarkID)
		if err := r.store.RecordRewind(ctx, outboxstore.Sighting{Mark: lost.Mark, Newest: lost.Newest}); err != nil {
			return fmt.Errorf("record the rewind: %w", err)
		}
	}
	r.seen = place.Cursor{}
	return nil
}

// withTopics returns the cursor for other topics than it was stored with. The cursor has
// passed the events of a topic that is new to it, so it goes back for them. The term then
// leaves out what the other topics had finished.
func withTopics(c place.Cursor, topics []string) place.Cursor {
	if slices.Equal(c.Topics, topics) {
		return c
	}
	finished := map[string]place.Finished{}
	maps.Copy(finished, c.Finished)
	for _, topic := range c.Topics {
		if c.Position() > finished[topic].Position {
			finished[topic] = place.Finished{Position: c.Position(), Newest: c.Newest}
		}
	}
	for _, topic := range without(topics, c.Topics) {
		c.Mark, c.Gaps = min(c.Position(), finished[topic].Position), nil
	}
	c.Topics, c.Finished = topics, finished
	return c
}

func without(topics, others []string) []string {
	return slices.DeleteFunc(slices.Clone(topics), func(topic string) bool { return slices.Contains(others, topic) })
}

// firstPosition returns the position from which on a deleted event is a loss, for a
// cursor that has none yet or has gone back. oldest is 0 for an empty outbox, and the
// result is 0 where the first event that is read will tell.
func firstPosition(stored place.Cursor, reported outboxstore.ReportedPlace, rewound bool, oldest int64) int64 {
	neverUsed := len(stored.Topics) == 0
	switch {
	case rewound:
		return oldest
	case stored.First > 0:
		// What had been read may have expired since. What had not must still be there.
		return min(cmp.Or(oldest, math.MaxInt64), max(stored.First, stored.Position()+1))
	case reported.First > 0:
		// The consumer's database has gone back to before it read its first event.
		return reported.First
	case neverUsed:
		return oldest
	case !reported.Exists && oldest > 1:
		// It began on an empty outbox and was dropped, so retention has not waited.
		return 1
	}
	return 0
}
