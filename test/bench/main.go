// Command bench measures pgonce beside Watermill's Forwarder, Debezium and
// hand-written code, on one PostgreSQL and one Apache Kafka that it starts itself.
// It needs Linux, Java 17, Maven, 8 GB of memory and 30 GB of disk.
//
// A missed target is reported and is no failure. A lost event is.
//
// To add a measure, write a function that returns one, in a file named
// measure_*.go, and list it in measures.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

func measures() []measure {
	return []measure{
		drainMeasure(), obstaclesMeasure(), backlogMeasure(), latencyMeasure(), idleMeasure(), failoverMeasure(),
		enqueueMeasure(), inboxMeasure(), keysMeasure(), filterMeasure(), shardsMeasure(),
	}
}

type options struct {
	chosen     []measure
	scale      float64
	rounds     int
	outDir     string
	profileDir string
}

func main() {
	opts, err := parseOptions(os.Args[1:], os.Stderr)
	if err == nil {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		err = run(ctx, opts)
		stop()
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func parseOptions(args []string, usage io.Writer) (options, error) {
	var opts options
	known := measureNames()
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	only := flags.String("only", "", "comma-separated `measures` to run, of "+strings.Join(known, ", "))
	flags.Float64Var(&opts.scale, "scale", 1, "multiplies sizes and windows; 0.01 makes a smoke run")
	flags.IntVar(&opts.rounds, "rounds", 3, "timed runs of each contestant")
	flags.StringVar(&opts.outDir, "out", "results", "`directory` for performance.json, .md and .svg; measures not run keep their results there")
	flags.StringVar(&opts.profileDir, "profile", "", "`directory` for CPU profiles of pgonce, each from an extra run that is not counted")
	if err := flags.Parse(args); err != nil {
		return opts, err
	}
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q: choose measures with --only, separated by commas", flags.Arg(0))
	case !(opts.scale >= 0.001 && opts.scale <= 10):
		return opts, errors.New("--scale must be from 0.001 to 10")
	case opts.rounds < 1:
		return opts, errors.New("--rounds must be 1 or more")
	}
	wanted := strings.Fields(strings.ToLower(strings.ReplaceAll(*only, ",", " ")))
	for _, name := range wanted {
		if !slices.Contains(known, name) {
			return opts, fmt.Errorf("--only: there is no measure %q: choose from %s", name, strings.Join(known, ", "))
		}
	}
	opts.chosen = slices.DeleteFunc(measures(), func(m measure) bool { return len(wanted) > 0 && !slices.Contains(wanted, m.name) })
	return opts, nil
}

func measureNames() []string {
	var names []string
	for _, m := range measures() {
		names = append(names, m.name)
	}
	return names
}

// run saves after each measure, and carries on after one that fails.
func run(ctx context.Context, opts options) error {
	results, err := report.Open(opts.outDir)
	if err != nil {
		return fmt.Errorf("--out: %w", err)
	}
	if opts.profileDir != "" {
		if err := os.MkdirAll(opts.profileDir, 0o755); err != nil {
			return fmt.Errorf("--profile: %w", err)
		}
	}
	l := &lab{options: opts}
	return l.within(ctx, func(ctx context.Context, s *scope) error {
		if err := l.start(ctx, s); err != nil {
			return err
		}
		fmt.Printf("%s\n%s\n%s\n\n", l.setting.Hardware, l.setting.Versions, l.setting.Servers)
		var failed []string
		for _, m := range opts.chosen {
			result, err := m.run(ctx, l)
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if err != nil {
				progress("%s FAILED: %v", m.name, err)
				failed = append(failed, m.name)
				continue
			}
			fmt.Print("\n", result.Text())
			results.Put(result, measureNames())
			if err := results.Save(opts.outDir); err != nil {
				return err
			}
		}
		if len(failed) > 0 {
			return fmt.Errorf("these measures failed, and any earlier results of theirs stand: %s", strings.Join(failed, ", "))
		}
		fmt.Println("The results are in", opts.outDir)
		return nil
	})
}

func progress(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
