package command

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"time"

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
		Long:  "Create or upgrade pgonce's tables. Any number of processes may do so at once.",
		Example: `  relay migrate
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
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	// The wait's error is dropped: if the server is still down, Apply fails with the cause.
	_ = service.Await(waiting, slog.New(slog.DiscardHandler), "PostgreSQL", pool.Ping)
	if err := migrations.Apply(ctx, pool, migrations.Config{Schema: string(name), InboxShards: shards}); err != nil {
		return err
	}
	return a.print(map[string]any{"schema": name, "version": schema.Version}, func(p page) {
		p.linef("Schema %s is up to date (version %d).", name, schema.Version)
	})
}

func (a *app) printMigrations(after, shards int) error {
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
