package session

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// exchange sends whatever waits in the connection's buffer, and then gives each
// of the server's messages to take, until the server is ready again. A message
// is valid only during that call.
//
// We read the messages ourselves, because pgx shows warnings only to whoever
// configured the pool, and cannot stop reading between two transactions.
func exchange(ctx context.Context, wire *pgconn.PgConn, take func(pgproto3.BackendMessage)) (err error) {
	// One watch for all messages: given ctx, pgx would set one up for each.
	unwatch := context.AfterFunc(ctx, func() { _ = wire.Conn().SetDeadline(time.Now()) })
	defer func() {
		expired := !unwatch()
		if expired || err != nil {
			abandon(wire) // Even with all its answers in, it has a deadline that has passed.
		}
		if expired && err != nil {
			err = ctx.Err()
		}
	}()
	if err := wire.Frontend().Flush(); err != nil {
		return err
	}
	for {
		message, err := wire.ReceiveMessage(context.Background())
		if err != nil {
			return err
		}
		if _, ready := message.(*pgproto3.ReadyForQuery); ready {
			return nil
		}
		take(message)
	}
}

// abandon closes a connection whose answer is overdue. A server process that
// waits for its standby does not notice that, and would keep its locks and its
// connection slot, so the wait is cancelled first.
func abandon(wire *pgconn.PgConn) {
	if wire.IsClosed() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	// The request gets longer than we wait for it, because PgBouncer 1.18 crashes
	// if a client hangs up on a cancel request that is still under way.
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		request, cancel := context.WithTimeout(context.Background(), 15*time.Second)
		defer cancel()
		_ = wire.CancelRequest(request)
	}()
	select {
	case <-answered:
	case <-ctx.Done():
	}
	_ = wire.Close(ctx)
}
