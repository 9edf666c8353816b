package workload

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
)

// What the workload counts.
const (
	Rollback          = "transaction rolled back"
	SavepointRollback = "savepoint rolled back"
	UnknownCommit     = "producer unsure of its commit"
	Duplicate         = "duplicate"
	Slowed            = "handler slowed"
)

// Tally is a file of counts that many processes append to. Each count is
// written at once, so SIGKILL loses none that was made.
type Tally struct{ file *os.File }

// OpenTally opens the file at path, or creates it.
func OpenTally(path string) (*Tally, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	return &Tally{file}, err
}

// Add counts n more of what.
func (t *Tally) Add(what string, n int64) {
	if _, err := fmt.Fprintf(t.file, "%d %s\n", n, what); err != nil {
		slog.Error("a count is lost", "error", err)
	}
}

// Sums returns the totals of all processes.
func (t *Tally) Sums() (map[string]int64, error) {
	file, err := os.Open(t.file.Name())
	if err != nil {
		return nil, err
	}
	defer file.Close()
	sums := map[string]int64{}
	lines := bufio.NewScanner(file)
	for lines.Scan() {
		number, what, _ := strings.Cut(lines.Text(), " ")
		n, err := strconv.ParseInt(number, 10, 64)
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", file.Name(), err)
		}
		sums[what] += n
	}
	return sums, lines.Err()
}

// Close closes the file.
func (t *Tally) Close() error { return t.file.Close() }

// tallyProvider sends the inbox's own count of duplicates to a tally. An
// exporter would lose what a killed process counted since its last export.
type tallyProvider struct {
	noop.MeterProvider
	tally *Tally
}

type tallyMeter struct {
	noop.Meter
	tally *Tally
}

type duplicateCounter struct {
	noop.Int64Counter
	tally *Tally
}

func (p tallyProvider) Meter(string, ...metric.MeterOption) metric.Meter {
	return tallyMeter{tally: p.tally}
}

func (m tallyMeter) Int64Counter(name string, _ ...metric.Int64CounterOption) (metric.Int64Counter, error) {
	if name == "pgonce.inbox.messages" {
		return duplicateCounter{tally: m.tally}, nil
	}
	return noop.Int64Counter{}, nil
}

func (duplicateCounter) Enabled(context.Context) bool { return true }

func (c duplicateCounter) Add(_ context.Context, n int64, options ...metric.AddOption) {
	attributes := metric.NewAddConfig(options).Attributes()
	if result, _ := attributes.Value("result"); result.AsString() == Duplicate && n > 0 {
		c.tally.Add(Duplicate, n)
	}
}
