package httponce_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const keyHeader, replayedHeader = "Idempotency-Key", "Idempotent-Replayed"

// site is a schema with a table of orders, and a guard on it.
type site struct {
	*httponce.Guard
	t      *testing.T
	direct *pgxpool.Pool
	schema string
	box    *outbox.Outbox
	logs   *testenv.Logs
}

func newSite(t *testing.T) *site {
	t.Parallel()
	return newSiteOn(t, testenv.Pool(t))
}

func newSiteOn(t *testing.T, pool *pgxpool.Pool) *site {
	s := &site{t: t, direct: pool}
	s.schema = testenv.Migrated(t, s.direct)
	s.exec(`CREATE TABLE {schema}.orders (id int GENERATED ALWAYS AS IDENTITY, body text, code int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	var err error
	s.box, err = outbox.New(outbox.Config{Source: "shop", Schema: s.schema})
	require.NoError(t, err)
	return s.replica(s.direct, httponce.Config{})
}

// replica returns the site as another process would serve it.
func (s site) replica(pool *pgxpool.Pool, cfg httponce.Config) *site {
	cfg.Schema, cfg.Caller = s.schema, func(r *http.Request) string { return r.Header.Get("Account") }
	cfg.Logger, s.logs = testenv.Logger(s.t)
	var err error
	s.Guard, err = httponce.New(pool, cfg)
	require.NoError(s.t, err)
	return &s
}

func (s *site) sql(text string) string { return schema.Name(s.schema).SQL(text) }

func (s *site) exec(sql string) {
	_, err := s.direct.Exec(s.t.Context(), s.sql(sql))
	require.NoError(s.t, err)
}

func (s *site) count(from string) (n int) {
	require.NoError(s.t, s.direct.QueryRow(s.t.Context(), s.sql(`SELECT count(*) FROM {schema}.`+from)).Scan(&n))
	return n
}

func (s *site) requireCommitted(orders, responses int) {
	s.t.Helper()
	require.Equal(s.t, []int{orders, orders, responses}, []int{s.count("orders"), s.count("outbox"), s.count("http_response")},
		"orders, events and stored responses")
}

// order returns a handler that stores an order and its event. It then answers
// as then does, or with 201 and the order.
func (s *site) order(then http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		body, _ := io.ReadAll(r.Body)
		var id int
		err := httponce.Tx(ctx).QueryRow(ctx, s.sql(`INSERT INTO {schema}.orders (body) VALUES ($1) RETURNING id`), string(body)).Scan(&id)
		if err == nil {
			_, err = s.box.Enqueue(ctx, httponce.Tx(ctx), outbox.Event{Topic: "orders", Type: "order.placed"})
		}
		switch {
		case err != nil:
			http.Error(w, err.Error(), http.StatusInternalServerError)
		case then != nil:
			then(w, r)
		default:
			w.WriteHeader(http.StatusCreated)
			fmt.Fprintf(w, "order %d: %s", id, body)
		}
	})
}

// inFlight sends a request whose handler waits for finish, which returns its answer.
func (s *site) inFlight(wrap func(http.Handler) http.Handler, r *http.Request) (finish func() *httptest.ResponseRecorder) {
	entered, release, done := make(chan struct{}), make(chan struct{}), make(chan *httptest.ResponseRecorder, 1)
	go func() {
		done <- serve(wrap(s.order(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusCreated)
			close(entered)
			<-release
		})), r)
	}()
	finish = sync.OnceValue(func() *httptest.ResponseRecorder { close(release); return <-done })
	s.t.Cleanup(func() { finish() })
	select {
	case <-entered:
	case early := <-done:
		done <- early
		s.t.Fatalf("the handler did not run: %s", early.Body)
	}
	return finish
}

// post is a request of ann's, unless the headers say otherwise.
func post(body string, header ...string) *http.Request {
	r := httptest.NewRequestWithContext(context.Background(), http.MethodPost, "/orders", strings.NewReader(body))
	r.Header.Set("Account", "ann")
	for pair := range slices.Chunk(header, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	return r
}

func keyed(key string) *http.Request { return post("a lamp", keyHeader, key) }

func serve(h http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func requireProblem(t *testing.T, w *httptest.ResponseRecorder, status int, says string) {
	t.Helper()
	require.Equal(t, status, w.Code, w.Body.String())
	require.Equal(t, "application/problem+json", w.Header().Get("Content-Type"))
	require.Contains(t, w.Body.String(), fmt.Sprintf(`"status":%d`, status))
	require.Contains(t, w.Body.String(), says)
}

// storm sends one request from many clients at once, each retrying on 409, and
// requires that all get one answer.
func storm(t *testing.T, replicas []http.Handler, request func() *http.Request) {
	t.Helper()
	answers := make([]*httptest.ResponseRecorder, 8)
	var clients sync.WaitGroup
	for i := range answers {
		clients.Go(func() { answers[i] = serve(replicas[i%len(replicas)], request()) })
	}
	clients.Wait()
	bodies := map[string]bool{}
	for _, answer := range answers {
		if answer.Code == http.StatusConflict {
			answer = serve(replicas[0], request())
		}
		assert.Equal(t, http.StatusCreated, answer.Code, answer.Body.String())
		bodies[answer.Body.String()] = true
	}
	require.Len(t, bodies, 1)
}
