package main

import (
	"context"
	"os"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// A run starts its producers and consumers as copies of this program. Their
// servers are in variables of their own, as DATABASE_URL may name production.
const (
	databaseVariable = "CHAOS_DATABASE_URL"
	brokersVariable  = "CHAOS_KAFKA_BROKERS"
	outboxVariable   = "CHAOS_OUTBOX_URL"
	tallyVariable    = "CHAOS_TALLY"
)

func produceCommand() *cobra.Command {
	var process int
	var seed uint64
	var gated bool
	command := role("produce", func(ctx context.Context, pool *pgxpool.Pool, tally *workload.Tally) error {
		producer, err := workload.NewProducer(pool, tally)
		if err == nil {
			producer.Gated = gated
			producer.Produce(ctx, process, seed)
		}
		return err
	})
	command.Flags().IntVar(&process, "process", 0, "this producer's number")
	command.Flags().Uint64Var(&seed, "seed", 0, "seed of its transactions")
	command.Flags().BoolVar(&gated, "gated", false, "also send effects and limited messages")
	return command
}

func consumeCommand() *cobra.Command {
	var mode string
	command := role("consume", func(ctx context.Context, pool *pgxpool.Pool, tally *workload.Tally) error {
		source, err := newSource(ctx)
		if err != nil {
			return err
		}
		return workload.Consume(ctx, pool, source, workload.Mode(mode), tally)
	})
	command.Flags().StringVar(&mode, "mode", string(workload.Single), "inbox mode")
	return command
}

// shopCommands are the members of a run of checkouts.
func shopCommands() []*cobra.Command {
	brokers := strings.Split(os.Getenv(brokersVariable), ",")
	var bank string
	fulfil := role("fulfil", func(ctx context.Context, pool *pgxpool.Pool, _ *workload.Tally) error {
		return workload.Fulfil(ctx, pool, brokers, bank)
	})
	fulfil.Flags().StringVar(&bank, "bank", "", "the URL of the run's bank")
	return []*cobra.Command{
		fulfil,
		role("place", func(ctx context.Context, pool *pgxpool.Pool, _ *workload.Tally) error {
			return workload.PlaceOrders(ctx, pool)
		}),
		role("check-out", func(ctx context.Context, pool *pgxpool.Pool, _ *workload.Tally) error {
			return workload.CheckOut(ctx, pool, brokers)
		}),
	}
}

// newSource returns the outbox if the run has named one, and else Kafka. It lasts as long as the process.
func newSource(ctx context.Context) (inbox.Source, error) {
	if url := os.Getenv(outboxVariable); url != "" {
		pool, err := service.OpenDatabase(ctx, url, "chaos reader")
		return inbox.FromOutboxWith(pool, inbox.OutboxConfig{Lease: workload.Lease}, workload.Topic), err
	}
	return kafka.NewSource(kafka.Config{Brokers: strings.Split(os.Getenv(brokersVariable), ",")},
		kafka.SourceConfig{Topics: []string{workload.Topic}, SessionTimeout: workload.SessionTimeout})
}

func role(name string, play func(context.Context, *pgxpool.Pool, *workload.Tally) error) *cobra.Command {
	return &cobra.Command{Use: name, Hidden: true, Args: cobra.NoArgs, RunE: func(command *cobra.Command, _ []string) error {
		tally, err := workload.OpenTally(os.Getenv(tallyVariable))
		if err != nil {
			return err
		}
		defer tally.Close()
		pool, err := service.OpenDatabase(command.Context(), os.Getenv(databaseVariable), "chaos "+name)
		if err != nil {
			return err
		}
		defer service.CloseDatabase(pool)
		return play(command.Context(), pool, tally)
	}}
}
