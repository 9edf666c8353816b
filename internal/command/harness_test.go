package command

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
)

func TestMain(m *testing.M) {
	// The developer's own settings may name production servers.
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		for _, prefix := range []string{"KAFKA_", "PGONCE_", "OTEL_", "CONSUMER_", "ADMIN_", "LOG_"} {
			if strings.HasPrefix(name, prefix) {
				_ = os.Unsetenv(name)
			}
		}
	}
	testenv.Main(m)
}

// site is one deployment: a migrated schema and a topic.
type site struct {
	t       *testing.T
	pool    *pgxpool.Pool
	env     map[string]string
	schema  string
	topic   string
	brokers []string
	sent    int
}

func newSite(t *testing.T) *site {
	t.Helper()
	s := &site{t: t, pool: testenv.Pool(t), topic: testenv.Topic(t, 3), brokers: testenv.Brokers(t)}
	s.schema = testenv.Migrated(t, s.pool)
	s.env = map[string]string{"DATABASE_URL": testenv.DatabaseURL(t), "PGONCE_SCHEMA": s.schema}
	return s
}

type result struct {
	code           int
	stdout, stderr string
}

func command(t *testing.T, env map[string]string, args ...string) result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	var stdout, stderr stack.Output
	code := Kafka().Execute(ctx, args, func(name string) string { return env[name] }, &stdout, &stderr)
	return result{code, stdout.String(), stderr.String()}
}

// expect runs a command that must exit with code.
func (s *site) expect(code int, args ...string) result {
	s.t.Helper()
	r := command(s.t, s.env, args...)
	require.Equal(s.t, code, r.code, "relay %v\n%s%s", args, r.stdout, r.stderr)
	return r
}

func decoded[T any](s *site, code int, args ...string) (value T) {
	s.t.Helper()
	require.NoError(s.t, json.Unmarshal([]byte(s.expect(code, append(args, "--json")...).stdout), &value))
	return value
}

func (s *site) kafkaFlag() string { return "--kafka-brokers=" + strings.Join(s.brokers, ",") }

func (s *site) status(args ...string) admin.Status {
	s.t.Helper()
	return decoded[admin.Status](s, 0, append(args, "status")...)
}

func (s *site) exec(sql string) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), strings.ReplaceAll(sql, "{schema}", s.schema))
	require.NoError(s.t, err)
}

// enqueue commits events of the site's topic and returns their IDs.
func (s *site) enqueue(events ...outbox.Event) (ids []string) {
	s.t.Helper()
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: s.schema, MaxEventBytes: 4 << 20})
	require.NoError(s.t, err)
	for i := range events {
		events[i].Topic, events[i].Type = s.topic, "order.placed"
	}
	require.NoError(s.t, pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) (err error) {
		ids, err = box.EnqueueMany(s.t.Context(), tx, events)
		return err
	}))
	return ids
}

const numberedKeys = 5

// enqueueNumbered commits n more events whose payloads count up, over a few keys.
func (s *site) enqueueNumbered(n int) {
	s.t.Helper()
	events := make([]outbox.Event, n)
	for i := range events {
		events[i] = outbox.Event{Key: strconv.Itoa(s.sent % numberedKeys), BizID: fmt.Sprintf("order-%d", s.sent), Payload: []byte(strconv.Itoa(s.sent))}
		s.sent++
	}
	s.enqueue(events...)
}

// requireNumberedInOrder reads the topic until every numbered event has come.
// Duplicates are allowed; a key's first arrivals must be in order.
func (s *site) requireNumberedInOrder() {
	s.t.Helper()
	source, err := kafka.NewSource(kafka.Config{Brokers: s.brokers}, kafka.SourceConfig{Topics: []string{s.topic}, Group: testenv.Name()})
	require.NoError(s.t, err)
	var mu sync.Mutex
	seen, byKey := map[int]bool{}, map[string][]int{}
	stop := background(s.t, func(ctx context.Context) error {
		return source.Consume(ctx, "test", func(_ context.Context, records []inbox.Record) {
			mu.Lock()
			defer mu.Unlock()
			for _, r := range records {
				if n, err := strconv.Atoi(string(r.Payload)); err == nil && !seen[n] {
					seen[n], byKey[r.Key] = true, append(byKey[r.Key], n)
				}
				r.Done(nil)
			}
		})
	})
	testenv.Eventually(s.t, "every event to be on the topic", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(seen) == s.sent
	})
	stop()
	for key, numbers := range byKey {
		require.True(s.t, slices.IsSorted(numbers), "key %s arrived as %v", key, numbers)
	}
}

// background runs fn until stop is called or the test ends.
func background(t *testing.T, fn func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- fn(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(t, <-done)
	})
	t.Cleanup(stop)
	return stop
}

// consumer is an inbox named stock that records the biz IDs it applies.
type consumer struct {
	stop     func()
	mu       sync.Mutex
	refused  map[string]string // biz ID to error text
	applied  []string
	payloads []string
}

func (s *site) consume(pool *pgxpool.Pool, refused map[string]string) *consumer {
	s.t.Helper()
	return s.consumeWith(pool, refused, inbox.Config{})
}

func (s *site) consumeWith(pool *pgxpool.Pool, refused map[string]string, cfg inbox.Config) *consumer {
	s.t.Helper()
	logger, _ := testenv.Logger(s.t)
	cfg.Consumer, cfg.Schema, cfg.Logger = "stock", s.schema, logger
	in, err := inbox.New(pool, cfg)
	require.NoError(s.t, err)
	c := &consumer{refused: refused}
	inbox.Handle(in, "order.placed", inbox.Raw, func(_ context.Context, _ pgx.Tx, m inbox.Message, payload []byte) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if why, ok := c.refused[m.BizID]; ok {
			return inbox.Permanent(errors.New(why))
		}
		c.applied, c.payloads = append(c.applied, m.BizID), append(c.payloads, string(payload))
		return nil
	})
	source, err := kafka.NewSource(kafka.Config{Brokers: s.brokers, Logger: logger}, kafka.SourceConfig{Topics: []string{s.topic}, Group: s.schema})
	require.NoError(s.t, err)
	s.env["PGONCE_GROUPS"] = "stock = " + s.schema
	c.stop = background(s.t, func(ctx context.Context) error { return in.Run(ctx, source) })
	testenv.Eventually(s.t, "the consumer to start", func() bool { return in.Ready() == nil })
	return c
}

func (c *consumer) accept(bizID string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.refused, bizID)
}

// await returns the applied biz IDs once there are n.
func (c *consumer) await(t *testing.T, n int) (applied []string) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " messages to be applied"), func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		applied = slices.Clone(c.applied)
		return len(applied) >= n
	})
	return applied
}

// process is the real binary, running `relay run`.
type process struct {
	*stack.Process
	t    *testing.T
	addr string
}

func (s *site) start(name string, env ...string) process {
	s.t.Helper()
	addr := stack.FreeAddr()
	all := []string{"ADMIN_ADDR=" + addr, "PGONCE_RELAY_NAME=" + name, "KAFKA_BROKERS=" + strings.Join(s.brokers, " , ")}
	for variable, value := range s.env {
		all = append(all, variable+"="+value)
	}
	binary := testenv.Build(s.t, "github.com/pgonce/pgonce/cmd/relay")
	return process{testenv.Start(s.t, stack.Command{Path: binary, Args: []string{"run"}, Env: append(all, env...)}), s.t, addr}
}

// await waits until path answers with code and a body that contains every text.
func (p process) await(path string, code int, texts ...string) {
	p.t.Helper()
	testenv.Eventually(p.t, fmt.Sprintf("%s to answer %d with %q", path, code, texts), func() bool {
		status, body := p.request(path)
		return status == code && !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(body, text) })
	})
}

// request returns the status 0 if there is no answer.
func (p process) request(path string) (status int, body string) {
	p.t.Helper()
	request, err := http.NewRequestWithContext(p.t.Context(), http.MethodGet, "http://"+p.addr+path, nil)
	require.NoError(p.t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, ""
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(content)
}

func (p process) get(path string) string {
	_, body := p.request(path)
	return body
}

func (s *site) awaitActive(name string) {
	s.t.Helper()
	testenv.Eventually(s.t, name+" to be active", func() bool { return strings.HasPrefix(s.status().ActiveRelay, name+"/") })
}

// awaitDrained waits until nothing is pending, with so many events parked and held.
func (s *site) awaitDrained(parked, held int64) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprintf("no backlog, %d parked and %d held", parked, held), func() bool {
		status := s.status()
		return status.Pending == 0 && status.Parked == parked && status.Held == held
	})
}
