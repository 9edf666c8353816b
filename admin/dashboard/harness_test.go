package dashboard_test

import (
	"context"
	"errors"
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	token  = "correct-horse-battery"
	prefix = "/ops/pgonce/"
	markup = `</pre></td>"><img id=injected src=x><script>window.injected=1</script>`
)

// site is a migrated schema.
type site struct {
	t             *testing.T
	pool          *pgxpool.Pool
	schema, topic string
	// mended makes the consumer accept what it used to refuse.
	mended atomic.Bool
}

func newSite(t *testing.T) *site {
	t.Helper()
	pool := testenv.Pool(t)
	return &site{t: t, pool: pool, schema: testenv.Migrated(t, pool), topic: "orders"}
}

func (s *site) exec(sql string, args ...any) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), strings.ReplaceAll(sql, "{schema}", s.schema), args...)
	require.NoError(s.t, err)
}

func (s *site) count(from string) (n int) {
	s.t.Helper()
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), "SELECT count(*) FROM "+s.schema+"."+from).Scan(&n))
	return n
}

func (s *site) enqueue(key, bizID, payload string) {
	s.t.Helper()
	s.exec(`SELECT {schema}.enqueue('shop', $1, 'order.placed', $2, $3, $4)`, s.topic, []byte(payload), key, bizID)
}

// park sets a message aside in the inbox "stock", as a consumer would.
func (s *site) park(bizID, occurrence string, unprovable bool) {
	s.t.Helper()
	s.register("stock")
	s.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, unprovable)
		VALUES ('stock', 'orders', $1::text || $2::text, 'shop', 'placed', $1, $2, '', now(), $3)`, bizID, occurrence, unprovable)
}

// fail parks n messages in the inbox "stock", each with a key of its own. Their biz IDs
// are name-1 and so on, and a # in reason stands for that number.
func (s *site) fail(name string, n int, reason string) {
	s.t.Helper()
	s.register("stock")
	s.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, attempts, payload, reason)
		SELECT 'stock', 'orders', id, 'shop', 'placed', id, '', 'id-' || id, now() - interval '12 minutes', 10, '{"sku":"A-7","quantity":2}', replace($3, '#', i::text)
		FROM generate_series(1, $2::int) AS i, concat($1::text, '-', i) AS id ORDER BY i`, name, n, reason)
}

// hold has a message wait behind those of its key.
func (s *site) hold(key, bizID string) {
	s.t.Helper()
	s.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id)
		VALUES ('stock', 'orders', $1, 'shop', 'placed', $2, '', '')`, key, bizID)
}

func (s *site) register(consumer string) {
	s.t.Helper()
	s.exec(`INSERT INTO {schema}.inbox_consumer (consumer, topics, handled) VALUES ($1, '{orders}', '{placed}') ON CONFLICT DO NOTHING`, consumer)
}

// lease has a relay seem active, and past every event so far.
func (s *site) lease() {
	s.t.Helper()
	s.exec(`UPDATE {schema}.outbox_cursor SET holder = 'relay-1', lease_until = now() + interval '1 hour',
		mark = (SELECT coalesce(max(position), 0) FROM {schema}.outbox)`)
}

// parkInOutbox enqueues an event that the relay has parked.
func (s *site) parkInOutbox(bizID string) {
	s.t.Helper()
	s.enqueue(bizID, bizID, "{}")
	s.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key, parked_at, reason)
		SELECT position, topic, key, now(), 'the record is too large' FROM {schema}.outbox WHERE biz_id = $1`, bizID)
	s.lease()
}

func (s *site) parked() int { return s.count("inbox_aside WHERE parked_at IS NOT NULL") }

// flow runs a relay and a consumer on Kafka, and returns the URL of the
// consumer's metrics. The consumer refuses payloads that hold markup.
func (s *site) flow() (metricsURL string) {
	t := s.t
	logger, _ := testenv.Logger(t)
	broker := kafka.Config{Brokers: testenv.Brokers(t), Logger: logger}
	publisher, err := kafka.NewPublisher(broker)
	require.NoError(t, err)
	publishing, err := relay.New(s.pool, publisher, relay.Config{Schema: s.schema, Name: "relay-1", Logger: logger})
	require.NoError(t, err)

	telemetry, err := service.NewTelemetry(t.Context(), "stock")
	require.NoError(t, err)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "stock", Schema: s.schema, Logger: logger, MeterProvider: telemetry.MeterProvider})
	require.NoError(t, err)
	inbox.Handle(in, "order.placed", inbox.Raw, func(_ context.Context, _ pgx.Tx, _ inbox.Message, payload []byte) error {
		if strings.Contains(string(payload), markup) && !s.mended.Load() {
			return inbox.Permanent(errors.New("no such product: " + markup))
		}
		return nil
	})
	source, err := kafka.NewSource(broker, kafka.SourceConfig{Topics: []string{s.topic}, Group: s.schema})
	require.NoError(t, err)

	var running errgroup.Group
	running.Go(func() error { return publishing.Run(t.Context()) })
	running.Go(func() error { return in.Run(t.Context(), source) })
	t.Cleanup(func() { require.NoError(t, errors.Join(running.Wait(), publisher.Close())) })
	return serve(t, telemetry.Metrics).URL + "/metrics"
}

func serve(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func (s *site) handler(pool *pgxpool.Pool, cfg dashboard.Config, others ...admin.Database) http.Handler {
	s.t.Helper()
	operations, err := admin.New(pool, admin.Config{Schema: s.schema, Consumers: others})
	require.NoError(s.t, err)
	cfg.Logger, _ = testenv.Logger(s.t)
	handler, err := dashboard.New(operations, cfg)
	require.NoError(s.t, err)
	return handler
}

// mount serves a dashboard under prefix, and nothing else.
func (s *site) mount(handler http.Handler) *httptest.Server {
	mux := http.NewServeMux()
	mux.Handle(prefix, http.StripPrefix(prefix, handler))
	return serve(s.t, mux)
}

// send hands the handler a request such as "GET /", as if it had come over
// loopback. The pairs are headers, or "local" and "remote" for other addresses.
// For a redirection, body is where it leads.
func send(handler http.Handler, request, form string, pairs ...string) (status int, body string) {
	method, target, _ := strings.Cut(request, " ")
	r := httptest.NewRequest(method, "http://127.0.0.1:9464"+target, strings.NewReader(form))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	r.RemoteAddr = "127.0.0.1:50000"
	local := address("127.0.0.1:9464")
	for pair := range slices.Chunk(pairs, 2) {
		switch pair[0] {
		case "local":
			local = address(pair[1])
		case "remote":
			r.RemoteAddr = pair[1]
		case "Host":
			r.Host = pair[1]
		default:
			r.Header.Set(pair[0], pair[1])
		}
	}
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), http.LocalAddrContextKey, local)))
	if next := w.Header().Get("Location"); next != "" {
		return w.Code, strings.TrimPrefix(next, ".")
	}
	return w.Code, w.Body.String()
}

// get returns a page that must be there.
func get(t *testing.T, handler http.Handler, target string) string {
	t.Helper()
	status, page := send(handler, "GET "+target, "")
	require.Equal(t, http.StatusOK, status, page)
	return page
}

// target returns where the first link or form of a page leads whose URL matches pattern.
func target(t *testing.T, page, pattern string) string {
	t.Helper()
	found := regexp.MustCompile(`(?:href|action)="\.(/` + pattern + `[^"]*)"`).FindStringSubmatch(page)
	require.NotNil(t, found, "%s in %s", pattern, page)
	return html.UnescapeString(found[1])
}

// hiddenFields returns those of a page, ready for more to be appended.
func hiddenFields(page string) string {
	fields := url.Values{}
	for _, found := range regexp.MustCompile(`type="hidden" name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
		fields.Set(found[1], html.UnescapeString(found[2]))
	}
	return fields.Encode() + "&"
}

type address string

func (address) Network() string  { return "tcp" }
func (a address) String() string { return string(a) }

func writeCounts(w io.Writer, applied, duplicates int64) {
	_, _ = fmt.Fprintf(w, `pgonce_inbox_messages_total{consumer="stock",result="applied"} %d
pgonce_inbox_messages_total{consumer="stock",result="duplicate"} %d
`, applied, duplicates)
}
