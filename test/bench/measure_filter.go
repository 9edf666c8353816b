package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/semaphore"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/inbox/redisfilter"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const noFilter, memoryFilter, redisFilter = "no filter", "in-process", "Redis"

// stream is a run of messages, some of them copies of ones applied earlier.
type stream struct {
	name  string
	batch bool
	// copies come with each of the fresh messages.
	fresh, copies int
}

func filterMeasure() measure {
	streams := []stream{
		{"Default, 0% duplicates", false, 2000, 0}, {"Default, 90% duplicates", false, 700, 9},
		{"Batch handler, 0% duplicates", true, 30_000, 0}, {"Batch handler, 90% duplicates", true, 5000, 9},
	}
	var targets []report.Target
	for _, st := range streams {
		// A filter should cost little where it cannot help, and gain where it can.
		ratio := 0.8
		if st.copies > 0 {
			ratio = 1
		}
		for _, kind := range []string{memoryFilter, redisFilter} {
			name := st.name + ", " + kind
			targets = append(targets, report.Target{Name: name + " against none", Of: messageRate.Of(name), Over: messageRate.Of(st.name + ", " + noFilter), AtLeast: ratio})
		}
	}
	return measure{
		name: "filter", rounds: 5, budget: 45 * time.Second,
		title: "Inbox: the front filter",
		method: "The handlers of the inbox measure, fed from memory with up to 16,384 records outstanding, and timed to the last acknowledgement. " +
			"A round is 2,000 messages at 0% duplicates and 7,000 at 90%, or 30,000 and 50,000 with the batch handler. " +
			"Duplicates are copies of messages applied before the timing starts. Redis shares the machine.",
		targets: targets,
		prepare: func(ctx context.Context, s *scope) (contestants []contestant, err error) {
			db, err := s.newDatabase(ctx, stockTable)
			if err != nil {
				return nil, err
			}
			server, err := stack.StartRedis(ctx)
			if err != nil {
				return nil, err
			}
			client := redis.NewClient(&redis.Options{Addr: server.Addr()})
			s.onExit(func(context.Context) error { return errors.Join(client.Close(), server.Close()) })
			for _, st := range streams {
				for _, kind := range []string{memoryFilter, noFilter, redisFilter} {
					contestants = append(contestants, contestant{name: st.name + ", " + kind, ours: true, run: func(ctx context.Context, s *scope) ([]reading, error) {
						filter, err := emptyFilter(ctx, kind, client)
						if err != nil {
							return nil, err
						}
						return st.run(ctx, s, db, filter)
					}})
				}
			}
			return contestants, db.fillPool(ctx)
		},
	}
}

func emptyFilter(ctx context.Context, kind string, client *redis.Client) (inbox.Filter, error) {
	switch kind {
	case memoryFilter:
		return inbox.NewMemoryFilter(0, 0)
	case redisFilter:
		if err := client.FlushAll(ctx).Err(); err != nil {
			return nil, err
		}
		return redisfilter.New(client, redisfilter.Config{})
	}
	return nil, nil
}

func (st stream) run(ctx context.Context, s *scope, db *database, filter inbox.Filter) ([]reading, error) {
	earlier, timed := st.records(s)
	distinct := len(earlier) + s.size(st.fresh)
	err := db.execAll(ctx, `TRUNCATE stock, pgonce.inbox`,
		fmt.Sprintf(`INSERT INTO stock (sku) SELECT 'sku-' || n FROM generate_series(0, %d) AS n`, keyCount-1), `ANALYZE stock`)
	if err != nil {
		return nil, err
	}
	in, err := inbox.New(db.Pool, inbox.Config{Consumer: consumerName, Filter: filter, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	sh := &shop{db: db, tally: event.NewTally(distinct), began: sync.OnceValue(time.Now)}
	if st.batch {
		inbox.HandleBatch(in, eventType, inbox.JSON[order], sh.sellBatch)
	} else {
		inbox.Handle(in, eventType, inbox.JSON[order], sh.sell)
	}
	deliver, err := s.runFromMemory(ctx, in)
	if err != nil {
		return nil, err
	}
	if err := feed(ctx, deliver, earlier); err != nil {
		return nil, err
	}
	var took time.Duration
	err = s.timed(ctx, func() error {
		defer func(began time.Time) { took = time.Since(began) }(time.Now())
		return feed(ctx, deliver, timed)
	})
	if err != nil {
		return nil, err
	}
	var sold, idSum int
	if err := db.QueryRow(ctx, `SELECT sum(sold), sum(id_sum) FROM stock`).Scan(&sold, &idSum); err != nil {
		return nil, err
	}
	if sold != distinct || idSum != distinct*(distinct-1)/2 {
		return nil, fmt.Errorf("%d messages took effect %d times, and their IDs add up to %d", distinct, sold, idSum)
	}
	return []reading{{messageRate, float64(len(timed)) / took.Seconds()}}, nil
}

func (st stream) records(s *scope) (earlier, timed []inbox.Record) {
	record := func(id int) inbox.Record {
		return inbox.Record{Topic: "orders", Key: keyOf(id), Payload: s.format.Payload(id), Time: time.Now(),
			Headers: map[string]string{wire.ID: newULID(), wire.Source: source, wire.Type: eventType}}
	}
	fresh := s.size(st.fresh)
	for id := 0; st.copies > 0 && id < fresh; id++ {
		earlier = append(earlier, record(fresh+id))
	}
	for id := range fresh {
		timed = append(timed, record(id))
		for n := range st.copies {
			timed = append(timed, earlier[(id*st.copies+n)%fresh])
		}
	}
	return earlier, timed
}

// runFromMemory runs an inbox without a broker, and returns the function that hands it records.
func (s *scope) runFromMemory(ctx context.Context, in *inbox.Inbox) (func(context.Context, []inbox.Record), error) {
	from := make(memorySource, 1)
	s.background(ctx, func(ctx context.Context) error { return in.Run(ctx, from) })
	select {
	case deliver := <-from:
		return deliver, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// memorySource hands out the inbox's way in.
type memorySource chan func(context.Context, []inbox.Record)

func (memorySource) Topics() []string { return []string{"orders"} }

func (m memorySource) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	m <- deliver
	<-ctx.Done()
	return nil
}

// feed returns once every record is answered.
func feed(ctx context.Context, deliver func(context.Context, []inbox.Record), records []inbox.Record) error {
	const outstanding, fetch = 16_384, 1024
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	room := semaphore.NewWeighted(outstanding)
	done := func(error) { room.Release(1) }
	for chunk := range slices.Chunk(records, fetch) {
		if err := room.Acquire(ctx, int64(len(chunk))); err != nil {
			return err
		}
		for i := range chunk {
			chunk[i].Done = done
		}
		deliver(ctx, chunk)
	}
	return room.Acquire(ctx, outstanding)
}
