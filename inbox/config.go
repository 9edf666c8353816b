package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgonce/pgonce/internal/identity"
)

// Config tunes an Inbox. Only Consumer is required.
type Config struct {
	// Consumer names who applies the messages, and is part of every identity:
	// under a new name, everything is new again. Instances with one name must
	// have the same handlers, since any of them retries what another set aside.
	Consumer string
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string

	// Concurrency is how many transactions run at once. The default is three
	// quarters of the pool, and at most 32. Whatever is set, one connection of
	// a larger pool is left to others.
	Concurrency int
	// SharedTransaction lets up to this many waiting messages of Handle and
	// HandleSQL share one transaction. By default each has its own.
	SharedTransaction int
	// BatchSize is the most messages that a HandleBatch handler gets at once.
	// The default is 1,000.
	BatchSize int

	// Timeout bounds the handlers of one transaction. The default is 30 seconds.
	Timeout time.Duration
	// MaxAttempts is how often a message may fail before it is parked. The
	// default is 10, which takes about 15 minutes.
	MaxAttempts int
	// RetryDelay is the wait after the first failure. Each later one is three
	// times longer, up to 10 minutes. The default is 100 milliseconds.
	RetryDelay time.Duration
	// MaxFailingKeys caps the keys whose message is parked, or is being retried
	// from PostgreSQL. Past it, a failing message stays unacknowledged. The
	// default is 250,000. Each instance may pass it by about a tenth.
	MaxFailingKeys int
	// MaxHeldPerKey caps the messages that wait in PostgreSQL behind one that
	// fails, or because their key is busy. Past it, the key's next message stays
	// unacknowledged. The default is 250,000. Neither cap counts what a pause holds.
	MaxHeldPerKey int
	// ParkMismatches parks a message whose identity was claimed before with
	// another payload, each payload once, and only a forced retry applies it.
	// By default it is skipped. Either way, relay status reports it.
	ParkMismatches bool

	// Retention is how long a claim stays, from the later of its event's time and
	// its commit. The default is 90 days; a negative value keeps claims for good.
	// A message older than the claims that are gone is parked.
	Retention time.Duration
	// Archive moves expired claims to the table inbox_archive instead of deleting them.
	Archive bool
	// DiscardRetention, if positive, is how long a discarded message's error text stays.
	// The rest of its record goes then too, or with its claim if that is later.
	DiscardRetention time.Duration
	// Filter, if set, turns known duplicates away before they reach a transaction.
	// Make one with NewMemoryFilter or the package redisfilter.
	Filter Filter

	// Identify gives records from other producers their identity. An empty
	// Source or Type defaults to the topic. With an empty BizID the record is
	// read as usual; with an error it is parked. An empty Tenant defaults to the
	// one that the producer sent. IdentifyBy makes the common ones.
	// Identify must be quick, safe for concurrent use, and give a record the
	// same answer every time.
	Identify func(Record) (Identity, error)

	// OnParked, if set, is told of each message that this instance has parked, after
	// that has committed. m.Attempt is how often it failed. Calls come one at a time,
	// apart from the handlers, and each has Timeout. A panic is logged. It is a notice,
	// not a record: a crash may skip it, and so may a backlog of 10,000 calls or 64 MB.
	OnParked func(ctx context.Context, m Message, reason string)

	// Logger defaults to slog.Default.
	Logger *slog.Logger
	// TracerProvider defaults to OpenTelemetry's global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

const (
	maxPerTransaction = 10_000
	maxTimeout        = 24 * time.Hour
)

func (c Config) check() error {
	if c.Consumer == "" {
		return errors.New("Config.Consumer is empty: give the stable name of this consumer, such as \"stock\"")
	}
	if identity.Stored(c.Consumer) != c.Consumer {
		return fmt.Errorf("Config.Consumer %.80q is invalid: use up to %d bytes of plain text", c.Consumer, identity.MaxBytes)
	}
	for _, field := range []struct {
		name     string
		negative bool
	}{
		{"Concurrency", c.Concurrency < 0},
		{"SharedTransaction", c.SharedTransaction < 0},
		{"BatchSize", c.BatchSize < 0},
		{"Timeout", c.Timeout < 0},
		{"MaxAttempts", c.MaxAttempts < 0},
		{"RetryDelay", c.RetryDelay < 0},
		{"MaxFailingKeys", c.MaxFailingKeys < 0},
		{"MaxHeldPerKey", c.MaxHeldPerKey < 0},
	} {
		if field.negative {
			return fmt.Errorf("%s is negative: leave it zero for the default", "Config."+field.name)
		}
	}
	switch {
	case c.SharedTransaction > maxPerTransaction:
		return fmt.Errorf("Config.SharedTransaction is %d: use at most %d", c.SharedTransaction, maxPerTransaction)
	case c.BatchSize > maxPerTransaction:
		return fmt.Errorf("Config.BatchSize is %d: use at most %d", c.BatchSize, maxPerTransaction)
	case c.Timeout > maxTimeout || 0 < c.Timeout && c.Timeout < time.Millisecond:
		return fmt.Errorf("Config.Timeout is %s: use 1ms to %s, such as 30*time.Second", c.Timeout, maxTimeout)
	case 0 < c.Retention && c.Retention < minRetention:
		return fmt.Errorf("Config.Retention is %s: use at least %s, such as 90*24*time.Hour, or a negative value for good", c.Retention, minRetention)
	}
	return nil
}

func (c Config) withDefaults(poolSize int) Config {
	c.Consumer = strings.TrimSpace(c.Consumer)
	c.Concurrency = min(cmp.Or(c.Concurrency, min(poolSize*3/4, 32)), poolSize-1)
	if c.Concurrency == 0 {
		c.Concurrency = 1
	}
	c.SharedTransaction = cmp.Or(c.SharedTransaction, 1)
	c.BatchSize = cmp.Or(c.BatchSize, 1000)
	c.Timeout = cmp.Or(c.Timeout, 30*time.Second)
	c.MaxAttempts = cmp.Or(c.MaxAttempts, 10)
	c.RetryDelay = cmp.Or(c.RetryDelay, 100*time.Millisecond)
	c.MaxFailingKeys = cmp.Or(c.MaxFailingKeys, 250_000)
	c.MaxHeldPerKey = cmp.Or(c.MaxHeldPerKey, 250_000)
	c.Retention = cmp.Or(c.Retention, defaultRetention)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.TracerProvider == nil {
		c.TracerProvider = otel.GetTracerProvider()
	}
	if c.MeterProvider == nil {
		c.MeterProvider = otel.GetMeterProvider()
	}
	return c
}
