package saga_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
	"github.com/pgonce/pgonce/saga"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// note is the payload of every event in these tests.
type note struct{ Trip, Text string }

func declare(topic, typ string) event.Kind[note] {
	return event.JSON(topic, typ, event.Options[note]{Key: func(n note) string { return n.Trip }})
}

var (
	planned   = declare("trips", "planned")
	booked    = declare("trips", "booked")
	paid      = declare("payments", "paid")
	abandoned = declare("trips", "abandoned")
	command   = declare("commands", "command")
)

// trip is the state: the texts of the events that it has seen.
type trip struct{ Seen []string }

type step = saga.Step[trip]

// defineTrip has a trip book any number of things, and be paid within an hour.
func defineTrip(g *saga.Saga[trip]) {
	saga.Start(g, planned, func(s *step, n note) error {
		s.State.Seen = append(s.State.Seen, n.Text)
		s.Await("payment")
		s.SetDeadline("payment", time.Hour)
		return saga.Send(s, command, note{s.ID, "begin"})
	})
	saga.On(g, booked, func(s *step, n note) error {
		s.State.Seen = append(s.State.Seen, n.Text)
		saga.Compensate(s, command, note{s.ID, "cancel " + n.Text})
		return nil
	})
	saga.On(g, paid, func(s *step, _ note) error { return s.Finish() })
	saga.On(g, abandoned, func(s *step, _ note) error {
		_ = s.Fail("abandoned")
		return saga.Send(s, command, note{s.ID, "apologize"})
	})
	saga.OnDeadline(g, "payment", func(s *step) error { return s.Fail("unpaid") })
	saga.OnLate(g, paid, func(s *step, _ note) error {
		saga.Compensate(s, command, note{s.ID, "refund"})
		return nil
	})
}

var topics = []string{"trips", "payments", "saga.trip"}

// agency is a schema, and the services that use it.
type agency struct {
	*pgoncetest.Harness
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
	box    *outbox.Outbox
	admin  *admin.Admin
	logs   *testenv.Logs
}

func newAgency(t *testing.T) *agency { return newAgencyOn(t, testenv.Pool(t)) }

func newAgencyOn(t *testing.T, pool *pgxpool.Pool) *agency {
	t.Helper()
	a := &agency{t: t, pool: pool, schema: testenv.Migrated(t, pool)}
	a.Harness = pgoncetest.New(t, pool, a.schema)
	var err error
	a.box, err = outbox.New(outbox.Config{Source: "agency", Schema: a.schema})
	require.NoError(t, err)
	a.admin, err = admin.New(pool, admin.Config{Schema: a.schema})
	require.NoError(t, err)
	return a
}

func (a *agency) inbox(cfg inbox.Config) *inbox.Inbox {
	a.t.Helper()
	cfg.Consumer, cfg.Schema = "agency", a.schema
	cfg.Logger, a.logs = testenv.Logger(a.t)
	in, err := inbox.New(a.pool, cfg)
	require.NoError(a.t, err)
	return in
}

// with returns an inbox that has the saga trip.
func (a *agency) with(define func(*saga.Saga[trip]), options ...saga.Options[trip]) *inbox.Inbox {
	in := a.inbox(inbox.Config{})
	define(saga.New(in, a.box, "trip", options...))
	return in
}

// running is an agency whose usual saga is started.
func running(t *testing.T) *agency {
	a := newAgency(t)
	a.Start(a.with(defineTrip), topics...)
	return a
}

func (a *agency) enqueue(kind event.Kind[note], id, text string, options ...event.SendOption) {
	a.t.Helper()
	require.NoError(a.t, pgx.BeginFunc(a.t.Context(), a.pool, func(tx pgx.Tx) error {
		_, err := kind.Enqueue(a.t.Context(), tx, a.box, note{id, text}, options...)
		return err
	}))
}

// apply enqueues an event, and has the started inboxes apply it.
func (a *agency) apply(kind event.Kind[note], id, text string, options ...event.SendOption) {
	a.t.Helper()
	a.enqueue(kind, id, text, options...)
	require.NoError(a.t, a.Settle())
}

func (a *agency) exec(sql string) {
	a.t.Helper()
	_, err := a.pool.Exec(a.t.Context(), strings.ReplaceAll(sql, "{schema}", a.schema))
	require.NoError(a.t, err)
}

func (a *agency) texts(query string) []string {
	a.t.Helper()
	rows, _ := a.pool.Query(a.t.Context(), strings.ReplaceAll(query, "{schema}", a.schema))
	texts, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(a.t, err)
	return texts
}

// commands returns the texts of the commands that have been sent, in order.
func (a *agency) commands() []string {
	a.t.Helper()
	return a.texts(`SELECT convert_from(payload, 'UTF8')::json ->> 'Text' FROM {schema}.outbox WHERE topic = 'commands' ORDER BY position`)
}

func (a *agency) saga(id string) admin.Saga {
	a.t.Helper()
	found, err := a.admin.Sagas(a.t.Context(), admin.SagaSelector{ID: id}, 10)
	require.NoError(a.t, err)
	require.Len(a.t, found, 1)
	return found[0]
}

func (a *agency) seen(id string) []string {
	a.t.Helper()
	var state trip
	require.NoError(a.t, json.Unmarshal(a.saga(id).State, &state))
	return state.Seen
}

func (a *agency) history(id string) (whats []string) {
	a.t.Helper()
	for _, e := range a.saga(id).History {
		whats = append(whats, e.What)
	}
	return whats
}

// direct is a source that a test feeds by hand, for what the harness's order would not allow.
type direct struct {
	topics  []string
	records chan inbox.Record
}

func (d direct) Topics() []string { return d.topics }

func (d direct) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case r := <-d.records:
			deliver(ctx, []inbox.Record{r})
		}
	}
}

// run runs an inbox until the test ends.
func (a *agency) run(in *inbox.Inbox) direct {
	d, ended := direct{topics, make(chan inbox.Record)}, make(chan error, 1)
	go func() { ended <- in.Run(a.t.Context(), d) }()
	a.t.Cleanup(func() { require.NoError(a.t, <-ended) })
	return d
}

// give delivers an event, and returns where its acknowledgement comes.
func (d direct) give(kind event.Kind[note], id, text string) <-chan error {
	payload, _ := json.Marshal(note{id, text})
	done := make(chan error, 1)
	d.records <- inbox.Record{
		Topic: kind.Topic(), Key: id, Payload: payload, Done: func(err error) { done <- err },
		Headers: map[string]string{"ce_id": id + text, "ce_source": "test", "ce_type": kind.Type()},
	}
	return done
}
