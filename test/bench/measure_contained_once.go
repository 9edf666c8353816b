package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	subtransactions = report.Metric{Name: "subtransactions", Unit: "IDs"}
	transactionTime = report.Metric{Name: "the whole transaction", Unit: "ms"}
)

// claimer claims ids in tx, and writes each one's index to the table received.
type claimer func(ctx context.Context, in *inbox.Inbox, tx pgx.Tx, ids []inbox.Identity) error

func onceMeasure() measure {
	singly, together := tenfold(2000, "identities by Once"), tenfold(2000, "identities by OnceMany")
	return measure{
		name: "contained-once", rounds: 1, budget: 3 * time.Second,
		title: "Contained: many claims in one transaction",
		method: "Each identity's effect is one INSERT. Subtransactions are counted by the transaction IDs on the rows. " +
			"Past 64 in one transaction, they slow every snapshot of the server.",
		targets: limitsOn(together, subtransactions, 64),
		prepare: func(context.Context, *scope) ([]contestant, error) {
			by := func(claim claimer) func(int) round {
				return func(count int) round { return inOneTransaction(count, claim) }
			}
			return append(contestantsOf(singly, by(claimSingly)), contestantsOf(together, by(claimTogether))...), nil
		},
	}
}

func claimSingly(ctx context.Context, in *inbox.Inbox, tx pgx.Tx, ids []inbox.Identity) error {
	return inTurn(len(ids), func(i int) error {
		_, err := in.Once(ctx, tx, ids[i], func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, insertReceived, i)
			return err
		})
		return err
	})
}

func claimTogether(ctx context.Context, in *inbox.Inbox, tx pgx.Tx, ids []inbox.Identity) error {
	_, err := in.OnceMany(ctx, tx, ids, func(ctx context.Context, tx pgx.Tx, fresh []int) error {
		return inTurn(len(fresh), func(i int) error {
			_, err := tx.Exec(ctx, insertReceived, fresh[i])
			return err
		})
	})
	return err
}

func inOneTransaction(count int, claim claimer) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		db, err := s.newDatabase(ctx, receivedTable)
		if err != nil {
			return nil, err
		}
		in, err := inbox.New(db.Pool, inbox.Config{Consumer: consumerName, Logger: s.log})
		if err != nil {
			return nil, err
		}
		ids := make([]inbox.Identity, s.size(count))
		for i := range ids {
			ids[i] = inbox.Identity{Source: source, Type: eventType, BizID: fmt.Sprint(i)}
		}
		var took time.Duration
		err = s.timed(ctx, func() error {
			defer func(began time.Time) { took = time.Since(began) }(time.Now())
			return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error { return claim(ctx, in, tx, ids) })
		})
		if err != nil {
			return nil, err
		}
		if _, err := db.commitTimes(ctx, "received", len(ids)); err != nil {
			return nil, err
		}
		used, err := db.counter(ctx, `(SELECT xmin::text FROM pgonce.inbox UNION SELECT xmin::text FROM received) AS ids`)()
		return []reading{{subtransactions, float64(used)}, {transactionTime, milliseconds(took)}}, err
	}
}
