package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const riverName = "River"

func directMeasure() measure {
	const defaultName, sharedName, riverLoose = "pgonce, default", "pgonce, shared transactions", "River, at least once"
	return measure{
		name: "direct-rate", rounds: 6, budget: 55 * time.Second,
		title: "No broker: working off a backlog",
		method: "Events and effects are in one database. Each message is decoded from JSON and updates one of 1,000 stock rows, once: River's worker completes its job " +
			"in the same transaction. At least once, it leaves that to River's batches, and may repeat an update after a crash. River has 200 workers, may fetch every millisecond, " +
			"and keeps no order. A round is 5,000 messages, or 20,000 with shared transactions, timed from the first handler's call to the last commit.",
		targets: []report.Target{
			{Name: "Default against River", Of: messageRate.Of(defaultName), Over: messageRate.Of(riverName), AtLeast: 2},
			{Name: "Shared transactions against River", Of: messageRate.Of(sharedName), Over: messageRate.Of(riverName), AtLeast: 2},
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			db, err := s.newDatabase(ctx, stockTable, processedTable)
			if err != nil {
				return nil, err
			}
			at := site{db: db, topic: "orders", format: s.format}
			of := func(name string, ours bool, events int, start func(context.Context, *scope, *shop) error) contestant {
				c := consumption{db: db, events: s.size(events)}
				c.consume = func(ctx context.Context, s *scope, sh *shop) error {
					var seeder carrier = &relayCarrier{}
					if !ours {
						seeder = &riverCarrier{}
					}
					s.onExit(func(ctx context.Context) error {
						return db.execAll(ctx, `TRUNCATE river_job, pgonce.outbox, pgonce.outbox_reader, pgonce.inbox_cursor, pgonce.inbox_gap RESTART IDENTITY CASCADE`)
					})
					if _, err := db.Exec(ctx, at.seedStatement(seeder, keyCount), 0, c.events-1); err != nil {
						return err
					}
					if err := db.execAll(ctx, `ANALYZE river_job, pgonce.outbox`); err != nil {
						return err
					}
					return start(ctx, s, sh)
				}
				return contestant{name: name, ours: ours, warmUps: 1, run: c.run}
			}
			reader := func(config inbox.Config) consumer {
				return func(ctx context.Context, s *scope, sh *shop) error { return s.startReader(ctx, at, config, sh.sell) }
			}
			worker := func(once bool) consumer {
				return func(ctx context.Context, s *scope, sh *shop) error { return s.startRiver(ctx, db, once, sh.sell) }
			}
			return []contestant{
				of(defaultName, true, 5000, reader(inbox.Config{})),
				of(riverName, false, 5000, worker(true)),
				of(sharedName, true, 20_000, reader(inbox.Config{SharedTransaction: 100})),
				of(riverLoose, false, 5000, worker(false)),
			}, migrateRiver(ctx, db)
		},
	}
}

func directLatencyMeasure() measure {
	const quiet = ours + ", at 10/s"
	return measure{
		name: "direct-latency", rounds: 5, budget: 55 * time.Second,
		title: "No broker: latency at 200 events a second",
		method: "Business transactions run on a fixed schedule for 2 seconds, after a lead-in that is not counted. Their commits and the handlers' are in one database, " +
			"and are timed by PostgreSQL. River is woken by NOTIFY, and may fetch every millisecond.",
		targets: []report.Target{
			{Name: "Commit to commit, p50", Of: p50.Of(ours), Below: 5},
			{Name: "Commit to commit at 10/s, p50", Of: p50.Of(quiet), Below: 5},
		},
		prepare: func(context.Context, *scope) ([]contestant, error) {
			steady := schedule{rate: 200, leadIn: time.Second / 2, window: 2 * time.Second}
			rare := schedule{rate: 10, leadIn: time.Second / 5, window: 2 * time.Second}
			reader := inOwnDatabase(func(ctx context.Context, s *scope, at site, h handler) error {
				return s.startReader(ctx, at, inbox.Config{}, h)
			})
			worker := inOwnDatabase(func(ctx context.Context, s *scope, at site, h handler) error {
				return s.startRiver(ctx, at.db, true, h)
			})
			return []contestant{
				{name: ours, ours: true, run: steady.run(newOutboxAlone, reader)},
				{name: riverName, run: steady.run(newRiver, worker)},
				{name: quiet, ours: true, run: rare.run(newOutboxAlone, reader)},
			}, nil
		},
	}
}

type handler = func(context.Context, pgx.Tx, inbox.Message, order) error

// inOwnDatabase observes events as a handler commits them in the producer's database.
func inOwnDatabase(start func(context.Context, *scope, site, handler) error) observer {
	return func(ctx context.Context, s *scope, l *live) error {
		if err := l.db.execAll(ctx, receivedTable); err != nil {
			return err
		}
		return start(ctx, s, l.site, l.receiveIn(l.db))
	}
}

func (s *scope) startReader(ctx context.Context, at site, config inbox.Config, handle handler) error {
	config.Consumer, config.Logger = consumerName, s.log
	in, err := inbox.New(at.db.Pool, config)
	if err != nil {
		return err
	}
	inbox.Handle(in, eventType, inbox.JSON[order], handle)
	s.background(ctx, func(ctx context.Context) error { return in.Run(ctx, inbox.FromOutbox(at.db.Pool, at.topic)) })
	return nil
}

// outboxAlone is pgonce's outbox with no relay.
type outboxAlone struct{ *relayCarrier }

func newOutboxAlone(_ context.Context, _ *scope, at site) (carrier, error) {
	c, err := relayAt(at)
	return outboxAlone{c}, err
}

func (outboxAlone) start(context.Context, *scope, goal) (func(), error) { return func() {}, nil }

// riverCarrier is River's table of jobs. Its workers read that themselves.
type riverCarrier struct {
	site
	client *river.Client[pgx.Tx]
}

type orderJob struct {
	Key   string          `json:"key"`
	Order json.RawMessage `json:"order"`
}

func (orderJob) Kind() string { return eventType }

func migrateRiver(ctx context.Context, db *database) error {
	migrator, err := rivermigrate.New(riverpgxv5.New(db.Pool), &rivermigrate.Config{Logger: slog.New(slog.DiscardHandler)})
	if err == nil {
		_, err = migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
	}
	return err
}

func newRiver(ctx context.Context, s *scope, at site) (carrier, error) {
	// The client that inserts sends no more than one NOTIFY in each cooldown.
	client, err := river.NewClient(riverpgxv5.New(at.db.Pool), &river.Config{Logger: s.log, FetchCooldown: time.Millisecond})
	if err != nil {
		return nil, err
	}
	return &riverCarrier{at, client}, migrateRiver(ctx, at.db)
}

func (*riverCarrier) seedSQL() string {
	return fmt.Sprintf(`
		INSERT INTO river_job (kind, max_attempts, args)
		SELECT '%s', 25, jsonb_build_object('key', key, 'order', convert_from(payload, 'UTF8')::jsonb) FROM event`, eventType)
}

func (c *riverCarrier) enqueue(ctx context.Context, tx pgx.Tx, id int) error {
	_, err := c.client.InsertTx(ctx, tx, orderJob{keyOf(id), c.format.Payload(id)}, nil)
	return err
}

func (*riverCarrier) start(context.Context, *scope, goal) (func(), error) { return func() {}, nil }

// startRiver works jobs until the scope ends. With once, a job completes in its handler's transaction.
func (s *scope) startRiver(ctx context.Context, db *database, once bool, handle handler) error {
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(ctx context.Context, job *river.Job[orderJob]) error {
		var o order
		if err := json.Unmarshal(job.Args.Order, &o); err != nil {
			return err
		}
		return pgx.BeginFunc(ctx, db, func(tx pgx.Tx) error {
			err := handle(ctx, tx, inbox.Message{Key: job.Args.Key}, o)
			if err == nil && once {
				_, err = river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, job)
			}
			return err
		})
	}))
	client, err := river.NewClient(riverpgxv5.New(db.Pool), &river.Config{
		Logger: s.log, Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 200}},
		FetchCooldown: time.Millisecond, FetchPollInterval: 20 * time.Millisecond,
	})
	if err != nil {
		return err
	}
	s.onExit(client.Stop)
	return client.Start(context.WithoutCancel(ctx))
}
