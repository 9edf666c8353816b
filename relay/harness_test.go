package relay_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// rig is one outbox, and a publisher that records what relays give it.
type rig struct {
	*testing.T
	pool   *pgxpool.Pool
	schema string
	box    *outbox.Outbox
	out    *recorder
}

func newRig(t *testing.T) *rig { return newRigOn(t, testenv.DatabaseURL(t)) }

// newQuietRig has a server of its own, where no other test keeps a transaction open.
func newQuietRig(t *testing.T) *rig { return newRigOn(t, testenv.OwnPostgres(t).URL()) }

func newRigOn(t *testing.T, url string) *rig {
	t.Helper()
	pool := testenv.Connect(t, url)
	name := testenv.Migrated(t, pool)
	box, err := outbox.New(outbox.Config{Source: "test", Schema: name})
	require.NoError(t, err)
	return &rig{t, pool, name, box, &recorder{}}
}

// running is a relay that the test has started.
type running struct {
	*relay.Relay
	logs *testenv.Logs
	stop func()
}

func (r *rig) start() running { return r.startWith(r.pool, r.out, relay.Config{}) }

func (r *rig) startWith(pool *pgxpool.Pool, publisher message.Publisher, cfg relay.Config) running {
	r.Helper()
	var logs *testenv.Logs
	cfg.Logger, logs = testenv.Logger(r.T)
	cfg.Schema = r.schema
	rl, err := relay.New(pool, publisher, cfg)
	require.NoError(r, err)
	ctx, cancel := context.WithCancel(context.Background())
	var done sync.WaitGroup
	done.Go(func() { assert.NoError(r, rl.Run(ctx)) })
	stop := func() { cancel(); done.Wait() }
	r.Cleanup(stop)
	return running{rl, logs, stop}
}

func (r *rig) begin() pgx.Tx {
	r.Helper()
	tx, err := r.pool.Begin(r.Context())
	require.NoError(r, err)
	r.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

// named makes an event from its payload: "a1" has the key "a".
func named(topic, name string) outbox.Event {
	return outbox.Event{Topic: topic, Type: "test", Key: strconv.Quote(strings.TrimRight(name, "0123456789")), Payload: []byte(name)}
}

func (r *rig) enqueue(tx pgx.Tx, names ...string) {
	r.Helper()
	for _, name := range names {
		_, err := r.box.Enqueue(r.Context(), tx, named("t", name))
		require.NoError(r, err)
	}
}

func (r *rig) commitEvents(events ...outbox.Event) {
	r.Helper()
	require.NoError(r, pgx.BeginFunc(r.Context(), r.pool, func(tx pgx.Tx) error {
		_, err := r.box.EnqueueMany(r.Context(), tx, events)
		return err
	}))
}

func (r *rig) commitTo(topic string, names ...string) {
	r.Helper()
	events := make([]outbox.Event, len(names))
	for i, name := range names {
		events[i] = named(topic, name)
	}
	r.commitEvents(events...)
}

func (r *rig) commit(names ...string) { r.Helper(); r.commitTo("t", names...) }

func (r *rig) sql(statement string) string { return strings.ReplaceAll(statement, "{s}", r.schema) }

func (r *rig) exec(statement string, args ...any) {
	r.Helper()
	_, err := r.pool.Exec(r.Context(), r.sql(statement), args...)
	require.NoError(r, err)
}

func (r *rig) count(from string) (n int) {
	r.Helper()
	require.NoError(r, r.pool.QueryRow(r.Context(), r.sql("SELECT count(*) FROM "+from)).Scan(&n))
	return n
}

func (r *rig) awaitCount(want int, from string) {
	r.Helper()
	testenv.Eventually(r.T, fmt.Sprintf("%d rows in %s", want, from), func() bool { return r.count(from) == want })
}

// awaitStored waits until the stored cursor has passed every committed event.
func (r *rig) awaitStored() {
	r.Helper()
	r.awaitCount(0, "{s}.outbox WHERE position > (SELECT mark FROM {s}.outbox_cursor)")
}

// await waits for exactly these first arrivals, each key's in the order given.
func (r *rig) await(names ...string) {
	r.Helper()
	testenv.Eventually(r.T, fmt.Sprintf("%d events", len(names)), func() bool { return len(r.out.firsts()) >= len(names) })
	require.Equal(r, byKey(names), byKey(r.out.firsts()))
}

func (r *rig) awaitUnready(rl running, cause string) {
	r.Helper()
	testenv.Eventually(r.T, "readiness to name "+cause, func() bool { return strings.Contains(fmt.Sprint(rl.Ready()), cause) })
}

func (r *rig) awaitReady(rl running) {
	r.Helper()
	testenv.Eventually(r.T, "readiness", func() bool { return rl.Ready() == nil })
}

func byKey(names []string) map[string][]string {
	keys := map[string][]string{}
	for _, name := range names {
		key := named("", name).Key
		keys[key] = append(keys[key], name)
	}
	return keys
}

// series returns n names spread over that many keys, which start with prefix.
func series(prefix string, keys, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprintf("%s%d-%d", prefix, i%keys, i)
	}
	return names
}

// recorder is a plain Watermill publisher whose failures the test scripts.
type recorder struct {
	mu       sync.Mutex
	script   func(topic, name string) error
	messages []*message.Message
	failures int
}

func (p *recorder) failWith(script func(topic, name string) error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.script = script
}

func (p *recorder) Publish(topic string, messages ...*message.Message) error {
	p.mu.Lock()
	script := p.script
	p.mu.Unlock()
	var err error
	if script != nil {
		err = script(topic, string(messages[0].Payload))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil {
		p.failures++
		return err
	}
	p.messages = append(p.messages, messages...)
	return nil
}

func (*recorder) Close() error { return nil }

func (p *recorder) all() []*message.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.messages)
}

func (p *recorder) failed() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failures
}

func (p *recorder) firsts() []string {
	var names []string
	seen := map[string]bool{}
	for _, m := range p.all() {
		if !seen[m.UUID] {
			seen[m.UUID], names = true, append(names, string(m.Payload))
		}
	}
	return names
}
