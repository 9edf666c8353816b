package main

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/test/bench/internal/debezium"
)

// debeziumTuning departs from the defaults where Debezium's and Kafka's guides
// advise: large batches and queues for throughput, no waiting for latency.
var debeziumTuning = map[goal]map[string]string{
	throughput: {
		"max.batch.size":                  "8192",
		"max.queue.size":                  "32768",
		"poll.interval.ms":                "10",
		"producer.override.batch.size":    "524288",
		"producer.override.linger.ms":     "20",
		"producer.override.buffer.memory": "134217728",
	},
	lowLatency: {
		"poll.interval.ms":            "1",
		"producer.override.linger.ms": "0",
	},
}

// debeziumCarrier is Debezium's outbox router on its documented table, with a
// binary payload that it passes on unparsed.
type debeziumCarrier struct {
	site
	superuser *pgxpool.Pool
	// origin is a slot from before the first event. Each run streams from a copy.
	origin string
}

func newDebezium(ctx context.Context, s *scope, at site) (carrier, error) {
	if err := s.needWorker(ctx); err != nil {
		return nil, err
	}
	err := at.db.execAll(ctx,
		`CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL, type text NOT NULL, payload bytea)`,
		`CREATE PUBLICATION outbox FOR TABLE outbox`)
	if err != nil {
		return nil, err
	}
	c := &debeziumCarrier{site: at, origin: s.newName()}
	if c.superuser, err = s.connect(ctx, s.postgres.AdminURL(at.db.name)); err != nil {
		return nil, err
	}
	// Dropping the database drops this slot.
	_, err = c.superuser.Exec(ctx, `SELECT pg_create_logical_replication_slot($1, 'pgoutput')`, c.origin)
	return c, err
}

// needWorker starts the one Kafka Connect worker. Warm-up runs must compile its code.
func (l *lab) needWorker(ctx context.Context) error {
	if l.worker != nil {
		return nil
	}
	progress("Starting Debezium")
	worker, err := debezium.Start(ctx, l.dir, l.brokers)
	if err != nil {
		return err
	}
	l.worker = worker
	l.root.onExit(func(context.Context) error {
		worker.Close()
		return nil
	})
	return nil
}

func (*debeziumCarrier) seedSQL() string {
	return `INSERT INTO outbox SELECT md5(n::text)::uuid, topic, key, '` + eventType + `', payload FROM event`
}

func (c *debeziumCarrier) enqueue(ctx context.Context, tx pgx.Tx, id int) error {
	_, err := tx.Exec(ctx, `INSERT INTO outbox VALUES ($1, $2, $3, $4, $5)`, watermill.NewUUID(), c.topic, keyOf(id), eventType, c.format.Payload(id))
	return err
}

func (c *debeziumCarrier) start(ctx context.Context, s *scope, g goal) (func(), error) {
	name := s.newName()
	if _, err := c.superuser.Exec(ctx, `SELECT pg_copy_logical_replication_slot($1, $2)`, c.origin, name); err != nil {
		return nil, err
	}
	server := c.superuser.Config().ConnConfig
	config := map[string]string{
		"connector.class":             "io.debezium.connector.postgresql.PostgresConnector",
		"database.hostname":           server.Host,
		"database.port":               fmt.Sprint(server.Port),
		"database.user":               server.User,
		"database.password":           server.Password,
		"database.dbname":             server.Database,
		"database.sslmode":            "disable",
		"topic.prefix":                name,
		"plugin.name":                 "pgoutput",
		"slot.name":                   name,
		"publication.name":            "outbox",
		"publication.autocreate.mode": "disabled",
		"table.include.list":          "public.outbox",
		"snapshot.mode":               "no_data",
		"extended.headers.enabled":    "false",
		"statistics.metrics.enabled":  "false",

		"transforms":             "outbox",
		"transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
		"transforms.outbox.route.topic.replacement":           "${routedByValue}",
		"transforms.outbox.table.fields.additional.placement": "type:header",

		"producer.override.acks":             "all",
		"producer.override.compression.type": "none",
	}
	maps.Copy(config, debeziumTuning[g])

	stop := s.background(ctx, func(ctx context.Context) error {
		<-ctx.Done()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		if err := errors.Join(s.worker.Remove(ctx, name), c.dropSlot(ctx, name)); err != nil {
			s.log.Warn("Debezium did not stop cleanly", "error", err)
		}
		return nil
	})
	return stop, s.worker.Add(ctx, name, config)
}

func (c *debeziumCarrier) dropSlot(ctx context.Context, name string) error {
	return await(ctx, "Debezium to leave its slot", 1, func() (int, error) {
		dropped, err := c.superuser.Exec(ctx, `SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1 AND NOT active`, name)
		return int(dropped.RowsAffected()), err
	})
}
