package outbox_test

import (
	"context"
	"database/sql"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/oklog/ulid/v2"
	"github.com/stretchr/testify/require"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type rig struct {
	*testing.T
	pool   *pgxpool.Pool
	schema string
	box    *outbox.Outbox
}

func newRig(t *testing.T, urlOptions string) *rig {
	t.Helper()
	pool := testenv.Connect(t, testenv.DatabaseURL(t)+urlOptions)
	name := testenv.Migrated(t, pool)
	box, err := outbox.New(outbox.Config{Source: " shop ", Schema: name})
	require.NoError(t, err)
	return &rig{t, pool, name, box}
}

func (r *rig) inTx(fn func(tx pgx.Tx)) {
	r.Helper()
	require.NoError(r, pgx.BeginFunc(r.Context(), r.pool, func(tx pgx.Tx) error { fn(tx); return nil }))
}

func (r *rig) inSQLTx(fn func(tx *sql.Tx)) {
	r.Helper()
	db := stdlib.OpenDBFromPool(r.pool)
	defer func() { _ = db.Close() }()
	tx, err := db.BeginTx(r.Context(), nil)
	require.NoError(r, err)
	defer func() { _ = tx.Rollback() }()
	fn(tx)
	require.NoError(r, tx.Commit())
}

func (r *rig) stored() (events []wire.Event) {
	r.Helper()
	var e wire.Event
	rows, _ := r.pool.Query(r.Context(), "SELECT "+wire.Columns+" FROM "+r.schema+".outbox AS o ORDER BY position")
	_, err := pgx.ForEachRow(rows, e.Fields(), func() error { events = append(events, e); return nil })
	require.NoError(r, err)
	return events
}

func (r *rig) texts(query string, args ...any) []string {
	r.Helper()
	rows, _ := r.pool.Query(r.Context(), strings.ReplaceAll(query, "{s}", r.schema), args...)
	texts, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(r, err)
	return texts
}

func TestEveryWayToEnqueueStoresTheSameEvent(t *testing.T) {
	t.Parallel()
	full := outbox.Event{
		Topic: "Orders.v1_-", Type: "placed'; --", Key: `k"\`, BizID: "订单-1", Payload: []byte{0, 0xff, '\\', '\''},
		Headers: map[string]string{"tenant": "<é>", "Content-Type": "a/b"},
	}
	bare := outbox.Event{Topic: "t", Type: "x"}
	for _, mode := range []string{"cache_statement", "cache_describe", "exec", "simple_protocol"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r, ctx := newRig(t, "&default_query_exec_mode="+mode), t.Context()
			var ids []string
			one := func(id string, err error) { require.NoError(t, err); ids = append(ids, id) }
			many := func(more []string, err error) { require.NoError(t, err); ids = append(ids, more...) }
			r.inTx(func(tx pgx.Tx) {
				one(r.box.Enqueue(ctx, tx, full))
				one(r.box.Enqueue(ctx, tx, bare))
				many(r.box.EnqueueMany(ctx, tx, []outbox.Event{full, bare}))
				many(r.box.EnqueueMany(ctx, tx, nil))
				var batch pgx.Batch
				one(r.box.EnqueueInBatch(ctx, &batch, full))
				one(r.box.EnqueueInBatch(ctx, &batch, bare))
				require.NoError(t, tx.SendBatch(ctx, &batch).Close())
			})
			r.inSQLTx(func(tx *sql.Tx) {
				one(r.box.EnqueueSQL(ctx, tx, full))
				one(r.box.EnqueueSQL(ctx, tx, bare))
				many(r.box.EnqueueManySQL(ctx, tx, []outbox.Event{full, bare}))
			})
			many(r.texts(`SELECT {s}.enqueue(source => 'shop', topic => $1, type => $2, payload => $3, key => $4, biz_id => $5,
				headers => '{"tenant": "<é>", "Content-Type": "a/b"}')`, full.Topic, full.Type, full.Payload, full.Key, full.BizID), nil)
			many(r.texts(`SELECT {s}.enqueue(source => 'shop', topic => 't', type => 'x', payload => '')`), nil)

			stored := r.stored()
			require.Len(t, stored, 12)
			for i, got := range stored {
				id, err := ulid.ParseStrict(ids[i])
				require.NoError(t, err)
				require.WithinDuration(t, got.Time, id.Timestamp(), testenv.Patience)
				want := wire.Event{Topic: "t", Type: "x", Key: ids[i], BizID: ids[i], Payload: []byte{}}
				if i%2 == 0 {
					want = wire.Event{
						Topic: full.Topic, Type: full.Type, Key: full.Key, BizID: full.BizID, Payload: full.Payload,
						ContentType: "a/b", Headers: []byte(`{"tenant": "<é>"}`),
					}
				}
				want.Position, want.ID, want.Time, want.Source = int64(i+1), ids[i], got.Time, "shop"
				require.Equal(t, want, got)
			}
		})
	}
}

func TestAtomicRollbackLeavesNoEvent(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	tx, err := r.pool.Begin(t.Context())
	require.NoError(t, err)
	_, err = r.box.EnqueueMany(t.Context(), tx, []outbox.Event{{Topic: "t", Type: "x"}, {Topic: "t", Type: "x", Delay: time.Hour}})
	require.NoError(t, err)
	require.NoError(t, tx.Rollback(t.Context()))
	require.Empty(t, r.texts("SELECT id FROM {s}.outbox UNION ALL SELECT id FROM {s}.outbox_scheduled"))
}

func TestInvalidEventIsRefusedAndTheTransactionStaysUsable(t *testing.T) {
	t.Parallel()
	r, long := newRig(t, ""), strings.Repeat("x", 1025)
	good := outbox.Event{Topic: "t", Type: "x", Payload: make([]byte, 1_000_000)}
	r.inTx(func(tx pgx.Tx) {
		for _, c := range []struct {
			field string
			event outbox.Event
		}{
			{"Topic", outbox.Event{Type: "x"}},
			{"Topic", outbox.Event{Topic: "a b", Type: "x"}},
			{"Topic", outbox.Event{Topic: "..", Type: "x"}},
			{"Topic", outbox.Event{Topic: long[:250], Type: "x"}},
			{"Type", outbox.Event{Topic: "t", Type: " "}},
			{"Key", outbox.Event{Topic: "t", Type: "x", Key: long}},
			{"Key", outbox.Event{Topic: "t", Type: "x", Key: "\x00"}},
			{"BizID", outbox.Event{Topic: "t", Type: "x", BizID: "\xff"}},
			{"Headers", outbox.Event{Topic: "t", Type: "x", Headers: map[string]string{"CE_ID": "1"}}},
			{"Headers", outbox.Event{Topic: "t", Type: "x", Headers: map[string]string{"": "1"}}},
			{"Headers", outbox.Event{Topic: "t", Type: "x", Headers: map[string]string{"a": "\x00"}}},
			{"Payload", outbox.Event{Topic: "t", Type: "x", Payload: good.Payload, Headers: map[string]string{"a": ""}}},
			{"Delay", outbox.Event{Topic: "t", Type: "x", Delay: -1}},
			{"DeliverAt", outbox.Event{Topic: "t", Type: "x", Delay: 1, DeliverAt: time.Now()}},
			{"DeliverAt", outbox.Event{Topic: "t", Type: "x", DeliverAt: time.Unix(1<<40, 0)}},
			{"Occurrence", outbox.Event{Topic: "t", Type: "x", Occurrence: "1"}},
		} {
			_, err := r.box.Enqueue(t.Context(), tx, c.event)
			require.ErrorContains(t, err, "Event."+c.field)
			_, err = r.box.EnqueueMany(t.Context(), tx, []outbox.Event{good, c.event})
			require.ErrorContains(t, err, "events[1]: Event."+c.field)
		}
		_, err := r.box.Enqueue(t.Context(), tx, good)
		require.NoError(t, err)
	})
	require.Len(t, r.stored(), 1)
}

func TestSQLFunctionRefusesWhatGoDoes(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	for args, problem := range map[string]string{
		`'', 't', 'x', ''`:                                   "source is empty",
		`'s', 'a b', 'x', ''`:                                "topic is invalid",
		`'s', 't', NULL, ''`:                                 "type is empty",
		`'s', 't', 'x', NULL`:                                "payload is NULL",
		`'s', 't', 'x', repeat('x', 1000001)::bytea`:         "over the limit of 1000000",
		`'s', 't', 'x', '', key => repeat('x', 1025)`:        "key is over",
		`'s', 't', 'x', '', headers => '[]'`:                 "not a JSON object",
		`'s', 't', 'x', '', headers => '{"n": 1}'`:           `"n" is not a string`,
		`'s', 't', 'x', '', headers => '{"Ce_Source": "x"}'`: `"Ce_Source" is reserved`,
		`'s', 't', 'x', '', deliver_at => 'infinity'`:        "out of range",
	} {
		_, err := r.pool.Exec(t.Context(), "SELECT "+r.schema+".enqueue("+args+")")
		require.ErrorContains(t, err, problem)
	}
	require.Empty(t, r.stored())
	require.Len(t, r.texts("SELECT DISTINCT right({s}.new_ulid(), 16) FROM generate_series(1, 1000)"), 1000)
}

func TestScheduleIsTheOccurrenceInGoAndSQLAlike(t *testing.T) {
	t.Parallel()
	r := newRig(t, "&timezone=Asia/Kolkata")
	at := time.Date(2100, 1, 2, 3, 4, 5, 678_000, time.FixedZone("", 3600))
	event := func(delay time.Duration, at time.Time, occurrence string) outbox.Event {
		return outbox.Event{Topic: "t", Type: "x", BizID: "b", Delay: delay, DeliverAt: at, Occurrence: occurrence}
	}
	r.inTx(func(tx pgx.Tx) {
		_, err := r.box.EnqueueMany(t.Context(), tx, []outbox.Event{
			event(30*time.Minute, time.Time{}, ""), event(0, at, ""), event(time.Hour, time.Time{}, "reminder"),
		})
		require.NoError(t, err)
	})
	r.texts("SELECT {s}.schedule('shop', 't', 'x', '', biz_id => 'b', delay => '30 minutes')")
	r.texts("SELECT {s}.enqueue('shop', 't', 'x', '', biz_id => 'b', deliver_at => $1)", at)
	const waiting = "SELECT occurrence FROM {s}.outbox_scheduled WHERE due_at > now() + '29 minutes' ORDER BY seq"
	const stamp = "at:2100-01-02T02:04:05.000678Z"
	require.Equal(t, []string{"after:1800s", stamp, "reminder", "after:1800s", stamp}, r.texts(waiting))
	require.Empty(t, r.stored())

	cancel := func(e outbox.Event) (inTime bool) {
		r.inSQLTx(func(tx *sql.Tx) {
			var err error
			inTime, err = r.box.CancelSQL(t.Context(), tx, e)
			require.NoError(t, err)
		})
		return inTime
	}
	require.False(t, cancel(outbox.Event{Type: "other", BizID: "b"}))
	require.True(t, cancel(event(0, at, "")))
	require.Equal(t, []string{"after:1800s", "reminder", "after:1800s"}, r.texts(waiting))
	require.True(t, cancel(outbox.Event{Type: "x", BizID: "b"}))
	require.False(t, cancel(outbox.Event{Type: "x", BizID: "b"}))
}

func TestEnqueueManyKeepsCallOrder(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	events := make([]outbox.Event, 10_000)
	for i := range events {
		events[i] = outbox.Event{Topic: "t", Type: "x", BizID: strconv.Itoa(i + 1)}
	}
	r.inTx(func(tx pgx.Tx) {
		_, err := r.box.EnqueueMany(t.Context(), tx, events)
		require.NoError(t, err)
	})
	require.Len(t, r.texts("SELECT id FROM {s}.outbox WHERE biz_id = position::text"), len(events))
}

func TestEventCarriesTheCallersTrace(t *testing.T) {
	t.Parallel()
	r, spans := newRig(t, ""), tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: r.schema, TracerProvider: provider})
	require.NoError(t, err)
	ctx, request := provider.Tracer("test").Start(t.Context(), "request")
	r.inTx(func(tx pgx.Tx) {
		_, err := box.Enqueue(ctx, tx, outbox.Event{Topic: "t", Type: "x"})
		require.NoError(t, err)
	})
	create := spans.Ended()[0].SpanContext()
	require.Equal(t, request.SpanContext().TraceID(), create.TraceID())
	require.Equal(t, []string{"00-" + create.TraceID().String() + "-" + create.SpanID().String() + "-01"},
		r.texts("SELECT headers->>'traceparent' FROM {s}.outbox"))
}

type orderPlaced struct{ ID string }

func TestCQRSEventBusWritesThroughTheOutbox(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	r.inTx(func(tx pgx.Tx) {
		bus, err := cqrs.NewEventBusWithConfig(r.box.Publisher(tx), cqrs.EventBusConfig{
			GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return "orders", nil },
			Marshaler:            cqrs.JSONMarshaler{GenerateName: cqrs.StructName, NewUUID: func() string { return "uuid-1" }},
		})
		require.NoError(t, err)
		require.NoError(t, bus.Publish(t.Context(), orderPlaced{"o1"}))
	})
	r.inSQLTx(func(tx *sql.Tx) {
		m := message.NewMessage("uuid-2", nil)
		m.Metadata = message.Metadata{"ce_bizid": "b", "ce_partitionkey": "k", "ce_id": "forwarded"}
		require.NoError(t, r.box.PublisherSQL(tx).Publish("plain", m))
	})
	require.Equal(t, []string{`orders orderPlaced uuid-1 uuid-1 {"name": "orderPlaced"} {"ID":"o1"}`, "plain plain b k "},
		r.texts("SELECT concat_ws(' ', topic, type, biz_id, key, headers, encode(payload, 'escape')) FROM {s}.outbox ORDER BY position"))
}

func TestMistakesNameTheFix(t *testing.T) {
	t.Parallel()
	_, err := outbox.New(outbox.Config{})
	require.ErrorContains(t, err, "Config.Source")
	box, err := outbox.New(outbox.Config{Source: "s", Schema: testenv.Schema(t)})
	require.NoError(t, err)
	_, err = box.Enqueue(t.Context(), nil, outbox.Event{Topic: "t", Type: "x"})
	require.ErrorContains(t, err, "transaction is nil")
	err = pgx.BeginFunc(t.Context(), testenv.Pool(t), func(tx pgx.Tx) error {
		_, err := box.Enqueue(context.Background(), tx, outbox.Event{Topic: "t", Type: "x"})
		return err
	})
	require.ErrorContains(t, err, "run `relay migrate")
}

func TestOnlyTheKafkaPackageKnowsKafka(t *testing.T) {
	t.Parallel()
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".", "../relay", "../inbox").Output()
	require.NoError(t, err)
	require.Contains(t, string(deps), "jackc/pgx")
	require.NotRegexp(t, "sarama|kafka|franz", string(deps))
}
