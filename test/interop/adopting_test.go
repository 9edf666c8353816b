package interop

import (
	"context"
	"math/rand/v2"
	"os"
	"regexp"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

// guide is the SQL of docs/adopting.md.
type guide struct{ claim, importAll, forward string }

// followGuide returns a service in a database of its own, so that the guide's SQL runs unchanged.
func followGuide(t *testing.T) (*legacy, guide) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/adopting.md")
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```sql\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	require.Len(t, blocks, 4, "every block is run")
	return newLegacy(worldAt(t, testenv.Database(t), ""), blocks[0][1]), guide{blocks[1][1], blocks[2][1], blocks[3][1]}
}

func (l *legacy) startInbox(group string, applied *atomic.Int64) (stop func()) {
	pool, config, topic, logger := l.pool, l.kafka(), l.topic, l.log
	in, err := inbox.New(pool, inbox.Config{
		Consumer: "stock",
		Identify: inbox.IdentifyBy("shop", inbox.Header("event-type"), inbox.Header("event-id")),
		Logger:   logger,
	})
	require.NoError(l.t, err)
	inbox.Handle(in, "order.changed", inbox.Raw, func(ctx context.Context, tx pgx.Tx, m inbox.Message, n []byte) error {
		applied.Add(1)
		_, err := tx.Exec(ctx, insertEffect, m.Key, string(n))
		return err
	})
	source, err := kafka.NewSource(config, kafka.SourceConfig{Topics: []string{topic}, Group: group})
	require.NoError(l.t, err)
	return l.background(func(ctx context.Context) error { return in.Run(ctx, source) })
}

func TestOnceAndOrderedWhileAConsumerFollowsTheGuide(t *testing.T) {
	t.Parallel()
	for name, sameGroup := range map[string]bool{"in the old group": true, "in a new group that reads all history": false} {
		t.Run(name, func(t *testing.T) {
			l, guide := followGuide(t)
			// Enough for the import to commit in mid-run.
			l.exec(`INSERT INTO processed SELECT 'ancient-' || generate_series(1, 2600)`)
			stopTraffic := l.startTraffic()
			l.startPublisher()
			stopOld := l.startConsumer()
			l.awaitMore(&l.applied)

			l.deploy(func(ctx context.Context, tx pgx.Tx, eventID, typ string) (fresh bool, err error) {
				err = tx.QueryRow(ctx, guide.claim, eventID, typ).Scan(&fresh)
				return fresh, err
			})
			l.awaitMore(&l.applied)
			l.exec(guide.importAll)
			l.exec(guide.importAll)

			var applied atomic.Int64
			group := l.group
			if !sameGroup {
				group = testenv.Name()
			}
			stopNew := l.startInbox(group, &applied)
			if sameGroup {
				l.awaitMore(&applied, &l.applied, &applied)
			} else {
				// Either may win every race, so only their sum is sure to grow.
				testenv.Eventually(t, "the inbox to pass the history", func() bool { return applied.Load() > 0 || l.committed(group) > l.applied.Load()/2 })
				l.awaitRows("effects", l.count("effects")+5*legacyKeys)
			}
			stopOld()
			l.awaitMore(&applied)

			// A rollback, and forward again.
			stopNew()
			stopOld = l.startConsumer()
			l.awaitMore(&l.applied)
			stopOld()
			l.startInbox(group, &applied)
			l.exec(`DROP TABLE processed`)
			l.awaitMore(&applied)
			stopTraffic()
			l.requireOnceAndOrdered(group)
		})
	}
}

func (l *legacy) committed(group string) (records int64) {
	lags, err := kafka.GroupLag(l.t.Context(), l.kafka(), group, l.topic)
	require.NoError(l.t, err)
	for _, partition := range lags {
		records += max(0, partition.Committed)
	}
	return records
}

func TestCompleteAndOrderedWhileAProducerFollowsTheGuide(t *testing.T) {
	l, guide := followGuide(t)
	stopTraffic, stopPublisher := l.startTraffic(), l.startPublisher()
	l.startConsumer()
	l.awaitMore(&l.applied)

	l.startRelay("sarama")
	stopPublisher()
	// Sent but not marked, and a backlog whose rows do not lie in the order of their IDs.
	l.exec(`UPDATE old_outbox SET sent_at = NULL WHERE id <= 5`)
	l.awaitRows("old_outbox WHERE sent_at IS NULL", 6*legacyKeys)
	l.exec(`UPDATE old_outbox SET key = key WHERE sent_at IS NULL AND id % 5 < 2`)
	l.exec(guide.forward)
	l.awaitRows("effects", l.count("old_outbox")+3*legacyKeys)

	box, topic := l.box, l.topic
	enqueue := writer(func(ctx context.Context, tx pgx.Tx, key, eventID string, payload []byte) error {
		_, err := box.Enqueue(ctx, tx, outbox.Event{
			Topic: topic, Type: "order.changed", Key: key, BizID: eventID, Payload: payload,
			Headers: map[string]string{"event-id": eventID, "event-type": "order.changed"},
		})
		return err
	})
	l.write.Store(new(writer(func(ctx context.Context, tx pgx.Tx, key, eventID string, payload []byte) error {
		return []writer{l.insertOld, enqueue}[rand.N(2)](ctx, tx, key, eventID, payload)
	})))
	l.awaitMore(&l.applied)
	l.write.Store(&enqueue)
	l.awaitMore(&l.applied)
	stopTraffic()
	l.requireOnceAndOrdered(l.group)
	require.Zero(t, l.count("old_outbox WHERE sent_at IS NULL"))
	l.exec(`DROP TABLE old_outbox CASCADE; DROP FUNCTION forward_new`)

	places := map[string]string{}
	for _, record := range l.kcatRecords(l.topic) {
		if place, seen := places[record.Key]; seen {
			require.Equal(t, place, record.Partition.String(), "the partition of %s", record.Key)
		}
		places[record.Key] = record.Partition.String()
	}
	require.Len(t, places, legacyKeys)
}
