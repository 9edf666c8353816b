// Package workload is the application that the chaos run tries to break:
// producers that write entries with their events, and consumers that append an
// effect for each. It uses pgonce as any service would.
package workload

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/migrations"
)

const (
	// Topic carries every event.
	Topic = "entries"
	// Consumer names the inbox and its Kafka group.
	Consumer = "ledger"
	// Keys is how many keys the producers write, numbered from 0.
	Keys = 2000
	// QuietKey is left alone by the producers, so locking it stops none of them.
	QuietKey = Keys
	// HotKey is left alone too, and gets bursts.
	HotKey = Keys + 1
	// MaxFailingKeys is low enough for a mass failure to reach it.
	MaxFailingKeys = 100

	// The first hotKeys keys get a tenth of the traffic.
	hotKeys   = 8
	eventType = "entry.written"

	// BizIDFormat makes an event's biz ID of its entry's key, version and token.
	BizIDFormat = "%d-%d-%d"
)

// entry is an event's payload.
type entry struct {
	Key     int64  `json:"key"`
	Version int64  `json:"version"`
	Token   int64  `json:"token"`
	Flaw    Flaw   `json:"flaw,omitzero"`
	Padding []byte `json:"padding,omitempty"`
}

// Flaw makes the handlers fail on an event, or be slow on it, until Mend is called with it.
type Flaw struct {
	// ID is above zero.
	ID int `json:"id"`
	// Permanent fails with inbox.Permanent, and not with an ordinary error.
	Permanent bool `json:"permanent"`
	// Slow delays the handler instead of failing it.
	Slow bool `json:"slow,omitzero"`
}

// Reason is the text of the handlers' error.
func (f Flaw) Reason() string { return fmt.Sprintf("flaw %d is not mended", f.ID) }

const producerTables = `
	CREATE TABLE account (key bigint PRIMARY KEY, version bigint NOT NULL DEFAULT 0) WITH (fillfactor = 20);
	INSERT INTO account (key) SELECT generate_series(0, %d);
	CREATE TABLE entry (key bigint, version bigint, token bigint NOT NULL, PRIMARY KEY (key, version));
	-- A writer counts its entries in their transaction, so it writes exactly its
	-- share even if it never learns whether a commit succeeded.
	CREATE TABLE writer (id int PRIMARY KEY, written bigint NOT NULL);
	CREATE TABLE allowance AS SELECT 0::bigint AS entries`

// The table effect has no constraint, which could hide a second application.
const consumerTables = `
	CREATE TABLE turn (key bigint PRIMARY KEY, taken bigint NOT NULL DEFAULT 0) WITH (fillfactor = 20);
	INSERT INTO turn (key) SELECT generate_series(0, %d);
	CREATE TABLE effect (key bigint, version bigint, token bigint, turn bigint, xact xid8 DEFAULT pg_current_xact_id(), mode text);
	CREATE TABLE mended (flaw int PRIMARY KEY)`

// Databases are the application's two databases.
type Databases struct{ Producer, Consumer *pgxpool.Pool }

// Create migrates both databases and adds the application's tables.
func (d Databases) Create(ctx context.Context) error {
	for pool, tables := range map[*pgxpool.Pool]string{d.Producer: producerTables, d.Consumer: consumerTables} {
		if err := migrations.Apply(ctx, pool, migrations.Config{}); err != nil {
			return err
		}
		if _, err := pool.Exec(ctx, fmt.Sprintf(tables, HotKey)); err != nil {
			return fmt.Errorf("create the tables: %w", err)
		}
	}
	return nil
}

// Allow lets the producers go on until they have written entries in all. It does
// not wait for the standby, so that they still have work while that is away.
func (d Databases) Allow(ctx context.Context, entries int64) error {
	_, err := d.Producer.Exec(ctx, `UPDATE allowance SET entries = $1 FROM set_config('synchronous_commit', 'local', true)`, entries)
	return err
}

// Mend lets the handlers apply the events that have flaw.
func (d Databases) Mend(ctx context.Context, flaw Flaw) error {
	_, err := d.Consumer.Exec(ctx, `INSERT INTO mended VALUES ($1) ON CONFLICT DO NOTHING`, flaw.ID)
	return err
}

// Committed counts the entries in the producer's database or a copy of it, cheaply.
func Committed(ctx context.Context, db *pgxpool.Pool) (n int64, err error) {
	err = db.QueryRow(ctx, `SELECT coalesce(sum(written), 0) FROM writer`).Scan(&n)
	return n, err
}

// Applied counts the effects in the consumer's database or a copy of it, cheaply.
func Applied(ctx context.Context, db *pgxpool.Pool) (n int64, err error) {
	err = db.QueryRow(ctx, `SELECT sum(taken) FROM turn`).Scan(&n)
	return n, err
}

// Work is what the consumers of one mode have committed.
type Work struct{ Effects, Transactions int64 }

// WorkOf reads every effect, so it is for the end of a run.
func (d Databases) WorkOf(ctx context.Context, mode Mode) (w Work, err error) {
	err = d.Consumer.QueryRow(ctx, `SELECT count(*), count(DISTINCT xact) FROM effect WHERE mode = $1`, string(mode)).
		Scan(&w.Effects, &w.Transactions)
	return w, err
}
