// Package pgoncetest tests producers and handlers on a real PostgreSQL, with no
// broker and no relay, and with a clock that the test moves.
package pgoncetest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/outbox"
)

// callTimeout bounds each call, and in Advance each round of work at one stop of the clock.
const callTimeout = time.Minute

// Harness looks at one pgonce schema for one test, and sees all that is
// committed there. Its methods end the test if the database fails, so call them
// from the test's goroutine.
type Harness struct {
	t      testing.TB
	pool   *pgxpool.Pool
	schema schema.Name
	outbox *outboxstore.Store

	clock     clock
	consumers []*consumer // those given to Start
	// readUpTo is the position of the last event that they have been offered in this call.
	readUpTo                int64
	longestChain, mostStops int
}

// New migrates a schema, "pgonce" if the name is empty, and returns its harness.
// Tests that run in parallel need a schema or a database each.
func New(t testing.TB, pool *pgxpool.Pool, schemaName string) *Harness {
	t.Helper()
	h := &Harness{t: t, pool: pool, longestChain: longestChain, mostStops: mostStops}
	var err error
	h.schema, err = schema.Parse(schemaName)
	h.must(err)
	ctx, cancel := h.context()
	defer cancel()
	h.must(migrations.Apply(ctx, pool, migrations.Config{Schema: schemaName}))
	h.outbox = outboxstore.New(pool, h.schema)
	h.must(h.startClock(ctx))
	return h
}

// Enqueued ends the test unless exactly one committed event, scheduled or not,
// matches want. It returns that event as a handler would get it.
//
// Empty fields of want match anything, and the event may have more headers.
// Payloads that are JSON match whatever their spacing and order of members.
// DeliverAt and Delay match, to within a second, an event that is still waiting.
func (h *Harness) Enqueued(want outbox.Event) inbox.Message {
	h.t.Helper()
	all, matching := h.find(want)
	if len(matching) != 1 {
		h.t.Fatalf("pgoncetest: %d events match, want 1: %s\nthe outbox has %s", len(matching), describe(want), list(all))
	}
	return matching[0].Message
}

// NotEnqueued ends the test if any committed event matches, as in Enqueued.
func (h *Harness) NotEnqueued(unwanted outbox.Event) {
	h.t.Helper()
	if _, matching := h.find(unwanted); len(matching) > 0 {
		h.t.Fatalf("pgoncetest: want no event that matches %s\nfound %s", describe(unwanted), list(matching))
	}
}

func (h *Harness) context() (context.Context, context.CancelFunc) {
	// The test's own context has ended by the time that its cleanups run.
	return context.WithTimeout(context.WithoutCancel(h.t.Context()), callTimeout)
}

func (h *Harness) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatalf("pgoncetest: %v", err)
	}
}

// event is a row of the outbox. Its Time is when it falls due.
type event struct {
	inbox.Message
	// waitingSince is set while it is scheduled.
	waitingSince *time.Time
	position     int64
}

// events returns the log after a position and then, if asked, the scheduled events.
func (h *Harness) events(ctx context.Context, after int64, scheduled bool) ([]event, error) {
	stored, err := h.outbox.AllEvents(ctx, after, scheduled)
	if err != nil {
		return nil, err
	}
	events := make([]event, len(stored))
	for i, e := range stored {
		m, err := e.Message()
		if err != nil {
			return nil, err
		}
		m.Metadata[wire.WatermillID] = e.ID
		if e.WaitingSince == nil {
			e.Time = e.Time.Add(-h.clock.sinceSeen(e.Position))
		}
		tenant, _ := identity.Unfold(e.Source)
		events[i] = event{waitingSince: e.WaitingSince, position: e.Position, Message: inbox.Message{
			Identity: inbox.Identity{Source: e.Source, Type: e.Type, BizID: e.BizID, Occurrence: e.Occurrence}, Tenant: tenant,
			ID: e.ID, Topic: e.Topic, Key: identity.Plain(tenant, e.Key), Time: e.Time.UTC(), Headers: m.Metadata, Payload: m.Payload, Attempt: 1, Try: 1,
			Correlation: cmp.Or(m.Metadata[wire.Correlation], e.ID), Cause: m.Metadata[wire.Cause],
		}}
	}
	return events, nil
}

func (h *Harness) find(want outbox.Event) (all, matching []event) {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	all, err := h.events(ctx, 0, true)
	h.must(err)
	for _, e := range all {
		if e.matches(want) {
			matching = append(matching, e)
		}
	}
	return all, matching
}

func (e event) matches(want outbox.Event) bool {
	for _, pair := range [][2]string{
		{want.Topic, e.Topic}, {want.Type, e.Type}, {want.Key, e.Key}, {want.BizID, e.BizID}, {want.Tenant, e.Tenant},
		{want.Occurrence, e.Occurrence}, {want.ContentType, e.Headers[wire.ContentType]},
	} {
		if pair[0] != "" && pair[0] != pair[1] {
			return false
		}
	}
	for name, value := range want.Headers {
		if got, ok := e.Headers[name]; !ok || got != value {
			return false
		}
	}
	dueAt := func(t time.Time) bool { return e.waitingSince != nil && e.Time.Sub(t).Abs() < time.Second }
	return (!want.Tombstone || e.Payload == nil) &&
		(want.DeliverAt.IsZero() || dueAt(want.DeliverAt)) &&
		(want.Delay == 0 || e.waitingSince != nil && dueAt(e.waitingSince.Add(want.Delay))) &&
		(len(want.Payload) == 0 || reflect.DeepEqual(meaning(want.Payload), meaning(e.Payload)))
}

// meaning returns a payload's JSON value, with its numbers as written, else its bytes.
func meaning(payload []byte) (value any) {
	decoder := json.NewDecoder(bytes.NewReader(payload))
	decoder.UseNumber()
	if !json.Valid(payload) || decoder.Decode(&value) != nil {
		return payload
	}
	return value
}

// describe shows the fields of an event that are set.
func describe(e outbox.Event) string {
	var parts []string
	for field, value := range reflect.ValueOf(e).Fields() {
		switch {
		case value.IsZero():
		case value.Kind() == reflect.Bool:
			parts = append(parts, field.Name)
		default:
			parts = append(parts, fmt.Sprintf("%s: %.200q", field.Name, value.Interface()))
		}
	}
	return "{" + strings.Join(parts, ", ") + "}"
}

func list(events []event) string {
	const shown = 20
	text := fmt.Sprintf("%d events", len(events))
	if len(events) > shown {
		text, events = text+fmt.Sprintf("; the last %d", shown), events[len(events)-shown:]
	}
	for _, e := range events {
		text += "\n\t" + describe(outbox.Event{
			Topic: e.Topic, Type: e.Type, Key: e.Key, BizID: e.BizID, Tenant: e.Tenant, Occurrence: e.Occurrence,
			Payload: e.Payload, Tombstone: e.Payload == nil,
		})
	}
	return text
}
