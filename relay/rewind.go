package relay

import (
	"context"
	"fmt"

	"github.com/jackc/pgerrcode"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/session"
)

// noticeRewind compares the database with what this relay saw last, as the active
// one or standing by. A rewind leaves no trace in the database, where the cursor
// goes back together with the events. Only a relay's memory shows it.
//
// The event that was at the mark is then lost. But if it is missing from the same
// server, whose counters have only risen, it was deleted instead.
func (r *Relay) noticeRewind(ctx context.Context, a outboxstore.Acquired) error {
	before, now := r.seen, a.Now
	lost := before.MarkID != "" && a.IDAtLastMark != before.MarkID
	if lost && mayBeRewound(before, now) {
		r.unrecorded = new(before)
		r.log.Error("the database was rewound, as by a failover to a standby that lagged: events may have been published whose transactions are lost; see `relay status`",
			"read_up_to", before.Mark, "lost_event", before.MarkID)
	}
	r.seen = now
	return r.recordRewind(ctx)
}

func mayBeRewound(before, now outboxstore.Sighting) bool {
	return now.Server.Started != before.Server.Started || now.Revision < before.Revision || now.Xmax < before.Xmax
}

// recordRewind adds the row to outbox_rewind that is still due, if any.
func (r *Relay) recordRewind(ctx context.Context) error {
	if r.unrecorded == nil {
		return nil
	}
	err := r.store.RecordRewind(ctx, *r.unrecorded)
	if session.Code(err) == pgerrcode.InsufficientPrivilege {
		r.log.Error("status will not show the rewind: grant this role SELECT and INSERT on outbox_rewind", "error", err)
	} else if err != nil {
		return fmt.Errorf("record the rewind: %w", err)
	}
	r.unrecorded = nil
	return nil
}
