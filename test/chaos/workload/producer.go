package workload

import (
	"context"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/outbox"
)

const (
	// Producers is how many processes must call Produce, numbered from 0.
	Producers = 2

	writersEach  = 2
	writers      = Producers * writersEach
	maxEntries   = 60 // in one transaction
	idlePause    = 40 * time.Millisecond
	writeTimeout = time.Minute
)

const (
	lockWriter = `
		INSERT INTO writer VALUES ($1, 0) ON CONFLICT (id) DO UPDATE SET written = writer.written
		RETURNING written, (SELECT entries FROM allowance)`
	lockAccounts = `SELECT key, version FROM account WHERE key = ANY ($1) ORDER BY key FOR UPDATE`
	writeEntries = `
		WITH new AS (
			INSERT INTO entry SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) RETURNING key, version
		), counted AS (
			UPDATE writer SET written = written + cardinality($1) WHERE id = $4
		)
		UPDATE account SET version = newest.version
		FROM (SELECT key, max(version) AS version FROM new GROUP BY key) AS newest WHERE account.key = newest.key`
)

// Transaction describes one business transaction.
type Transaction struct {
	// Keys has an element for each entry.
	Keys []int64
	// Padding, in bytes that do not compress, applies to the first entry.
	Padding int
	// Flaw applies to each key's first entry or, if it is slow, to all entries.
	Flaw Flaw
	// Linger keeps the transaction open after its writes.
	Linger time.Duration
	// Rollback ends it with a rollback.
	Rollback bool

	// falseStart first writes the entries in a savepoint that is rolled back.
	falseStart bool
}

// Producer writes entries with their events.
type Producer struct {
	pool  *pgxpool.Pool
	box   *outbox.Outbox
	tally *Tally
	// Gated sends some entries as the types in calls.go.
	Gated bool
}

// NewProducer returns a producer that records its mishaps in tally.
func NewProducer(pool *pgxpool.Pool, tally *Tally) (*Producer, error) {
	box, err := outbox.New(outbox.Config{Source: "chaos"})
	return &Producer{pool: pool, box: box, tally: tally}, err
}

// Produce writes this process's share of the allowance until ctx is done.
func (p *Producer) Produce(ctx context.Context, process int, seed uint64) {
	var group sync.WaitGroup
	for i := range writersEach {
		writer := process*writersEach + i
		share := func(allowance int64) int64 { return (allowance + int64(writer)) / writers }
		random := rand.New(rand.NewPCG(seed, uint64(writer)))
		group.Go(func() {
			var trouble pace.Trouble
			for ctx.Err() == nil {
				wrote, err := p.write(ctx, writer, share, draw(random))
				if err != nil && ctx.Err() == nil && trouble.Fail(err) {
					slog.Warn("a transaction failed", "writer", writer, "error", err)
				}
				// After a switchover these connections lead to the old primary. The
				// transaction is the application's, so leaving them is its job too.
				if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code == pgerrcode.ReadOnlySQLTransaction {
					p.pool.Reset()
				}
				if !wrote {
					pace.Sleep(ctx, idlePause)
				}
			}
		})
	}
	group.Wait()
}

// Once runs t, outside the allowance, unless a transaction of that number has
// committed. So it is safe to call again after an error.
func (p *Producer) Once(ctx context.Context, number int, t Transaction) error {
	_, err := p.write(ctx, writers+number, func(int64) int64 { return int64(len(t.Keys)) }, t)
	return err
}

// draw makes up an ordinary transaction: entries of up to four keys, interleaved.
func draw(random *rand.Rand) Transaction {
	var keys [4]int64
	for i := range keys {
		if keys[i] = random.Int64N(Keys); random.IntN(10) == 0 {
			keys[i] %= hotKeys
		}
	}
	t := Transaction{Rollback: random.IntN(20) == 0, falseStart: random.IntN(20) == 0}
	for range 1 + random.IntN(maxEntries) {
		t.Keys = append(t.Keys, keys[random.IntN(len(keys))])
	}
	// These commit after transactions with higher positions.
	if random.IntN(20) == 0 {
		t.Linger = time.Duration(random.Int64N(int64(200 * time.Millisecond)))
	}
	return t
}

// write runs as much of t as the writer's share has room for.
func (p *Producer) write(ctx context.Context, writer int, share func(allowance int64) int64, t Transaction) (wrote bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout+t.Linger)
	defer cancel()
	tx, err := p.pool.Begin(ctx)
	if err != nil {
		return false, err
	}
	defer tx.Rollback(ctx)
	var written, allowance int64
	if err := tx.QueryRow(ctx, lockWriter, writer).Scan(&written, &allowance); err != nil {
		return false, err
	}
	room := share(allowance) - written
	if room <= 0 {
		return false, nil
	}
	t.Keys = t.Keys[:min(int64(len(t.Keys)), room)]

	if t.falseStart {
		savepoint, err := tx.Begin(ctx)
		if err != nil {
			return false, err
		}
		if err := errors.Join(p.enter(ctx, savepoint, writer, t), savepoint.Rollback(ctx)); err != nil {
			return false, err
		}
		p.tally.Add(SavepointRollback, 1)
	}
	if err := p.enter(ctx, tx, writer, t); err != nil {
		return false, err
	}
	if !pace.Sleep(ctx, t.Linger) {
		return false, ctx.Err()
	}
	if t.Rollback {
		p.tally.Add(Rollback, 1)
		return true, tx.Rollback(ctx)
	}
	err = tx.Commit(ctx)
	if _, refused := errors.AsType[*pgconn.PgError](err); err != nil && !refused {
		p.tally.Add(UnknownCommit, 1)
	}
	return err == nil, err
}

// enter locks the accounts, then writes their next versions and the events.
func (p *Producer) enter(ctx context.Context, tx pgx.Tx, writer int, t Transaction) error {
	latest := map[int64]int64{}
	var key, version int64
	rows, _ := tx.Query(ctx, lockAccounts, t.Keys)
	if _, err := pgx.ForEachRow(rows, []any{&key, &version}, func() error { latest[key] = version; return nil }); err != nil {
		return err
	}
	var versions, tokens []int64
	var events []outbox.Event
	for i, key := range t.Keys {
		latest[key]++
		// Tokens are not seeded: a restarted producer must not repeat them.
		e := entry{Key: key, Version: latest[key], Token: rand.Int64()}
		if i == 0 {
			e.Padding = make([]byte, t.Padding)
			_, _ = cryptorand.Read(e.Padding) // It never fails.
		}
		if t.Flaw.Slow || slices.Index(t.Keys, key) == i {
			e.Flaw = t.Flaw
		}
		typ := eventType
		if p.Gated {
			typ = gatedTypeOf(e)
		}
		event, err := outbox.JSON(outbox.Event{
			Topic: Topic, Type: typ, Key: strconv.FormatInt(key, 10), BizID: fmt.Sprintf(BizIDFormat, key, e.Version, e.Token),
		}, e)
		if err != nil {
			return err
		}
		versions, tokens, events = append(versions, e.Version), append(tokens, e.Token), append(events, event)
	}
	if _, err := tx.Exec(ctx, writeEntries, t.Keys, versions, tokens, writer); err != nil {
		return err
	}
	_, err := p.box.EnqueueMany(ctx, tx, events)
	return err
}
