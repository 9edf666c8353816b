package command

import (
	"context"
	"net/http"
	"runtime"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/relay"
)

type runOptions struct {
	server
	name             string
	lease, retention duration
	discardRetention duration
	archive          bool
	excludeTopics    []string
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
		RunE:    a.untilStopped(&o.server, func(ctx context.Context) error { return a.run(ctx, o) }),
	}
	flags := cmd.Flags()
	flags.StringVar(&o.name, "name", "", "this relay's name in status and logs; the host's name if unset")
	flags.Var(&o.lease, "lease", "how long standbys wait for a relay that has gone silent")
	flags.Var(&o.retention, "retention", "how long published events stay, or forever")
	flags.Var(&o.discardRetention, "discard-retention", "how long the records of discarded events stay; for good if unset")
	flags.BoolVar(&o.archive, "archive", false, "move expired events to outbox_archive instead of deleting them")
	flags.StringSliceVar(&o.excludeTopics, "exclude-topics", nil, "topics to leave to the consumers that read the outbox themselves")
	flagenv.Bind(flags, "name", "PGONCE_RELAY_NAME", "lease", "PGONCE_LEASE", "retention", "PGONCE_RETENTION",
		"discard-retention", "PGONCE_DISCARD_RETENTION", "archive", "PGONCE_ARCHIVE", "exclude-topics", "PGONCE_EXCLUDE_TOPICS")
	a.bindServer(&o.server, flags, "127.0.0.1:9464")
	return cmd
}

// run checks all configuration before it connects or logs, so that a mistake
// is the only line written.
func (a *app) run(ctx context.Context, o *runOptions) error {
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
	publishing, err := served.newRelay(publisher, relay.Config{
		Name: o.name, Lease: o.lease.Duration, Retention: o.retention.Duration, Archive: o.archive,
		DiscardRetention: o.discardRetention.Duration, ExcludeTopics: strings.Join(o.excludeTopics, ","),
		Logger: o.log, TracerProvider: o.telemetry.TracerProvider, MeterProvider: o.telemetry.MeterProvider,
	})
	if err != nil {
		return mistake("%s", strings.NewReplacer("relay: Config.Lease", "PGONCE_LEASE (--lease)",
			"relay: Config.ExcludeTopics", "PGONCE_EXCLUDE_TOPICS (--exclude-topics)").Replace(err.Error()))
	}
	return a.serve(ctx, &o.server, served.operated, func(ctx context.Context, adminAddr string) error {
		if err := o.awaitDatabase(ctx, served.check); err != nil {
			return err
		}
		if err := a.awaitBroker(ctx, o.log, publisher); err != nil {
			return err
		}
		o.log.Info("started", "version", buildInfo().Version, "schema", served.schemas, "admin_addr", adminAddr)
		defer o.log.Info("stopped")
		defer runtime.KeepAlive(newBallast(a.getenv))
		return publishing.Run(ctx)
	}, publishing.Ready, publisher.Ping)
}

// served is the outbox, or the many, that `relay run` is about.
type served struct {
	operated
	schemas  string
	newRelay func(message.Publisher, relay.Config) (runner, error)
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
	shown, err := a.openOperated(ctx, connections)
	return served{
		schemas: string(name),
		newRelay: func(publisher message.Publisher, cfg relay.Config) (runner, error) {
			cfg.Schema = string(name)
			return relay.New(pool, publisher, cfg)
		},
		operated: shown,
		check:    func(ctx context.Context) error { return name.Check(ctx, pool) },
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
		operated: operated{
			observe: operations.Observe,
			newPage: func(cfg dashboard.Config) (http.Handler, error) { return dashboard.NewFleet(operations, cfg) },
		},
		// No database may wait for another, so the fleet waits for each by itself.
		check: func(context.Context) error { return nil },
	}, err
}
