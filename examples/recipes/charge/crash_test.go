package charge_test

import (
	"context"
	"log"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/examples/recipes/charge"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

func TestMain(m *testing.M) {
	if os.Getenv("BILLING_SCHEMA") != "" {
		log.Fatal(runBilling(context.Background()))
	}
	testenv.Main(m)
}

// runBilling is the service, in a process that can be killed. It reads the topic
// from its start each time, as if no offset had ever been committed.
func runBilling(ctx context.Context) error {
	schema, topic := os.Getenv("BILLING_SCHEMA"), os.Getenv("BILLING_TOPIC")
	config, err := pgxpool.ParseConfig(os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	config.ConnConfig.RuntimeParams["search_path"] = schema
	config.ConnConfig.Tracer = &assassin{at: step(os.Getenv("BILLING_CRASH"))}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return err
	}
	box, err := outbox.New(outbox.Config{Source: "billing", Schema: schema})
	if err != nil {
		return err
	}
	in, err := inbox.New(pool, inbox.Config{Consumer: "billing", Schema: schema, MaxAttempts: 1})
	if err != nil {
		return err
	}
	charge.Billing{Outbox: box, Topic: topic, Provider: charge.Provider{URL: os.Getenv("BILLING_PROVIDER")}}.Register(in)
	source, err := kafka.NewSource(kafka.Config{Brokers: strings.Split(os.Getenv("KAFKA_BROKERS"), ",")},
		kafka.SourceConfig{Topics: []string{topic}, Group: testenv.Name()})
	if err != nil {
		return err
	}
	return in.Run(ctx, source)
}

// step is a moment at which the service is killed: by itself around a commit,
// and by the provider around a charge.
type step string

const (
	never        step = ""
	beforeIntent step = "before the intent commits"
	afterIntent  step = "after the intent commits"
	beforeCharge step = "before the provider charges"
	afterCharge  step = "after the provider charges"
	beforeResult step = "before the result commits"
	afterResult  step = "after the result commits"
)

// assassin watches the service's statements, and kills it at a commit.
type assassin struct {
	at    step
	wrote sync.Map // by connection: the steps before and after its next commit
}

type afterKey struct{}

func (a *assassin) TraceQueryStart(ctx context.Context, conn *pgx.Conn, query pgx.TraceQueryStartData) context.Context {
	switch {
	case strings.HasPrefix(query.SQL, "INSERT INTO payments"):
		a.wrote.Store(conn, [2]step{beforeIntent, afterIntent})
	case strings.HasPrefix(query.SQL, "UPDATE payments"):
		a.wrote.Store(conn, [2]step{beforeResult, afterResult})
	case strings.EqualFold(query.SQL, "commit"):
		if steps, ok := a.wrote.LoadAndDelete(conn); ok {
			a.reach(steps.([2]step)[0])
			return context.WithValue(ctx, afterKey{}, steps.([2]step)[1])
		}
	}
	return ctx
}

func (a *assassin) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryEndData) {
	if s, ok := ctx.Value(afterKey{}).(step); ok {
		a.reach(s)
	}
}

func (a *assassin) reach(s step) {
	if s == a.at {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
