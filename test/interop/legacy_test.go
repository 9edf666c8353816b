package interop

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// legacy is a service with a hand-written outbox and deduplication table. Each
// of its keys counts up from 1, and the consumer records the numbers.
type legacy struct {
	*world
	topic, group string
	// write and dedupe are the code that is deployed.
	write  atomic.Pointer[writer]
	dedupe atomic.Pointer[deduper]
	// deploying waits for the consumer's transactions in flight.
	deploying sync.RWMutex
	// applied counts the events that the old consumer has applied.
	applied atomic.Int64
}

type (
	writer  func(ctx context.Context, tx pgx.Tx, key, eventID string, payload []byte) error
	deduper func(ctx context.Context, tx pgx.Tx, eventID, typ string) (fresh bool, err error)
)

const legacyKeys = 12

func newLegacy(w *world, tables string) *legacy {
	l := &legacy{world: w, topic: testenv.Topic(w.t, 4), group: testenv.Name()}
	w.exec(tables)
	w.exec(`CREATE TABLE versions AS SELECT 'key-' || k AS key, 0 AS n FROM generate_series(0, $1::int - 1) AS k`, pgx.QueryExecModeSimpleProtocol, legacyKeys)
	l.write.Store(new(writer(l.insertOld)))
	l.deploy(func(ctx context.Context, tx pgx.Tx, eventID, _ string) (bool, error) {
		tag, err := tx.Exec(ctx, `INSERT INTO processed VALUES ($1) ON CONFLICT DO NOTHING`, eventID)
		return tag.RowsAffected() == 1, err
	})
	return l
}

func (l *legacy) deploy(d deduper) {
	l.deploying.Lock()
	defer l.deploying.Unlock()
	l.dedupe.Store(&d)
}

func (l *legacy) insertOld(ctx context.Context, tx pgx.Tx, key, eventID string, payload []byte) error {
	_, err := tx.Exec(ctx, `INSERT INTO old_outbox (event_id, topic, type, key, payload) VALUES ($1, $2, 'order.changed', $3, $4)`, eventID, l.topic, key, payload)
	return err
}

// repeat runs step at a steady pace, and lets the last one finish.
func repeat(step func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		for pace.Sleep(ctx, 20*time.Millisecond) {
			if err := step(context.WithoutCancel(ctx)); err != nil {
				return err
			}
		}
		return nil
	}
}

func (l *legacy) startTraffic() (stop func()) {
	var turn atomic.Int64
	order := repeat(func(ctx context.Context) error {
		key := fmt.Sprint("key-", turn.Add(1)%legacyKeys)
		return pgx.BeginFunc(ctx, l.pool, func(tx pgx.Tx) error {
			var n int
			if err := tx.QueryRow(ctx, `UPDATE versions SET n = n + 1 WHERE key = $1 RETURNING n`, key).Scan(&n); err != nil {
				return err
			}
			return (*l.write.Load())(ctx, tx, key, fmt.Sprint(key, "/", n), []byte(strconv.Itoa(n)))
		})
	})
	first, second := l.background(order), l.background(order)
	return func() { first(); second() }
}

func (l *legacy) startPublisher() (stop func()) {
	producer := l.saramaProducer()
	return l.background(repeat(func(ctx context.Context) error {
		var id int64
		var eventID, typ, key, payload string
		var sent []int64
		rows, _ := l.pool.Query(ctx, `SELECT id, event_id, type, key, convert_from(payload, 'UTF8') FROM old_outbox WHERE sent_at IS NULL ORDER BY id LIMIT 50`)
		_, err := pgx.ForEachRow(rows, []any{&id, &eventID, &typ, &key, &payload}, func() error {
			sent = append(sent, id)
			_, _, err := producer.SendMessage(&sarama.ProducerMessage{
				Topic: l.topic, Key: sarama.StringEncoder(key), Value: sarama.StringEncoder(payload),
				Headers: []sarama.RecordHeader{{Key: []byte("event-id"), Value: []byte(eventID)}, {Key: []byte("event-type"), Value: []byte(typ)}},
			})
			return err
		})
		if err == nil {
			_, err = l.pool.Exec(ctx, `UPDATE old_outbox SET sent_at = now() WHERE id = ANY ($1)`, sent)
		}
		return err
	}))
}

func saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Group.Heartbeat.Interval = 500 * time.Millisecond
	return config
}

func (w *world) saramaProducer() sarama.SyncProducer {
	producer, err := sarama.NewSyncProducer(testenv.Brokers(w.t), saramaConfig())
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, producer.Close()) })
	return producer
}

func (l *legacy) startConsumer() (stop func()) {
	group, err := sarama.NewConsumerGroup(testenv.Brokers(l.t), l.group, saramaConfig())
	require.NoError(l.t, err)
	return l.background(func(ctx context.Context) (err error) {
		for err == nil && ctx.Err() == nil {
			err = group.Consume(ctx, []string{l.topic}, l)
		}
		if ctx.Err() != nil {
			err = nil
		}
		return errors.Join(err, group.Close())
	})
}

func (*legacy) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*legacy) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (l *legacy) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		if err := l.apply(context.WithoutCancel(session.Context()), record); err != nil {
			l.t.Errorf("the old consumer: %v", err)
			return err
		}
		session.MarkMessage(record, "")
	}
	return nil
}

func (l *legacy) apply(ctx context.Context, record *sarama.ConsumerMessage) error {
	l.deploying.RLock()
	defer l.deploying.RUnlock()
	headers := map[string]string{}
	for _, header := range record.Headers {
		headers[string(header.Key)] = string(header.Value)
	}
	return pgx.BeginFunc(ctx, l.pool, func(tx pgx.Tx) error {
		fresh, err := (*l.dedupe.Load())(ctx, tx, headers["event-id"], headers["event-type"])
		if err == nil && fresh {
			l.applied.Add(1)
			_, err = tx.Exec(ctx, insertEffect, string(record.Key), string(record.Value))
		}
		return err
	})
}

// awaitMore waits until each counter has grown by a few events for each key.
func (l *legacy) awaitMore(counters ...*atomic.Int64) {
	l.t.Helper()
	for _, counter := range counters {
		want := counter.Load() + 3*legacyKeys
		testenv.Eventually(l.t, "more events to be applied", func() bool { return counter.Load() >= want })
	}
}

// requireOnceAndOrdered is for when traffic has stopped.
func (l *legacy) requireOnceAndOrdered(group string) {
	l.t.Helper()
	l.awaitRows("effects", l.count("versions, generate_series(1, n)"))
	l.awaitConsumed(group, l.topic)
	for _, key := range l.column(`SELECT key FROM versions`) {
		require.Equal(l.t, l.column(`SELECT generate_series(1, n)::text FROM versions WHERE key = $1`, key), l.effects(key), key)
	}
}
