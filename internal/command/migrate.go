package command

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/migrations"
)

func (a *app) migrateCommand() *cobra.Command {
	var printOnly bool
	var after, shards int
	wait := duration{Duration: 10 * time.Second, mayBeZero: true}
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create or upgrade pgonce's tables",
		Long: `Create or upgrade pgonce's tables. Any number of processes may do so at once.

With PGONCE_SCHEMAS or DATABASE_URLS it upgrades every outbox that matches, and puts
one into each matching schema that is empty. To make a new tenant's schema, or to
give an outbox to one that has other tables, name it with --schema.`,
		Example: `  relay migrate
  relay migrate --schema tenant_42
  relay migrate --print --after 1 > upgrade.sql`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if shards != 0 && (shards < 2 || shards > 64) {
				return mistake("--inbox-shards is %d: give 2 to 64, or leave it out", shards)
			}
			if printOnly {
				return a.printMigrations(after, shards)
			}
			if cmd.Flags().Changed("after") {
				return mistake("--after only chooses what to print: add --print, or leave it out")
			}
			if a.outboxes.many {
				return a.migrateFleet(cmd.Context(), wait.Duration, shards)
			}
			return a.migrate(cmd.Context(), wait.Duration, shards)
		},
	}
	cmd.Flags().BoolVar(&printOnly, "print", false, "print the SQL for another migration tool, and touch no database")
	cmd.Flags().IntVar(&after, "after", 0, "with --print: only the migrations after this version")
	cmd.Flags().IntVar(&shards, "inbox-shards", 0, "hash-partition the inbox this many ways; refused once it holds claims")
	cmd.Flags().Var(&wait, "wait", "how long to wait for a PostgreSQL that is not yet up")
	return cmd
}

func (a *app) migrate(ctx context.Context, wait time.Duration, shards int) error {
	pool, name, err := a.openDatabase(ctx)
	if err != nil {
		return err
	}
	awaitDatabase(ctx, pool, wait)
	if err := migrations.Apply(ctx, pool, migrations.Config{Schema: string(name), InboxShards: shards}); err != nil {
		return err
	}
	return a.print(map[string]any{"schema": name, "version": schema.Version}, func(p page) {
		p.linef("Schema %s is up to date (version %d).", name, schema.Version)
	})
}

// awaitDatabase returns no error: if the server is still down, the next step fails with the cause.
func awaitDatabase(ctx context.Context, pool *pgxpool.Pool, wait time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	_ = service.Await(ctx, slog.New(slog.DiscardHandler), "PostgreSQL", pool.Ping)
}

func (a *app) printMigrations(after, shards int) error {
	if a.outboxes.many && a.outboxes.schemas != "" {
		return mistake("--print gives the SQL of one schema: add --schema NAME")
	}
	sql, err := migrations.SQL(migrations.Config{Schema: a.schema, InboxShards: shards}, after)
	if err != nil {
		return mistake("%w", err)
	}
	if a.json {
		return a.print(map[string]any{"version": schema.Version, "sql": sql}, nil)
	}
	if _, err := io.WriteString(a.stdout, sql); err != nil {
		return fmt.Errorf("write the result: %w", err)
	}
	return nil
}
