package lent

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

// SettingsChanged reports whether the handler is known to have changed a setting.
// It asks the server nothing.
func (t *Terms) SettingsChanged() bool { return t.changed.Load() }

// CheckSettings asks the server, in one round trip, whether the handler has
// changed a setting out of our sight. SettingsChanged then has the answer.
func (l *Loan) CheckSettings(ctx context.Context) error {
	same, err := l.sendAndCompare(ctx, showSettings)
	if err == nil && !same {
		l.changed.Store(true)
	}
	return err
}

// Restore prepares the transaction for our own statements, after its handler.
func (l *Loan) Restore(ctx context.Context) error {
	if err := l.CheckSettings(ctx); err != nil || !l.changed.Load() {
		return err
	}
	var trip pgx.Batch
	// Deferred triggers are the handler's, so they fire now, under its settings.
	trip.Queue(`SET CONSTRAINTS ALL IMMEDIATE`)
	trip.Queue(`SET LOCAL statement_timeout TO DEFAULT`)
	trip.Queue(`SET LOCAL lock_timeout TO DEFAULT`)
	trip.Queue(session.Pin)
	if user := l.before.sessionUser(); user != l.conn.PgConn().ParameterStatus("session_authorization") {
		trip.Queue(`SELECT set_config('session_authorization', $1, true)`, user)
	}
	trip.Queue(`SELECT set_config('role', $1, true), set_config('search_path', $2, true)`, l.before.role, l.before.searchPath)
	return l.conn.SendBatch(ctx, &trip).Close()
}

// Commit returns nil only if the transaction is durable: see [session.Commit].
// It gives the connection back its settings, or has Release close it.
func (l *Loan) Commit(ctx context.Context) error {
	commit := l.durableSQL() + `; ` + session.CommitSQL
	if !l.changed.Load() {
		same, err := l.sendAndCompare(ctx, showSettings+`; `+commit)
		if err != nil || same {
			l.spoiled = !same && errors.Is(err, session.ErrNotDurable) // it has committed all the same
			return l.checked(err)
		}
		// A function has changed something, perhaps only until this commit.
		l.changed.Store(true)
		same, _ = l.sendAndCompare(ctx, showSettings)
		l.spoiled = !same
		return nil
	}

	// The reset travels with the commit, so that it reaches the same server
	// connection behind a pooler.
	statements := commit + `; `
	reset := l.changedForGood.Load()
	if reset {
		statements += `RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; `
	}
	same, err := l.sendAndCompare(ctx, statements+showSettings)
	// RESET ALL also takes away whatever the pool's AfterConnect has set.
	committed := err == nil || errors.Is(err, session.ErrNotDurable)
	l.spoiled = committed && !same || reset && l.pool.Config().AfterConnect != nil
	return l.checked(err)
}

// durableSQL has the commit wait for the disk and the synchronous standby, even if
// the session or a function of the handler's would not.
func (l *Loan) durableSQL() string {
	if l.durability == "remote_write" || l.durability == "remote_apply" {
		return `SET LOCAL synchronous_commit = ` + l.durability
	}
	return `SET LOCAL synchronous_commit = on`
}

// sendAndCompare runs statements whose last rows are those of showSettings, and
// reports whether the settings are those with which the transaction began.
func (l *Loan) sendAndCompare(ctx context.Context, statements string) (same bool, err error) {
	values, err := session.Send(ctx, l.conn, statements)
	n := len(values)
	return n >= 2 && currentSettings(l.conn.PgConn(), values[n-2], values[n-1]) == l.before, err
}
