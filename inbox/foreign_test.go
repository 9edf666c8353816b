package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/cespare/xxhash/v2"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/wire"
)

// foreign is a record of the key "k" at an offset. Its payload is a string, or nil.
func foreign(offset int, payload any, headers ...string) inbox.Record {
	r := inbox.Record{Topic: "orders", Key: "k", Origin: "orders/0@" + strconv.Itoa(offset), Headers: map[string]string{}}
	if text, ok := payload.(string); ok {
		r.Payload = []byte(text)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Headers[headers[i]] = headers[i+1]
	}
	return r
}

func fromDebezium(offset int, payload any, id string) inbox.Record {
	return foreign(offset, payload, "id", id, "type", changed)
}

// note is a handler whose effect is the value that it got.
func note[T any](w *world) func(context.Context, pgx.Tx, inbox.Message, T) error {
	return func(ctx context.Context, tx pgx.Tx, m inbox.Message, value T) error {
		text := fmt.Sprint(value)
		if m.Payload == nil {
			text = "deleted " + text
		}
		_, err := tx.Exec(ctx, w.schema.SQL(`INSERT INTO {schema}.effects (key, biz_id) VALUES ($1, $2)`), []byte(m.Key), []byte(text))
		return err
	}
}

func (w *world) startWith(register func(*inbox.Inbox)) *consumer {
	c := w.build(inbox.Config{MaxAttempts: 1})
	register(c.Inbox)
	return c.run(c.feed)
}

// asReleased stores what the first release did for a record: its claim and,
// with a reason, its parked row.
func (w *world) asReleased(r inbox.Record, id inbox.Identity, reason string) {
	w.exec(`INSERT INTO {schema}.inbox (consumer, source, type, biz_id, occurrence, payload_hash) VALUES ('stock', $1, $2, $3, '', $4)`,
		id.Source, id.Type, id.BizID, int64(xxhash.Sum64(r.Payload)))
	if reason == "" {
		return
	}
	exact, headers := [][]byte{}, [][]byte{}
	for _, part := range []string{r.Topic, r.Key, id.Source, id.Type, id.BizID, "", ""} {
		exact = append(exact, []byte(part))
	}
	for name, value := range r.Headers {
		headers = append(headers, []byte(name), []byte(value))
	}
	w.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, origin, exact, headers, payload, reason, parked_at)
		VALUES ('stock', $1, $2, $3, $4, $5, '', '', $6, $7, $8, $9, $10, now())`, r.Topic, r.Key, id.Source, id.Type, id.BizID, r.Origin, exact, headers, r.Payload, reason)
}

const orderA, orderB = `{"sku":"A","quantity":2}`, `{"sku":"B","quantity":3}`

func TestOnceAndOrderedForATombstoneBetweenTwoEvents(t *testing.T) {
	t.Parallel()
	tombstones := map[string]inbox.Record{
		"its own ID":         fromDebezium(1, nil, "t"),
		"the last event's":   fromDebezium(1, nil, "a"),
		"no headers":         foreign(1, nil),
		"CloudEvent headers": foreign(1, nil, wire.Source, "shop", wire.Type, changed, wire.ID, "t"),
	}
	refusing := func(payload []byte) (*OrderPlaced, error) {
		o, err := inbox.JSON[OrderPlaced](payload)
		return &o, err
	}
	for name, c := range map[string]struct {
		register func(*world, *inbox.Inbox)
		want     []string
	}{
		"pointer": {func(w *world, in *inbox.Inbox) {
			inbox.Handle(in, changed, inbox.JSON[*OrderPlaced], note[*OrderPlaced](w))
		}, []string{"&{A 2}", "deleted <nil>", "&{B 3}"}},
		"batch of pointers, whose decoder knows no tombstones": {func(w *world, in *inbox.Inbox) {
			inbox.HandleBatch(in, inbox.AnyType, refusing, func(ctx context.Context, tx pgx.Tx, ms []inbox.Message, orders []*OrderPlaced) (err error) {
				for i, m := range ms {
					err = errors.Join(err, note[*OrderPlaced](w)(ctx, tx, m, orders[i]))
				}
				return err
			})
			in.Ignore(inbox.Tombstone)
		}, []string{"&{A 2}", "deleted <nil>", "&{B 3}"}},
		"asked for": {func(w *world, in *inbox.Inbox) {
			inbox.Handle(in, changed, inbox.JSON[OrderPlaced], note[OrderPlaced](w))
			inbox.Handle(in, inbox.Tombstone, inbox.Raw, note[[]byte](w))
		}, []string{"{A 2}", "deleted []", "{B 3}"}},
		"ignored": {func(w *world, in *inbox.Inbox) {
			inbox.Handle(in, changed, inbox.JSON[OrderPlaced], note[OrderPlaced](w))
			in.Ignore(inbox.Tombstone)
		}, []string{"{A 2}", "{B 3}"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			consumer := w.startWith(func(in *inbox.Inbox) { c.register(w, in) })
			for kind, tombstone := range tombstones {
				w.exec(`DELETE FROM {schema}.effects; DELETE FROM {schema}.inbox`)
				for range 2 {
					consumer.send(fromDebezium(0, orderA, "a"), tombstone, fromDebezium(2, orderB, "b")).await()
				}
				require.Equal(t, c.want, w.applied("k"), kind)
				require.Zero(t, w.count(aside), kind)
			}
		})
	}
}

func TestTombstoneWaitsForAChoiceAndStaysApartFromAnEmptyValue(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.startWith(func(in *inbox.Inbox) { inbox.Handle(in, changed, inbox.JSON[OrderPlaced], note[OrderPlaced](w)) })
	c.send(fromDebezium(0, nil, "a"), fromDebezium(1, "", "b"), foreign(2, nil), fromDebezium(3, "x", "c")).await()
	require.Equal(t, 1, w.count(parkedRows+` AND reason LIKE '%inbox.Tombstone%'`))
	require.Equal(t, 4, w.count(aside))
	require.NoError(t, c.stop())

	w.startWith(func(in *inbox.Inbox) {
		inbox.Handle(in, changed, inbox.Raw, note[[]byte](w))
		inbox.Handle(in, inbox.Tombstone, func([]byte) (string, error) { return "key", nil }, note[string](w))
	})
	w.retry(false)
	w.awaitCount(aside, 0)
	require.Equal(t, []string{"deleted key", "[]", "deleted key", "[120]"}, w.applied("k"))
}

func TestTypeInQuotesReachesItsHandlerUnderEitherSpelling(t *testing.T) {
	t.Parallel()
	for _, registered := range []string{changed, `"changed"`} {
		w := newWorld(t, single)
		parked := foreign(0, orderA, "id", `"a"`, "type", `"changed"`)
		w.asReleased(parked, inbox.Identity{Source: "orders", Type: `"changed"`, BizID: `"a"`}, "no handler")
		var calls atomic.Int64
		c := w.startWith(func(in *inbox.Inbox) {
			inbox.Handle(in, registered, inbox.JSON[OrderPlaced], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o OrderPlaced) error {
				calls.Add(1)
				return note[OrderPlaced](w)(ctx, tx, m, o)
			})
		})
		c.send(foreign(1, orderB, "id", `"b"`, "type", `"changed"`)).await()
		require.Zero(t, calls.Load(), "it is held behind the parked row")
		w.retry(false)
		w.awaitCount(aside, 0)
		require.Equal(t, []string{"{A 2}", "{B 3}"}, w.applied("k"))
	}
}

func fromSpring(offset int, payload, id string) inbox.Record {
	return foreign(offset, payload, wire.Source, `"/shop"`, wire.Type, changed, wire.ID, id,
		"spring_json_header_types", `{"ce_source":"java.net.URI","ce_type":"java.lang.String","ce_id":"java.lang.String"}`)
}

func TestOnceWhenSpringResendsAnEvent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.startWith(func(in *inbox.Inbox) { inbox.Handle(in, changed, inbox.JSON[OrderPlaced], note[OrderPlaced](w)) })
	c.send(foreign(0, orderA, wire.Source, "/shop", wire.Type, changed, wire.ID, "a"), fromSpring(1, orderA, "a"),
		fromSpring(2, orderB, "b"), foreign(3, orderB, wire.Source, "/shop", wire.Type, changed, wire.ID, "b")).await()
	require.Equal(t, []string{"{A 2}", "{B 3}"}, w.applied("k"))
}

func TestOnceAndOrderedAfterASwitchToAMirroredTopic(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	copyOf := func(r inbox.Record) inbox.Record {
		r.Topic, r.Origin = "eu.orders", "eu."+r.Origin+"0"
		return r
	}
	records := []inbox.Record{
		foreign(0, orderA, "id", "a"), foreign(1, orderA, wire.WatermillID, "b"), foreign(2, orderB, "id", "c", "type", changed), foreign(3, orderA, "id", "d"),
	}
	c := w.startWith(func(in *inbox.Inbox) { inbox.Handle(in, "orders", inbox.JSON[OrderPlaced], note[OrderPlaced](w)) })
	c.send(records[:3]...).await()
	require.NoError(t, c.stop())

	c = w.build(inbox.Config{})
	inbox.Handle(c.Inbox, inbox.AnyType, inbox.JSON[OrderPlaced], note[OrderPlaced](w))
	c.run(inbox.Mirrored(withTopics{c.feed, []string{"eu.orders"}}, map[string]string{"eu.orders": "orders"}))
	for _, r := range records {
		c.send(copyOf(r)).await()
	}
	require.Equal(t, []string{"{A 2}", "{A 2}"}, w.applied("k"), "the last is held behind the row that was parked before the switch")
	w.retry(false)
	w.awaitCount(aside, 0)
	require.Equal(t, []string{"{A 2}", "{A 2}", "{B 3}", "{A 2}"}, w.applied("k"))
}

type withTopics struct {
	inbox.Source
	topics []string
}

func (s withTopics) Topics() []string { return s.topics }

func TestMirroredRefusesAMapThatDoesNotFitItsSource(t *testing.T) {
	t.Parallel()
	for _, originals := range []map[string]string{{"orders": "eu.orders"}, {"eu.orders": ""}, {"eu.orders": "orders "}} {
		err := inbox.Mirrored(withTopics{topics: []string{"eu.orders"}}, originals).Consume(t.Context(), "stock", nil)
		require.ErrorContains(t, err, `one of the source's topics, ["eu.orders"]`)
	}
	require.ErrorContains(t, inbox.Mirrored(nil, nil).Consume(t.Context(), "stock", nil), "is nil")
}

// The first release has applied each of these under an identity that it no longer has.
func TestOnceForWhatTheFirstReleaseClaimed(t *testing.T) {
	t.Parallel()
	fromMirror := foreign(0, orderA, "id", "a")
	fromMirror.Topic = "eu.orders"
	for name, c := range map[string]struct {
		record   inbox.Record
		released inbox.Identity
	}{
		"Spring":            {fromSpring(0, orderA, "a"), inbox.Identity{Source: `"/shop"`, Type: changed, BizID: "a"}},
		"Connect's headers": {foreign(0, orderA, "id", `"a"`), inbox.Identity{Source: "orders", Type: "orders", BizID: `"a"`}},
		"a tombstone":       {fromDebezium(0, nil, "a"), inbox.Identity{Source: "orders", Type: changed, BizID: "a"}},
		"a mirrored topic":  {fromMirror, inbox.Identity{Source: "eu.orders", Type: "eu.orders", BizID: "a"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			w.asReleased(c.record, c.released, "")
			consumer := w.build(inbox.Config{})
			inbox.Handle(consumer.Inbox, inbox.AnyType, inbox.JSON[*OrderPlaced], note[*OrderPlaced](w))
			consumer.run(inbox.Mirrored(withTopics{consumer.feed, []string{"orders", "eu.orders"}}, map[string]string{"eu.orders": "orders"}))
			consumer.send(c.record).await()
			consumer.send(c.record, fromDebezium(1, orderB, "b"), c.record).await()
			require.Equal(t, []string{"&{B 3}"}, w.applied("k"))
			require.Zero(t, w.count(aside))
		})
	}
}
