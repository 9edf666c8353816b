package charge_test

import (
	"context"
	_ "embed"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/examples/recipes/charge"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
	"github.com/pgonce/pgonce/relay"
)

//go:embed schema.sql
var tables string

const declinedCents = 13

// world is all that outlives the service: its database, a relay, a topic and the provider.
type world struct {
	t           *testing.T
	pool        *pgxpool.Pool
	schema      schema.Name
	topic, url  string
	mu          sync.Mutex // guards the rest
	service     *stack.Process
	crash       step
	outage      int // how many more requests get no answer
	calls, paid int
	results     map[string]charge.Result
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, pool: testenv.Pool(t), topic: testenv.Topic(t, 1), results: map[string]charge.Result{}}
	w.schema = schema.Name(testenv.Migrated(t, w.pool))
	w.exec(`SET LOCAL search_path = {schema};` + tables)
	provider := httptest.NewServer(w)
	t.Cleanup(provider.Close)
	w.url = provider.URL

	logger, _ := testenv.Logger(t)
	publisher, err := kafka.NewPublisher(kafka.Config{Brokers: testenv.Brokers(t), Logger: logger})
	require.NoError(t, err)
	r, err := relay.New(w.pool, publisher, relay.Config{Schema: string(w.schema), Logger: logger})
	require.NoError(t, err)
	stopped := make(chan error, 1)
	go func() { stopped <- r.Run(t.Context()) }()
	t.Cleanup(func() {
		require.NoError(t, <-stopped)
		require.NoError(t, publisher.Close())
	})
	return w
}

// ServeHTTP is the provider.
func (w *world) ServeHTTP(reply http.ResponseWriter, request *http.Request) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.calls++
	reach := func(s step) {
		if s == w.crash {
			w.service.Kill()
			panic(http.ErrAbortHandler)
		}
	}
	reach(beforeCharge)
	key := request.Header.Get("Idempotency-Key")
	result, known := w.results[key]
	if !known {
		result = charge.Result{ID: "charge-" + strconv.Itoa(w.calls), Status: "declined"}
		if request.FormValue("cents") != strconv.Itoa(declinedCents) {
			result.Status = "paid"
			w.paid++
		}
		w.results[key] = result
	}
	reach(afterCharge)
	switch w.outage--; {
	case w.outage < 0:
		_ = json.NewEncoder(reply).Encode(result)
	case w.outage%2 == 0:
		reply.WriteHeader(http.StatusServiceUnavailable)
	default:
		panic(http.ErrAbortHandler)
	}
}

func (w *world) exec(statement string, args ...any) {
	w.t.Helper()
	_, err := w.pool.Exec(w.t.Context(), w.schema.SQL(statement), args...)
	require.NoError(w.t, err)
}

func (w *world) text(query string) (value string) {
	w.t.Helper()
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), w.schema.SQL(`SELECT coalesce((`+query+`)::text, '')`)).Scan(&value))
	return value
}

func (w *world) await(query, want string) {
	w.t.Helper()
	testenv.Eventually(w.t, want+" from "+query, func() bool { return w.text(query) == want })
}

func (w *world) enqueue(typ, orderID string, cents int) {
	w.exec(`SELECT {schema}.enqueue('shop', $1, $2, $3, biz_id => $4)`, w.topic, typ, []byte(`{"cents":`+strconv.Itoa(cents)+`}`), orderID)
}

func (w *world) start(crash step) *stack.Process {
	w.mu.Lock()
	defer w.mu.Unlock()
	program, err := os.Executable()
	require.NoError(w.t, err)
	w.crash, w.service = crash, testenv.Start(w.t, stack.Command{Path: program, Env: []string{
		"DATABASE_URL=" + testenv.DatabaseURL(w.t), "KAFKA_BROKERS=" + strings.Join(testenv.Brokers(w.t), ","),
		"BILLING_SCHEMA=" + string(w.schema), "BILLING_TOPIC=" + w.topic, "BILLING_PROVIDER=" + w.url, "BILLING_CRASH=" + string(crash),
	}})
	return w.service
}

func (w *world) counts() (calls, paid int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.calls, w.paid
}

const payments = `SELECT string_agg(concat_ws(' ', order_id, status, charge_id), ', ' ORDER BY order_id) FROM {schema}.payments`

func TestOneChargeThroughACrashAtEachStep(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.enqueue("order.placed", "order-1", 500)
	for _, s := range []struct {
		crash       step
		payments    string
		calls, paid int
	}{
		{beforeIntent, "", 0, 0},
		{afterIntent, "order-1 pending", 0, 0},
		{beforeCharge, "order-1 pending", 1, 0},
		{afterCharge, "order-1 pending", 2, 1},
		{beforeResult, "order-1 pending", 3, 1},
		{afterResult, "order-1 paid charge-2", 4, 1},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		err := w.start(s.crash).Wait(ctx)
		cancel()
		require.ErrorContains(t, err, "killed", s.crash)
		w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now()`) // The dead service's lease ends.
		calls, paid := w.counts()
		require.Equal(t, []any{s.payments, s.calls, s.paid}, []any{w.text(payments), calls, paid}, s.crash)
	}

	// The same key puts this behind everything that comes again.
	w.enqueue("order.forgotten", "order-1", 0)
	w.start(never)
	w.await(`SELECT type FROM {schema}.inbox_aside`, "order.forgotten")
	calls, paid := w.counts()
	require.Equal(t, []int{4, 1}, []int{calls, paid})
	pgoncetest.New(t, w.pool, string(w.schema)).Enqueued(outbox.Event{Type: "payment.paid", BizID: "order-1"})
}

func TestOneChargeThroughAnOutage(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.mu.Lock()
	w.outage = 4
	w.mu.Unlock()
	w.enqueue("order.placed", "order-1", 500)
	w.start(never)
	w.await(payments, "order-1 paid charge-1")
	calls, paid := w.counts()
	require.Equal(t, []int{5, 1}, []int{calls, paid})
}

func TestADeclineCommitsAndAnExpiredKeyIsParkedUncalled(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`INSERT INTO {schema}.payments (order_id, cents) VALUES ('order-1', 500)`)
	w.exec(`SELECT {schema}.enqueue('billing', $1, 'payment.requested', '{"cents":500}', biz_id => 'order-1');
		UPDATE {schema}.outbox SET created_at = now() - interval '1 day'`, pgx.QueryExecModeSimpleProtocol, w.topic)
	w.enqueue("order.placed", "order-2", declinedCents)
	w.start(never)
	w.await(`SELECT biz_id FROM {schema}.inbox_aside WHERE parked_at IS NOT NULL AND reason LIKE '%expired%'`, "order-1")
	w.await(payments, "order-1 pending, order-2 declined charge-1")
	calls, paid := w.counts()
	require.Equal(t, []int{1, 0}, []int{calls, paid})
}
