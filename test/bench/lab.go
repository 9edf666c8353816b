package main

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/test/bench/internal/debezium"
	"github.com/pgonce/pgonce/test/bench/internal/event"
	"github.com/pgonce/pgonce/test/bench/internal/report"
)

const (
	partitions = 12
	// connections is the size of every pool that the benchmark opens.
	connections = 16
	// keyCount is how many keys, and stock rows, the events spread over.
	keyCount = 1000

	source    = "bench"
	eventType = "order.placed"
)

var postgresSettings = map[string]string{
	"fsync":              "on",
	"synchronous_commit": "on",
	"shared_buffers":     "2GB",
	// Checkpoints come only when the benchmark asks, outside the timed parts.
	"checkpoint_timeout": "1h",
	"max_wal_size":       "16GB",
	// Debezium needs this, and so every contestant has it.
	"wal_level": "logical",
	// Commits are timed by the server, which needs no hook in any contestant.
	"track_commit_timestamp": "on",
}

// lab holds the servers that all measures share.
type lab struct {
	options
	setting  report.Setting
	log      *slog.Logger
	format   event.Format
	postgres *stack.Postgres
	admin    *pgxpool.Pool
	brokers  []string
	offsets  *kadm.Client
	dir      string
	relay    string // the binary's path
	worker   *debezium.Worker
	root     *scope
	names    int
}

func (l *lab) start(ctx context.Context, root *scope) (err error) {
	l.root, l.format = root, event.NewFormat(event.Size)
	l.log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	hardware, err := describeHardware()
	if err != nil {
		return fmt.Errorf("the benchmark needs Linux: %w", err)
	}
	progress("Building the relay and starting PostgreSQL and Apache Kafka")
	if l.dir, err = os.MkdirTemp("", "pgonce-bench-"); err != nil {
		return err
	}
	root.onExit(func(context.Context) error { return os.RemoveAll(l.dir) })
	// The relay is built in its own module, so the peers raise none of its dependencies.
	l.relay = filepath.Join(l.dir, "relay")
	if out, err := exec.CommandContext(ctx, "go", "-C", "../..", "build", "-buildvcs=false", "-o", l.relay, "./cmd/relay").CombinedOutput(); err != nil {
		return fmt.Errorf("build the relay; run the benchmark from its own directory, as `make bench` does: %w\n%s", err, out)
	}

	if l.postgres, err = stack.StartPostgres(ctx, stack.PostgresOptions{Settings: postgresSettings}); err != nil {
		return err
	}
	root.onExit(func(context.Context) error { return l.postgres.Close() })
	if l.admin, err = root.connect(ctx, l.postgres.AdminURL("postgres")); err != nil {
		return err
	}

	// With a property set, StartKafka never falls back to a fake.
	cluster, err := stack.StartKafka(ctx, stack.KafkaOptions{
		Properties: map[string]string{"log.message.timestamp.type": "LogAppendTime"},
		JVMFlags:   []string{"-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"},
	})
	if err != nil {
		return err
	}
	root.onExit(func(context.Context) error { return cluster.Close() })
	if err := root.connectKafka(cluster.Brokers()); err != nil {
		return err
	}

	var postgresVersion string
	if err := l.admin.QueryRow(ctx, `SELECT split_part(current_setting('server_version'), ' ', 1)`).Scan(&postgresVersion); err != nil {
		return err
	}
	var settings []string
	for _, name := range slices.Sorted(maps.Keys(postgresSettings)) {
		settings = append(settings, name+"="+postgresSettings[name])
	}
	l.setting = report.Setting{
		Began: time.Now().UTC().Truncate(time.Second), Hardware: hardware, Versions: describeVersions(ctx, postgresVersion), Scale: l.scale,
		Servers: fmt.Sprintf("One broker, %d partitions a topic, acks=all, no compression. PostgreSQL with %s.", partitions, strings.Join(settings, ", ")),
	}
	return nil
}

// size scales a number of events.
func (l *lab) size(full int) int { return max(int(float64(full)*l.scale), 20) }

// window scales a duration.
func (l *lab) window(full time.Duration) time.Duration {
	return max(time.Duration(float64(full)*l.scale), 500*time.Millisecond)
}

// newName returns a name for a database, topic, group or slot.
func (l *lab) newName() string {
	l.root.names++
	return fmt.Sprint("bench_", l.root.names)
}

func (l *lab) kafkaConfig() kafka.Config { return kafka.Config{Brokers: l.brokers, Logger: l.log} }

func keyOf(id int) string { return fmt.Sprint("sku-", id%keyCount) }
