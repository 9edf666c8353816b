// Package testenv gives tests real servers, and names of their own on them.
//
// A test package calls Main from TestMain. Its tests then share one PostgreSQL
// and one Kafka: those in TEST_DATABASE_URL and TEST_KAFKA_BROKERS, or
// throwaways that start on first use. Every helper undoes its work when the
// test ends, and fails the test if it cannot do it. Only `make test` lets a
// helper leave a test out, when a program that it needs is not installed.
package testenv

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Patience is how long a test waits for anything. It is generous because a
// test that passes never waits it out.
const Patience = 60 * time.Second

var (
	servers      stack.Servers
	openPostgres = sync.OnceValue(func() error {
		return servers.OpenPostgres(context.Background(), stack.PostgresOptions{NoFsync: true})
	})
	openKafka = sync.OnceValue(func() error {
		return servers.OpenKafka(context.Background(), stack.KafkaOptions{})
	})
)

// Main runs the tests, stops the servers that they started, fails if a
// goroutine is left that no option excuses, and exits.
func Main(m *testing.M, options ...goleak.Option) {
	code := m.Run()
	err := servers.Close()
	if err == nil && code == 0 {
		err = findLeaks(options)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		code = 1
	}
	os.Exit(code)
}

func findLeaks(options []goleak.Option) (err error) {
	// sarama's metrics start one ticker for the life of the process.
	options = append(options, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
	// Each search waits under a second, too little on a busy machine.
	for range 20 {
		if err = goleak.Find(options...); err == nil {
			break
		}
	}
	return err
}

// Eventually calls cond, on the test's goroutine, until it is true. After
// Patience it fails the test, saying what it waited for.
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for wait := 2 * time.Millisecond; !cond(); wait = min(2*wait, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %s waiting for: %s", Patience, what)
		}
		time.Sleep(wait)
	}
}

// Name returns a new name that is valid, unquoted, for a schema, a database, a
// topic or a consumer group.
func Name() string { return "test_" + strings.ToLower(rand.Text()[:16]) }

// Proxy starts a proxy for the server at addr.
func Proxy(t testing.TB, addr string) *stack.Proxy {
	t.Helper()
	proxy, err := stack.StartProxy(addr)
	require.NoError(t, err)
	closeAtEnd(t, proxy)
	return proxy
}

func closeAtEnd(t testing.TB, server interface{ Close() error }) {
	atEnd(t, func(context.Context) error { return server.Close() })
}

// atEnd gives undo a context of its own, as the test's has ended by then.
func atEnd(t testing.TB, undo func(context.Context) error) {
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		if err := undo(ctx); err != nil {
			t.Errorf("clean up: %v", err)
		}
	})
}
