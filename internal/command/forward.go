package command

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/webhook"
)

type forwardOptions struct {
	server
	consumer, url, secretFile string
	topics                    []string

	policy                             inbox.Policy
	timeout, retryDelay, maxRetryDelay duration
	perTenant                          bool
	retention, inboxRetention          duration
	archive                            bool
}

func (a *app) forwardCommand() *cobra.Command {
	o := &forwardOptions{
		timeout: duration{Duration: 30 * time.Second}, retryDelay: duration{Duration: 100 * time.Millisecond}, maxRetryDelay: duration{Duration: 10 * time.Minute},
		retention: duration{Duration: 7 * day, mayBeForever: true}, inboxRetention: duration{Duration: 90 * day, mayBeForever: true},
	}
	cmd := &cobra.Command{
		Use:   "forward",
		Short: "Post each message to a URL until stopped",
		Long: `Post each message to a URL until stopped, as a binary-mode CloudEvent with an
Idempotency-Key, signed with $WEBHOOK_SECRET by the Standard Webhooks specification.
` + a.broker.kafkaOr("It reads Kafka or, if no brokers are given, the outbox.", "It reads the outbox, and not BROKER: only Kafka's relay can forward from its broker.") + `

It is a consumer like any other: a key's messages go one at a time and in order,
and status, parked, pause and the dashboard know it by its name. An answer of 2xx
is success, and one that blames the message, such as 400 or 422, parks it. Others
are retried. Redirects are not followed. Run two or more to outlast a crash.`,
		Example: `  export WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)
  relay forward --consumer to-billing --topic orders --url http://localhost:8083/events`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 { // Cobra's own error would quote it, and a URL may hold a secret.
				return errors.New("forward takes no arguments: give the URL with --url")
			}
			return nil
		},
		RunE: a.untilStopped(&o.server, func(ctx context.Context) error { return a.forward(ctx, o) }),
	}
	flags := cmd.Flags()
	flags.StringVar(&o.consumer, "consumer", "", "the name under which deliveries are recorded; required, and under a new one all is sent again")
	flags.StringSliceVar(&o.topics, "topic", nil, "a topic to read; required, and may be repeated")
	flags.StringVar(&o.url, "url", "", "where to post; required; for an Authorization header, set $WEBHOOK_AUTHORIZATION")
	flags.StringVar(&o.secretFile, "secret-file", "", "a file with the signing secret; or put it in $WEBHOOK_SECRET")
	flags.Var(&o.timeout, "timeout", "how long a call may take")
	flags.IntVar(&o.policy.MaxAttempts, "max-attempts", 10, "how often a message may fail before it is parked")
	flags.Var(&o.retryDelay, "retry-delay", "the wait after a first failure; each later one is three times longer")
	flags.Var(&o.maxRetryDelay, "max-retry-delay", "the longest wait between attempts")
	flags.IntVar(&o.policy.Concurrency, "concurrency", 32, "the most calls at once, over all instances")
	flags.Float64Var(&o.policy.PerSecond, "per-second", 0, "the most calls a second, over all instances; no limit if unset")
	flags.IntVar(&o.policy.BreakAfter, "break-after", 5, "stop calling, and only probe, once this many keys have failed in a row; 0 for never")
	flags.BoolVar(&o.perTenant, "per-tenant", false, "give each tenant limits and a breaker of its own")
	flags.Var(&o.inboxRetention, "inbox-retention", "how long the record of a delivery stays, or forever")
	flags.Var(&o.retention, "retention", "how long events stay in an outbox that has never had a relay, or forever")
	flags.BoolVar(&o.archive, "archive", false, "in such an outbox, move expired events to outbox_archive instead of deleting them")
	flagenv.Bind(flags, "consumer", "WEBHOOK_CONSUMER", "topic", "WEBHOOK_TOPICS", "url", "WEBHOOK_URL", "secret-file", "WEBHOOK_SECRET_FILE",
		"timeout", "WEBHOOK_TIMEOUT", "max-attempts", "WEBHOOK_MAX_ATTEMPTS", "retry-delay", "WEBHOOK_RETRY_DELAY", "max-retry-delay", "WEBHOOK_MAX_RETRY_DELAY",
		"concurrency", "WEBHOOK_CONCURRENCY", "per-second", "WEBHOOK_PER_SECOND", "break-after", "WEBHOOK_BREAK_AFTER", "per-tenant", "WEBHOOK_PER_TENANT",
		"inbox-retention", "WEBHOOK_INBOX_RETENTION", "retention", "PGONCE_RETENTION", "archive", "PGONCE_ARCHIVE")
	a.bindServer(&o.server, flags, "127.0.0.1:9465") // not relay run's, so that both fit on one machine
	return cmd
}

// inFlags rewords the errors of the packages that forward configures.
var inFlags = strings.NewReplacer("webhook: ", "", "inbox: ", "", "Config.Secrets", "WEBHOOK_SECRET (or WEBHOOK_SECRET_FILE)", "Config.Authorization", "WEBHOOK_AUTHORIZATION",
	"the URL", "--url", "Config.Consumer", "--consumer", "Config.Retention", "--inbox-retention")

// forward checks all configuration before it connects or logs, so that a mistake
// is the only line written.
func (a *app) forward(ctx context.Context, o *forwardOptions) error {
	if err := o.check(); err != nil {
		return err
	}
	secrets, err := o.secrets(a.getenv("WEBHOOK_SECRET"))
	if err != nil {
		return err
	}
	endpoint, err := webhook.New(o.consumer, o.url, webhook.Config{Secrets: secrets, Authorization: a.getenv("WEBHOOK_AUTHORIZATION")})
	if err != nil {
		return mistake("%s", inFlags.Replace(err.Error()))
	}
	shown, err := a.openOperated(ctx, &o.connectionFlags)
	if err != nil {
		return err
	}
	pool, name, source, err := a.openForwarding(ctx, o)
	if err != nil {
		return err
	}
	in, err := inbox.New(pool, inbox.Config{
		Consumer: o.consumer, Schema: string(name), Retention: o.inboxRetention.Duration,
		Logger: o.log, TracerProvider: o.telemetry.TracerProvider, MeterProvider: o.telemetry.MeterProvider,
	})
	if err != nil {
		return mistake("%s", inFlags.Replace(err.Error()))
	}
	endpoint.Handle(in, inbox.AnyType)
	in.SetPolicy(inbox.AnyType, o.policy)

	return a.serve(ctx, &o.server, shown, func(ctx context.Context, adminAddr string) error {
		if err := o.awaitDatabase(ctx, func(ctx context.Context) error { return name.Check(ctx, pool) }); err != nil {
			return err
		}
		if len(secrets) == 0 {
			o.log.Warn("requests are not signed: set WEBHOOK_SECRET or WEBHOOK_SECRET_FILE")
		}
		from := "the outbox"
		if _, ok := source.(*kafka.Source); ok {
			from = "Kafka"
		}
		o.log.Info("started", "version", buildInfo().Version, "schema", name, "admin_addr", adminAddr,
			"from", from, "topics", source.Topics(), "endpoint", fmt.Sprint(endpoint))
		defer o.log.Info("stopped")
		return in.Run(ctx, source)
	}, in.Ready)
}

// check also completes the policy.
func (o *forwardOptions) check() error {
	p := &o.policy
	p.Timeout, p.RetryDelay, p.MaxRetryDelay = o.timeout.Duration, o.retryDelay.Duration, o.maxRetryDelay.Duration
	if o.perTenant {
		p.GroupBy = inbox.ByTenant
	}
	var err error
	o.consumer = strings.TrimSpace(o.consumer)
	switch o.topics, err = wire.ParseTopics(o.topics); {
	case o.consumer == "":
		return mistake("name the consumer with --consumer, such as to-billing, and keep that name")
	case err != nil:
		return mistake("--topic: %w", err)
	case len(o.topics) == 0:
		return mistake("say what to forward with --topic")
	case o.url == "":
		return mistake("say where to post with --url or WEBHOOK_URL")
	case len(o.consumerURLs) > 1:
		return mistake("forward keeps its inbox in one database: give --consumer-database-url (CONSUMER_DATABASE_URLS) once, or leave it out")
	case p.MaxAttempts < 1 || p.Concurrency < 1:
		return mistake("--max-attempts and --concurrency must be 1 or more")
	// Run would refuse the rest too, but only once PostgreSQL answers, and by their names in Go.
	case p.BreakAfter != 0 && (p.BreakAfter < 2 || p.BreakAfter > 1000):
		return mistake("--break-after must be 2 to 1000 keys, or 0 for no breaker")
	case p.PerSecond != 0 && !(1e-6 <= p.PerSecond && p.PerSecond <= 1e6):
		return mistake("--per-second must be 0.000001 to 1000000, or 0 for no limit")
	case p.Timeout < time.Millisecond || p.Timeout > day:
		return mistake("--timeout must be 1ms to 1d")
	case p.MaxRetryDelay < p.RetryDelay:
		return mistake("--max-retry-delay is less than --retry-delay: raise it")
	case 0 < o.retention.Duration && o.retention.Duration < time.Second:
		return mistake("--retention must be 1s or more")
	}
	return nil
}

// secrets returns the signing secrets, of which there are two during a change. given is WEBHOOK_SECRET.
func (o *forwardOptions) secrets(given string) (_ []string, err error) {
	if o.secretFile != "" {
		if strings.TrimSpace(given) != "" {
			return nil, mistake("both WEBHOOK_SECRET and WEBHOOK_SECRET_FILE are set: keep one")
		}
		if given, err = service.ReadSecret(o.secretFile); err != nil {
			return nil, mistake("WEBHOOK_SECRET_FILE (--secret-file) must name a file with the secrets on one line: %w", err)
		}
	}
	return items(given), nil
}

// openForwarding returns the inbox's pool and schema, and what it is to read. The inbox
// is where the other commands would look for it, given the same flags.
func (a *app) openForwarding(ctx context.Context, o *forwardOptions) (*pgxpool.Pool, schema.Name, inbox.Source, error) {
	outboxPool, outboxSchema, err := a.openDatabase(ctx)
	if err != nil {
		return nil, "", nil, err
	}
	cfg, err := a.adminConfig(ctx, &o.connectionFlags, schema.Patterns{string(outboxSchema)})
	if err != nil {
		return nil, "", nil, err
	}
	var source inbox.Source
	if cfg.Kafka == nil {
		source = inbox.FromOutboxWith(outboxPool, inbox.OutboxConfig{Schema: string(outboxSchema), Retention: o.retention.Duration, Archive: o.archive}, o.topics...)
	} else if source, err = kafka.NewSource(*cfg.Kafka, kafka.SourceConfig{Topics: o.topics, Group: cfg.Groups[o.consumer]}); err != nil {
		return nil, "", nil, mistake("%w", err)
	}
	if len(cfg.Consumers) > 0 {
		return cfg.Consumers[0].Pool, schema.Name(cfg.Consumers[0].Schema), source, nil
	}
	pool, name, err := a.openDatabase(ctx) // A pool of its own, so that a busy inbox never delays the reader's lease.
	return pool, name, source, err
}
