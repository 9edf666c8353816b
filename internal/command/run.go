package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/spf13/cobra"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/relay"
)

type runOptions struct {
	connectionFlags
	adminAddr, name     string
	logLevel, logFormat string
	lease, retention    duration
	discardRetention    duration
	archive             bool
	dashboard           dashboardOptions
}

func (a *app) runCommand() *cobra.Command {
	o := &runOptions{lease: duration{Duration: 6 * time.Second}, retention: duration{Duration: 7 * day, mayBeForever: true}}
	o.discardRetention.mayBeForever = true
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Publish the outbox to " + a.broker.Name + " until stopped",
		Long: `Publish the outbox to ` + a.broker.Name + ` until stopped. Run two or more: one is active and
the others stand by. A server that is not yet up is waited for. SIGTERM hands the
lease over and exits 0 within 10 seconds.

With PGONCE_SCHEMAS or DATABASE_URLS it serves many outboxes, and the relays
spread those among themselves.

The admin address serves /healthz, /readyz, /metrics and, at /, the dashboard.
On any address but loopback the dashboard needs a token.`,
		Example: `  DATABASE_URL=postgres://app@localhost/shop ` + a.broker.Example + ` relay run`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			err := a.run(cmd.Context(), o)
			if cmd.Context().Err() != nil && errors.Is(err, context.Canceled) {
				return nil
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.adminAddr, "admin-addr", "127.0.0.1:9464", "where to serve health, readiness, metrics and the dashboard")
	flags.StringVar(&o.name, "name", "", "this relay's name in status and logs; the host's name if unset")
	flags.Var(&o.lease, "lease", "how long standbys wait for a relay that has gone silent")
	flags.Var(&o.retention, "retention", "how long published events stay, or forever")
	flags.Var(&o.discardRetention, "discard-retention", "how long the records of discarded events stay; for good if unset")
	flags.BoolVar(&o.archive, "archive", false, "move expired events to outbox_archive instead of deleting them")
	flags.StringVar(&o.logLevel, "log-level", "info", "debug, info, warn or error")
	flags.StringVar(&o.logFormat, "log-format", "json", "json or text")
	flagenv.Bind(flags, "admin-addr", "ADMIN_ADDR", "name", "PGONCE_RELAY_NAME", "lease", "PGONCE_LEASE", "retention", "PGONCE_RETENTION",
		"discard-retention", "PGONCE_DISCARD_RETENTION", "archive", "PGONCE_ARCHIVE", "log-level", "LOG_LEVEL", "log-format", "LOG_FORMAT")
	o.dashboard.bind(flags)
	o.bindConsumers(flags)
	a.bindBroker(&o.connectionFlags, flags)
	return cmd
}

// run checks all configuration before it connects or logs, so that a mistake
// is the only line written.
func (a *app) run(ctx context.Context, o *runOptions) (err error) {
	if a.json {
		o.logFormat = "json"
	}
	if o.log, err = service.NewLogger(a.stderr, o.logLevel, o.logFormat); err != nil {
		return mistake("%w", err)
	}
	open := a.openOutbox
	if a.outboxes.many {
		open = a.openOutboxes
	}
	served, err := open(ctx, &o.connectionFlags)
	if err != nil {
		return err
	}
	publisher, err := a.openPublisher(&o.connectionFlags)
	if err != nil {
		return err
	}
	service.LogTelemetryErrors(o.log)
	telemetry, err := service.NewTelemetry(ctx, "pgonce-relay")
	if err != nil {
		return mistake("%w", err)
	}
	defer telemetry.Close()

	publishing, err := served.newRelay(publisher, relay.Config{
		Name: o.name, Lease: o.lease.Duration, Retention: o.retention.Duration, Archive: o.archive,
		DiscardRetention: o.discardRetention.Duration,
		Logger:           o.log, TracerProvider: telemetry.TracerProvider, MeterProvider: telemetry.MeterProvider,
	})
	if err != nil {
		return mistake("%s", strings.Replace(err.Error(), "relay: Config.Lease", "PGONCE_LEASE (--lease)", 1))
	}
	if _, err := served.observe(telemetry.MeterProvider); err != nil {
		return err
	}
	listener, err := service.Listen(ctx, "ADMIN_ADDR", cmp.Or(o.adminAddr, "127.0.0.1:9464"))
	if err != nil {
		return mistake("%w", err)
	}
	defer listener.Close()
	page, err := o.dashboard.handler(served.newPage, listener.Addr(), a.getenv("ADMIN_TOKEN"), o.log)
	if err != nil {
		return err
	}
	var starting pace.Trouble
	mux := service.Probes(telemetry.Metrics, func(context.Context) error { return cmp.Or(starting.Err(), publishing.Ready()) }, publisher.Ping)
	mux.Handle("/", page)

	for _, warning := range telemetry.Warnings {
		o.log.Warn(warning)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return service.Serve(ctx, listener, mux) })
	group.Go(func() error {
		err := service.Await(ctx, o.log, "PostgreSQL", func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
			defer cancel()
			err := served.check(ctx)
			if err != nil {
				starting.Fail(fmt.Errorf("reach PostgreSQL: %w", err))
			}
			return err
		})
		starting.Clear()
		if err != nil {
			return err
		}
		if err := a.awaitBroker(ctx, o.log, publisher); err != nil {
			return err
		}
		o.log.Info("started", "version", buildInfo().Version, "schema", served.schemas, "admin_addr", listener.Addr().String())
		defer o.log.Info("stopped")
		defer runtime.KeepAlive(newBallast(a.getenv))
		return publishing.Run(ctx)
	})
	return group.Wait()
}

// served is the outbox, or the many, that `relay run` is about. Its gauges and its
// dashboard have their own pools, so a slow reading never delays a lease.
type served struct {
	schemas  string
	newRelay func(message.Publisher, relay.Config) (runner, error)
	observe  func(metric.MeterProvider) (stop func() error, err error)
	newPage  func(dashboard.Config) (http.Handler, error)
	// check returns nil once the relay may start.
	check func(context.Context) error
}

// runner is a relay.Relay or a relay.Fleet.
type runner interface {
	Run(context.Context) error
	Ready() error
}

func (a *app) openOutbox(ctx context.Context, connections *connectionFlags) (served, error) {
	pool, name, err := a.openDatabase(ctx)
	if err != nil {
		return served{}, err
	}
	operations, err := a.openAdmin(ctx, connections)
	return served{
		schemas: string(name),
		newRelay: func(publisher message.Publisher, cfg relay.Config) (runner, error) {
			cfg.Schema = string(name)
			return relay.New(pool, publisher, cfg)
		},
		observe: operations.Observe,
		newPage: func(cfg dashboard.Config) (http.Handler, error) { return dashboard.New(operations, cfg) },
		check:   func(ctx context.Context) error { return name.Check(ctx, pool) },
	}, err
}

func (a *app) openOutboxes(ctx context.Context, connections *connectionFlags) (served, error) {
	pools, err := a.openDatabases(ctx, relayPoolSize)
	if err != nil {
		return served{}, err
	}
	operations, err := a.openFleet(ctx, connections)
	return served{
		schemas: a.outboxes.patterns.String(),
		newRelay: func(publisher message.Publisher, cfg relay.Config) (runner, error) {
			return relay.NewFleet(pools, a.outboxes.patterns, publisher, cfg)
		},
		observe: operations.Observe,
		newPage: func(cfg dashboard.Config) (http.Handler, error) { return dashboard.NewFleet(operations, cfg) },
		// No database may wait for another, so the fleet waits for each by itself.
		check: func(context.Context) error { return nil },
	}, err
}
