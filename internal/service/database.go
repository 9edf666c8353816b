// Package service holds the plumbing of the relay binary: the database pool, logs,
// telemetry, probes and an HTTP server's lifecycle. The chaos run and the
// benchmarks borrow from it.
package service

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

// DatabaseConfig parses a PostgreSQL URL or keyword string. Its errors never
// quote the input, which holds a password.
//
// Unless the input chooses otherwise, the pool works behind PgBouncer in
// transaction mode; it gives up a connection attempt after 10 seconds; and it
// shows as application in pg_stat_activity.
//
// Each new connection reads the URL's files again. To change a connection's
// settings, add to BeforeConnect: a change to ConnConfig.Config would be lost.
func DatabaseConfig(url, application string) (*pgxpool.Config, error) {
	parse := func() (*pgxpool.Config, error) {
		cfg, err := parseURL(url)
		if err == nil {
			conn := cfg.ConnConfig
			conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
			conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], application)
		}
		return cfg, err
	}
	cfg, err := parse()
	if err != nil {
		return nil, err
	}
	rereadFiles(cfg, parse)
	if !strings.Contains(url, "default_query_exec_mode") {
		prepareUnlessPooled(cfg)
	}
	return cfg, nil
}

// OpenDatabase returns a pool on DatabaseConfig's settings. It connects lazily.
func OpenDatabase(ctx context.Context, url, application string) (*pgxpool.Pool, error) {
	cfg, err := DatabaseConfig(url, application)
	if err != nil {
		return nil, err
	}
	return pgxpool.NewWithConfig(ctx, cfg)
}

// CloseDatabase closes pools, but waits only half a second for connections that
// are still in use or have gone silent. The process is about to exit.
func CloseDatabase(pools ...*pgxpool.Pool) {
	ctx, cancel := context.WithTimeout(context.Background(), 500*time.Millisecond)
	defer cancel()
	_, _ = detach.Call(ctx, 0, func() (struct{}, error) {
		for _, pool := range pools {
			pool.Close()
		}
		return struct{}{}, nil
	})
}

// Await calls try until it succeeds, for a server that is not yet up. It stops
// early on an error that waiting cannot mend (see schema.Misconfigured), and
// with ctx's error when ctx is done.
func Await(ctx context.Context, log *slog.Logger, server string, try func(context.Context) error) error {
	var trouble pace.Trouble
	waits := pace.Backoff(100*time.Millisecond, 3*time.Second)
	for {
		err := Diagnose(ctx, try(ctx))
		if err == nil || schema.Misconfigured(err) {
			return err
		}
		if ctx.Err() == nil && trouble.Fail(err) {
			log.Warn("waiting for "+server, "error", err)
		}
		if !pace.Sleep(ctx, waits.NextBackOff()) {
			return ctx.Err()
		}
	}
}
