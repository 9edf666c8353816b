package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/test/bench/internal/event"
)

const (
	ours          = "pgonce"
	forwarderName = "Watermill Forwarder"
	debeziumName  = "Debezium"

	// seedChunk is the events in each transaction of a backlog. Large
	// transactions spare Debezium a begin and a commit for each event.
	seedChunk = 1000
)

// carrier is an outbox table together with the thing that moves it to Kafka.
type carrier interface {
	// seedSQL inserts, in the carrier's own format, the rows of a relation
	// event (n, topic, key, payload).
	seedSQL() string
	enqueue(ctx context.Context, tx pgx.Tx, id int) error
	// start carries events, from the table's first, until stop or the scope's end.
	start(ctx context.Context, s *scope, g goal) (stop func(), err error)
}

// goal chooses a peer's tuning. pgonce has one setting for both.
type goal int

const (
	throughput goal = iota
	lowLatency
)

// site is a database and a topic for one carrier.
type site struct {
	db     *database
	topic  string
	format event.Format
}

func (s *scope) newSite(ctx context.Context, statements ...string) (at site, err error) {
	at.format = s.format
	if at.db, err = s.newDatabase(ctx, statements...); err != nil {
		return at, err
	}
	at.topic, err = s.newTopic(ctx)
	return at, err
}

// newCarrier creates a carrier's tables at a site.
type newCarrier func(context.Context, *scope, site) (carrier, error)

// seedStatement returns a statement that inserts the events from $1 to $2.
func (at site) seedStatement(c carrier, keys int) string {
	return fmt.Sprintf(`
		WITH event AS (
			SELECT n, '%s' AS topic, 'sku-' || n %% %d AS key, %s AS payload FROM generate_series($1::int, $2::int) AS n
		) %s`, at.topic, keys, at.format.SQL("n"), c.seedSQL())
}

// ulidSQL returns an expression with the length of a ULID that, like one, rises
// with the integer expression n and sorts below any made today.
func ulidSQL(n string, salt int) string {
	return fmt.Sprintf(`'01' || upper(lpad(to_hex(%[1]s), 8, '0') || lpad(to_hex(hashint8extended(%[1]s, %[2]d)), 16, '0'))`, n, salt)
}
