// Package outbox enqueues events in the caller's PostgreSQL transaction.
//
// An event is published, by a relay, if and only if that transaction commits.
// Events of one topic and key go out in call order within a transaction, and A
// before B where B was enqueued after A's transaction committed. So lock the
// business row first, then enqueue.
//
// Every method that writes takes one round trip at most. An invalid event is refused
// before anything is sent, and the transaction stays usable.
package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/lent"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/telemetry"
)

// defaultMaxEventBytes leaves room for the key and pgonce's own headers under a
// stock Kafka broker's limit of 1,048,588 bytes.
const defaultMaxEventBytes = 1_000_000

// Config configures an Outbox. Only Source is required.
type Config struct {
	// Source is the stable name of this producer, such as "order-service". It
	// is part of each event's identity, so never change it.
	Source string
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string
	// MaxEventBytes limits an event's payload and headers together. The
	// default, 1,000,000, fits a stock Kafka broker.
	MaxEventBytes int
	// TracerProvider and MeterProvider default to OpenTelemetry's global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// Outbox enqueues the events of one source. It is safe for concurrent use.
type Outbox struct {
	store    *outboxstore.Producer
	source   string
	maxBytes int
	hooks    []func(context.Context, *Event) error
	tracer   trace.Tracer
	enqueued metric.Int64Counter
}

// SQLTx is a database/sql transaction: a *sql.Tx, or a wrapper that passes
// statements on unchanged, such as sqlx's or GORM's. Bun's rewrites them, so give
// its field Tx. A *sql.DB does not fit, by design.
type SQLTx interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	Rollback() error
}

// New checks cfg. It does not touch the database.
func New(cfg Config) (*Outbox, error) {
	source := strings.TrimSpace(cfg.Source)
	if source == "" {
		return nil, errors.New(`outbox: Config.Source is empty: give the stable name of this producer, such as "order-service"`)
	}
	if err := checkText("Config.Source", source, maxNameBytes); err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	if tenant, plain := identity.Unfold(source); tenant != "" {
		return nil, fmt.Errorf("outbox: Config.Source has a tenant folded in: give %q, and the tenant in Event.Tenant", plain)
	}
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("outbox: Config.Schema: %w", err)
	}
	if cfg.MaxEventBytes < 0 {
		return nil, errors.New("outbox: Config.MaxEventBytes is negative: give a size, or 0 for the default")
	}
	enqueued, err := telemetry.Meter(cfg.MeterProvider, "outbox").Int64Counter("pgonce.outbox.enqueued",
		metric.WithUnit("{event}"), metric.WithDescription("Events enqueued, whether or not their transaction went on to commit."))
	if err != nil {
		return nil, fmt.Errorf("outbox: Config.MeterProvider: %w", err)
	}
	return &Outbox{
		store:    outboxstore.NewProducer(name),
		source:   source,
		maxBytes: cmp.Or(cfg.MaxEventBytes, defaultMaxEventBytes),
		tracer:   telemetry.Tracer(cfg.TracerProvider, "outbox"),
		enqueued: enqueued,
	}, nil
}

// OnEnqueue adds a hook, which sees each event before it is checked and written, by
// whichever method. Add all hooks before the outbox is used; they run in that order.
//
// A hook may change the event, whose Headers are its own copy and never nil, but not
// the bytes of its payload. An error refuses the whole call, and leaves the
// transaction usable. Cancel calls no hook.
func (o *Outbox) OnEnqueue(hook func(ctx context.Context, event *Event) error) {
	o.hooks = append(o.hooks, hook)
}

// Enqueue writes an event in tx and returns its ULID.
func (o *Outbox) Enqueue(ctx context.Context, tx pgx.Tx, event Event) (string, error) {
	return only(o.enqueue(ctx, onPgx(tx), event))
}

// EnqueueMany writes events in tx, in order, and returns their ULIDs. If one is
// invalid, none is written.
func (o *Outbox) EnqueueMany(ctx context.Context, tx pgx.Tx, events []Event) ([]string, error) {
	return o.enqueue(ctx, onPgx(tx), events...)
}

// EnqueueQueued is Enqueue for an inbox's handler, at no round trip of its own:
// it queues the insert as inbox.Queue does. In any other transaction it is Enqueue.
func (o *Outbox) EnqueueQueued(ctx context.Context, tx pgx.Tx, event Event) (string, error) {
	return only(o.enqueue(ctx, func(ctx context.Context, query string, args ...any) (int64, error) {
		if tx == nil {
			return 0, errNoTx
		}
		return 0, lent.Queue(ctx, tx, query, args...)
	}, event))
}

// EnqueueSQL is Enqueue for database/sql.
func (o *Outbox) EnqueueSQL(ctx context.Context, tx SQLTx, event Event) (string, error) {
	return only(o.enqueue(ctx, onSQL(tx), event))
}

// EnqueueManySQL is EnqueueMany for database/sql.
func (o *Outbox) EnqueueManySQL(ctx context.Context, tx SQLTx, events []Event) ([]string, error) {
	return o.enqueue(ctx, onSQL(tx), events...)
}

// EnqueueInBatch adds an event to the caller's batch, at no round trip of its
// own, and returns its ULID. Send the batch in the transaction that writes the
// business rows, or put those writes in the batch too. Leave the payload
// unchanged until then.
func (o *Outbox) EnqueueInBatch(ctx context.Context, batch *pgx.Batch, event Event) (string, error) {
	return only(o.enqueue(ctx, func(_ context.Context, query string, args ...any) (int64, error) {
		if batch == nil {
			return 0, errors.New("the batch is nil: pass a *pgx.Batch")
		}
		batch.Queue(query, args...)
		return 0, nil
	}, event))
}

// Check returns the error that Enqueue would give an invalid event, for one that is
// to be enqueued later. It calls no hook from OnEnqueue.
func (o *Outbox) Check(event Event) error {
	if err := cmp.Or(event.check(o.maxBytes), event.checkTenant(o.source)); err != nil {
		return fmt.Errorf("outbox: %w", err)
	}
	return nil
}

func only(ids []string, err error) (string, error) {
	if err != nil {
		return "", err
	}
	return ids[0], nil
}

var errNoTx = errors.New("the transaction is nil: pass the one that writes the business rows")

func onPgx(tx pgx.Tx) outboxstore.Exec {
	return func(ctx context.Context, query string, args ...any) (int64, error) {
		if tx == nil {
			return 0, errNoTx
		}
		tag, err := tx.Exec(ctx, query, args...)
		return tag.RowsAffected(), err
	}
}

func onSQL(tx SQLTx) outboxstore.Exec {
	return func(ctx context.Context, query string, args ...any) (int64, error) {
		if tx == nil {
			return 0, errNoTx
		}
		result, err := tx.ExecContext(ctx, query, args...)
		if err != nil {
			return 0, err
		}
		return result.RowsAffected()
	}
}
