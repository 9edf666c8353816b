package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// Messages whose keys begin so are slow, or fail for good.
const hotKey, badKey = "hot", "bad"

var (
	othersApplied = report.Metric{Name: "until the other keys are applied", Unit: "ms"}
	asideRate     = report.Metric{Name: "set aside", Unit: "messages/s"}
	shareApplied  = report.Metric{Name: "applied after one retry", Unit: "%"}
	retryTime     = report.Metric{Name: "from the retry to the last commit", Unit: "s"}
)

// ward is a database and a topic for a consumer that has trouble with some keys.
type ward struct {
	db    *database
	topic string
	// mended ends the failures of bad keys.
	mended atomic.Bool
	// began returns the time of its first call, which the first handler makes.
	began func() time.Time
}

func (s *scope) newWard(ctx context.Context, partitions int) (w *ward, err error) {
	w = &ward{began: sync.OnceValue(time.Now)}
	if w.db, err = s.newDatabase(ctx, receivedTable); err != nil {
		return nil, err
	}
	if w.topic, err = s.newTopicOf(ctx, partitions, nil); err != nil {
		return nil, err
	}
	return w, w.db.fillPool(ctx)
}

// produce sends messages numbered from 0, each with the key that keyOf gives it.
func (w *ward) produce(ctx context.Context, s *scope, count int, keyOf func(id int) string) error {
	p, err := s.newProducer()
	if err != nil {
		return err
	}
	for id := range count {
		p.send(ctx, s.newEvent(w.topic, keyOf(id), newULID(), id))
	}
	return p.flush(ctx)
}

func oneKey(key string) func(int) string { return func(int) string { return key } }

func ownBadKey(id int) string { return fmt.Sprint(badKey, "-", id) }

// consume starts an inbox that writes the ID of each message, but for a hot key's, to the table received.
func (w *ward) consume(ctx context.Context, s *scope, config inbox.Config) error {
	// Each failure is logged, and here they are intended.
	config.Logger = slog.New(slog.DiscardHandler)
	return s.startInbox(ctx, w.db, w.topic, config, func(in *inbox.Inbox) {
		inbox.Handle(in, eventType, inbox.JSON[order], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o order) error {
			w.began()
			switch {
			case m.Key == hotKey:
				return sleep(ctx, 50*time.Millisecond)
			case strings.HasPrefix(m.Key, badKey) && !w.mended.Load():
				return inbox.Permanent(errors.New("the key is bad"))
			}
			id, err := strconv.Atoi(o.ID)
			if err == nil {
				_, err = tx.Exec(ctx, insertReceived, id)
			}
			return err
		})
	})
}

// timeUntil starts the consumer, and times it from its first handler's call to the commit that gives table so many rows.
func (w *ward) timeUntil(ctx context.Context, s *scope, table string, rows int) (time.Duration, error) {
	var ended time.Time
	err := s.timed(ctx, func() (err error) {
		if err := w.consume(ctx, s, inbox.Config{}); err != nil {
			return err
		}
		if err := await(ctx, "rows in "+table, rows, w.db.counter(ctx, table)); err != nil {
			return err
		}
		ended, err = w.lastCommit(ctx, table)
		return err
	})
	return ended.Sub(w.began()), err
}

func (w *ward) lastCommit(ctx context.Context, table string) (at time.Time, err error) {
	err = w.db.QueryRow(ctx, `SELECT coalesce(max(pg_xact_commit_timestamp(xmin)), now()) FROM `+table).Scan(&at)
	return at, err
}

func hotKeyMeasure() measure {
	const others = 100
	troubles := tenfold(20_000, "messages of one key")
	behindHotKey := func(hot int) round {
		return func(ctx context.Context, s *scope) ([]reading, error) {
			w, err := s.newWard(ctx, 1)
			if err != nil {
				return nil, err
			}
			if err := errors.Join(w.produce(ctx, s, s.size(hot), oneKey(hotKey)), w.produce(ctx, s, others, keyOf)); err != nil {
				return nil, err
			}
			took, err := w.timeUntil(ctx, s, "received", others)
			return []reading{{othersApplied, milliseconds(took)}}, err
		}
	}
	return measure{
		name: "contained-hot", rounds: 1, budget: 6 * time.Second,
		title: "Contained: a hot key",
		method: "One partition holds the messages of a key whose handler takes 50 ms, and behind them 100 of other keys. " +
			"The clock runs from the first handler's call to the commit of the last of those.",
		targets: limitsOn(troubles, othersApplied, 2000),
		prepare: func(context.Context, *scope) ([]contestant, error) { return contestantsOf(troubles, behindHotKey), nil },
	}
}

func settingAsideMeasure() measure {
	parked, held := tenfold(3000, "parked"), tenfold(7000, "held")
	var targets []report.Target
	for _, pair := range [][]trouble{parked, held} {
		few, many := pair[0].name, pair[1].name
		targets = append(targets, report.Target{Name: many + " against " + few, Of: asideRate.Of(many), Over: asideRate.Of(few), AtLeast: 0.5})
	}
	settingAside := func(keyOf func(int) string) func(int) round {
		return func(count int) round {
			return func(ctx context.Context, s *scope) ([]reading, error) {
				w, err := s.newWard(ctx, 1)
				if err != nil {
					return nil, err
				}
				if err := w.produce(ctx, s, s.size(count), keyOf); err != nil {
					return nil, err
				}
				took, err := w.timeUntil(ctx, s, "pgonce.inbox_aside", s.size(count))
				return []reading{{asideRate, float64(s.size(count)) / took.Seconds()}}, err
			}
		}
	}
	return measure{
		name: "contained-aside", rounds: 5, budget: 30 * time.Second,
		title: "Contained: setting many messages aside",
		method: "Every message fails for good, either on a key of its own, and is parked, or on one key, and is held behind the first. " +
			"If the cost is linear the rate stays level. If each message counted the others, it would fall to a tenth.",
		targets: targets,
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return slices.Concat(contestantsOf(parked, settingAside(ownBadKey)), contestantsOf(held, settingAside(oneKey(badKey)))), nil
		},
	}
}

func besideParkedMeasure() measure {
	const usual = "nothing set aside"
	// Each statement copies a row of the two that the consumer itself has set aside.
	const copyRows = `
		INSERT INTO pgonce.inbox_aside OVERRIDING USER VALUE
		SELECT copy.* FROM pgonce.inbox_aside AS original, generate_series(1, $1::int - 2) AS n,
			jsonb_populate_record(original, jsonb_build_object('biz_id', n, 'message_id', n, %s)) AS copy
		WHERE original.parked_at IS %s ORDER BY n`
	copyParked := fmt.Sprintf(copyRows, `'key', original.key || n`, "NOT NULL")
	copyHeld := fmt.Sprintf(copyRows, `'tally', (to_jsonb(original) ->> 'tally')::bigint + n`, "NULL")

	parked, held := tenfold(100_000, "parked"), tenfold(100_000, "held")
	var targets []report.Target
	for _, t := range slices.Concat(parked, held) {
		targets = append(targets, report.Target{Name: t.name + ": p50 against usual", Of: p50.Of(t.name), Over: p50.Of(usual), Below: 2})
	}
	return measure{
		name: "contained-parked", rounds: 5, budget: 40 * time.Second,
		title: "Contained: good messages beside many parked or held",
		method: "The consumer parks one message and holds one, and those rows are copied. In each round a new consumer then gets good messages " +
			"of that partition at 200 a second, for a second, each timed from its sending to its commit.",
		targets: targets,
		prepare: func(context.Context, *scope) ([]contestant, error) {
			return []contestant{
				besideRows(parked[0], copyParked), besideRows(parked[1], copyParked), besideRows(trouble{name: usual}, ""),
				besideRows(held[1], copyHeld), besideRows(held[0], copyHeld),
			}, nil
		},
	}
}

// besideRows returns a contestant whose inbox is filled by the statement copyRows, if there is one.
func besideRows(t trouble, copyRows string) contestant {
	var w *ward
	prepare := func(ctx context.Context, s *scope) (err error) {
		if w, err = s.newWard(ctx, 1); err != nil || copyRows == "" {
			return err
		}
		err = s.within(ctx, func(ctx context.Context, s *scope) error {
			if err := w.produce(ctx, s, 2, oneKey(badKey)); err != nil {
				return err
			}
			_, err := w.timeUntil(ctx, s, "pgonce.inbox_aside", 2)
			return err
		})
		if err != nil {
			return err
		}
		copied, err := w.db.Exec(ctx, copyRows, s.size(t.size))
		if err == nil && copied.RowsAffected() != int64(s.size(t.size)-2) {
			err = fmt.Errorf("%d rows were copied", copied.RowsAffected())
		}
		return errors.Join(err, s.settle(ctx, w.db))
	}
	return contestant{name: t.name, ours: true, prepare: prepare, run: func(ctx context.Context, s *scope) ([]reading, error) { return w.goodLatency(ctx, s) }}
}

func (w *ward) goodLatency(ctx context.Context, s *scope) ([]reading, error) {
	const leadIn = 30
	sc := schedule{rate: 200}
	sent := make([]time.Time, leadIn+sc.events(s.window(time.Second)))
	client, err := s.kafkaClient(kgo.ProducerLinger(0), kgo.ProducerBatchCompression(kgo.NoCompression()))
	if err != nil {
		return nil, err
	}
	p := &producer{client: client}
	send := func(_ context.Context, id int) error {
		sent[id] = time.Now()
		p.send(ctx, s.newEvent(w.topic, keyOf(id), newULID(), id))
		return ctx.Err()
	}
	applied := func(count int) error {
		return await(ctx, "the consumer to commit", count, w.db.counter(ctx, "received"))
	}
	if err := w.db.execAll(ctx, `TRUNCATE received`); err != nil {
		return nil, err
	}
	// Once the first message is applied, the consumer is past those of earlier rounds, which are duplicates.
	if err := errors.Join(w.consume(ctx, s, inbox.Config{}), send(ctx, 0), applied(1)); err != nil {
		return nil, err
	}
	err = s.timed(ctx, func() error { return errors.Join(sc.send(ctx, 1, len(sent), send), p.flush(ctx), applied(len(sent))) })
	if err != nil {
		return nil, err
	}
	committed, err := w.db.commitTimes(ctx, "received", len(sent))
	if err != nil {
		return nil, err
	}
	var delays []float64
	for id := leadIn; id < len(sent); id++ {
		delays = append(delays, milliseconds(committed[id].Sub(sent[id])))
	}
	return []reading{{p50, report.Quantile(delays, 0.5)}, {p99, report.Quantile(delays, 0.99)}}, nil
}

func retryMeasure() measure {
	troubles := tenfold(6000, "failing keys")
	var targets []report.Target
	for _, t := range troubles {
		targets = append(targets, report.Target{Name: t.name + ": " + shareApplied.Name, Of: shareApplied.Of(t.name), AtLeast: 100, InTen: report.EveryRound})
	}
	return measure{
		name: "contained-retry", rounds: 1, budget: 12 * time.Second,
		title: "Contained: one retry after a mass failure",
		method: "Each key's message fails for good, and `MaxFailingKeys` is a sixth of them. A second after that limit is reached, " +
			"the cause is mended without a restart, and `relay parked retry --all` runs once.",
		targets: targets,
		prepare: func(_ context.Context, s *scope) ([]contestant, error) {
			return contestantsOf(troubles, func(keys int) round { return retryOnce(s.size(keys)) }), nil
		},
	}
}

func retryOnce(keys int) round {
	return func(ctx context.Context, s *scope) ([]reading, error) {
		w, err := s.newWard(ctx, partitions)
		if err != nil {
			return nil, err
		}
		limit := keys / 6
		if err := errors.Join(w.produce(ctx, s, keys, ownBadKey), w.consume(ctx, s, inbox.Config{MaxFailingKeys: limit})); err != nil {
			return nil, err
		}
		err = await(ctx, "the limit to be reached", limit, w.db.counter(ctx, "pgonce.inbox_aside WHERE parked_at IS NOT NULL"))
		if err := errors.Join(err, sleep(ctx, time.Second)); err != nil {
			return nil, err
		}
		w.mended.Store(true)
		retried := time.Now()
		if err := s.operate(ctx, w.db, "parked", "retry", "--all", "--consumer", consumerName); err != nil {
			return nil, err
		}
		// Messages that stay behind are this measure's finding, and no failure of it.
		count := w.db.counter(ctx, "received")
		if err := awaitWithin(ctx, 15*time.Second, "the messages to be applied", keys, count); err != nil && !errors.Is(err, errStuck) {
			return nil, err
		}
		applied, err := count()
		if err == nil && applied >= keys {
			_, err = w.db.commitTimes(ctx, "received", keys)
		}
		if err != nil {
			return nil, err
		}
		ended, err := w.lastCommit(ctx, "received")
		return []reading{{shareApplied, 100 * float64(applied) / float64(keys)}, {retryTime, ended.Sub(retried).Seconds()}}, err
	}
}
