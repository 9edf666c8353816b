package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

func shardsMeasure() measure {
	const plain, sharded = ", plain", ", 16 shards"
	ways := []struct {
		name    string
		consume consumer
		events  int
	}{{"Default", eachMessage(inbox.Config{}), 4000}, {"Batch handler", inBatches(inbox.Config{}), 60_000}}
	var targets []report.Target
	for _, way := range ways {
		targets = append(targets, report.Target{
			Name: way.name + ": sharded against plain", Of: messageRate.Of(way.name + sharded), Over: messageRate.Of(way.name + plain), AtLeast: 0.8,
		})
	}
	return measure{
		name: "shards", rounds: 5, budget: 35 * time.Second,
		title: "Inbox: sharded against plain",
		method: "As in the inbox measure, with 4,000 messages a round, or 60,000 with the batch handler. " +
			"The inbox starts empty, so this shows what sharding costs and not what it saves on a large table.",
		targets: targets,
		prepare: func(ctx context.Context, s *scope) (contestants []contestant, err error) {
			for _, layout := range []struct {
				name   string
				shards int
			}{{plain, 0}, {sharded, 16}} {
				db, err := s.newDatabase(ctx, stockTable, processedTable)
				if err == nil {
					err = migrations.Apply(ctx, db.Pool, migrations.Config{InboxShards: layout.shards})
				}
				if err != nil {
					return nil, err
				}
				for _, way := range ways {
					c := consumption{db: db, consume: way.consume, events: s.size(way.events), newID: newULID}
					contestants = append(contestants, c.as(contestant{name: way.name + layout.name, ours: true}))
				}
			}
			slices.SortFunc(contestants, func(a, b contestant) int { return strings.Compare(a.name, b.name) })
			return contestants, nil
		},
	}
}
