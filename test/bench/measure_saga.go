package main

import (
	"context"
	"fmt"
	"time"

	typed "github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/saga"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

func sagaMeasure() measure {
	const plainName, stepName, busyName = "plain handler", "saga step", "saga step that sends and sets a deadline"
	return measure{
		name: "saga", rounds: 8, budget: 80 * time.Second,
		title: "Sagas: a step beside a plain handler",
		method: "The plain handler updates one of 1,000 stock rows. The step keeps the same two numbers in the state of one of 1,000 sagas, " +
			"and each saga's first message starts it. The third contestant also sends an event and replaces a deadline in every step. " +
			"A round is 8,000 messages from Kafka, each in a transaction of its own, timed from the first handler's call to the last commit.",
		targets: []report.Target{{Name: "A step against a plain handler", Of: messageRate.Of(stepName), Over: messageRate.Of(plainName), AtLeast: 0.7}},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			db, err := s.newDatabase(ctx, stockTable, processedTable)
			of := func(name string, consume consumer, totals string) contestant {
				c := consumption{db: db, consume: consume, events: s.size(8000), newID: newULID, totals: totals}
				return c.as(contestant{name: name, ours: true, warmUps: 1})
			}
			busy := of(busyName, eachStep(true), sagaTotals)
			busy.rounds, busy.warmUps = 3, 0
			return []contestant{of(plainName, eachMessage(inbox.Config{}), ""), of(stepName, eachStep(false), sagaTotals), busy}, err
		},
	}
}

// sales is a saga's state, with the columns of stockTable.
type sales struct{ Sold, IDSum int }

const sagaTotals = `SELECT coalesce(sum((state ->> 'Sold')::int), 0), coalesce(sum((state ->> 'IDSum')::bigint), 0),
	coalesce(max(pg_xact_commit_timestamp(xmin)), now()) FROM pgonce.saga`

func eachStep(busy bool) consumer {
	return func(ctx context.Context, s *scope, sh *shop) error {
		s.onExit(func(ctx context.Context) error {
			return sh.db.execAll(ctx, `TRUNCATE pgonce.saga, pgonce.outbox, pgonce.outbox_scheduled`)
		})
		box, err := outbox.New(outbox.Config{Source: consumerName})
		if err != nil {
			return fmt.Errorf("make the saga's outbox: %w", err)
		}
		sold, reply := typed.JSON(sh.topic, eventType, typed.Options[order]{}), typed.JSON("replies", "sold", typed.Options[sales]{})
		sell := func(step *saga.Step[sales], o order) error {
			sh.began()
			id, err := o.count(sh.tally)
			step.State.Sold, step.State.IDSum = step.State.Sold+1, step.State.IDSum+id
			if err != nil || !busy {
				return err
			}
			step.SetDeadline("next", time.Hour)
			return saga.Send(step, reply, step.State)
		}
		return s.startInbox(ctx, sh.db, sh.topic, inbox.Config{}, func(in *inbox.Inbox) {
			g := saga.New(in, box, "sales", saga.Options[sales]{Topic: sh.topic}) // No relay runs, so no deadline comes.
			saga.Start(g, sold, sell)
			saga.On(g, sold, sell)
			saga.OnDeadline(g, "next", (*saga.Step[sales]).Finish)
		})
	}
}
