package relay

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/session"
)

var errServerChanged = errors.New("another server has answered, which may lack the events that were read")

// server describes the PostgreSQL server that answered a read.
type server struct {
	// started is when it started. That tells it from the standby that replaces it.
	started string
	// synchronous says that its commits wait for a standby.
	synchronous bool
}

// readPrimary is read for rows that the relay will act on. It fails on a server
// that takes no writes: a replica may show rows that the synchronous standby lacks.
func (d database) readPrimary(ctx context.Context, queue func(*pgx.Batch)) (s server, err error) {
	var readOnly bool
	err = d.read(ctx, statementTimeout, func(b *pgx.Batch) {
		scanRow(b.Queue(d.sql.describeServer), &s.started, &s.synchronous, &readOnly)
		queue(b)
	})
	if err == nil && readOnly {
		err = session.ErrReadOnly
		session.LeaveIfReadOnly(d.pool, err)
	}
	return s, err
}

// awaitStandby returns nil once a failover can no longer lose what was read from s.
//
// The wait counts only if s itself answers. Should s die after the read, the pool
// would connect to the promoted standby. That one has nobody to wait for, and
// would vouch at once for rows that it never received.
func (d database) awaitStandby(ctx context.Context, s server) error {
	if !s.synchronous {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	err := d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		defer session.Rollback(ctx, conn.Conn())
		started, err := session.Send(ctx, conn.Conn(), d.sql.awaitStandby)
		if err == nil && started[0] != s.started {
			return errServerChanged
		}
		return err
	})
	if err != nil {
		session.LeaveIfReadOnly(d.pool, err)
		return fmt.Errorf("wait for the synchronous standby: %w", err)
	}
	return nil
}

// readDurable is readPrimary, then awaitStandby.
func (d database) readDurable(ctx context.Context, queue func(*pgx.Batch)) error {
	s, err := d.readPrimary(ctx, queue)
	if err != nil {
		return err
	}
	return d.awaitStandby(ctx, s)
}
