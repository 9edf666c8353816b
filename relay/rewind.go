package relay

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// lastSeen is the latest state of the database that a relay knows, as the active
// one or standing by. A rewind leaves no trace in the database, where the cursor
// goes back together with the events. Only this memory shows it.
type lastSeen struct {
	server   server
	xmax     uint64
	revision int64
	// position and id are those of the event at the mark. id is empty if there was none.
	position int64
	id       string
	// newest is the latest enqueue time among the events that were read.
	newest time.Time
}

// rewoundTo reports whether now is an earlier state, in which the event that was
// seen is lost. idNow is the ID of the event that has its position now.
//
// An event that is missing from the same server, whose counters have only risen,
// was deleted instead.
func (s lastSeen) rewoundTo(now lastSeen, idNow string) bool {
	lost := s.id != "" && idNow != s.id
	return lost && (now.server.started != s.server.started || now.revision < s.revision || now.xmax < s.xmax)
}

// lookBack queues a look at the database. Call compare once the batch has succeeded.
func (r *Relay) lookBack(b *pgx.Batch) (compare func(context.Context) error) {
	now := lastSeen{server: r.seen.server}
	var idNow string
	scanRow(b.Queue(r.db.sql.lookBack, r.seen.position),
		&now.server.started, &now.xmax, &now.revision, &now.position, &now.id, &now.newest, &idNow)
	return func(ctx context.Context) error {
		if r.seen.rewoundTo(now, idNow) {
			r.unrecorded = new(r.seen)
			r.log.Error("the database was rewound, as by a failover to a standby that lagged: events may have been published whose transactions are lost; see `relay status`",
				"read_up_to", r.seen.position, "lost_event", r.seen.id)
		}
		r.seen = now
		return r.recordRewind(ctx)
	}
}

// recordRewind adds the row to outbox_rewind that is still due, if any.
func (r *Relay) recordRewind(ctx context.Context) error {
	if r.unrecorded == nil {
		return nil
	}
	err := r.db.write(ctx, statementTimeout, func(b *pgx.Batch) { b.Queue(r.db.sql.noteRewind, r.unrecorded.position, r.unrecorded.newest) })
	if session.Code(err) == pgerrcode.InsufficientPrivilege {
		r.log.Error("status will not show the rewind: grant this role SELECT and INSERT on outbox_rewind", "error", err)
	} else if err != nil {
		return fmt.Errorf("record the rewind: %w", err)
	}
	r.unrecorded = nil
	return nil
}
