package conformance

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

// waitLimit bounds each wait. Some brokers take a minute to notice that a member has died.
const waitLimit = 2 * time.Minute

const (
	createEffectsSQL = `CREATE TABLE {schema}.effect (seq bigint GENERATED ALWAYS AS IDENTITY, key text NOT NULL, n integer NOT NULL)`
	insertEffectSQL  = `INSERT INTO {schema}.effect (key, n) VALUES ($1, $2)`
	listEffectsSQL   = `SELECT key, n FROM {schema}.effect ORDER BY seq`
	countAsideSQL    = `SELECT count(*) FROM {schema}.inbox_aside`
	countParkedSQL   = countAsideSQL + ` WHERE parked_at IS NOT NULL`
	strayParkedSQL   = countParkedSQL + ` AND (source, type) <> ('` + eventSource + `', '` + eventType + `')`
	retryParkedSQL   = `UPDATE {schema}.inbox_aside SET parked_at = NULL, attempts = 0, retry_at = now() WHERE parked_at IS NOT NULL`
	dropSchemaSQL    = `DROP SCHEMA IF EXISTS {schema} CASCADE`
)

// world is one scenario's schema, topic, relay and consumers. Its first
// failure cancels ctx, and is the cause.
type world struct {
	ctx         context.Context
	fail        context.CancelCauseFunc
	databaseURL string
	broker      Broker
	name        string // of the schema, the topic and the group
	pool        *pgxpool.Pool
	box         *outbox.Outbox
	log         *slog.Logger
	stops       []func()

	// before runs ahead of the effect of the nth event of a key.
	before  func(m inbox.Message, n int) error
	padding []byte
	made    map[string]int // events by key

	mu        sync.Mutex
	committed map[string]step // by biz ID

	published, delivered tally
	handled              atomic.Int64
}

func (play scenario) on(ctx context.Context, databaseURL string, broker Broker) error {
	config, err := pgxpool.ParseConfig(databaseURL)
	if err != nil || strings.TrimSpace(databaseURL) == "" {
		return errors.New("the database URL is not of the form postgres://user:password@host/database")
	}
	config.MaxConns = 6
	var warnings lastLine
	w := &world{
		databaseURL: databaseURL, broker: broker, name: "conformance_" + strings.ToLower(rand.Text()[:12]),
		log:  slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn})),
		made: map[string]int{}, committed: map[string]step{},
	}
	if w.box, err = outbox.New(outbox.Config{Source: eventSource, Schema: w.name}); err != nil {
		return err
	}
	if w.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return err
	}
	defer w.pool.Close()
	w.ctx, w.fail = context.WithCancelCause(ctx)
	if w.must("migrate", migrations.Apply(w.ctx, w.pool, migrations.Config{Schema: w.name})) {
		w.exec(createEffectsSQL)
		w.must("create the topic", broker.CreateTopic(w.ctx, w.name))
	}
	if err = w.err(); err == nil {
		err = play(w)
	}
	if line := warnings.Load(); err != nil && line != nil {
		err = fmt.Errorf("%w\nthe last warning: %s", err, *line)
	}
	return errors.Join(err, w.close())
}

func (w *world) close() error {
	w.fail(nil)
	for _, stop := range w.stops {
		stop()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(w.ctx), waitLimit)
	defer cancel()
	_, err := w.pool.Exec(ctx, w.sql(dropSchemaSQL))
	return err
}

func (w *world) err() error { return context.Cause(w.ctx) }

// must fails the scenario on an error, and reports whether it has had no failure yet.
func (w *world) must(doing string, err error) bool {
	if err != nil {
		w.fail(fmt.Errorf("%s: %w", doing, err))
	}
	return w.err() == nil
}

func (w *world) await(what string, cond func() bool) {
	deadline := time.Now().Add(waitLimit)
	for w.err() == nil && !cond() && pace.Sleep(w.ctx, 25*time.Millisecond) {
		if time.Now().After(deadline) {
			w.fail(fmt.Errorf("gave up after %s waiting for %s", waitLimit, what))
		}
	}
}

func (w *world) sql(statement string) string {
	return strings.ReplaceAll(statement, "{schema}", w.name)
}

func (w *world) exec(statement string) {
	_, err := w.pool.Exec(w.ctx, w.sql(statement))
	w.must(statement, err)
}

func (w *world) count(query string) (n int) {
	w.must(query, w.pool.QueryRow(w.ctx, w.sql(query)).Scan(&n))
	return n
}

// start runs run until stop is called or the world ends. stop calls interrupt
// once run's context is done, and then waits for run.
func (w *world) start(what string, run func(context.Context) error, interrupt func()) (stop func()) {
	ctx, cancel := context.WithCancel(w.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); ctx.Err() == nil {
			w.must(what, cmp.Or(err, errors.New("it stopped by itself")))
		}
	})
	stop = sync.OnceFunc(func() {
		cancel()
		interrupt()
		running.Wait()
	})
	w.stops = append(w.stops, stop)
	return stop
}

// relayed is false where pgonce tests its own source that reads the outbox directly.
func (w *world) relayed() bool { return w.broker.NewPublisher != nil }

func (w *world) startRelay(failures *sendFailures) {
	if !w.relayed() {
		return
	}
	publisher, err := w.broker.NewPublisher()
	if !w.must("make a publisher", err) {
		return
	}
	r, err := relay.New(w.pool, tapPublisher(publisher, failures, &w.published), relay.Config{Schema: w.name, Logger: w.log})
	if w.must("make a relay", err) {
		w.start("the relay", r.Run, func() {})
	}
	w.stops = append(w.stops, func() { _ = publisher.Close() })
}

// startConsumer returns once the new member is ready, or has met its fault.
func (w *world) startConsumer(f *fault) (stop func()) {
	in, err := inbox.New(w.pool, inbox.Config{Consumer: w.name, Schema: w.name, Logger: w.log})
	if !w.must("make an inbox", err) {
		return func() {}
	}
	inbox.Handle(in, eventType, inbox.Raw, w.handle)
	source, disconnect, err := w.newSource()
	if !w.must("make a subscriber", err) {
		return disconnect
	}
	tap := &sourceTap{Source: source, fault: cmp.Or(f, &fault{}), delivered: &w.delivered}
	run := func(ctx context.Context) error {
		defer disconnect()
		return in.Run(ctx, tap)
	}
	stop = w.start("the consumer", run, func() {
		if tap.fault.dead() {
			disconnect()
		}
		tap.abandon()
	})
	w.await("the consumer to be ready", func() bool { return in.Ready() == nil || tap.fault.struck.Load() })
	return stop
}

func (w *world) newSource() (source inbox.Source, disconnect func(), err error) {
	if w.broker.NewSource != nil {
		source, err = w.broker.NewSource(w.name)
		return source, func() {}, err
	}
	subscriber, err := w.broker.NewSubscriber(w.name)
	if err != nil {
		return nil, func() {}, err
	}
	return inbox.FromSubscriber(subscriber, w.name), sync.OnceFunc(func() { _ = subscriber.Close() }), nil
}

// lastLine keeps the latest line of a log.
type lastLine struct{ atomic.Pointer[string] }

func (l *lastLine) Write(p []byte) (int, error) {
	l.Store(new(strings.TrimSpace(string(p))))
	return len(p), nil
}
