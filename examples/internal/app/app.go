// Package app is the scaffolding of both example services: settings, start-up,
// probes, telemetry and shutdown. Copy it with them, or use your own.
package app

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/kafka"
)

// exitWithin bounds the shutdown, even where a connection has gone silent.
// Work that is cut off rolls back, and its message comes again.
const exitWithin = 9 * time.Second

// App is what a service is given to build itself from. Nothing in it has connected yet.
type App struct {
	Settings
	Log   *slog.Logger
	Pool  *pgxpool.Pool
	Kafka kafka.Config

	migrated, started atomic.Bool
}

// Service is what differs between the services.
type Service struct {
	// Migrations holds the service's own goose files, in a directory named migrations.
	Migrations fs.FS
	// Routes are keyed by http.ServeMux's patterns. They answer once the database
	// is migrated, whether Kafka is up or not.
	Routes map[string]Handler
	// Consume starts once the topics exist, and blocks until its context is done.
	Consume func(context.Context) error
}

// Main runs a service until SIGTERM or Ctrl-C. A service defines any flags of
// its own before it calls Main.
func Main(name, defaultAddr string, build func(*App) (Service, error)) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	context.AfterFunc(ctx, func() {
		time.Sleep(exitWithin)
		slog.Warn("exiting with work unfinished")
		os.Exit(0)
	})
	if err := run(ctx, name, defaultAddr, build); err != nil && ctx.Err() == nil {
		fmt.Fprintf(os.Stderr, "%s: %s\n", name, strings.Join(strings.Fields(err.Error()), " "))
		os.Exit(1)
	}
}

func run(ctx context.Context, name, defaultAddr string, build func(*App) (Service, error)) (err error) {
	a := &App{}
	if err := a.parse(flag.CommandLine, os.Args[1:], name, defaultAddr); err != nil {
		return err
	}
	a.Log = slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: a.logLevel})).With("service", name)
	slog.SetDefault(a.Log)
	if a.Pool, err = OpenPool(ctx, "DATABASE_URL", a.databaseURL, a.passwordFile); err != nil {
		return err
	}
	defer a.Pool.Close()
	if a.Kafka, err = kafkaConfig(a.brokers, name, a.Log); err != nil {
		return err
	}
	metrics, flush, err := startTelemetry(ctx, name)
	if err != nil {
		return err
	}
	defer flush()
	service, err := build(a)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", a.httpAddr)
	if err != nil {
		return fmt.Errorf("%w: set HTTP_ADDR to a free HOST:PORT", err)
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve(ctx, listener, a.routes(service, metrics)) })
	group.Go(func() error {
		if err := a.await(ctx, "PostgreSQL", func() error { return migrate(ctx, a.Pool, service.Migrations) }); err != nil {
			return err
		}
		a.migrated.Store(true)
		if err := a.await(ctx, "Kafka", func() error { return a.createTopics(ctx) }); err != nil {
			return err
		}
		a.started.Store(true)
		a.Log.Info("ready", "addr", listener.Addr().String())
		return service.Consume(ctx)
	})
	return group.Wait()
}

// ready does not ask Kafka again after the start. The outbox takes events
// without it, so its outage is no reason to turn requests away.
func (a *App) ready(ctx context.Context) error {
	switch {
	case !a.migrated.Load():
		return errors.New("waiting for PostgreSQL")
	case !a.started.Load():
		return errors.New("waiting for Kafka")
	case a.Pool.Ping(ctx) != nil:
		return errors.New("PostgreSQL does not answer")
	}
	return nil
}

func serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	server := &http.Server{Handler: handler, ReadTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return fmt.Errorf("serve HTTP: %w", err)
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	if server.Shutdown(drain) != nil {
		return server.Close()
	}
	return nil
}
