package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	fleetConnections = report.Metric{Name: "connections", Unit: "open"}
	fleetStatements  = report.Metric{Name: "statements while idle", Unit: "statements/s"}
	fleetMemory      = report.Metric{Name: "peak memory", Unit: "MB"}
)

const fleetRetention = 3 * time.Second

func fleetMeasure() measure {
	every := func(name string, metric report.Metric, below float64) report.Target {
		return report.Target{Name: name, Of: metric.Of(ours), Below: below, InTen: report.EveryRound}
	}
	return measure{
		name: "fleet", rounds: 3, budget: 75 * time.Second,
		title: "Relay: 200 outboxes",
		method: "One relay serves 200 schemas, on a PostgreSQL of their own without fsync. pg_stat_statements counts every statement that it sends, " +
			"BEGIN and COMMIT too, over 6 idle seconds in which its metrics are scraped once. Retention is 3 seconds, so that cleanup runs at its full pace. " +
			"Then five events come singly, each in an outbox that was idle, and are timed from before their commit to Kafka's append. " +
			"Connections and memory are the most since the relay started.",
		targets: []report.Target{
			every("Connections, 12 at most", fleetConnections, 13), every("Statements while idle", fleetStatements, 100),
			every("Slowest first event", slowestFirst, 200), every("Peak memory", fleetMemory, 200),
		},
		prepare: func(ctx context.Context, s *scope) ([]contestant, error) {
			f, err := s.newFleet(ctx, s.size(200))
			return []contestant{{name: ours, ours: true, run: f.round}}, err
		},
	}
}

// fleet is one relay process that serves many schemas.
type fleet struct {
	relayCarrier
	schemas int
	admin   *pgxpool.Pool
}

func (s *scope) newFleet(ctx context.Context, schemas int) (*fleet, error) {
	server, err := stack.StartPostgres(ctx, stack.PostgresOptions{NoFsync: true, Settings: map[string]string{
		"shared_preload_libraries": "pg_stat_statements", "pg_stat_statements.max": "50000", "shared_buffers": "512MB",
	}})
	if err != nil {
		return nil, err
	}
	s.onExit(func(context.Context) error { return server.Close() })
	f := &fleet{schemas: schemas}
	f.db, f.adminAddr = &database{}, stack.FreeAddr()
	if f.admin, err = s.connect(ctx, server.AdminURL("postgres")); err != nil {
		return nil, err
	}
	if _, err := f.admin.Exec(ctx, `CREATE EXTENSION pg_stat_statements`); err != nil {
		return nil, err
	}
	if f.db.Pool, err = s.connect(ctx, server.URL()); err != nil {
		return nil, err
	}
	for i := range schemas {
		if err := f.db.execAll(ctx, fmt.Sprint("CREATE SCHEMA tenant_", i)); err != nil {
			return nil, err
		}
	}
	if f.topic, err = s.newTopic(ctx); err != nil {
		return nil, err
	}

	env := []string{
		"DATABASE_URL=" + server.URL(), "PGONCE_SCHEMAS=tenant_*", "PGONCE_RETENTION=" + fleetRetention.String(),
		"KAFKA_BROKERS=" + strings.Join(s.brokers, ","), "ADMIN_ADDR=" + f.adminAddr,
	}
	migrate := exec.CommandContext(ctx, s.relay, "migrate")
	migrate.Env = env
	if out, err := migrate.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("relay migrate: %w\n%s", err, out)
	}
	process, err := stack.StartProcess(stack.Command{Path: s.relay, Args: []string{"run"}, Env: env})
	if err != nil {
		return nil, err
	}
	s.onExit(process.Stop)
	f.pid = process.PID()
	err = await(ctx, "the relay to publish every outbox", schemas, func() (int, error) {
		return strings.Count(process.Output().String(), `"msg":"publishing"`), nil
	})
	if err != nil {
		return nil, err
	}
	return f, await(ctx, "the gauges of every outbox", schemas, func() (int, error) {
		var page strings.Builder
		_, err := f.fetchInto(ctx, &page, "/metrics")
		return strings.Count(page.String(), "\npgonce_outbox_leased{"), err
	})
}

func (f *fleet) round(ctx context.Context, s *scope) ([]reading, error) {
	// The outboxes that had the last round's events clean up, and a scrape reads them again. Neither is a cost of idling.
	if err := sleep(ctx, fleetRetention); err != nil {
		return nil, err
	}
	if _, err := f.fetch(ctx, "/metrics"); err != nil {
		return nil, err
	}
	var statements, relay float64
	err := s.timed(ctx, func() (err error) {
		statements, relay, err = f.idle(ctx, 6*time.Second)
		return err
	})
	if err != nil {
		return nil, err
	}
	delays, err := f.firstEvents(ctx, s, 5)
	if err != nil {
		return nil, err
	}
	// A pool closes no connection that has been idle for under half an hour.
	var open float64
	if err := f.admin.QueryRow(ctx, `SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgonce-relay'`).Scan(&open); err != nil {
		return nil, err
	}
	memory, err := peakResident(f.pid)
	return []reading{
		{fleetConnections, open}, {fleetStatements, statements}, {relayCPU, relay},
		{usualFirst, report.Quantile(delays, 0.5)}, {slowestFirst, slices.Max(delays)}, {fleetMemory, memory},
	}, err
}

// idle returns the statements a second that the schemas' role sends during a window, and the relay's percentage of a core.
func (f *fleet) idle(ctx context.Context, window time.Duration) (statements, relay float64, err error) {
	if _, err := f.admin.Exec(ctx, `SELECT pg_stat_statements_reset()`); err != nil {
		return 0, 0, err
	}
	began := time.Now()
	before, err := cpuTime(f.pid)
	if err == nil {
		err = sleep(ctx, window)
	}
	if err == nil {
		_, err = f.fetch(ctx, "/metrics")
	}
	if err == nil {
		err = f.admin.QueryRow(ctx, `SELECT sum(calls) FROM pg_stat_statements WHERE userid <> current_user::regrole`).Scan(&statements)
	}
	if err != nil {
		return 0, 0, err
	}
	after, err := cpuTime(f.pid)
	seconds := time.Since(began).Seconds()
	return statements / seconds, 100 * (after - before).Seconds() / seconds, err
}

// firstEvents returns the milliseconds that each of some single events took.
func (f *fleet) firstEvents(ctx context.Context, s *scope, events int) ([]float64, error) {
	written, err := s.newTail(ctx, f.topic)
	if err != nil {
		return nil, err
	}
	committed := make([]time.Time, events)
	for id, tenant := range rand.Perm(f.schemas)[:events] {
		enqueue := fmt.Sprintf(`SELECT clock_timestamp() FROM tenant_%d.enqueue($1, $2, $3, $4)`, tenant)
		if err := f.db.QueryRow(ctx, enqueue, source, f.topic, eventType, s.format.Payload(id)).Scan(&committed[id]); err != nil {
			return nil, err
		}
		// The random part keeps the events out of step with the polls.
		if err := sleep(ctx, 400*time.Millisecond+rand.N(100*time.Millisecond)); err != nil {
			return nil, err
		}
	}
	delays, tally := make([]float64, events), event.NewTally(events)
	err = written.read(ctx, s.format, tally, func(int) bool { return tally.Distinct() == events }, func(id int, r *kgo.Record) {
		delays[id] = r.Timestamp.Sub(committed[id]).Seconds() * 1000
	})
	return delays, err
}
