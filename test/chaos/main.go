// Command chaos sends messages through real producers, relays, brokers and
// consumers while it breaks all of them, and then checks that each committed
// message took effect once and in order.
//
// A run has a round of several minutes for every 200,000 messages, up to 25. Each
// round injects every kind of fault, several at a time, in an order and for
// lengths that the seed decides. Only the unclean election comes alone, after
// every second round, beginning with the first. The seed does not decide what a
// fault catches in flight, so two runs differ.
package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/test/chaos/workload"
)

// minMessages keeps some traffic flowing through all the faults of a round.
const minMessages = 10_000

type options struct {
	messages int64
	seed     uint64
	mode     string
	patience time.Duration
	// faults is a regular expression for the names of the faults to inject.
	faults string
	// rounds is 0 where the number of messages decides.
	rounds    int
	pgBouncer bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := newCommand().ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func newCommand() *cobra.Command {
	var opts options
	command := &cobra.Command{
		Use:               "chaos",
		Short:             "Check pgonce's promises while its processes, servers and connections fail",
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(command *cobra.Command, _ []string) error {
			if !command.Flags().Changed("seed") {
				opts.seed = uint64(rand.Uint32())
			}
			if opts.mode = strings.ToLower(strings.TrimSpace(opts.mode)); opts.mode == checkoutMode && !command.Flags().Changed("messages") {
				opts.messages = 10_000
			}
			if err := opts.check(); err != nil {
				return err
			}
			return runChaos(command.Context(), opts, command.OutOrStdout())
		},
	}
	flags := command.Flags()
	flags.Int64Var(&opts.messages, "messages", 1_000_000, "how many messages to commit; in mode checkout how many orders, 10000 unless given")
	flags.Uint64Var(&opts.seed, "seed", 0, "seed of the fault schedule (default random)")
	flags.StringVar(&opts.mode, "mode", "mixed", "inbox mode: single, shared, batch, or mixed for a consumer of each; direct, for mixed with no relay and no Kafka; or checkout, for the sagas of examples/checkout")
	flags.DurationVar(&opts.patience, "patience", 2*time.Minute, "how long the run may make no progress before it fails")
	flags.StringVar(&opts.faults, "faults", "", "inject only the faults whose names match this regular expression, such as 'standby|failed over' (default all)")
	flags.IntVar(&opts.rounds, "rounds", 0, "how often to inject each fault (default once for every 200,000 messages, and at least twice from 100,000 on)")
	flags.BoolVar(&opts.pgBouncer, "pgbouncer", true, "connect a producer, a relay and a consumer through PgBouncer")
	command.AddCommand(produceCommand(), consumeCommand())
	command.AddCommand(shopCommands()...)
	return command
}

func (o *options) check() error {
	least := int64(minMessages)
	if o.mode == checkoutMode {
		least = minCheckouts
	}
	switch {
	case o.messages < least:
		return fmt.Errorf("--messages is %d: give at least %d", o.messages, least)
	case o.consumerModes() == nil && o.mode != checkoutMode:
		return fmt.Errorf("--mode %.40q is unknown: give single, shared, batch, mixed, direct or checkout", o.mode)
	case o.patience < 30*time.Second:
		return fmt.Errorf("--patience is %s: give at least 30s, as faults alone stop the flow for a while", o.patience)
	case o.rounds < 0 || o.rounds > maxRounds:
		return fmt.Errorf("--rounds is %d: give 1 to %d", o.rounds, maxRounds)
	}
	if _, err := regexp.Compile(o.faults); err != nil {
		return fmt.Errorf("--faults is not a regular expression: %w", err)
	}
	if len(o.faultNames()) == 0 {
		return fmt.Errorf("--faults %.80q matches none of these:\n  %s", o.faults, strings.Join((&options{mode: o.mode}).faultNames(), "\n  "))
	}
	var allowed int64
	for _, round := range o.plan() {
		if round.allowance <= allowed {
			return fmt.Errorf("the faults of %d rounds commit all of %d messages: give fewer --rounds or more --messages", o.roundCount(), o.messages)
		}
		allowed = round.allowance
	}
	return nil
}

// chosen returns those of faults that the run injects.
func (o *options) chosen(faults []fault) []fault {
	pattern := regexp.MustCompile("(?i)" + o.faults)
	return slices.DeleteFunc(faults, func(f fault) bool { return !pattern.MatchString(f.name) || o.mode == checkoutMode && !suitsCheckout(f) })
}

// faultNames lists the faults that the run schedules.
func (o *options) faultNames() (names []string) {
	for _, f := range o.chosen(append(slices.Concat(o.tracks()...), o.loneFaults()...)) {
		names = append(names, f.name)
	}
	return names
}

// args returns the flags that give the same schedule, as make's ARGS takes them.
func (o *options) args() string {
	args := fmt.Sprintf("--messages %d --mode %s --seed %d", o.messages, o.mode, o.seed)
	if o.faults != "" {
		args += ` --faults "` + strings.NewReplacer("'", `'\''`, "$", "$$").Replace(o.faults) + `"`
	}
	if o.rounds != 0 {
		args += fmt.Sprintf(" --rounds %d", o.rounds)
	}
	if !o.pgBouncer {
		args += " --pgbouncer=false"
	}
	return args
}

// consumerModes has an element for each consumer, and none for an unknown mode.
func (o *options) consumerModes() []workload.Mode {
	switch mode := workload.Mode(o.mode); mode {
	case workload.Single, workload.Shared, workload.Batch:
		return []workload.Mode{mode, mode, mode}
	case "mixed", directMode:
		return []workload.Mode{workload.Single, workload.Shared, workload.Batch}
	}
	return nil
}
