package dashboard_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestOnlyThisMachineOrTheTokenGetsIn(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	open := s.handler(s.pool, dashboard.Config{})
	locked := s.handler(s.pool, dashboard.Config{Token: token + "\n", Hosts: []string{" HTTPS://Relay.Example:8443/ ", ""}})
	const auth, bearer = "Authorization", "bearer " + token
	for name, c := range map[string]struct {
		handler http.Handler
		status  int
		pairs   []string
	}{
		"loopback":                     {open, 200, nil},
		"localhost":                    {open, 200, []string{"Host", "LocalHost.:9464"}},
		"IPv6":                         {open, 200, []string{"Host", "[::1]:9464", "local", "[::1]:9464", "remote", "[::1]:1"}},
		"another address":              {open, 403, []string{"local", "192.0.2.1:9464"}},
		"another machine":              {open, 403, []string{"remote", "192.0.2.2:1"}},
		"a proxy on this machine":      {open, 403, []string{"X-Forwarded-For", "192.0.2.2"}},
		"a rebound name":               {open, 403, []string{"Host", "other.example:9464"}},
		"a name that starts the same":  {open, 403, []string{"Host", "localhost.other.example"}},
		"no token, even on loopback":   {locked, 401, nil},
		"most of the token":            {locked, 401, []string{auth, bearer[:len(bearer)-1]}},
		"the token, from afar":         {locked, 200, []string{auth, bearer, "Host", "192.0.2.1:9464", "local", "192.0.2.1:9464", "remote", "192.0.2.2:1"}},
		"the token and a listed name":  {locked, 200, []string{auth, bearer, "Host", "relay.example", "X-Forwarded-For", "192.0.2.2"}},
		"the token and any other name": {locked, 403, []string{auth, bearer, "Host", "other.example"}},
	} {
		for _, request := range []string{"GET /", "GET /search?biz_id=a", "GET /assets/live.js", "POST /retry-all"} {
			status, body := send(c.handler, request, "", c.pairs...)
			if status == http.StatusSeeOther {
				status = http.StatusOK
			}
			assert.Equal(t, c.status, status, "%s, %s: %s", name, request, body)
			assert.NotContains(t, body, token)
		}
	}
}

func TestActionsRefuseOtherMethodsOriginsAndHosts(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.park("a", "", false)
	handler := s.handler(s.pool, dashboard.Config{})
	for _, action := range []string{"/retry", "/retry-all", "/discard", "/discard-all", "/cancel", "/pause", "/resume", "/reprocess", "/erase"} {
		target := action + "?consumer=stock&biz_id=a"
		status, _ := send(handler, "GET "+target+"&reason=why", "")
		if action != "/reprocess" && action != "/erase" { // Their GET is the dry run.
			require.Equal(t, http.StatusMethodNotAllowed, status)
		}
		for _, pairs := range [][]string{
			{"Origin", "http://other.example"}, {"Origin", "http://127.0.0.1:8080"}, {"Origin", "null"},
			{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"},
			{"Host", "other.example:9464", "Origin", "http://other.example:9464", "Sec-Fetch-Site", "same-origin"},
		} {
			status, _ := send(handler, "POST "+target, "reason=why", pairs...)
			require.Equal(t, http.StatusForbidden, status, "%s %q", action, pairs)
		}
	}
	require.Equal(t, 1, s.parked())
	status, _ := send(handler, "POST /retry?consumer=stock&biz_id=a", "", "Origin", "http://127.0.0.1:9464")
	require.Equal(t, http.StatusSeeOther, status)
	require.Zero(t, s.parked())
}

func TestAnActionChangesOnlyTheParkedMessageThatItNames(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.park("twice", "", false)
	s.park("twice", "tomorrow", false)
	s.park("old", "", true)
	handler := s.handler(s.pool, dashboard.Config{})
	expect := func(want int, text, target, form string, parked int) {
		t.Helper()
		status, body := send(handler, "POST "+target, form)
		require.Equal(t, want, status, body)
		require.Contains(t, body, text)
		require.Equal(t, parked, s.parked())
	}
	expect(400, "No message is named", "/discard?consumer=stock&source=shop", "reason=why", 3)
	expect(400, "give a reason", "/discard?consumer=stock&biz_id=old", "reason=+", 3)
	expect(400, "too long", "/discard?consumer=stock&biz_id=old", "reason="+strings.Repeat("x", 1<<20), 3)
	expect(400, "has never run", "/retry?consumer=nobody&biz_id=old", "", 3)
	expect(404, "no longer set aside", "/retry?consumer=stock&biz_id=never", "", 3)
	expect(409, "Several messages match", "/discard?consumer=stock&biz_id=twice", "reason=why", 3)
	expect(409, "may have been applied", "/retry?consumer=stock&biz_id=old", "", 3)
	expect(303, "", "/retry-all?consumer=stock", "force=yes", 1)
	expect(303, "", "/retry?consumer=stock&biz_id=old", "force=yes", 0)
	expect(409, "not parked", "/discard?consumer=stock&biz_id=old", "reason=from+an+old+page", 0)
	require.Equal(t, 3, s.count("inbox_aside"))
}

func TestAfterWrongTokensAnAddressWaitsButTheRightTokenGetsIn(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	handler := s.handler(s.pool, dashboard.Config{Token: token})
	const auth, asset = "Authorization", "GET /assets/icon.svg"
	r, w := httptest.NewRequest(http.MethodGet, "http://localhost/assets/icon.svg", nil), httptest.NewRecorder()
	r.SetBasicAuth("me", token)
	handler.ServeHTTP(w, r)
	cookie, _, _ := strings.Cut(w.Header().Get("Set-Cookie"), ";")
	require.NotContains(t, cookie, token)

	var guessing sync.WaitGroup
	var refused atomic.Int64
	began := time.Now()
	for i := range 200 {
		guessing.Go(func() {
			if status, _ := send(handler, asset, "", auth, fmt.Sprint("Bearer guess-", i)); status == http.StatusTooManyRequests {
				refused.Add(1)
			}
		})
	}
	testenv.Eventually(t, "the queue to be full", func() bool { return refused.Load() > 0 })
	for _, pairs := range [][]string{{"Cookie", cookie}, {"remote", "192.0.2.2:1"}} {
		for range 20 {
			status, _ := send(handler, asset, "", append(pairs, auth, "Bearer "+token)...)
			require.Equal(t, http.StatusOK, status, pairs)
		}
	}
	guessing.Wait()
	require.LessOrEqual(t, 200-refused.Load(), 11+int64(time.Since(began).Seconds()))
	status, _ := send(handler, asset, "", auth, "Bearer "+token)
	require.Equal(t, http.StatusOK, status)
	status, _ = send(handler, asset, "", "Cookie", cookie)
	require.Equal(t, http.StatusUnauthorized, status, "the cookie is no token")
}

func TestPagesForbidForeignContentAndFrames(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	w := httptest.NewRecorder()
	s.handler(s.pool, dashboard.Config{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
	policy := w.Header().Get("Content-Security-Policy")
	require.Regexp(t, "default-src 'none'.*frame-ancestors 'none'", policy)
	require.NotRegexp(t, `unsafe|\*|http`, policy)
}

func TestBrowsersShareOneReading(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	var scrapes atomic.Int64
	metrics := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { writeCounts(w, scrapes.Add(1), 0) }))
	pool := testenv.Pool(t)
	handler := s.handler(pool, dashboard.Config{ConsumerMetrics: []string{metrics.URL, metrics.URL + "/metrics"}})
	require.Zero(t, scrapes.Load()+pool.Stat().AcquireCount())

	began := time.Now()
	var browsers sync.WaitGroup
	for range 200 {
		browsers.Go(func() {
			status, _ := send(handler, "GET /", "")
			assert.Equal(t, http.StatusOK, status)
		})
	}
	browsers.Wait()
	readings := 1 + int64(time.Since(began).Seconds())
	require.LessOrEqual(t, scrapes.Load(), readings)
	require.LessOrEqual(t, pool.Stat().AcquireCount(), 15*readings, "a reading takes a few statements")

	for i := range 50 {
		browsers.Go(func() { send(handler, fmt.Sprint("GET /search?biz_id=", i), "") })
	}
	browsers.Wait()
	require.LessOrEqual(t, pool.Stat().NewConnsCount(), int64(2))
}

func TestWhatCannotBeReadIsNamedAndNeverShownAsZero(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	url, database := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	database.Down()
	noInbox := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "go_goroutines 7") }))
	broken := serve(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	handler := s.handler(testenv.Connect(t, url), dashboard.Config{ConsumerMetrics: []string{
		noInbox.URL, strings.Replace(broken.URL, "://", "://me:s3cret@", 1) + "?key=s3cret",
	}})

	_, page := send(handler, "GET /", "")
	require.Contains(t, page, "database cannot be read")
	require.Equal(t, 2, strings.Count(page, `<p class="notice warn">`), page)
	require.Contains(t, page, "serves no pgonce_inbox_messages_total")
	require.Equal(t, 5, strings.Count(page, "<b>–</b>"))
	require.Equal(t, 5, strings.Count(page, `class="stroke" d=""`))
	require.NotRegexp(t, `s3cret|id="pending"|Nothing needs|No consumer has run`, page)

	database.Restore()
	testenv.Eventually(t, "the page to recover", func() bool {
		_, page = send(handler, "GET /", "")
		return strings.Contains(page, `<dd id="pending">0`)
	})
	require.Contains(t, page, "<b>–</b> skipped by inboxes")
}

func TestNewNamesTheFieldThatIsWrongAndQuotesNoSecret(t *testing.T) {
	t.Parallel()
	operations, err := admin.New(testenv.Pool(t), admin.Config{})
	require.NoError(t, err)
	for want, cfg := range map[string]dashboard.Config{
		"Config.Token is too short":     {Token: "s3cret"},
		"16 random characters":          {Token: " \n"},
		"set Config.Token too":          {Hosts: []string{"relay.example"}},
		"Config.Hosts has no host name": {Token: token, Hosts: []string{"*.example"}},
		"no HTTP URL as item 1":         {ConsumerMetrics: []string{"postgres://me:s3cret@localhost/db"}},
		"no HTTP URL as item 2":         {ConsumerMetrics: []string{"", "http://me:1/s3cret@localhost"}},
	} {
		_, err := dashboard.New(operations, cfg)
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "s3cret")
	}
}

func TestLoudTheOverviewOpensWithAnomaliesAndTheirNextSteps(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	_, body := send(s.handler(s.pool, dashboard.Config{}), "GET /", "")
	require.NotContains(t, body, "Anomalies")

	s.exec(`INSERT INTO {schema}.inbox_skipped (consumer, topic, partition, first_offset, records, cause)
		VALUES ('stock', 'orders', 0, 3, 2700, 'retention'), ('stock', 'refunds', 0, 3, NULL, 'recreated')`)
	s.exec(`INSERT INTO {schema}.inbox_mismatch (consumer, topic, key, source, type, biz_id, occurrence, message_id, payload_hash, parked, origin)
		VALUES ('stock', $1, 'k', 'shop', 'placed', 'order-1', '', '', 1, false, '')`, markup)
	s.exec(`INSERT INTO {schema}.outbox_rewind (read_up_to, rewound_to) VALUES (90, 70)`)
	status, body := send(s.handler(s.pool, dashboard.Config{}), "GET /", "")
	require.Equal(t, http.StatusOK, status)
	top, _, _ := strings.Cut(body, `class="tiles"`)
	for _, text := range []string{
		"problems need a person", ">2,700", "topic orders", ">unknown", "topic refunds", "&lt;img id=injected",
		"<code>relay anomalies clear skipped --consumer stock</code>", "<code>relay anomalies list mismatch</code>", "<code>relay anomalies clear rewind</code>",
	} {
		require.Contains(t, top, text)
	}
	require.NotContains(t, body, markup)
}

func TestAnActionTakesOneOfThePayloadsThatShareEveryName(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.park("a", "", false)
	s.park("a", "", true)
	handler := s.handler(s.pool, dashboard.Config{})
	require.Contains(t, get(t, handler, "/parked?consumer=stock"), "seq=2")
	for query, want := range map[string]int{"": http.StatusConflict, "&seq=two": http.StatusBadRequest} {
		status, _ := send(handler, "POST /discard?consumer=stock&biz_id=a"+query, "reason=why")
		require.Equal(t, want, status, query)
	}
	status, _ := send(handler, "POST /discard?consumer=stock&biz_id=a&seq=2", "reason=why")
	require.Equal(t, http.StatusSeeOther, status)
	require.Equal(t, []int{1, 0}, []int{s.parked(), s.count("inbox_aside WHERE unprovable")})
}
