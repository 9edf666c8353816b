package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/IBM/sarama"
	wmkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/test/bench/internal/event"
)

const (
	consumerName = "stock"

	// id_sum lets the table itself show that each event took effect once.
	stockTable     = `CREATE TABLE stock (sku text PRIMARY KEY, sold bigint NOT NULL DEFAULT 0, id_sum bigint NOT NULL DEFAULT 0) WITH (fillfactor = 50)`
	processedTable = `CREATE TABLE processed (biz_id text PRIMARY KEY)`

	stockTotals = `SELECT sum(sold), sum(id_sum), max(pg_xact_commit_timestamp(xmin)) FROM stock`

	sellOne  = `UPDATE stock SET sold = sold + 1, id_sum = id_sum + $2 WHERE sku = $1`
	sellMany = `
		UPDATE stock SET sold = sold + sale.count, id_sum = id_sum + sale.sum
		FROM (SELECT sku, count(*), sum(id) FROM unnest($1::text[], $2::int[]) AS o(sku, id) GROUP BY sku) AS sale
		WHERE stock.sku = sale.sku`
)

// order is a payload as every consumer decodes it.
type order struct {
	ID  string `json:"id"`
	Pad string `json:"pad"`
}

func (o order) count(tally *event.Tally) (int, error) {
	id, err := strconv.Atoi(o.ID)
	if err == nil {
		_, err = tally.Add(id)
	}
	return id, err
}

// shop is one run's stock table and the topic of orders for it.
type shop struct {
	db    *database
	topic string
	tally *event.Tally
	// began returns the time of its first call, which the first handler makes.
	began func() time.Time
}

// consumer starts applying a shop's orders, until the scope ends.
type consumer func(context.Context, *scope, *shop) error

func (sh *shop) sell(ctx context.Context, tx pgx.Tx, m inbox.Message, o order) error {
	sh.began()
	id, err := o.count(sh.tally)
	if err == nil {
		_, err = tx.Exec(ctx, sellOne, m.Key, id)
	}
	return err
}

// sellQueued is sell for a handler that does not wait for its statement.
func (sh *shop) sellQueued(ctx context.Context, tx pgx.Tx, m inbox.Message, o order) error {
	sh.began()
	id, err := o.count(sh.tally)
	if err == nil {
		err = inbox.Queue(ctx, tx, sellOne, m.Key, id)
	}
	return err
}

func (sh *shop) sellBatch(ctx context.Context, tx pgx.Tx, messages []inbox.Message, orders []order) (err error) {
	sh.began()
	skus, ids := make([]string, len(orders)), make([]int, len(orders))
	for i, o := range orders {
		skus[i] = messages[i].Key
		if ids[i], err = o.count(sh.tally); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, sellMany, skus, ids)
	return err
}

func eachMessage(config inbox.Config) consumer {
	return func(ctx context.Context, s *scope, sh *shop) error {
		return s.startInbox(ctx, sh.db, sh.topic, config, func(in *inbox.Inbox) { inbox.Handle(in, eventType, inbox.JSON[order], sh.sell) })
	}
}

func eachMessageQueued(config inbox.Config) consumer {
	return func(ctx context.Context, s *scope, sh *shop) error {
		return s.startInbox(ctx, sh.db, sh.topic, config, func(in *inbox.Inbox) { inbox.Handle(in, eventType, inbox.JSON[order], sh.sellQueued) })
	}
}

func inBatches(config inbox.Config) consumer {
	return func(ctx context.Context, s *scope, sh *shop) error {
		return s.startInbox(ctx, sh.db, sh.topic, config, func(in *inbox.Inbox) { inbox.HandleBatch(in, eventType, inbox.JSON[order], sh.sellBatch) })
	}
}

func (s *scope) startInbox(ctx context.Context, db *database, topic string, config inbox.Config, register func(*inbox.Inbox)) error {
	config.Consumer, config.Logger = consumerName, cmp.Or(config.Logger, s.log)
	in, err := inbox.New(db.Pool, config)
	if err != nil {
		return err
	}
	register(in)
	from, err := kafka.NewSource(s.kafkaConfig(), kafka.SourceConfig{Topics: []string{topic}, Group: s.newName()})
	if err != nil {
		return err
	}
	s.background(ctx, func(ctx context.Context) error { return in.Run(ctx, from) })
	return nil
}

// byHand is what users write without pgonce. The router works on all partitions at once.
func byHand(ctx context.Context, s *scope, sh *shop) error {
	group := s.newName()
	s.background(ctx, func(ctx context.Context) error {
		log := s.watermillLog(ctx)
		config := wmkafka.DefaultSaramaSubscriberConfig()
		config.Consumer.Offsets.Initial = sarama.OffsetOldest
		subscriber, err := wmkafka.NewSubscriber(wmkafka.SubscriberConfig{
			Brokers: s.brokers, ConsumerGroup: group, Unmarshaler: wmkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
		}, log)
		if err != nil {
			return err
		}
		defer func() { _ = subscriber.Close() }()
		router, err := message.NewRouter(message.RouterConfig{}, log)
		if err != nil {
			return err
		}
		router.AddConsumerHandler(consumerName, sh.topic, subscriber, func(m *message.Message) error {
			var o order
			if err := json.Unmarshal(m.Payload, &o); err != nil {
				return err
			}
			return pgx.BeginFunc(ctx, sh.db, func(tx pgx.Tx) error {
				inserted, err := tx.Exec(ctx, `INSERT INTO processed VALUES ($1) ON CONFLICT DO NOTHING`, m.Metadata[wire.BizID])
				if err != nil || inserted.RowsAffected() == 0 {
					return err
				}
				return sh.sell(ctx, tx, inbox.Message{Key: m.Metadata[wire.Key]}, o)
			})
		})
		return router.Run(ctx)
	})
	return nil
}

// consumption is a run in which a consumer works through a full topic.
type consumption struct {
	// db has stockTable and processedTable.
	db      *database
	consume consumer
	events  int
	// newID makes the biz IDs.
	newID func() string
	// keepClaims leaves the inbox as it is, instead of emptying it afterwards.
	// Each round then needs messages of its own. Otherwise all read one topic.
	keepClaims bool
	// totals takes the place of stockTotals, for a consumer that keeps its numbers elsewhere.
	totals string
	topic  string
}

// as returns the contestant that runs c.
func (c consumption) as(who contestant) contestant {
	who.run = c.run
	if !c.keepClaims {
		who.prepare = c.fillTopic
	}
	return who
}

func newULID() string { return ulid.Make().String() }

// run times the consumer from its first handler's call to its last commit, which
// leaves out joining the group.
func (c *consumption) run(ctx context.Context, s *scope) ([]reading, error) {
	sh, err := c.prepare(ctx, s)
	if err != nil {
		return nil, err
	}
	var sold, idSum int
	var ended time.Time
	err = s.timed(ctx, func() error {
		if err := c.consume(ctx, s, sh); err != nil {
			return err
		}
		if err := await(ctx, "the messages to be handled", c.events, func() (int, error) { return sh.tally.Distinct(), nil }); err != nil {
			return err
		}
		return await(ctx, "the last commit", c.events, func() (int, error) {
			err := c.db.QueryRow(ctx, cmp.Or(c.totals, stockTotals)).Scan(&sold, &idSum, &ended)
			return sold, err
		})
	})
	if err != nil {
		return nil, err
	}
	if want := c.events * (c.events - 1) / 2; sold != c.events || idSum != want {
		return nil, fmt.Errorf("%d messages took effect %d times, and their IDs add up to %d instead of %d", c.events, sold, idSum, want)
	}
	return []reading{{messageRate, float64(c.events) / ended.Sub(sh.began()).Seconds()}}, nil
}

func (c *consumption) prepare(ctx context.Context, s *scope) (sh *shop, err error) {
	sh = &shop{db: c.db, tally: event.NewTally(c.events), began: sync.OnceValue(time.Now)}
	reset := []string{
		`TRUNCATE stock, processed`,
		fmt.Sprintf(`INSERT INTO stock (sku) SELECT 'sku-' || n FROM generate_series(0, %d) AS n`, keyCount-1),
		`ANALYZE stock`,
	}
	if !c.keepClaims {
		// Emptied afterwards, the table gives autovacuum nothing to do in another's run.
		s.onExit(func(ctx context.Context) error {
			return c.db.execAll(ctx, `TRUNCATE pgonce.inbox, pgonce.inbox_place, processed`)
		})
	}
	if err := c.db.execAll(ctx, reset...); err != nil {
		return nil, err
	}
	if c.keepClaims {
		if err := c.fillTopic(ctx, s); err != nil {
			return nil, err
		}
	}
	sh.topic = c.topic
	return sh, c.db.fillPool(ctx)
}

func (c *consumption) fillTopic(ctx context.Context, s *scope) (err error) {
	if c.topic, err = s.newTopic(ctx); err != nil {
		return err
	}
	p, err := s.newProducer()
	if err != nil {
		return err
	}
	for id := range c.events {
		p.send(ctx, s.newEvent(c.topic, keyOf(id), c.newID(), id))
	}
	return p.flush(ctx)
}

func (l *lab) newEvent(topic, key, bizID string, id int) *wire.Event {
	return &wire.Event{ID: newULID(), Time: time.Now(), Source: source, Topic: topic, Type: eventType, Key: key, BizID: bizID, Payload: l.format.Payload(id)}
}
