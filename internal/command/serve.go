package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.opentelemetry.io/otel/metric"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/service"
)

// server is what the commands that run until stopped share: a log, telemetry, and
// the admin address with its health, metrics and dashboard.
type server struct {
	connectionFlags
	adminAddr, defaultAddr string
	logLevel, logFormat    string
	dashboard              dashboardOptions

	telemetry *service.Telemetry
	// starting says which server the command still waits for.
	starting pace.Trouble
}

func (a *app) bindServer(s *server, flags *pflag.FlagSet, defaultAddr string) {
	s.defaultAddr = defaultAddr
	flags.StringVar(&s.adminAddr, "admin-addr", defaultAddr, "where to serve health, readiness, metrics and the dashboard")
	flags.StringVar(&s.logLevel, "log-level", "info", "debug, info, warn or error")
	flags.StringVar(&s.logFormat, "log-format", "json", "json or text")
	flagenv.Bind(flags, "admin-addr", "ADMIN_ADDR", "log-level", "LOG_LEVEL", "log-format", "LOG_FORMAT")
	s.dashboard.bind(flags)
	s.bindConsumers(flags)
	a.bindBroker(&s.connectionFlags, flags)
}

// untilStopped makes a command of run, which it calls with the log and telemetry
// in place. To be stopped is no failure.
func (a *app) untilStopped(s *server, run func(context.Context) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) (err error) {
		ctx := cmd.Context()
		if a.json {
			s.logFormat = "json"
		}
		if s.log, err = service.NewLogger(a.stderr, s.logLevel, s.logFormat); err != nil {
			return mistake("%w", err)
		}
		service.LogTelemetryErrors(s.log)
		if s.telemetry, err = service.NewTelemetry(ctx, "pgonce-relay"); err != nil {
			return mistake("%w", err)
		}
		defer s.telemetry.Close()
		if err = run(ctx); ctx.Err() != nil && errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}
}

// operated gives the gauges and the dashboard of one outbox, or of many. They have
// their own pools, so a slow reading never delays a lease.
type operated struct {
	observe func(metric.MeterProvider) (stop func() error, err error)
	newPage func(dashboard.Config) (http.Handler, error)
}

func (a *app) openOperated(ctx context.Context, connections *connectionFlags) (operated, error) {
	operations, err := a.openAdmin(ctx, connections)
	return operated{
		observe: operations.Observe,
		newPage: func(cfg dashboard.Config) (http.Handler, error) { return dashboard.New(operations, cfg) },
	}, err
}

// serve answers on the admin address for as long as work runs. /readyz passes when
// ready and each of checks do.
func (a *app) serve(ctx context.Context, s *server, shown operated, work func(ctx context.Context, adminAddr string) error,
	ready func() error, checks ...func(context.Context) error,
) error {
	if _, err := shown.observe(s.telemetry.MeterProvider); err != nil {
		return err
	}
	listener, err := service.Listen(ctx, "ADMIN_ADDR", cmp.Or(s.adminAddr, s.defaultAddr))
	if err != nil {
		return mistake("%w", err)
	}
	defer listener.Close()
	page, err := s.dashboard.handler(shown.newPage, listener.Addr(), a.getenv("ADMIN_TOKEN"), s.log)
	if err != nil {
		return err
	}
	checks = slices.Insert(checks, 0, func(context.Context) error { return cmp.Or(s.starting.Err(), ready()) })
	mux := service.Probes(s.telemetry.Metrics, checks...)
	mux.Handle("/", page)

	for _, warning := range s.telemetry.Warnings {
		s.log.Warn(warning)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return service.Serve(ctx, listener, mux) })
	group.Go(func() error { return work(ctx, listener.Addr().String()) })
	return group.Wait()
}

// awaitDatabase waits until check passes, and fails if it finds that the schema is not migrated.
func (s *server) awaitDatabase(ctx context.Context, check func(context.Context) error) error {
	defer s.starting.Clear()
	return service.Await(ctx, s.log, "PostgreSQL", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
		defer cancel()
		err := check(ctx)
		if err != nil {
			s.starting.Fail(fmt.Errorf("reach PostgreSQL: %w", err))
		}
		return err
	})
}
