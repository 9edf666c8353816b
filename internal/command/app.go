package command

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
)

// app is what the commands share during one execution.
type app struct {
	broker         Broker
	getenv         func(string) string
	stdout, stderr io.Writer
	// parsed is true once the command line is understood.
	parsed bool

	databaseURL, schema string
	passwordFile        string
	json                bool
	outboxes            outboxFlags

	pools      []*pgxpool.Pool
	publishers []Publisher
}

func (a *app) bindCommon(flags *pflag.FlagSet) {
	flags.StringVar(&a.databaseURL, "database-url", "", "the outbox's database")
	flags.StringVar(&a.passwordFile, "database-password-file", "", "a file with that database's password, read for each new connection")
	flags.StringVar(&a.schema, "schema", schema.Default, "the schema of pgonce's tables")
	flags.BoolVar(&a.json, "json", false, "write JSON")
	flagenv.Bind(flags, "database-url", "DATABASE_URL", "database-password-file", "DATABASE_PASSWORD_FILE", "schema", "PGONCE_SCHEMA", "json", "PGONCE_JSON")
	a.outboxes.bind(flags)
}

// openDatabase returns a new pool on the outbox's database.
func (a *app) openDatabase(ctx context.Context) (*pgxpool.Pool, schema.Name, error) {
	if err := a.requireOne(); err != nil {
		return nil, "", err
	}
	name, err := schema.Parse(a.schema)
	if err != nil {
		return nil, "", mistake("--schema or PGONCE_SCHEMA: %w", err)
	}
	pool, err := a.open(ctx, a.databaseURL)
	if err != nil {
		return nil, "", mistake("%w", err)
	}
	return pool, name, nil
}

func (a *app) open(ctx context.Context, url string, adjust ...func(*pgxpool.Config)) (*pgxpool.Pool, error) {
	cfg, err := service.DatabaseConfig(url, "pgonce-relay")
	// A consumer's database may be another team's server, which must not be sent this password.
	if err == nil && a.passwordFile != "" && a.isOutboxURL(url) {
		err = service.UsePasswordFile(cfg, a.passwordFile)
	}
	if err != nil {
		return nil, err
	}
	for _, change := range adjust {
		change(cfg)
	}
	pool, err := pgxpool.NewWithConfig(ctx, cfg)
	if err == nil {
		a.pools = append(a.pools, pool)
	}
	return pool, err
}

func (a *app) close() {
	for _, publisher := range a.publishers {
		_ = publisher.Close()
	}
	service.CloseDatabase(a.pools...)
}

// connectionFlags are the flags that tell a command about consumers and the broker.
type connectionFlags struct {
	consumerURLs   []string
	consumerSchema string
	groups         []string
	broker         BrokerFlags
	log            *slog.Logger
}

func (s *connectionFlags) bindConsumers(flags *pflag.FlagSet) {
	flags.StringArrayVar(&s.consumerURLs, "consumer-database-url", nil, "a consumer's database, if not the outbox's; may be repeated")
	flags.StringVar(&s.consumerSchema, "consumer-schema", "", "the schema in the consumers' databases, if it differs")
	flagenv.Bind(flags, "consumer-database-url", "CONSUMER_DATABASE_URLS", "consumer-schema", "PGONCE_CONSUMER_SCHEMA")
}

func (s *connectionFlags) bindGroups(flags *pflag.FlagSet) {
	flags.StringSliceVar(&s.groups, "group", nil, "`CONSUMER=GROUP` for a consumer whose Kafka group has another name")
	flagenv.Bind(flags, "group", "PGONCE_GROUPS")
}

// openAdmin returns an Admin with pools of its own.
func (a *app) openAdmin(ctx context.Context, s *connectionFlags) (*admin.Admin, error) {
	pool, name, err := a.openDatabase(ctx)
	if err != nil {
		return nil, err
	}
	cfg, err := a.adminConfig(ctx, s, schema.Patterns{string(name)})
	if err != nil {
		return nil, err
	}
	cfg.Schema = string(name)
	return admin.New(pool, cfg)
}

// adminConfig opens the consumers' databases. own has the schemas of the outboxes, whose inboxes need no listing.
func (a *app) adminConfig(ctx context.Context, s *connectionFlags, own schema.Patterns) (admin.Config, error) {
	cfg := admin.Config{Groups: map[string]string{}, Logger: s.log}
	sameSchema := own[0]
	if a.outboxes.schemas != "" { // A tenant's name says nothing about a consumer's schema.
		sameSchema = schema.Default
	}
	consumerSchema, err := schema.Parse(cmp.Or(s.consumerSchema, sameSchema))
	if err != nil {
		return cfg, mistake("--consumer-schema or PGONCE_CONSUMER_SCHEMA: %w", err)
	}
	urls := s.consumerURLs
	if len(urls) == 0 && s.consumerSchema != "" {
		urls = append(slices.Sorted(maps.Values(a.outboxes.urls)), a.databaseURL)
	}
	var seen []string
	for i, url := range urls {
		if url = strings.TrimSpace(url); slices.Contains(seen, url) || url == "" || a.isOutboxURL(url) && own.Match(string(consumerSchema)) {
			continue
		}
		seen = append(seen, url)
		consumerPool, err := a.open(ctx, url)
		if err != nil {
			return cfg, mistake("consumer database %d: %w", i+1, err)
		}
		cfg.Consumers = append(cfg.Consumers, admin.Database{Pool: consumerPool, Schema: string(consumerSchema)})
	}
	for _, pair := range s.groups {
		consumer, group, _ := strings.Cut(pair, "=")
		if consumer, group = strings.TrimSpace(consumer), strings.TrimSpace(group); consumer == "" || group == "" {
			return cfg, mistake("--group or PGONCE_GROUPS has %.80q: give CONSUMER=GROUP", pair)
		}
		cfg.Groups[consumer] = group
	}
	if flags, ok := s.broker.(kafkaFlags); ok && flags.Given() {
		kafkaConfig, err := flags.Config(a.getenv)
		if err != nil {
			return cfg, mistake("%w", err)
		}
		kafkaConfig.Logger = s.log
		cfg.Kafka = &kafkaConfig
	} else if cfg.OtherBroker, err = a.otherBroker(s); err != nil {
		return cfg, err
	}
	return cfg, nil
}
