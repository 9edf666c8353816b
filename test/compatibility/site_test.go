package compatibility

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

// forGood keeps what a dump holds from expiring or falling due.
const forGood = 200 * 365 * 24 * time.Hour

// site is a producer, a relay and a consumer on one database.
type site struct {
	t      *testing.T
	pool   *pgxpool.Pool
	box    *outbox.Outbox
	admin  *admin.Admin
	guard  *httponce.Guard
	broker pipe
	fail   func(inbox.Message) error

	mu      sync.Mutex
	applied []inbox.Message
}

func newSite(t *testing.T, url string) *site {
	s := &site{t: t, pool: testenv.Connect(t, url), fail: func(inbox.Message) error { return nil }}
	s.broker = pipe{records: make(chan inbox.Record, 100), refuse: func(string) error { return nil }}
	var err error
	s.box, err = outbox.New(outbox.Config{Source: "shop"})
	require.NoError(t, err)
	s.admin, err = admin.New(s.pool, admin.Config{})
	require.NoError(t, err)
	s.guard, err = httponce.New(s.pool, httponce.Config{Caller: func(*http.Request) string { return "customer" }, TTL: forGood})
	require.NoError(t, err)
	return s
}

// start runs the relay and the consumer until stop, or the end of the test.
func (s *site) start() (stop func()) {
	logger, _ := testenv.Logger(s.t)
	r, err := relay.New(s.pool, s.broker, relay.Config{Name: "relay", Retention: -1, Logger: logger})
	require.NoError(s.t, err)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "stock", Retention: -1, Logger: logger})
	require.NoError(s.t, err)
	inbox.Handle(in, "order.placed", inbox.Raw, func(_ context.Context, _ pgx.Tx, m inbox.Message, _ []byte) error {
		if err := s.fail(m); err != nil {
			return err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.applied = append(s.applied, m)
		return nil
	})
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(s.t, r.Run(ctx)) })
	running.Go(func() { assert.NoError(s.t, in.Run(ctx, s.broker)) })
	stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(stop)
	return stop
}

func (s *site) enqueue(tx pgx.Tx, events ...outbox.Event) {
	_, err := s.box.EnqueueMany(s.t.Context(), tx, events)
	require.NoError(s.t, err)
}

func (s *site) commit(events ...outbox.Event) {
	require.NoError(s.t, pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error {
		s.enqueue(tx, events...)
		return nil
	}))
}

func (s *site) exec(sql string) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), sql)
	require.NoError(s.t, err)
}

func (s *site) text(sql string) (answer string) {
	s.t.Helper()
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), "SELECT ("+sql+")::text").Scan(&answer))
	return answer
}

// status gives the outbox's counts, and then the consumer's.
func (s *site) status() string {
	status, err := s.admin.Status(s.t.Context())
	require.NoError(s.t, err)
	text := fmt.Sprintf("pending %d, scheduled %d, parked %d, held %d, gaps %d", status.Pending, status.Scheduled, status.Parked, status.Held, status.Gaps)
	for _, c := range status.Consumers {
		text += fmt.Sprintf("; parked %d, retrying %d, held %d", c.Parked, c.Retrying, c.Held)
	}
	return text
}

func (s *site) awaitStatus(what, want string) {
	s.t.Helper()
	testenv.Eventually(s.t, what, func() bool { return s.status() == want })
}

// post sends the same keyed request each time, to a handler that answers with body.
func (s *site) post(body string) string {
	request := httptest.NewRequest(http.MethodPost, "/orders", strings.NewReader("sku=A"))
	request.Header.Set("Idempotency-Key", "key-1")
	return serve(s.guard.RequireKey, request, body)
}

func serve(guard func(http.Handler) http.Handler, request *http.Request, body string) string {
	response := httptest.NewRecorder()
	guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusCreated)
		_, _ = w.Write([]byte(body))
	})).ServeHTTP(response, request)
	return fmt.Sprint(response.Code, " ", response.Body)
}

// pipe stands between the relay and the inbox, as a publisher and a source.
type pipe struct {
	records chan inbox.Record
	refuse  func(bizID string) error
}

func (p pipe) Publish(topic string, messages ...*message.Message) error {
	for _, m := range messages {
		if err := p.refuse(m.Metadata["ce_bizid"]); err != nil {
			return err
		}
		p.records <- inbox.Record{Topic: topic, Key: m.Metadata["ce_partitionkey"], Headers: m.Metadata, Payload: m.Payload, Done: func(error) {}}
	}
	return nil
}

func (pipe) Close() error     { return nil }
func (pipe) Topics() []string { return []string{"orders"} }

func (p pipe) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	for {
		select {
		case record := <-p.records:
			deliver(ctx, []inbox.Record{record})
		case <-ctx.Done():
			return nil
		}
	}
}
