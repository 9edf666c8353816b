package workload

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/kafka"
)

// SessionTimeout is how long the group waits for a silent consumer.
const SessionTimeout = 6 * time.Second

// Mode is a way to run the inbox.
type Mode string

// The inbox's modes: a transaction per message, shared transactions, and a batch handler.
const (
	Single Mode = "single"
	Shared Mode = "shared"
	Batch  Mode = "batch"
)

// A key's row in turn stays locked until the commit, so turns are numbered in
// the order in which the effects really take place.
const (
	applyOne = `
		WITH mine AS (UPDATE turn SET taken = taken + 1 WHERE key = $1 RETURNING taken)
		INSERT INTO effect (key, version, token, turn, mode) SELECT $1, $2, $3, taken, $4 FROM mine`
	applyMany = `
		WITH given AS (
			SELECT *, count(*) OVER (PARTITION BY key ORDER BY place DESC) - 1 AS followers
			FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) WITH ORDINALITY AS given (key, version, token, place)
		), mine AS (
			UPDATE turn SET taken = taken + n FROM (SELECT key, count(*) AS n FROM given GROUP BY key) AS counts
			WHERE turn.key = counts.key RETURNING turn.key, taken
		)
		INSERT INTO effect (key, version, token, turn, mode)
		SELECT key, version, token, taken - followers, $4 FROM given JOIN mine USING (key)`
)

// Consume applies events in mode until ctx is done, and records duplicates in tally.
func Consume(ctx context.Context, pool *pgxpool.Pool, brokers []string, mode Mode, tally *Tally) error {
	config := inbox.Config{Consumer: Consumer, MaxAttempts: 4, MeterProvider: tallyProvider{tally: tally}}
	if mode == Shared {
		config.SharedTransaction = 100
	}
	in, err := inbox.New(pool, config)
	if err != nil {
		return err
	}
	if mode == Batch {
		inbox.HandleBatch(in, eventType, inbox.JSON[entry], mode.handleBatch)
	} else {
		inbox.Handle(in, eventType, inbox.JSON[entry], mode.handle)
	}
	source, err := kafka.NewSource(kafka.Config{Brokers: brokers}, kafka.SourceConfig{Topics: []string{Topic}, SessionTimeout: SessionTimeout})
	if err != nil {
		return err
	}
	return in.Run(ctx, source)
}

// The handlers write before they look for flaws, so a failure leaves something to roll back.
func (m Mode) handle(ctx context.Context, tx pgx.Tx, _ inbox.Message, e entry) error {
	if _, err := tx.Exec(ctx, applyOne, e.Key, e.Version, e.Token, string(m)); err != nil {
		return err
	}
	return e.Flaw.strike(ctx, tx)
}

func (m Mode) handleBatch(ctx context.Context, tx pgx.Tx, _ []inbox.Message, entries []entry) error {
	var keys, versions, tokens []int64
	for _, e := range entries {
		keys, versions, tokens = append(keys, e.Key), append(versions, e.Version), append(tokens, e.Token)
	}
	if _, err := tx.Exec(ctx, applyMany, keys, versions, tokens, string(m)); err != nil {
		return err
	}
	for _, e := range entries {
		if err := e.Flaw.strike(ctx, tx); err != nil {
			return err
		}
	}
	return nil
}

// strike returns an error while there is a flaw that has not been mended.
func (f Flaw) strike(ctx context.Context, tx pgx.Tx) error {
	if f.ID == 0 {
		return nil
	}
	var mended bool
	if err := tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM mended WHERE flaw = $1)`, f.ID).Scan(&mended); err != nil || mended {
		return err
	}
	err := fmt.Errorf("flaw %d is not mended", f.ID)
	if f.Permanent {
		return inbox.Permanent(err)
	}
	return err
}
