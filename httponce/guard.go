package httponce

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgonce/pgonce/internal/schema"
)

// Config configures a Guard. Only Caller is required.
type Config struct {
	// Caller names who sent a request, such as the authenticated account. Keys
	// and tokens belong to one caller, so nobody gets another's response. A
	// request that needs a caller and has an empty one is refused with 403.
	Caller func(*http.Request) string
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string
	// UseSQL lends handlers a database/sql transaction, which they get from [TxSQL],
	// instead of pgx's. It runs on a connection of the guard's pool. Guards with and
	// without it can share a schema, and then share their keys and tokens.
	UseSQL bool

	// TTL is how long a response is repeated and a token is valid. After that, a
	// key is new again. The default is 24 hours.
	TTL time.Duration
	// Timeout ends the context of the wait for a connection and of the handler.
	// The default is 30 seconds.
	Timeout time.Duration
	// MaxRequestBytes limits a request's body, and MaxResponseBytes a response's.
	// Both are held in memory. The default for each is 1 MiB.
	MaxRequestBytes, MaxResponseBytes int64

	// Logger gets the cause of each 5xx that is the guard's own. The default is slog.Default.
	Logger *slog.Logger
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Guard wraps handlers. It is safe for concurrent use, and needs no Run or
// Close: requests clean up what has expired as they go.
//
// GET, HEAD, OPTIONS and TRACE pass through untouched, with no transaction.
type Guard struct {
	cfg    Config
	pool   *pgxpool.Pool
	schema schema.Name
	sql    statements
	sweeps sweepClock
	meters meters
	// running holds this process's claims, so that a retry is turned away even
	// when the pool has no connection to spare.
	running sync.Map
}

// New checks cfg and returns a guard on pool. It does not connect.
func New(pool *pgxpool.Pool, cfg Config) (*Guard, error) {
	switch {
	case pool == nil:
		return nil, errors.New("httponce: the pool is nil: pass the one that the handlers write to")
	case cfg.Caller == nil:
		return nil, errors.New("httponce: Config.Caller is nil: give a function that names the authenticated caller, or returns a constant if there is only one")
	case cfg.TTL != 0 && cfg.TTL < time.Second:
		return nil, errors.New("httponce: Config.TTL is under a second: give a duration such as 24*time.Hour, or 0 for the default")
	case cfg.Timeout != 0 && (cfg.Timeout < time.Millisecond || cfg.Timeout > 24*time.Hour):
		return nil, errors.New("httponce: Config.Timeout is out of range: give a millisecond to a day, or 0 for the default")
	case cfg.MaxRequestBytes < 0 || cfg.MaxResponseBytes < 0:
		return nil, errors.New("httponce: Config.MaxRequestBytes or MaxResponseBytes is negative: give a size, or 0 for the default")
	}
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("httponce: Config.Schema: %w", err)
	}
	cfg.TTL, cfg.Timeout = cmp.Or(cfg.TTL, 24*time.Hour), cmp.Or(cfg.Timeout, 30*time.Second)
	cfg.MaxRequestBytes, cfg.MaxResponseBytes = cmp.Or(cfg.MaxRequestBytes, 1<<20), cmp.Or(cfg.MaxResponseBytes, 1<<20)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	meters, err := newMeters(cfg.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("httponce: Config.MeterProvider: %w", err)
	}
	return &Guard{cfg: cfg, pool: pool, schema: name, sql: newStatements(name), meters: meters}, nil
}

// RequireKey runs next once for each caller and Idempotency-Key, and gives
// repeats its response. It answers 400 without a key, 409 while the first request
// is in flight, and 422 if that had another method, URL or body.
func (g *Guard) RequireKey(next http.Handler) http.Handler { return g.wrap(next, requiredKey) }

// OptionalKey is RequireKey, but a request without a key runs every time, in a
// transaction like any other.
func (g *Guard) OptionalKey(next http.Handler) http.Handler { return g.wrap(next, optionalKey) }

// RequireToken is RequireKey for forms. The key is the field TokenField, which
// must hold a token from IssueToken. The token is spent in next's transaction.
// One that is unknown, expired or another caller's gets 403.
func (g *Guard) RequireToken(next http.Handler) http.Handler { return g.wrap(next, formToken) }

type recorderKey struct{}

// recorderOf returns nil for a request that is not guarded.
func recorderOf(ctx context.Context) *recorder {
	r, _ := ctx.Value(recorderKey{}).(*recorder)
	return r
}

// Tx returns the transaction of a guarded request, given its context, and nil
// for any other. The transaction is lent: ending it is a failure, while
// savepoints (tx.Begin) are fine. It is closed once the handler returns.
// With Config.UseSQL it is nil too.
func Tx(ctx context.Context) pgx.Tx {
	if r := recorderOf(ctx); r != nil {
		return r.tx
	}
	return nil
}

// TxSQL is Tx for a guard with Config.UseSQL, and is nil for any other. To carry
// on after a statement that may fail, send SAVEPOINT and ROLLBACK TO as SQL.
func TxSQL(ctx context.Context) *sql.Tx {
	if r := recorderOf(ctx); r != nil {
		return r.txSQL
	}
	return nil
}

// Rollback has a guarded request's transaction rolled back when its handler
// returns, whatever the status. The client gets the handler's own answer, which
// is not stored, so the key stays free. It is for protocols such as GraphQL that
// report a failure under status 200. In any other request it does nothing.
func Rollback(ctx context.Context) {
	if r := recorderOf(ctx); r != nil {
		r.rollback.Store(true)
	}
}
