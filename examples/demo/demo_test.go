package main

import (
	"context"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func startDemo(t *testing.T, args ...string) *stack.Process {
	t.Helper()
	// With empty caches the demo's own builds could take all the time that it is given.
	for _, program := range []string{"cmd/relay", "examples/order-service", "examples/stock-service"} {
		testenv.Build(t, "github.com/pgonce/pgonce/"+program)
	}
	return testenv.Start(t, stack.Command{
		Path: testenv.Build(t, "github.com/pgonce/pgonce/examples/demo"),
		Args: args,
		Env:  []string{"TEST_DATABASE_URL=" + testenv.DatabaseURL(t), "TEST_KAFKA_BROKERS=" + strings.Join(testenv.Brokers(t), ",")},
	})
}

// exitCode allows for a demo that first has to build its programs.
func exitCode(t *testing.T, p *stack.Process) int {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*testenv.Patience)
	defer cancel()
	err := p.Wait(ctx)
	if err == nil {
		return 0
	}
	var exit *exec.ExitError
	require.ErrorAs(t, err, &exit)
	return exit.ExitCode()
}

func TestDemoBalancesStaysUpOnRequestAndLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	demo := startDemo(t, "--orders=300", "--keep")
	require.NoError(t, demo.WaitReady(t.Context(), func(context.Context) error {
		if demo.Output().Count("Press Ctrl-C") == 0 {
			return os.ErrNotExist
		}
		return nil
	}))
	output := demo.Output().String()
	require.Contains(t, output, "The ledger balances")
	require.Regexp(t, `\n  orders +300\n`, output)
	require.Regexp(t, `duplicates absorbed +[1-9]`, output)
	require.NotContains(t, output, "\x1b", "a pipe gets plain lines")

	addrs := slices.Compact(slices.Sorted(slices.Values(regexp.MustCompile(`127\.0\.0\.1:\d+`).FindAllString(output, -1))))
	require.Len(t, addrs, 4)
	var names []string
	for _, addr := range addrs {
		_, metrics := send(t, &program{addr: addr}, "GET /metrics", "")
		names = append(names, regexp.MustCompile(`demo_\w+`).FindAllString(metrics, -1)...)
	}
	require.NotEmpty(t, names, "the metrics name the topics, and so the databases")
	databases := func() (n int) {
		require.NoError(t, testenv.Pool(t).QueryRow(t.Context(), `SELECT count(*) FROM pg_database WHERE datname = ANY($1)`, names).Scan(&n))
		return n
	}
	require.Equal(t, 2, databases())

	require.NoError(t, demo.Signal(os.Interrupt))
	require.Zero(t, exitCode(t, demo))
	require.Zero(t, databases())
	for _, addr := range addrs {
		_, err := net.DialTimeout("tcp", addr, time.Second)
		require.Error(t, err)
	}
	testenv.Eventually(t, "the topics to go", func() bool {
		topics, err := kafka.DescribeTopics(t.Context(), kafka.Config{Brokers: testenv.Brokers(t)}, slices.Compact(slices.Sorted(slices.Values(names)))...)
		require.NoError(t, err)
		return !slices.ContainsFunc(topics, func(topic kafka.TopicInfo) bool { return topic.Err == nil })
	})
}

func TestDemoFailsWhenOrdersTakeEffectTwice(t *testing.T) {
	t.Parallel()
	demo := startDemo(t, "--orders=90", "--forget")
	require.Equal(t, 1, exitCode(t, demo))
	require.Contains(t, demo.Output().String(), "the ledger does not balance")
	require.Regexp(t, `stock of chair: \d+, expected \d+`, demo.Output().String())
}

func TestLedgerNamesEachDifference(t *testing.T) {
	t.Parallel()
	balanced := func() *ledger {
		return &ledger{accepted: 9, orders: 9, applied: 9, replies: 9, repliesApplied: 9, replayed: 6, duplicates: 7,
			products: []product{{sku: "lamp", stocked: 20, sold: 15, actual: 5}}}
	}
	require.NoError(t, balanced().check())
	for difference, spoil := range map[string]func(*ledger){
		"orders stored: 9, expected 10":    func(l *ledger) { l.accepted++ },
		"orders pending: 1, expected 0":    func(l *ledger) { l.pending++ },
		"orders applied: 8, expected 9":    func(l *ledger) { l.applied-- },
		"replies enqueued: 10, expected 9": func(l *ledger) { l.replies++ },
		"replies applied: 8, expected 9":   func(l *ledger) { l.repliesApplied-- },
		"duplicates absorbed: 5":           func(l *ledger) { l.duplicates = 5 },
		"stock of lamp: 4, expected 5":     func(l *ledger) { l.products[0].actual-- },
	} {
		l := balanced()
		spoil(l)
		require.ErrorIs(t, l.check(), errUnbalanced)
		require.ErrorContains(t, l.check(), difference)
	}
}
