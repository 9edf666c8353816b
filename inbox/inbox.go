package inbox

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/schema"
)

// Inbox applies each message once for one consumer. It is safe for concurrent use.
type Inbox struct {
	pool   *pgxpool.Pool
	cfg    Config
	schema schema.Name
	store  *inboxstore.Consumer
	report *reporter

	mu         sync.Mutex
	routes     routes
	policies   map[string]Policy
	middleware []Middleware
	mistakes   error // in registration
	running    *run
	required   []requiredTopic
	cleanups   []func(context.Context, pgx.Tx) (int64, error)
}

// New checks cfg and returns an inbox on pool. It does not connect.
func New(pool *pgxpool.Pool, cfg Config) (*Inbox, error) {
	if pool == nil {
		return nil, errors.New("inbox: pool is nil: pass the pool of the database that the handlers write to")
	}
	cfg = cfg.withDefaults(int(pool.Config().MaxConns))
	if err := cfg.check(); err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	name, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("inbox: Config.Schema: %w", err)
	}
	report, err := newReporter(cfg)
	if err != nil {
		return nil, fmt.Errorf("inbox: create metrics: %w", err)
	}
	return &Inbox{pool: pool, cfg: cfg, schema: name, store: inboxstore.NewConsumer(pool, name, cfg.Consumer), report: report, routes: routes{}, policies: map[string]Policy{}}, nil
}

// Run applies the source's records, and retries the messages set aside in
// PostgreSQL, until ctx is done. Handlers in flight then get 4 seconds, and Run
// returns nil within 7, even if one of them never returns.
//
// Run waits out outages. It returns an error for a mistake in registration, a
// database that is not migrated or refuses the role at start, or the source's
// own failure. An inbox has one Run at a time.
func (in *Inbox) Run(ctx context.Context, source Source) error {
	ctx, stop := context.WithCancel(handling.WithLogger(ctx, in.report.log))
	defer stop()
	r, err := in.start(ctx, source, stop)
	if err == nil {
		err = r.consume(ctx)
		in.mu.Lock()
		in.running, err = nil, errors.Join(err, in.mistakes)
		in.mu.Unlock()
	}
	if err != nil {
		return fmt.Errorf("inbox %s: %w", in.cfg.Consumer, err)
	}
	return nil
}

func (in *Inbox) start(ctx context.Context, source Source, stop func()) (*run, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case in.mistakes != nil:
		return nil, in.mistakes
	case source == nil:
		return nil, errors.New("source is nil: pass one from FromOutbox, kafka.NewSource, FromSubscriber or FromRouter")
	case len(in.routes) == 0:
		return nil, errors.New("no handler is registered: call Handle before Run")
	case in.running != nil:
		return nil, errors.New("already running: give one source all the topics, or make a second inbox")
	}
	if err := in.checkRequiredTopics(source); err != nil {
		return nil, err
	}
	rs, err := in.routes.withPolicies(in.policies, in.cfg.failurePolicy(source))
	if err != nil {
		return nil, err
	}
	in.running = newRun(ctx, in, rs, source, stop)
	return in.running, nil
}

// Ready returns nil while Run is able to apply messages, and otherwise says
// why not: it has not started, PostgreSQL fails or is silent, a cap has paused
// consumption, or the source's own Ready method reports trouble. It does no I/O.
func (in *Inbox) Ready() error {
	in.mu.Lock()
	r := in.running
	in.mu.Unlock()
	if r == nil {
		return fmt.Errorf("inbox %s is not running", in.cfg.Consumer)
	}
	err := r.health.check()
	if source, ok := r.source.(interface{ Ready() error }); ok && err == nil {
		err = source.Ready()
	}
	if err != nil {
		return fmt.Errorf("inbox %s: %w", in.cfg.Consumer, err)
	}
	return nil
}
