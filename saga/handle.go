package saga

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/sagastore"
)

// Every step reads and writes its saga's row whole, so these bound it.
const (
	maxStateBytes = 1 << 20
	maxKept       = 1000 // early events, and compensations
	maxKeptBytes  = 4 << 20
	maxSentNoted  = 20
)

func (g *Saga[S]) handleEvent(ctx context.Context, tx pgx.Tx, m inbox.Message, payload []byte) error {
	m.Payload = payload // without any envelope that another producer has added
	r := g.events[m.Type]
	if r == nil {
		return inbox.Permanent(fmt.Errorf("saga %s has no step for type %.255q as it is spelled there", g.name, m.Type))
	}
	value, err := r.read(m)
	if err != nil {
		return err
	}
	id, ours := m.Key, true
	if r.find != nil {
		id, ours = r.find(value)
	}
	if !ours {
		return nil
	}
	if id == "" || identity.Stored(id) != id {
		return inbox.Permanent(fmt.Errorf("saga %s: ID %.80q is invalid: have FindBy return 1 to %d bytes of text", g.name, id, identity.MaxBytes))
	}

	// A start expects no row, and any other event expects one. Each tries its likely case first.
	var row *sagastore.Row
	if r.start == nil || r.step != nil {
		row, err = g.store.Lock(ctx, tx, identity.Stored(m.Tenant), id)
	}
	if row == nil && err == nil {
		row, err = g.store.LockOrAdd(ctx, tx, identity.Stored(m.Tenant), id)
	}
	v := visit[S]{saga: g, tx: tx, row: row}
	if err == nil {
		err = v.event(ctx, r, m, value)
	}
	if err == nil {
		err = v.save(ctx)
	}
	return g.named(id, err)
}

func (g *Saga[S]) handleDeadline(ctx context.Context, tx pgx.Tx, m inbox.Message, d due) error {
	m.Tenant = identity.Typed(d.Tenant)
	row, err := g.store.Lock(ctx, tx, m.Tenant, identity.Stored(d.ID))
	if err == nil && row == nil {
		g.log.WarnContext(ctx, "a deadline does nothing, since its saga does not exist: a failover has lost its start, or another consumer has a saga of this name and topic",
			"saga_id", identity.Stored(d.ID), "tenant", m.Tenant, "deadline", identity.Stored(d.Name))
	}
	if err != nil || row == nil || row.Status == sagastore.Expired || row.Status == sagastore.Erased {
		return g.named(d.ID, err) // No deadline is set, and there is no history to note that in.
	}
	v := visit[S]{saga: g, tx: tx, row: row}
	if err = v.deadline(ctx, m, d.Name); err == nil {
		err = v.save(ctx)
	}
	return g.named(d.ID, err)
}

func (g *Saga[S]) named(id string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("saga %s %.255q: %w", g.name, id, err)
}

// visit is what one message does with a saga's row, between locking and saving it.
// That is one step, unless it is the start and other events have waited for it.
type visit[S any] struct {
	saga   *Saga[S]
	tx     pgx.Tx
	row    *sagastore.Row
	change sagastore.Change
}

func (v *visit[S]) event(ctx context.Context, r *route[S], m inbox.Message, value any) error {
	row := v.row
	run := func(what action, fn func(*Step[S], any) error) error {
		return v.run(ctx, what, m, "", func(s *Step[S]) error { return fn(s, value) })
	}
	switch what := decide(row.Status, roles{start: r.start != nil, step: r.step != nil, late: r.late != nil}); what {
	case start:
		row.Status, row.Pending.Sent.Start = sagastore.Running, startDigest(handling.From(ctx).Identity)
		if err := run(what, r.start); err != nil {
			return err
		}
		return v.catchUp(ctx)
	case step:
		return run(what, r.step)
	case late:
		return run(what, r.late)
	case keep:
		// More early events must not put off the time at which it counts as stuck.
		v.change.Step, v.change.Stepped = "start", len(row.Pending.Early) == 0
		v.note(what, m, nil, "")
		return keepIn(&row.Pending.Early, keptAs(m.Type, m.Tenant, m.Key, m.BizID), storedMessage(m))
	case unhandled:
		v.unhandled(ctx, r, m)
		return nil
	default:
		return inbox.Permanent(fmt.Errorf("it has ended and is %s, so no step can take this event: deal with it by hand, then discard it", row.Status))
	}
}

// catchUp runs the events that have waited for the start, as if they came now.
func (v *visit[S]) catchUp(ctx context.Context) error {
	early := v.row.Pending.Early
	v.row.Pending.Early = nil
	for _, kept := range early {
		if err := v.replay(ctx, kept); err != nil {
			return fmt.Errorf("an event of type %.255q, which came before the start: %w", kept.Type, err)
		}
	}
	return nil
}

func (v *visit[S]) replay(ctx context.Context, kept sagastore.Kept) error {
	m, err := restoredMessage(kept.Body)
	if err != nil {
		return err
	}
	r := v.saga.events[m.Type]
	if r == nil {
		return errors.New("its type has no step any more: register one with On")
	}
	value, err := r.read(m)
	if err != nil {
		return err
	}
	return v.event(inbox.CausedBy(ctx, m), r, m, value)
}

func (v *visit[S]) deadline(ctx context.Context, m inbox.Message, name string) error {
	set := &v.row.Pending.Deadlines
	i := slices.IndexFunc(*set, func(d sagastore.Deadline) bool { return d.Occurrence == m.Occurrence })
	if i < 0 {
		v.note(stale, m, nil, identity.Stored(name))
		return nil
	}
	name = (*set)[i].Name
	fn := v.saga.deadlines[name]
	if fn == nil {
		return fmt.Errorf("deadline %q has no function any more: register one with OnDeadline", name)
	}
	*set = slices.Delete(*set, i, i+1)
	return v.run(ctx, deadline, m, name, fn)
}

// run calls one of the saga's functions, and leaves its result in the row.
func (v *visit[S]) run(ctx context.Context, what action, m inbox.Message, deadlineName string, fn func(*Step[S]) error) (err error) {
	g, row := v.saga, v.row
	call := g.stepCall(ctx, row, m.Tenant)
	s := &Step[S]{ID: row.ID, Message: m, ctx: handling.Start(ctx, call), tx: v.tx, saga: g, row: row}
	if what != start {
		if s.State, err = g.options.readState(row.Version, row.State); err != nil {
			return err
		}
	}
	if err := fn(s); err != nil {
		return err
	}
	if err := s.conclude(); err != nil {
		return err
	}
	if row.State, err = json.Marshal(&s.State); err != nil {
		return fmt.Errorf("encode its state: %w", err)
	}
	if len(row.State) > maxStateBytes {
		return fmt.Errorf("its state is %d bytes, over the limit of %d: keep the bulk in a table of your own", len(row.State), maxStateBytes)
	}
	row.Version = g.options.Version
	countSent(&row.Pending.Sent, call)

	var detail string
	switch {
	case what == late:
	case s.outcome == "":
		v.change.Step = cmp.Or(s.awaits, "after "+cmp.Or(deadlineName, identity.Stored(m.Type)))
		detail = "waits: " + v.change.Step
	case s.reason == "":
		detail = string(s.outcome)
	default:
		detail = string(s.outcome) + ": " + s.reason
	}
	if deadlineName != "" {
		detail = "deadline " + deadlineName + " ran out; " + detail
	}
	v.change.Stepped = v.change.Stepped || what != late
	v.note(what, m, s.sent, detail)
	return nil
}

// stepCall has the saga number its events by itself, whoever else handles the
// message. They still name the message as their cause.
func (g *Saga[S]) stepCall(ctx context.Context, row *sagastore.Row, tenant string) *handling.Call {
	handler := handling.From(ctx)
	call := &handling.Call{Consumer: handler.Consumer + "\x00" + g.name, Message: handler.Message, Sender: senderOf(row)}
	call.Tenant = tenant
	return call
}

func (v *visit[S]) unhandled(ctx context.Context, r *route[S], m inbox.Message) {
	var detail string
	switch {
	case r.start != nil:
		detail = "is a second start"
	case v.row.Status == sagastore.Completed:
		detail = "came after the saga had completed"
	case v.row.Status == sagastore.Failed:
		detail = "came after the saga had failed, and has no function from OnLate"
	default:
		detail = "has no function from On"
	}
	v.note(unhandled, m, nil, detail)
	g := v.saga
	g.log.WarnContext(ctx, "a saga has only recorded an event, which "+detail,
		"saga_id", v.row.ID, "status", v.row.Status, "type", identity.Stored(m.Type), "biz_id", identity.Stored(m.BizID))
	g.unhandled.Add(ctx, 1, metric.WithAttributes(attribute.String("consumer", g.in.Config().Consumer), attribute.String("saga", g.name)))
}

func (v *visit[S]) note(what action, m inbox.Message, sent []string, detail string) {
	if more := len(sent) - maxSentNoted; more > 0 {
		sent = append(sent[:maxSentNoted], fmt.Sprintf("and %d more", more))
	}
	e := sagastore.Entry{At: v.row.Now, What: string(what), Sent: sent, Detail: detail}
	if what != deadline && what != stale {
		e.Type, e.BizID, e.Key = identity.Stored(m.Type), identity.Stored(m.BizID), identity.Stored(m.Key)
	}
	v.change.History = append(v.change.History, e)
}

func (v *visit[S]) save(ctx context.Context) error {
	if !v.row.Status.Ended() {
		v.change.StuckAt = stuckAt(v.row.Now, v.saga.options.StuckAfter)
	}
	return v.saga.store.Save(ctx, v.tx, v.row, v.change)
}
