package outboxstore

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/session"
)

// ErrServerChanged is returned by [Store.AwaitStandby] after a failover or a restart.
var ErrServerChanged = errors.New("another server has answered, which may lack the events that were read")

// Server describes the PostgreSQL server that answered a read.
type Server struct {
	// Started is when it started. That tells it from the standby that replaces it.
	Started string
	// Synchronous says that its commits wait for a standby.
	Synchronous bool
}

const serverStarted = `extract(epoch FROM pg_postmaster_start_time())::text`

const describeServerSQL = `
	SELECT ` + serverStarted + `, current_setting('synchronous_standby_names') <> '',
		pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean`

// readPrimary is read for rows that the caller will act on. It fails on a server
// that takes no writes: a replica may show rows that the synchronous standby lacks.
func (s *Store) readPrimary(ctx context.Context, queue func(*pgx.Batch)) (server Server, err error) {
	var readOnly bool
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(describeServerSQL), &server.Started, &server.Synchronous, &readOnly)
		queue(b)
	})
	if err == nil && readOnly {
		err = session.ErrReadOnly
		session.LeaveIfReadOnly(s.pool, err)
	}
	return server, err
}

const awaitStandbySQL = `
	BEGIN ISOLATION LEVEL READ COMMITTED;
	SELECT ` + serverStarted + `, {schema}.await_standby(), ` + session.Durable + `; ` + session.CommitSQL

// AwaitStandby returns nil once a failover can no longer lose what was read from a server.
//
// The wait counts only if that very server answers. Should it die after the read,
// the pool would connect to the promoted standby. That one has nobody to wait for,
// and would vouch at once for rows that it never received.
func (s *Store) AwaitStandby(ctx context.Context, readFrom Server) error {
	if !readFrom.Synchronous {
		return nil
	}
	done, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	err = s.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		defer session.Rollback(ctx, conn.Conn())
		started, err := session.Send(ctx, conn.Conn(), s.awaitStandby)
		if err == nil && started[0] != readFrom.Started {
			return ErrServerChanged
		}
		return err
	})
	if err != nil {
		session.LeaveIfReadOnly(s.pool, err)
		return fmt.Errorf("wait for the synchronous standby: %w", err)
	}
	return nil
}

// readDurable is readPrimary, then AwaitStandby.
func (s *Store) readDurable(ctx context.Context, queue func(*pgx.Batch)) error {
	server, err := s.readPrimary(ctx, queue)
	if err != nil {
		return err
	}
	return s.AwaitStandby(ctx, server)
}

// ServerStarted tells the server that answers now from any that replaces it.
func (o Operator) ServerStarted(ctx context.Context) (started string, err error) {
	err = o.DB.Row(ctx, `SELECT `+serverStarted, nil, &started)
	return started, err
}

// AwaitStandby is [Store.AwaitStandby] for all that an operator has read since
// [Operator.ServerStarted] gave started.
func (o Operator) AwaitStandby(ctx context.Context, started string) error {
	same, err := o.DB.Change(ctx, `SELECT (`+serverStarted+` = @started::text)::int`, pgx.NamedArgs{"started": started})
	if err == nil && same == 0 {
		return fmt.Errorf("%w: run this again", ErrServerChanged)
	}
	return err
}
