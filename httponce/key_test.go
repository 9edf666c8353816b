package httponce_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestOnceARepeatGetsTheStoredResponseWithoutItsCookies(t *testing.T) {
	s := newSite(t)
	const answer = "secret-answer \x00\xff"
	guarded := s.RequireKey(s.order(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Link"] = []string{"<a>", "<\xe9>"}
		w.Header().Del("Cache-Control")
		http.SetCookie(w, &http.Cookie{Name: "session", Value: "s3cret"})
		w.WriteHeader(http.StatusEarlyHints)
		w.WriteHeader(http.StatusCreated)
		w.Header().Set("Late", "yes")
		_, _ = io.WriteString(w, answer)
	}))
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Request-Id", fmt.Sprint(requests.Add(1)))
		w.Header().Set("Cache-Control", "private")
		guarded.ServeHTTP(w, r)
	}))
	defer server.Close()

	for i, key := range []string{`"secret\\key"`, `secret\key`, `"secret\\key";v=1`} {
		r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, strings.NewReader("a lamp"))
		require.NoError(t, err)
		r.Header = http.Header{keyHeader: {key}, "Account": {"ann"}}
		got, err := server.Client().Do(r)
		require.NoError(t, err)
		body, err := io.ReadAll(got.Body)
		require.NoError(t, err)
		require.NoError(t, got.Body.Close())
		require.Equal(t, http.StatusCreated, got.StatusCode)
		require.Equal(t, answer, string(body))
		require.Equal(t, []string{"<a>", "<\xe9>"}, got.Header["Link"])
		require.Equal(t, fmt.Sprint(i+1), got.Header.Get("Request-Id"))
		require.Empty(t, got.Header.Get("Late")+got.Header.Get("Cache-Control"))
		require.Equal(t, i == 0, len(got.Cookies()) == 1)
		require.Equal(t, i > 0, got.Header.Get(replayedHeader) == "true")
	}
	s.requireCommitted(1, 1)
	require.Zero(t, s.count(`http_response WHERE position('secret' IN id || fingerprint || response) > 0`))
}

func TestAKeyServesOneRequestOfOneCaller(t *testing.T) {
	s := newSite(t)
	h := s.RequireKey(s.order(nil))
	require.Equal(t, "order 1: a lamp", serve(h, keyed("k")).Body.String())
	for _, change := range []func(*http.Request){
		func(r *http.Request) { r.Method = http.MethodPatch },
		func(r *http.Request) { r.URL.Path = "/refunds" },
		func(r *http.Request) { r.URL.RawQuery = "express=1" },
		func(r *http.Request) { r.Body = io.NopCloser(strings.NewReader("a desk")) },
	} {
		r := keyed("k")
		change(r)
		requireProblem(t, serve(h, r), 422, "another method, URL or body")
	}
	require.Equal(t, "order 2: a lamp", serve(h, post("a lamp", keyHeader, "k", "Account", "bob")).Body.String())
	require.Equal(t, "order 3: a lamp", serve(h, post("a lamp", keyHeader, "nk", "Account", "an")).Body.String())
	require.Equal(t, "order 1: a lamp", serve(h, keyed("k")).Body.String())
	s.requireCommitted(3, 3)
}

func TestBadRequestsAreRefusedBeforeTheHandler(t *testing.T) {
	s := newSite(t)
	s = s.replica(s.direct, httponce.Config{MaxRequestBytes: 6})
	h := s.RequireKey(s.order(nil))
	requireProblem(t, serve(h, post("a lamp")), 400, "is missing")
	for _, key := range []string{"", `""`, `"open`, `"a"b`, `"a\b"`, "é", "a\x00", strings.Repeat("k", 256)} {
		requireProblem(t, serve(s.OptionalKey(s.order(nil)), keyed(key)), 400, "1 to 255")
	}
	twice := keyed("a")
	twice.Header.Add(keyHeader, "b")
	requireProblem(t, serve(h, twice), 400, "one Idempotency-Key")
	requireProblem(t, serve(h, post("a lamp", keyHeader, "k", "Account", "")), 403, "caller is unknown")
	requireProblem(t, serve(h, post("a shelf", keyHeader, "k")), 413, "at most 6 bytes")
	requireProblem(t, serve(s.RequireKey(h), keyed("k")), 500, "failed")
	require.Contains(t, s.logs.String(), "guarded twice")
	s.requireCommitted(0, 0)
	require.Equal(t, 201, serve(h, keyed(strings.Repeat("k", 255))).Code)
}

func TestWithoutAnOptionalKeyARequestStillHasItsTransaction(t *testing.T) {
	s := newSite(t)
	for range 2 {
		require.Equal(t, 201, serve(s.OptionalKey(s.order(nil)), post("a lamp", "Account", "")).Code)
	}
	fails := s.order(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(502) })
	require.Equal(t, 502, serve(s.OptionalKey(fails), post("a lamp")).Code)
	s.requireCommitted(2, 0)

	read := s.RequireKey(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, httponce.Tx(r.Context())) }))
	require.Equal(t, "<nil>", serve(read, httptest.NewRequest(http.MethodGet, "/", nil)).Body.String())
}

func TestContainedAKeyInFlightGets409AndHoldsNoOther(t *testing.T) {
	s := newSite(t)
	// The first request has its replica's only connection.
	small := s.replica(testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns=1"), httponce.Config{Timeout: time.Hour})
	finish := small.inFlight(small.RequireKey, keyed("k"))
	for _, replica := range []*site{s, small} {
		refused := serve(replica.RequireKey(s.order(nil)), keyed("k"))
		requireProblem(t, refused, 409, "in flight")
		require.Equal(t, "1", refused.Header().Get("Retry-After"))
	}
	require.Equal(t, 201, serve(s.RequireKey(s.order(nil)), keyed("other")).Code)
	s.requireCommitted(1, 1)

	require.Equal(t, 201, finish().Code)
	require.Equal(t, "true", serve(small.RequireKey(s.order(nil)), keyed("k")).Header().Get(replayedHeader))
	s.requireCommitted(2, 2)
}

func TestPortableRacingRepeatsTakeEffectOnce(t *testing.T) {
	t.Parallel()
	direct := testenv.DatabaseURL(t)
	bouncer := testenv.PgBouncer(t, direct)
	for name, url := range map[string]string{
		"read committed":            direct,
		"repeatable read":           direct + "&default_transaction_isolation=repeatable%20read",
		"serializable":              direct + "&default_transaction_isolation=serializable",
		"pgbouncer exec":            bouncer + "&default_query_exec_mode=exec",
		"pgbouncer cache_describe":  bouncer + "&default_query_exec_mode=cache_describe",
		"pgbouncer simple_protocol": bouncer + "&default_query_exec_mode=simple_protocol",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			pool := testenv.Connect(t, url+"&pool_max_conns=4")
			a, b := s.replica(pool, httponce.Config{}), s.replica(pool, httponce.Config{})
			for i := range 15 {
				storm(t, []http.Handler{a.RequireKey(s.order(nil)), b.RequireKey(s.order(nil))}, func() *http.Request { return keyed(fmt.Sprint(i)) })
				token := a.token("ann")
				storm(t, []http.Handler{a.RequireToken(s.order(nil)), b.RequireToken(s.order(nil))}, func() *http.Request { return form(token) })
			}
			// Requests with different keys overlap freely.
			first, second := a.inFlight(a.RequireKey, keyed("x")), b.inFlight(b.RequireKey, keyed("y"))
			require.Equal(t, []int{201, 201}, []int{first().Code, second().Code})
			s.requireCommitted(32, 32)
			require.Empty(t, a.logs.String()+b.logs.String())
		})
	}
}

func TestAnExpiredKeyIsNewAgain(t *testing.T) {
	s := newSite(t)
	h := s.RequireKey(s.order(nil))
	serve(h, keyed("k"))
	require.Equal(t, 1, s.count(`http_response WHERE expires_at - now() BETWEEN '23:50' AND '24:00'`))
	s.exec(`UPDATE {schema}.http_response SET expires_at = now()`)

	finish := s.inFlight(s.RequireKey, post("a desk", keyHeader, "k"))
	other := s.replica(s.direct, httponce.Config{}).RequireKey(s.order(nil))
	requireProblem(t, serve(other, keyed("k")), 409, "in flight")
	require.Equal(t, 201, serve(other, keyed("sweeps past the row in use")).Code)
	require.Equal(t, 201, finish().Code)
	require.Equal(t, "true", serve(h, post("a desk", keyHeader, "k")).Header().Get(replayedHeader))
	s.requireCommitted(3, 2)
}

func TestRequestsCleanUpWhatHasExpiredInShortBatches(t *testing.T) {
	s := newSite(t)
	s.exec(`INSERT INTO {schema}.http_response SELECT now(), int4send(i), '', '' FROM generate_series(1, 600) AS i;
		INSERT INTO {schema}.http_token SELECT now(), int4send(i) FROM generate_series(1, 600) AS i`)
	h := s.RequireKey(s.order(nil))
	serve(h, keyed("k"))
	require.Equal(t, []int{351, 350}, []int{s.count("http_response"), s.count("http_token")})
	for range 100 {
		s.token("ann")
	}
	require.Equal(t, []int{1, 100}, []int{s.count("http_response"), s.count("http_token")})
}

func TestABadSetUpNamesItsFix(t *testing.T) {
	t.Parallel()
	pool, caller := testenv.Pool(t), func(*http.Request) string { return "ann" }
	for want, cfg := range map[string]httponce.Config{
		"Config.Caller":    {},
		"Config.Schema":    {Caller: caller, Schema: "a-b"},
		"Config.TTL":       {Caller: caller, TTL: 24},
		"Config.Timeout":   {Caller: caller, Timeout: -time.Second},
		"MaxResponseBytes": {Caller: caller, MaxResponseBytes: -1},
	} {
		_, err := httponce.New(pool, cfg)
		require.ErrorContains(t, err, want)
	}
	s := site{t: t, schema: testenv.Schema(t)}.replica(pool, httponce.Config{})
	requireProblem(t, serve(s.RequireKey(s.order(nil)), keyed("k")), 503, "again")
	require.Contains(t, s.logs.String(), "relay migrate")
	_, err := s.IssueToken(post(""))
	require.ErrorContains(t, err, "relay migrate")
}
