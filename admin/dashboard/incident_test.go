package dashboard_test

import (
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

const allWell = "Nothing needs a person"

// submit sends the form of a page that posts to action, and returns the page that it leads to.
func submit(t *testing.T, handler http.Handler, page, action, typed string) string {
	t.Helper()
	status, next := send(handler, "POST "+target(t, page, action+`\?`), hiddenFields(page)+typed)
	require.Equal(t, http.StatusSeeOther, status, next)
	return get(t, handler, next)
}

func TestKafkaBeingDownOpensThePage(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.lease()
	s.register("stock")
	require.Contains(t, get(t, s.handler(s.pool, dashboard.Config{}), "/"), allWell)

	broker := testenv.Proxy(t, testenv.Brokers(t)[0])
	broker.Down()
	logger, _ := testenv.Logger(t)
	operations, err := admin.New(s.pool, admin.Config{Schema: s.schema, Kafka: &kafka.Config{Brokers: []string{broker.Addr()}, Logger: logger}})
	require.NoError(t, err)
	handler, err := dashboard.New(operations, dashboard.Config{})
	require.NoError(t, err)
	page := get(t, handler, "/")
	require.Contains(t, page, "Kafka cannot be reached")
	require.NotContains(t, page, allWell)
}

func TestAReadingThatHangsIsNotShownAsAllWell(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.lease()
	address, database := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	handler := s.handler(testenv.Connect(t, address), dashboard.Config{})
	require.Contains(t, get(t, handler, "/"), allWell)
	database.Blackhole()
	defer database.Down()
	var page string
	testenv.Eventually(t, "the verdict to change", func() bool {
		page = get(t, handler, "/")
		return !strings.Contains(page, allWell)
	})
	require.Contains(t, page, "Not known", "the page does not wait for the reading to time out")
}

func TestListsPageToTheEndAndKeepTheirFilter(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.fail("order", 120, "100% of product # is gone")
	s.fail("refund", 30, "timeout")
	s.exec(`SELECT {schema}.enqueue('shop', 'orders', CASE WHEN i <= 120 THEN 'remind' ELSE 'expire' END, '', biz_id => 'order-' || i,
		deliver_at => now() + interval '1 day') FROM generate_series(1, 130) AS i`)
	handler := s.handler(s.pool, dashboard.Config{})
	for next, path := range map[string]string{"/parked?consumer=stock&error=100%25": "parked", "/scheduled?type=remind": "scheduled"} {
		seen := map[string]bool{}
		for {
			page := get(t, handler, next)
			for _, found := range regexp.MustCompile(`<code>(\w+-\d+)</code></a>`).FindAllStringSubmatch(page, -1) {
				seen[found[1]] = true
			}
			if strings.Contains(page, "That is all") {
				break
			}
			next = target(t, page, path+`\?after=`)
		}
		require.Len(t, seen, 120, path)
	}

	page := get(t, handler, "/scheduled?type=remind")
	require.Contains(t, submit(t, handler, get(t, handler, target(t, page, `confirm\?action=cancel&amp;biz_id`)), "cancel", ""), "Cancelled 1,")
	page = get(t, handler, target(t, page, `confirm\?action=cancel&amp;type`))
	require.Contains(t, page, "Cancel 119 scheduled")
	require.Contains(t, submit(t, handler, page, "cancel", ""), "Cancelled 119,")
	require.Equal(t, 10, s.count("outbox_scheduled"))

	status, page := send(handler, "GET /failures?error=gone&since=yesterday", "")
	require.Equal(t, http.StatusBadRequest, status)
	require.Regexp(t, `(?s)is not a time.*value="gone".*value="yesterday"`, page)
	require.NotContains(t, page, "is parked or retrying")
}

func TestADiscardOfAGroupTakesOnlyWhatItsConfirmationShowed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.fail("order", 7, "no such product #")
	s.fail("refund", 3, "timeout")
	handler := s.handler(s.pool, dashboard.Config{})
	page := get(t, handler, target(t, get(t, handler, "/"), `confirm\?action=discard-all`))
	require.Contains(t, page, "Discard 7<")
	s.fail("late", 1, "no such product #")
	s.exec(`UPDATE {schema}.inbox_aside SET parked_at = now() WHERE biz_id = 'late-1'`)

	status, again := send(handler, "POST "+target(t, page, "discard-all"), hiddenFields(page)+"reason=+")
	require.Equal(t, http.StatusBadRequest, status)
	require.Regexp(t, `(?s)give a reason.*name="reason"`, again)
	require.Contains(t, submit(t, handler, page, "discard-all", "reason=why"), "Discarded 7.")
	status, _ = send(handler, "POST /discard-all?consumer=stock&key=", "reason=an+empty+variable")
	require.Equal(t, http.StatusBadRequest, status)
	require.Equal(t, 4, s.parked())
	require.Contains(t, submit(t, handler, get(t, handler, "/confirm?action=discard-all&consumer=stock"), "discard-all", "reason=why"), "Discarded 4.")
}

func TestRetryAllLeavesAnInterceptionAndSaysSo(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.fail("order", 2, "timeout")
	s.exec(`INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id) VALUES ('stock', 'shop', 'placed', 'poison')`)
	handler := s.handler(s.pool, dashboard.Config{})
	page := get(t, handler, "/confirm?action=retry-all&consumer=stock")
	require.Contains(t, page, "1 intercepted")
	require.Regexp(t, `notice warn"[^>]*>Marked 2 for retry.*Intercepted messages`, submit(t, handler, page, "retry-all", ""))
	require.Equal(t, 1, s.count("inbox_intercept"))
	require.Regexp(t, `notice warn"[^>]*>Nothing was retried`, get(t, handler, "/?retried=0"))

	page = get(t, handler, target(t, get(t, handler, target(t, page, `parked\?consumer=stock&amp;intercepted`)), "message"))
	status, _ := send(handler, "POST "+target(t, page, `retry\?`), "")
	require.Equal(t, http.StatusConflict, status)
	submit(t, handler, page, "retry", "release=yes")
	require.Zero(t, s.count("inbox_intercept"))
}

func TestAFormThatIsSentTwiceActsOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.park("a", "", false)
	handler := s.handler(s.pool, dashboard.Config{})
	page := get(t, handler, "/message?consumer=stock&biz_id=a")
	discard := "POST " + target(t, page, "discard")
	var clicks sync.WaitGroup
	for range 10 {
		clicks.Go(func() {
			_, next := send(handler, discard, hiddenFields(page)+"reason=why")
			assert.Equal(t, "/?discarded=1", next)
		})
	}
	clicks.Wait()

	status, page := send(handler, discard, "once=another+page&reason=my+long+reason")
	require.Equal(t, http.StatusNotFound, status)
	require.Contains(t, page, "my long reason")
}

func TestADatabaseThatIsDownBlocksNoActionInAnother(t *testing.T) {
	t.Parallel()
	for _, down := range []string{"a consumer's", "the outbox's"} {
		s := newSite(t)
		s.fail("order", 2, "timeout")
		address, database := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
		database.Down()
		own, other := s.pool, testenv.Connect(t, address)
		if down == "the outbox's" {
			own, other = other, own
		}
		handler := s.handler(own, dashboard.Config{}, admin.Database{Pool: other})
		page := get(t, handler, "/")
		require.Equal(t, 1, strings.Count(page, `data-kind="database"`), down)
		require.Equal(t, down == "a consumer's", strings.Contains(page, `<dd id="pending">`))
		if down == "a consumer's" {
			require.Regexp(t, `(?s)id="problem".*id="timeline"`, get(t, handler, "/search?biz_id=order-1"))
		}
		submit(t, handler, get(t, handler, target(t, page, `confirm\?action=retry-all`)), "retry-all", "")
		require.Zero(t, s.parked(), down)
		submit(t, handler, get(t, handler, "/consumer?consumer=stock"), "pause", "")
	}
}

func TestEveryOutboxInUseIsShownAndCanBeOperated(t *testing.T) {
	t.Parallel()
	s, other, unused := newSite(t), newSite(t), newSite(t)
	s.lease()
	other.parkInOutbox("invoice-1")
	handler := s.handler(s.pool, dashboard.Config{}, admin.Database{Pool: s.pool, Schema: other.schema}, admin.Database{Pool: s.pool, Schema: unused.schema})
	page := get(t, handler, "/")
	require.Regexp(t, `id="whose"[^>]*>\w+\.`+s.schema, page)
	require.Regexp(t, `(?s)1 problem needs a person.*Outbox \w+\.`+other.schema+`: the outbox has 1 parked.*the record is too large`, page)
	require.NotContains(t, page, unused.schema)

	page = get(t, handler, target(t, get(t, handler, "/search?biz_id=invoice-1"), "message"))
	require.Contains(t, page, other.schema)
	require.Contains(t, submit(t, handler, page, "discard", "reason=why"), allWell)
	require.Equal(t, 1, other.count("outbox_discarded"))
	require.NotContains(t, get(t, handler, "/search?biz_id=invoice-1"), "./message", "the link would lead nowhere")

	status, _ := send(handler, "POST /retry-all?outbox=unknown", "")
	require.Equal(t, http.StatusBadRequest, status)
}

func TestAnEstimateIsMarkedAndCountedOnRequest(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.fail("order", 10_500, "timeout")
	handler := s.handler(s.pool, dashboard.Config{})
	require.Regexp(t, `(?s)2,000\+.*≈[\d,]+</a>.*href="counts"`, get(t, handler, "/"))
	page := get(t, handler, "/counts")
	require.Contains(t, page, ">10,500<")
	require.NotContains(t, page, "≈")
}

func TestEraseCountsFirstAndSaysWhatItCannotReach(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.fail("customer", 2, "bad address")
	handler := s.handler(s.pool, dashboard.Config{})
	page := get(t, handler, "/erase?key=customer-1&biz_id=&reason=why&discard=yes")
	require.Regexp(t, `(?s)Would be erased.*Kafka.*Discard the 1 not yet delivered`, page)
	erase, reason := "POST "+target(t, page, "erase"), "reason="+url.QueryEscape(markup)
	status, refusal := send(handler, erase, reason)
	require.Equal(t, http.StatusBadRequest, status)
	require.Regexp(t, `(?s)nothing is erased.*name="reason" value="&lt;/pre`, refusal)
	require.Equal(t, 2, s.parked())

	status, page = send(handler, erase, reason+"&discard=yes")
	require.Equal(t, http.StatusOK, status, page)
	require.Regexp(t, `(?s)<h2>Erased.*Aside in inboxes<dd>1.*Kafka`, page)
	require.Equal(t, 1, s.parked())
}

func TestAnActionForGoodTakesNoMoreThanItCounted(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	schedule := func(bizID string) {
		s.exec(`INSERT INTO {schema}.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, content_type, payload)
			VALUES (now() + interval '1 hour', $1, 'shop', 'orders', 'reminder', 'customer-1', $1, 'once', '', '')`, bizID)
	}
	handler := s.handler(s.pool, dashboard.Config{})
	schedule("01HZZZZZZZZZZZZZZZZZZZZZZ1")
	pages := map[string]string{"cancel": get(t, handler, "/confirm?action=cancel"), "erase": get(t, handler, "/erase?key=customer-1")}
	schedule("01HZZZZZZZZZZZZZZZZZZZZZZ2")
	for action, page := range pages {
		status, again := send(handler, "POST "+target(t, page, action+`\??`), hiddenFields(page)+"reason=why&discard=yes")
		require.Equal(t, http.StatusConflict, status, action)
		require.Contains(t, again, "More match now")
		require.Equal(t, 2, s.count("outbox_scheduled"))
	}
}
