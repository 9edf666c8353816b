package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	statusTime    = report.Metric{Name: "relay status", Unit: "ms"}
	dashboardTime = report.Metric{Name: "the dashboard", Unit: "ms"}
	firstOut      = report.Metric{Name: "from the relay's start to its first event", Unit: "ms"}
	longestPause  = report.Metric{Name: "longest wait for the next good event", Unit: "s"}
	lastGood      = report.Metric{Name: "until the last good event", Unit: "s"}
	metricsSize   = report.Metric{Name: "size of /metrics", Unit: "kB"}
)

func hugeBacklogMeasure() measure {
	troubles := tenfold(5_000_000, "events pending")
	return measure{
		name: "contained-backlog", rounds: 1, budget: 45 * time.Second,
		title: "Contained: a huge backlog",
		method: "Events of 40 bytes wait, not vacuumed, in a database with `statement_timeout = 1s`. `relay status` runs first, timed as a whole process. " +
			"Then a relay starts, its dashboard is opened at its first event, and it must publish a tenth of the backlog.",
		targets: slices.Concat(limitsOn(troubles, statusTime, 1000), limitsOn(troubles, dashboardTime, 1000)),
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			return contestantsOf(troubles, func(events int) round { return hugeBacklog(s.size(events)) }), nil
		},
	}
}

func hugeBacklog(events int) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		at, err := s.newSite(ctx, `ALTER TABLE pgonce.outbox SET (autovacuum_enabled = off)`)
		if err != nil {
			return nil, err
		}
		at.format = event.NewFormat(40)
		c := &relayCarrier{site: at, ownProcess: true}
		if err := c.seedQuickly(ctx, events); err != nil {
			return nil, err
		}
		if err := at.db.execAll(ctx, `ANALYZE pgonce.outbox`, `ALTER DATABASE `+at.db.name+` SET statement_timeout = '1s'`); err != nil {
			return nil, err
		}
		written, err := s.newTail(ctx, at.topic)
		if err != nil {
			return nil, err
		}
		published := func(count int) error {
			return await(ctx, "the events to reach Kafka", count, func() (int, error) { return written.length(ctx) })
		}
		var readings []reading
		timeOf := func(metric report.Metric, step func() error) error {
			began := time.Now()
			err := step()
			readings = append(readings, reading{metric, milliseconds(time.Since(began))})
			return err
		}
		err = s.timed(ctx, func() error {
			return errors.Join(
				timeOf(statusTime, func() error { return s.operate(ctx, at.db, "status") }),
				timeOf(firstOut, func() error {
					if _, err := c.start(ctx, s, throughput); err != nil {
						return err
					}
					return published(1)
				}),
				timeOf(dashboardTime, func() error {
					_, err := c.fetch(ctx, "/")
					return err
				}))
		})
		if err != nil {
			return nil, err
		}
		return readings, published(events / 10)
	}
}

// seedQuickly fills the outbox on two connections, so the events' numbers are in no order.
func (c *relayCarrier) seedQuickly(ctx context.Context, events int) error {
	const chunk = 50_000
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(2)
	for first := 0; first < events; first += chunk {
		group.Go(func() error {
			_, err := c.db.Exec(ctx, c.seedStatement(c, keyCount), first, min(first+chunk, events)-1)
			return err
		})
	}
	return group.Wait()
}

func oversizedMeasure() measure {
	troubles := tenfold(100_000, "oversized events")
	return measure{
		name: "contained-oversized", rounds: 1, budget: 25 * time.Second,
		title: "Contained: oversized events among good ones",
		method: "A topic takes 4,000 bytes, and events of 5,000 wait in the outbox, each with a key of its own. A good event follows every hundredth. " +
			"The clock starts with the relay, and the good events are timed by the broker.",
		targets: limitsOn(troubles, longestPause, 5),
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			return contestantsOf(troubles, func(oversized int) round { return amongOversized(max(s.size(oversized)/100, 1)) }), nil
		},
	}
}

func amongOversized(good int) round {
	return func(ctx context.Context, s *scope) (_ []reading, err error) {
		at := site{format: s.format}
		if at.db, err = s.newDatabase(ctx); err != nil {
			return nil, err
		}
		if at.topic, err = s.newTopicOf(ctx, partitions, map[string]string{"max.message.bytes": "4000"}); err != nil {
			return nil, err
		}
		c := &relayCarrier{site: at}
		err = at.db.execAll(ctx, fmt.Sprintf(`
			WITH event AS (
				SELECT n, '%s' AS topic, 'sku-' || n AS key, CASE WHEN n %% 101 = 100 THEN %s ELSE convert_to(repeat('x', 5000), 'UTF8') END AS payload
				FROM generate_series(0, %d) AS n
			) %s`, at.topic, at.format.SQL("n / 101"), 101*good-1, c.seedSQL()))
		if err := errors.Join(err, s.settle(ctx, at.db)); err != nil {
			return nil, err
		}
		written, err := s.newTail(ctx, at.topic)
		if err != nil {
			return nil, err
		}
		var times []time.Time
		tally := event.NewTally(good)
		err = s.timed(ctx, func() error {
			times = append(times, time.Now())
			if _, err := c.start(ctx, s, throughput); err != nil {
				return err
			}
			complete := func(int) bool { return tally.Distinct() == good }
			return written.read(ctx, at.format, tally, complete, func(_ int, r *kgo.Record) { times = append(times, r.Timestamp) })
		})
		if err != nil {
			return nil, err
		}
		slices.SortFunc(times, time.Time.Compare)
		var longest time.Duration
		for i := range good {
			longest = max(longest, times[i+1].Sub(times[i]))
		}
		return []reading{{longestPause, longest.Seconds()}, {lastGood, times[good].Sub(times[0]).Seconds()}}, nil
	}
}

// eventsPerTopic is the backlog of each of many topics.
const eventsPerTopic = 20

func topicsMeasure() measure {
	present, missing := tenfold(1000, "topics"), tenfold(1000, "missing topics")
	return measure{
		name: "contained-topics", rounds: 1, budget: 25 * time.Second,
		title: "Contained: many topics",
		method: "On kfake, with 20 events for each topic of three partitions. Where the topics are missing, the relay has 4 seconds after setting all their events aside, " +
			"and its CPU and PostgreSQL's are then read for 4 more.",
		targets: slices.Concat(limitsOn(slices.Concat(present, missing), peakMemory, 150), limitsOn(missing, idleCPU, 5)),
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			return slices.Concat(
				contestantsOf(present, func(topics int) round { return manyTopics(s.size(topics)) }),
				contestantsOf(missing, func(topics int) round { return missingTopics(s.size(topics)) })), nil
		},
	}
}

func manyTopics(topics int) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		cluster, err := s.useFakeCluster(ctx)
		if err != nil {
			return nil, err
		}
		for n := range topics {
			if err := cluster.CreateTopic(fmt.Sprint("topic-", n), 3, nil); err != nil {
				return nil, err
			}
		}
		c, err := s.startOnTopics(ctx, topics)
		if err != nil {
			return nil, err
		}
		err = await(ctx, "the events to reach Kafka", topics*eventsPerTopic, func() (records int, _ error) {
			for n := range topics {
				for _, partition := range cluster.PartitionInfos(fmt.Sprint("topic-", n)) {
					records += int(partition.HighWatermark)
				}
			}
			return records, nil
		})
		if err != nil {
			return nil, err
		}
		return c.footprint(ctx)
	}
}

func missingTopics(topics int) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		if _, err := s.useFakeCluster(ctx); err != nil {
			return nil, err
		}
		c, err := s.startOnTopics(ctx, topics)
		if err != nil {
			return nil, err
		}
		window := s.window(4 * time.Second)
		err = await(ctx, "the events to be set aside", topics*eventsPerTopic, c.db.counter(ctx, "pgonce.outbox_aside"))
		if err := errors.Join(err, sleep(ctx, window)); err != nil {
			return nil, err
		}
		var relay, postgres float64
		err = s.timed(ctx, func() (err error) {
			relay, postgres, err = s.watchCPU(ctx, c.pid, window)
			return err
		})
		if err != nil {
			return nil, err
		}
		readings, err := c.footprint(ctx)
		return append(readings, reading{idleCPU, relay + postgres}), err
	}
}

// startOnTopics starts a relay on a backlog for the topics from topic-0 on.
func (s *scope) startOnTopics(ctx context.Context, topics int) (c *relayCarrier, err error) {
	c = &relayCarrier{ownProcess: true}
	c.db, err = s.newDatabase(ctx, fmt.Sprintf(`
		WITH event AS (SELECT n, 'topic-' || n %% %d AS topic, 'sku-' || n AS key, %s AS payload FROM generate_series(0, %d) AS n) %s`,
		topics, s.format.SQL("n"), topics*eventsPerTopic-1, c.seedSQL()), `VACUUM (ANALYZE) pgonce.outbox`)
	if err == nil {
		_, err = c.start(ctx, s, throughput)
	}
	return c, err
}

// footprint scrapes the relay's metrics, and then reads its peak memory.
func (c *relayCarrier) footprint(ctx context.Context) ([]reading, error) {
	size, err := c.fetch(ctx, "/metrics")
	if err != nil {
		return nil, err
	}
	peak, err := peakResident(c.pid)
	return []reading{{peakMemory, peak}, {metricsSize, float64(size) / 1000}}, err
}
