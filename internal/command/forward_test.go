package command

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const signingSecret = "whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg=="

// receiver is an endpoint for numbered events. answer returns the status for one call.
type receiver struct {
	url string

	mu       sync.Mutex
	answer   func(n int, reply http.Header) int
	calls    map[int][]call
	accepted map[string][]int // by key
}

type call struct {
	at     time.Time
	header http.Header
}

func newReceiver(t *testing.T, answer func(n int, reply http.Header) int) *receiver {
	r := &receiver{answer: answer, calls: map[int][]call{}, accepted: map[string][]int{}}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		n, _ := strconv.Atoi(string(body))
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls[n] = append(r.calls[n], call{time.Now(), request.Header})
		status, key := r.answer(n, w.Header()), request.Header.Get("Ce-Partitionkey")
		if status == http.StatusOK {
			r.accepted[key] = append(r.accepted[key], n)
		}
		http.Error(w, request.RequestURI, status)
	}))
	t.Cleanup(server.Close)
	r.url = server.URL
	return r
}

// await waits until n events are accepted, and checks that each key's came once and in order.
func (r *receiver) await(t *testing.T, n int) {
	t.Helper()
	testenv.Eventually(t, strconv.Itoa(n)+" deliveries", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		total := 0
		for key, numbers := range r.accepted {
			for i, number := range numbers {
				require.Equal(t, key, strconv.Itoa(number-i*numberedKeys), "key %s got %v", key, numbers)
			}
			total += len(numbers)
		}
		return total == n
	})
}

func (r *receiver) callsOf(n int) []call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls[n])
}

// forward runs `relay forward` as the consumer hooks, and returns its admin address and its log.
func (s *site) forward(args ...string) (process, *stack.Output) {
	addr, log := stack.FreeAddr(), &stack.Output{}
	args = append([]string{"forward", "--consumer", "hooks", "--topic", s.topic, "--admin-addr", addr, "--log-level", "debug"}, args...)
	background(s.t, func(ctx context.Context) error { return s.runUntilStopped(ctx, log, args...) })
	return process{t: s.t, addr: addr}, log
}

func (s *site) runUntilStopped(ctx context.Context, log *stack.Output, args ...string) error {
	if code := Kafka().Execute(ctx, args, func(name string) string { return s.env[name] }, log, log); code != 0 {
		return fmt.Errorf("exit code %d: %s", code, log)
	}
	return nil
}

func TestForwardRetriesWaitsAndParksInOrder(t *testing.T) {
	t.Parallel()
	for _, from := range []string{"the outbox", "an outbox in another database", "Kafka"} {
		t.Run(from, func(t *testing.T) {
			t.Parallel()
			const flaky, throttled, poison = 5, 6, 7
			s, tries := newSite(t), map[int]int{}
			r := newReceiver(t, func(n int, reply http.Header) int {
				switch tries[n]++; {
				case n == flaky && tries[n] <= 2:
					return http.StatusInternalServerError
				case n == throttled && tries[n] == 1:
					reply.Set("Retry-After", "1")
					return http.StatusTooManyRequests
				case n == poison && tries[n] == 1:
					return http.StatusUnprocessableEntity
				}
				return http.StatusOK
			})
			file := filepath.Join(t.TempDir(), "secret")
			require.NoError(t, os.WriteFile(file, []byte(signingSecret+"\n"), 0o600))
			args := []string{"--url", strings.Replace(r.url, "//", "//app:hunter2@", 1) + "/events?token=hunter2", "--secret-file", file, "--retry-delay", "10ms"}
			switch from {
			case "an outbox in another database":
				s.env["CONSUMER_DATABASE_URLS"], s.env["PGONCE_CONSUMER_SCHEMA"] = testenv.Database(t), "pgonce"
				s.expect(0, "migrate", "--database-url", s.env["CONSUMER_DATABASE_URLS"], "--schema", "pgonce")
			case "Kafka":
				background(t, func(ctx context.Context) error {
					return s.runUntilStopped(ctx, &stack.Output{}, "run", s.kafkaFlag(), "--admin-addr", "127.0.0.1:0")
				})
				args = append(args, s.kafkaFlag(), "--group", "hooks="+s.schema)
			}
			s.enqueueNumbered(4 * numberedKeys)
			p, log := s.forward(args...)

			r.await(t, 4*numberedKeys-3) // all but the poison and the two behind it
			var parked string
			testenv.Eventually(t, "the poison to be parked", func() bool {
				parked = s.expect(0, "parked", "list", "--consumer", "hooks", "--json").stdout
				return strings.Contains(parked, "answered 422")
			})
			s.expect(0, "parked", "retry", "--consumer", "hooks", "--all")
			r.await(t, 4*numberedKeys)

			again := r.callsOf(flaky)
			require.Len(t, again, 3)
			require.Equal(t, again[0].header.Get("Idempotency-Key"), again[2].header.Get("Idempotency-Key"))
			require.NotEqual(t, again[0].header.Get("Idempotency-Key"), r.callsOf(0)[0].header.Get("Idempotency-Key"))
			require.NotEmpty(t, again[0].header.Get("Webhook-Signature"))
			waited := r.callsOf(throttled)
			require.GreaterOrEqual(t, waited[1].at.Sub(waited[0].at), time.Second)

			p.await("/readyz", http.StatusOK)
			p.await("/metrics", http.StatusOK, "pgonce_inbox_", `consumer="hooks"`)
			p.await("/", http.StatusOK, "hooks")
			require.Equal(t, from == "Kafka", strings.Contains(log.String(), `"from":"Kafka"`))
			require.NotContains(t, log.String()+parked, "hunter2")
			require.NotContains(t, log.String()+parked, signingSecret[6:20])
		})
	}
}

// Without the breaker, the third failure would park a message.
func TestForwardOutlastsAnOutageAndObeysAPause(t *testing.T) {
	t.Parallel()
	s, failures := newSite(t), 0
	// No call fails before both messages wait. Else the first could use up its attempts alone.
	storing, stored := context.WithCancel(t.Context())
	defer stored()
	r := newReceiver(t, func(int, http.Header) int {
		<-storing.Done()
		if failures++; failures <= 3 {
			return http.StatusBadGateway
		}
		return http.StatusOK
	})
	s.enqueueNumbered(2)
	_, log := s.forward("--url", r.url, "--break-after", "2", "--max-attempts", "2", "--retry-delay", "1s", "--concurrency", "1")
	testenv.Eventually(t, "both to be stored", func() bool { return s.number(`SELECT count(*) FROM {schema}.inbox_aside`) == 2 })
	stored()
	r.await(t, 2)
	require.Contains(t, log.String(), "requests are not signed")

	s.expect(0, "pause", "--consumer", "hooks", "--type", "order.placed")
	testenv.Eventually(t, "the pause to begin", func() bool { return strings.Contains(log.String(), "paused by an operator") })
	s.enqueueNumbered(1)
	testenv.Eventually(t, "the event to be held", func() bool { return s.status().Consumers[0].Held == 1 })
	require.Empty(t, r.callsOf(2))
	s.expect(0, "resume", "--consumer", "hooks")
	r.await(t, 3)
}

func TestForwardNamesAMistakeAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	const good = "--consumer hooks --topic orders --url http://127.0.0.1:1/?token=hunter2 "
	for _, c := range []struct{ args, secret, want string }{
		{"", "", "--consumer"},
		{"--consumer hooks", "", "--topic"},
		{"--consumer hooks --topic orders", "", "--url"},
		{"--consumer hooks --topic orders http://127.0.0.1:1/?token=hunter2", "", "give the URL with --url"},
		{good + "--url 127.0.0.1/?token=hunter2", "", "--url is not of the form"},
		{good, "hunter2", "secret 1 of WEBHOOK_SECRET"},
		{good + "--secret-file hunter2", "", "WEBHOOK_SECRET_FILE"},
		{good + "--secret-file file", signingSecret, "keep one"},
		{good + "--concurrency 0", "", "--concurrency"},
		{good + "--per-second NaN", "", "--per-second"},
		{good + "--timeout 0", "", "--timeout"},
		{good + "--timeout 400d", "", "--timeout"},
		{good + "--inbox-retention 1ms", "", "--inbox-retention"},
		{good + "--retention 1ms", "", "--retention"},
		{good + "--consumer-database-url a --consumer-database-url b", "", "one database"},
		{good, "", "relay migrate"},
	} {
		env := map[string]string{"DATABASE_URL": testenv.DatabaseURL(t), "PGONCE_SCHEMA": "never_migrated", "ADMIN_ADDR": "127.0.0.1:0", "WEBHOOK_SECRET": c.secret}
		r := command(t, env, strings.Fields("forward "+c.args)...)
		require.Equal(t, exitMistake, r.code, "%s: %s", c.args, r.stderr)
		require.Contains(t, r.stderr, c.want, c.args)
		require.Equal(t, 1, strings.Count(r.stderr, "\n"), r.stderr)
		require.NotContains(t, r.stderr, "hunter2", c.args)
	}
}
