package workload

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
)

// SessionTimeout is how long the group waits for a silent consumer.
const SessionTimeout = 6 * time.Second

// Lease is how long the others wait for a silent consumer that reads the outbox itself.
const Lease = 2 * time.Second

// slowness is what a slow flaw adds to each entry. A full batch then takes 5 seconds.
const slowness = 5 * time.Millisecond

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
func Consume(ctx context.Context, pool *pgxpool.Pool, source inbox.Source, mode Mode, tally *Tally) error {
	config := inbox.Config{Consumer: Consumer, MaxAttempts: 4, MaxFailingKeys: MaxFailingKeys, MeterProvider: tallyProvider{tally: tally}}
	if mode == Shared {
		config.SharedTransaction = 100
	}
	in, err := inbox.New(pool, config)
	if err != nil {
		return err
	}
	handleGated(in, pool, tally)
	h := handlers{mode, tally}
	if mode == Batch {
		inbox.HandleBatch(in, eventType, inbox.JSON[entry], h.handleBatch)
	} else {
		inbox.Handle(in, eventType, inbox.JSON[entry], h.handle)
	}
	return in.Run(ctx, source)
}

// handlers write before they look for flaws, so a failure leaves something to roll back.
type handlers struct {
	mode  Mode
	tally *Tally
}

func (h handlers) handle(ctx context.Context, tx pgx.Tx, _ inbox.Message, e entry) error {
	// Half the effects are queued, so that both ways to write meet the faults, also in one transaction.
	var err error
	if e.Token%2 == 0 {
		err = inbox.Queue(ctx, tx, applyOne, e.Key, e.Version, e.Token, string(h.mode))
	} else {
		_, err = tx.Exec(ctx, applyOne, e.Key, e.Version, e.Token, string(h.mode))
	}
	if err != nil {
		return err
	}
	return h.strike(ctx, tx, e.Flaw)
}

func (h handlers) handleBatch(ctx context.Context, tx pgx.Tx, _ []inbox.Message, entries []entry) error {
	var keys, versions, tokens []int64
	for _, e := range entries {
		keys, versions, tokens = append(keys, e.Key), append(versions, e.Version), append(tokens, e.Token)
	}
	if _, err := tx.Exec(ctx, applyMany, keys, versions, tokens, string(h.mode)); err != nil {
		return err
	}
	for _, e := range entries {
		if err := h.strike(ctx, tx, e.Flaw); err != nil {
			return err
		}
	}
	return nil
}

// strike returns an error, or takes its time, while there is a flaw that has not been mended.
func (h handlers) strike(ctx context.Context, tx pgx.Tx, f Flaw) error {
	if f.ID == 0 {
		return nil
	}
	var mended bool
	if err := tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM mended WHERE flaw = $1)`, f.ID).Scan(&mended); err != nil || mended {
		return err
	}
	if f.Slow {
		h.tally.Add(Slowed, 1)
		pace.Sleep(ctx, slowness)
		return ctx.Err()
	}
	err := errors.New(f.Reason())
	if f.Permanent {
		return inbox.Permanent(err)
	}
	return err
}
