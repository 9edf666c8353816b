package saga

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/sagastore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/telemetry"
	"github.com/pgonce/pgonce/outbox"
)

// Options tunes a saga whose state is an S. The zero value has the defaults.
type Options[S any] struct {
	// Topic carries the deadlines. The default is "saga." and the saga's name.
	// Sagas of one inbox may share a topic.
	Topic string
	// StuckAfter is how long a saga may go without a step before status, the metric
	// and the alert report it. The default is an hour; a negative value means never.
	StuckAfter time.Duration
	// Retention is how long a saga keeps its state and history after its end. The
	// default is 30 days; a negative value keeps them for good.
	Retention time.Duration

	// Version numbers the shape of S. The default is 1. Raise it when you rename
	// or remove a field, or change what one means.
	Version int
	// Upgrade reads the JSON of a state that an earlier version has stored. Versions from 2 on need it.
	Upgrade func(version int, stored []byte) (S, error)
}

const (
	defaultStuckAfter = time.Hour
	defaultRetention  = 30 * 24 * time.Hour
)

// Saga is a kind of process, such as a checkout. Each ID, within a tenant, has a
// state of type S, which is stored as JSON.
//
// Register its functions before the inbox's Run, which reports any mistake, such as
// a source that does not read the topic of one of its events.
type Saga[S any] struct {
	in      *inbox.Inbox
	box     *outbox.Outbox
	name    string
	options Options[S]
	store   *sagastore.Store

	log       *slog.Logger
	unhandled metric.Int64Counter

	events    map[string]*route[S] // by type
	deadlines map[string]func(*Step[S]) error
}

// route is what a saga does with one type of event.
type route[S any] struct {
	payload reflect.Type
	// read decodes a message, as a value for the other functions.
	read              func(inbox.Message) (any, error)
	find              func(any) (id string, ours bool)
	start, step, late func(*Step[S], any) error
}

var validName = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9._-]{0,99}$`)

// New declares a saga on an inbox. Its steps send through box, which must be in
// the inbox's database. The name is stored with each saga, so never change it.
// Give at most one Options.
func New[S any](in *inbox.Inbox, box *outbox.Outbox, name string, options ...Options[S]) *Saga[S] {
	g := &Saga[S]{in: in, box: box, name: name, events: map[string]*route[S]{}, deadlines: map[string]func(*Step[S]) error{}}
	o := &g.options
	if len(options) > 0 {
		*o = options[0]
	}
	o.Topic, o.Version = cmp.Or(o.Topic, "saga."+name), cmp.Or(o.Version, 1)
	o.StuckAfter, o.Retention = cmp.Or(o.StuckAfter, defaultStuckAfter), cmp.Or(o.Retention, defaultRetention)
	switch {
	case !validName.MatchString(name):
		g.mistake("the name is invalid: use up to 100 letters, digits, dots, underscores and hyphens")
	case box == nil:
		g.mistake("the outbox is nil: pass one from outbox.New")
	case len(options) > 1:
		g.mistake("it has %d Options: give one", len(options))
	case o.Version < 1:
		g.mistake("Options.Version is negative: count from 1")
	case o.Version > 1 && o.Upgrade == nil:
		g.mistake("Options.Version is %d: set Options.Upgrade, to read what earlier versions have stored", o.Version)
	}
	if err := checkState[S](); err != nil {
		g.mistake("%w", err)
	}

	cfg := in.Config()
	tables, schemaErr := schema.Parse(cfg.Schema)
	g.store, g.log = sagastore.New(tables, identity.Stored(cfg.Consumer), name), cfg.Logger.With("consumer", cfg.Consumer, "saga", name)
	var err error
	g.unhandled, err = telemetry.Meter(cfg.MeterProvider, "saga").Int64Counter("pgonce.saga.unhandled", metric.WithUnit("{message}"),
		metric.WithDescription("Second starts and late events for which a saga has no function."))
	if err = errors.Join(schemaErr, err); err != nil {
		g.mistake("%w", err)
	}

	// This is registered even if no deadline is, because an earlier version of the
	// code may have set some. It also makes a second saga of this name a mistake.
	inbox.Handle(in, g.deadlineType(), inbox.JSON[due], g.handleDeadline)
	if o.Retention > 0 {
		in.AddCleanup(func(ctx context.Context, tx pgx.Tx) (int64, error) { return g.store.Expire(ctx, tx, o.Retention) })
	}
	if cfg.Retention > 0 {
		in.AddCleanup(func(ctx context.Context, tx pgx.Tx) (int64, error) { return g.store.Remove(ctx, tx, cfg.Retention) })
	}
	return g
}

// Topic returns the topic of the saga's deadlines. If it has any, the inbox's Run
// refuses a source that does not read this topic.
func (g *Saga[S]) Topic() string { return g.options.Topic }

func (g *Saga[S]) deadlineType() string { return "saga." + g.name + ".deadline" }

func (g *Saga[S]) mistake(format string, args ...any) {
	g.in.ReportMistake(fmt.Errorf("saga %.100q: %w", g.name, fmt.Errorf(format, args...)))
}

// Start registers the step that begins a saga, whose state is then S's zero value.
// Several kinds of event may each begin it.
//
// A second start never resets a saga. It goes to the event's function from [On] or
// [OnLate], and without one it is recorded in the history, logged and counted.
func Start[S, E any](g *Saga[S], kind event.Kind[E], fn func(*Step[S], E) error) {
	register(g, kind, "Start", &routeOf(g, kind).start, fn)
}

// On registers the step for an event that comes while the saga runs. One that
// comes before the start is kept, and its step runs right after the start's.
//
// Like any handler, a step may run again after a failure, and should have no
// effect outside its transaction. An error undoes the step, which is then retried.
// To give up the saga instead, call [Step.Fail].
func On[S, E any](g *Saga[S], kind event.Kind[E], fn func(*Step[S], E) error) {
	register(g, kind, "On", &routeOf(g, kind).step, fn)
}

// OnLate registers what to do with an event that comes after the saga has failed, such
// as a charge that succeeds after its deadline. fn has the final state, and may write
// and send, but sets no deadline and cannot change the outcome.
//
// Without it, such an event is recorded in the history, logged and counted. So is any
// event after [Step.Finish]: a repeated reply must not undo a saga that has succeeded.
func OnLate[S, E any](g *Saga[S], kind event.Kind[E], fn func(*Step[S], E) error) {
	register(g, kind, "OnLate", &routeOf(g, kind).late, fn)
}

// FindBy says which saga an event is for. Without it, the ID is the message's key.
// If ours is false, the event is for no saga of this kind, and is left alone.
func FindBy[S, E any](g *Saga[S], kind event.Kind[E], find func(E) (id string, ours bool)) {
	r := routeOf(g, kind)
	if find == nil || r.find != nil {
		g.mistake("FindBy for type %q is nil, or is called twice: give it one function", kind.Type())
		return
	}
	r.find = func(value any) (string, bool) { return find(value.(E)) }
}

// OnDeadline registers the step for a deadline that [Step.SetDeadline] has set, and
// that no step has cleared in time.
func OnDeadline[S any](g *Saga[S], name string, fn func(*Step[S]) error) {
	switch {
	case !validName.MatchString(name):
		g.mistake("the name of deadline %.100q is invalid: use up to 100 letters, digits, dots, underscores and hyphens", name)
	case fn == nil || g.deadlines[name] != nil:
		g.mistake("OnDeadline for %q is nil, or is called twice: give it one function", name)
	case len(g.deadlines) == 0:
		g.in.RequireTopic(g.Topic(), "the deadlines of saga "+g.name)
	}
	g.deadlines[name] = fn
}

func register[S, E any](g *Saga[S], kind event.Kind[E], role string, slot *func(*Step[S], any) error, fn func(*Step[S], E) error) {
	if fn == nil || *slot != nil {
		g.mistake("%s for type %q is nil, or is called twice: give it one function", role, kind.Type())
		return
	}
	*slot = func(s *Step[S], value any) error { return fn(s, value.(E)) }
}

// routeOf registers a type of event with the inbox, the first time that it is named.
func routeOf[S, E any](g *Saga[S], kind event.Kind[E]) *route[S] {
	r := g.events[kind.Type()]
	if r == nil {
		r = &route[S]{payload: reflect.TypeFor[E](), read: func(m inbox.Message) (any, error) { return kind.Decode(m) }}
		g.events[kind.Type()] = r
		inbox.HandleAlso(g.in, kind.Type(), inbox.Raw, g.handleEvent)
		g.in.RequireTopic(kind.Topic(), fmt.Sprintf("event %.255q of saga %s", kind.Type(), g.name))
	} else if r.payload != reflect.TypeFor[E]() {
		g.mistake("type %q is given with payloads %s and %s: use only its newest declaration", kind.Type(), r.payload, reflect.TypeFor[E]())
	}
	return r
}
