package session

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// shared is what all of pgonce's users of one pool have in common.
type shared struct {
	// lent holds a value for each transaction that a handler has.
	lent    chan struct{}
	waiting atomic.Int32 // for room in lent
	hooks   bool
	resetAt atomic.Pointer[time.Time]
}

// pools maps each pool to its shared state, for as long as the pool lives. It is
// global because inboxes and guards that share a pool know nothing of each other.
var pools sync.Map

func sharedBy(pool *pgxpool.Pool) *shared {
	key := weak.Make(pool)
	state, known := pools.Load(key)
	if !known {
		cfg := pool.Config()
		hooks := cfg.AfterRelease != nil || cfg.PrepareConn != nil || cfg.BeforeAcquire != nil //nolint:staticcheck // pools may still set it
		if state, known = pools.LoadOrStore(key, &shared{lent: make(chan struct{}, max(1, cfg.MaxConns-1)), hooks: hooks}); !known {
			runtime.AddCleanup(pool, func(key weak.Pointer[pgxpool.Pool]) { pools.Delete(key) }, key)
		}
	}
	return state.(*shared)
}

// Reserve waits for the right to lend a handler one of pool's connections. Call
// release once, after the connection is back.
//
// Handlers get all of a pool but one connection. If they had that one too, each
// handler that also used the pool would wait for the others, and none would end.
func Reserve(ctx context.Context, pool *pgxpool.Pool) (release func(), err error) {
	state := sharedBy(pool)
	lent := state.lent
	state.waiting.Add(1)
	defer state.waiting.Add(-1)
	select {
	case lent <- struct{}{}:
		return func() { <-lent }, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("handlers hold %d connections, all that this pool can lend: %w", cap(lent), ctx.Err())
	}
}

// HasHooks reports whether pool's owner wants to see each connection between two
// uses, perhaps to clear its session.
func HasHooks(pool *pgxpool.Pool) bool { return sharedBy(pool).hooks }

// MayHaveWaiters reports whether anyone may be waiting for one of pool's
// connections. pgx does not tell, but nobody waits while one is to be had.
func MayHaveWaiters(pool *pgxpool.Pool) bool {
	stat := pool.Stat()
	return stat.AcquiredConns()+stat.ConstructingConns() >= stat.MaxConns() || sharedBy(pool).waiting.Load() > 0
}

// ErrReadOnly is for a statement that only reads, and has found by asking that
// its server takes no writes.
var ErrReadOnly = errors.New("the server is read-only: waiting for a primary")

// LeaveIfReadOnly closes the pool's connections if err says that their server
// has turned read-only. A host is chosen only when a connection opens, so they
// would otherwise stay with an old primary for as long as it runs. Connections
// in use finish their work first.
func LeaveIfReadOnly(pool *pgxpool.Pool, err error) {
	if Code(err) != pgerrcode.ReadOnlySQLTransaction && !errors.Is(err, ErrReadOnly) {
		return
	}
	// While there is no primary at all, busy callers must not cause a storm of connections.
	resetAt := &sharedBy(pool).resetAt
	if last := resetAt.Load(); (last == nil || time.Since(*last) >= time.Second) && resetAt.CompareAndSwap(last, new(time.Now())) {
		pool.Reset()
	}
}

// Code returns the SQLSTATE of a PostgreSQL error, and "" for any other.
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr != nil {
		return pgErr.Code
	}
	return ""
}
