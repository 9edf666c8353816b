// Command bench measures pgonce beside Watermill's Forwarder, Debezium and
// hand-written code, on one PostgreSQL and one Apache Kafka that it starts itself.
// It needs Linux, Java 17, Maven, 8 GB of memory and 30 GB of disk.
//
// A missed target is reported and is no failure. A lost event is, and so is a
// measure that runs out of time. The other measures still run.
//
// To add a measure, write a function that returns one, in a file named
// measure_*.go, and list it in measures.
package main

import (
	"cmp"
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
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

// docsDir is where --publish writes.
const docsDir = "../../docs"

// measures lists those against peers first, while the servers have the least behind them.
// Their budgets add up to less than 31 minutes.
func measures() []measure {
	return slices.Concat([]measure{
		drainMeasure(), latencyMeasure(), inboxMeasure(), storageMeasure(), idleMeasure(), fleetMeasure(), failoverMeasure(),
	}, containedMeasures(), effectMeasures(), []measure{
		enqueueMeasure(), obstaclesMeasure(), backlogMeasure(), filterMeasure(), shardsMeasure(), keysMeasure(), sagaMeasure(),
		directMeasure(), directLatencyMeasure(),
	})
}

type options struct {
	chosen []measure
	// skip holds words in lower case. A contestant whose name has one does not run.
	skip  []string
	scale float64
	// rounds is zero where each measure keeps its own number.
	rounds     int
	outDir     string
	profileDir string
	publish    bool
}

// whole reports whether the run leaves nothing out and changes no size.
func (o options) whole() bool {
	return len(o.chosen) == len(measures()) && len(o.skip) == 0 && o.scale == 1 && o.rounds == 0
}

func (o options) skips(contestant string) bool {
	return slices.ContainsFunc(o.skip, func(word string) bool { return strings.Contains(strings.ToLower(contestant), word) })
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
	only := flags.String("only", "", "comma-separated `measures` to run, of "+strings.Join(known, ", ")+"; contained stands for all that begin so")
	skip := flags.String("skip", "", "comma-separated `words`: leave out the contestants whose names have one, such as debezium")
	flags.Float64Var(&opts.scale, "scale", 1, "multiplies sizes, windows and warm-ups; 0.01 makes a smoke run")
	flags.IntVar(&opts.rounds, "rounds", 0, "timed runs of each contestant, instead of each measure's own number; an interval needs 5")
	flags.StringVar(&opts.outDir, "out", "", "`directory` for performance.json, .md and .svg (default results, or results/partial for part of a run)")
	flags.StringVar(&opts.profileDir, "profile", "", "`directory` for CPU profiles of pgonce, each from an extra run that is not counted")
	flags.BoolVar(&opts.publish, "publish", false, "measure nothing, and copy the whole run that --out holds into the manual")
	if err := flags.Parse(args); err != nil {
		return opts, err
	}
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q: choose measures with --only, separated by commas", flags.Arg(0))
	case !(opts.scale >= 0.001 && opts.scale <= 10):
		return opts, errors.New("--scale must be from 0.001 to 10")
	case opts.rounds < 0 || opts.rounds > 1000:
		return opts, errors.New("--rounds must be from 1 to 1,000")
	case sameDirectory(opts.outDir, docsDir):
		return opts, errors.New("--out: the manual takes only a whole run: make one, and then use --publish")
	}
	wanted := words(*only)
	for _, name := range wanted {
		if !slices.ContainsFunc(measures(), func(m measure) bool { return m.answersTo(name) }) {
			return opts, fmt.Errorf("--only: there is no measure %q: choose from %s", name, strings.Join(known, ", "))
		}
	}
	opts.chosen = slices.DeleteFunc(measures(), func(m measure) bool { return len(wanted) > 0 && !slices.ContainsFunc(wanted, m.answersTo) })
	opts.skip = words(*skip)
	switch {
	case opts.whole():
		opts.outDir = cmp.Or(opts.outDir, "results")
	case opts.publish:
		return opts, errors.New("--publish takes a whole run: leave out --only, --skip, --scale and --rounds")
	default:
		opts.outDir = cmp.Or(opts.outDir, "results/partial")
	}
	return opts, nil
}

func words(list string) []string {
	return strings.Fields(strings.ToLower(strings.ReplaceAll(list, ",", " ")))
}

func sameDirectory(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

func measureNames() []string {
	var names []string
	for _, m := range measures() {
		names = append(names, m.name)
	}
	return names
}

func run(ctx context.Context, opts options) error {
	if opts.publish {
		return report.Publish(opts.outDir, docsDir)
	}
	if err := os.MkdirAll(opts.outDir, 0o755); err != nil {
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
		return l.measureAll(ctx)
	})
}

// measureAll saves after each measure, and carries on after one that fails.
func (l *lab) measureAll(ctx context.Context) error {
	results := report.Report{Setting: l.setting}
	var failed []string
	// Time that one measure leaves over, or overspends, passes to the next.
	due := time.Now()
	for i, m := range l.chosen {
		due = due.Add(m.budget)
		result := m.run(ctx, l, due)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if len(result.Failures) > 0 {
			failed = append(failed, m.name)
		}
		fmt.Print("\n", result.Text())
		results.Results = append(results.Results, result)
		results.Whole = l.whole() && i == len(l.chosen)-1
		if err := results.Save(l.outDir); err != nil {
			return err
		}
	}
	fmt.Println("The results are in", l.outDir)
	if results.Whole {
		fmt.Printf("To put them in the manual: make bench ARGS='--publish --out %s'\n", l.outDir)
	}
	if len(failed) > 0 {
		return fmt.Errorf("these measures failed: %s", strings.Join(failed, ", "))
	}
	return nil
}

func progress(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
