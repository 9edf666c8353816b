package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
)

// The entries of some keys take the way through a gate, whatever their consumer's mode.
const (
	// Called is the mode of those that are an effect.
	Called Mode = "called"
	// Limited is the mode of those whose handler has limits.
	Limited Mode = "limited"

	// CallRepeated counts the calls that were not their message's first.
	CallRepeated = "call repeated"

	// No fault makes these keys fail.
	firstGatedKey, gatedKeys = 1500, 100

	calledType, limitedType = "entry.called", "entry.limited"
)

// gatedTypeOf mixes three types in each of the gated keys, so that order is checked between them too.
func gatedTypeOf(e entry) string {
	if e.Key < firstGatedKey || e.Key >= firstGatedKey+gatedKeys {
		return eventType
	}
	return [...]string{eventType, calledType, limitedType}[e.Token%3]
}

const (
	// The lock makes this fail on a former primary, where it could read an old count.
	readTaken = `SELECT taken FROM turn WHERE key = $1 FOR KEY SHARE`

	// A call must have seen all of its key's earlier entries applied. If it has not,
	// its effect gets turn 0, which the checker counts as out of order.
	applyCalled = `
		WITH mine AS (UPDATE turn SET taken = taken + 1 WHERE key = $1 RETURNING taken)
		INSERT INTO effect (key, version, token, turn, mode) SELECT $1, $2, $3, CASE WHEN taken = $5::bigint + 1 THEN taken ELSE 0 END, $4 FROM mine`
)

// handleGated registers the two types. The system that the effect calls is the consumer's own database.
func handleGated(in *inbox.Inbox, pool *pgxpool.Pool, tally *Tally) {
	call := func(ctx context.Context, m inbox.Message, e entry) (taken int64, err error) {
		if m.Try > 1 {
			tally.Add(CallRepeated, 1)
		}
		if err := pool.QueryRow(ctx, readTaken, e.Key).Scan(&taken); err != nil {
			return 0, err
		}
		if pace.Sleep(ctx, rand.N(20*time.Millisecond)); rand.N(20) == 0 {
			return 0, errors.New("the call has failed by chance")
		}
		return taken, ctx.Err()
	}
	inbox.HandleEffect(in, calledType, inbox.JSON[entry], call, func(ctx context.Context, tx pgx.Tx, _ inbox.Message, e entry, taken int64) error {
		_, err := tx.Exec(ctx, applyCalled, e.Key, e.Version, e.Token, string(Called), taken)
		return err
	})
	inbox.Handle(in, limitedType, inbox.JSON[entry], handlers{Limited, tally}.handle)

	// Faults make calls fail at will, and nobody retries one that is parked.
	policy := inbox.Policy{
		Timeout: 3 * time.Second, MaxAttempts: 1000, MaxRetryDelay: time.Second,
		Concurrency: 5, PerSecond: 500, BreakAfter: 5,
		GroupBy: func(m inbox.Message) string {
			key, _ := strconv.Atoi(m.Key)
			return strconv.Itoa(key % 3)
		},
	}
	in.SetPolicy(calledType, policy)
	in.SetPolicy(limitedType, policy)
}
