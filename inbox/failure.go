package inbox

import (
	"context"
	"errors"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/session"
)

// failure is why a transaction did not commit. This file only finds the cause.
// What each cause costs is decided in package state.
type failure struct {
	err     error
	cause   state.Cause // state.Handler unless it is set
	suspect *job        // nil if unknown
}

func (f *failure) event(chance state.Chance) state.Failed {
	e := state.Failed{Cause: f.cause, Reason: describe(f.err), Chance: chance}
	_, e.Permanent = errors.AsType[*permanentError](f.err)
	if later, ok := errors.AsType[*retryAfterError](f.err); ok {
		e.RetryAfter = &later.delay
	}
	return e
}

// ownFailure is the failure of one of the inbox's own statements, or nil if err is.
func (w *worker) ownFailure(err error) *failure {
	switch {
	case err == nil:
		return nil
	case isConflict(err):
		return &failure{err: err, cause: state.Conflict}
	case errors.Is(err, context.DeadlineExceeded):
		return &failure{err: err, cause: state.Stall}
	}
	return &failure{err: w.in.schema.Explain(err), cause: state.Outage}
}

// causeOf judges an error from a handler, or from the commit after it.
func causeOf(err error, l *lent.Loan) state.Cause {
	_, permanent := errors.AsType[*permanentError](err)
	switch {
	case errors.Is(err, session.ErrNotDurable):
		return state.Outage
	// pgx also closes a connection when the handler's own deadline passes.
	case l.Closed() && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled):
		return state.Disconnect
	case isConflict(err) || isStaleStatement(err):
		return state.Conflict
	case session.Code(err) == pgerrcode.LockNotAvailable && !permanent:
		return state.Conflict // lock_timeout ran out, as behind a migration
	case isServerTrouble(err) && !permanent:
		return state.ServerTrouble
	}
	return state.Handler
}

func isConflict(err error) bool {
	code := session.Code(err)
	return code == pgerrcode.SerializationFailure || code == pgerrcode.DeadlockDetected
}

// isStaleStatement reports that a prepared statement no longer fits the server:
// a table has changed its columns, or a pooler has lost or mixed up the statement.
func isStaleStatement(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || pgErr == nil {
		return false
	}
	switch pgErr.Code {
	case pgerrcode.FeatureNotSupported: // "cached plan must not change result type"
		return pgErr.Routine == "RevalidateCachedQuery"
	case pgerrcode.ProtocolViolation: // the same, where pgx caches only descriptions
		return pgErr.Routine == "PortalSetResultFormat"
	}
	return pgErr.Code == pgerrcode.InvalidSQLStatementName || pgErr.Code == pgerrcode.DuplicatePreparedStatement
}

// isServerTrouble reports an error that any message would have met: the disk or
// the connection slots are full, or a failover has left the server read-only.
func isServerTrouble(err error) bool {
	code := session.Code(err)
	return code == pgerrcode.DiskFull || code == pgerrcode.TooManyConnections || code == pgerrcode.ReadOnlySQLTransaction || pgerrcode.IsSystemError(code)
}
