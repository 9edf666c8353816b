package dashboard_test

import (
	"fmt"
	"html"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAnOperatorWorksInChromium(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.topic = testenv.Topic(t, 1)
	s.enqueue("a", "order-1", "{}")
	b := openBrowser(t)
	noMarkupRan := func() {
		t.Helper()
		require.Equal(t, "undefined", b.eval(`typeof window.injected`))
	}

	// The page follows the backlog by itself, and says what is not measured.
	open := s.mount(dashboard.Config{})
	b.visit(open.URL + prefix)
	b.see("#pending", "1")
	b.see("#summary", "No relay is active")
	b.see("[data-chart=Duplicates]", "Not measured")
	s.enqueue("a", "order-2", "{}")
	b.see("#pending", "2")
	b.capture("idle")

	// Another site's form changes nothing, though the browser is on this machine.
	s.park("order-0", "", false)
	other := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `<!doctype html><form method=post action="%s"><button id=lure>`, html.EscapeString(open.URL+prefix+"retry-all?consumer=stock"))
	}))
	b.visit(other.URL)
	b.click("#lure")
	b.see("body", "comes from another site")
	require.Equal(t, 1, s.parked())
	s.exec(`DELETE FROM {schema}.inbox_aside`)

	// Real duplicates reach the chart, behind a token.
	server := s.mount(dashboard.Config{Token: token, ConsumerMetrics: []string{s.flow()}})
	b.visit(strings.Replace(server.URL, "://", "://night-shift:"+token+"@", 1) + prefix)
	b.see("#summary", "relay-1")
	testenv.Eventually(t, "all three charts to move", func() bool {
		s.enqueue("a", "order-1", "{}")
		s.enqueue("a", testenv.Name(), "{}")
		return b.eval(`["Throughput] .outbox", "Throughput] .inbox", "Duplicates] .duplicates"].every(line =>
			parseFloat(document.querySelector("[data-chart=" + line + " b").textContent) > 0 &&
			document.querySelector("[data-chart=" + line + " .stroke").getBBox().y < 100)`) == true
	})

	// An open transaction is named while it keeps a gap open.
	tx, err := s.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), "SELECT "+s.schema+".enqueue('shop', $1, 'order.placed', '')", s.topic)
	require.NoError(t, err)
	s.enqueue("a", "after-the-gap", "{}")
	b.see("#gaps", fmt.Sprint(tx.Conn().PgConn().PID()))
	require.NoError(t, tx.Commit(t.Context()))

	// Both sides park something.
	payload := "\n" + markup + "\n\x00\xff\u202e"
	s.enqueue("b", "order-3 &#?"+markup, payload)
	s.enqueue("b", "order-4", "{}")
	s.exec(`SELECT {schema}.enqueue('shop', $1, 'order.placed', repeat('x', 2000000)::bytea, 'c', 'order-large')
		FROM set_config('pgonce.max_event_bytes', '3000000', true)`, s.topic)
	b.see("#aside", "order-4")
	b.see("#aside", "order-large")
	b.see("#aside", "no such product: "+markup)
	noMarkupRan()
	b.prefer("light")
	light := b.eval(`getComputedStyle(document.body).backgroundColor`)
	b.capture("overview")
	b.prefer("dark")
	require.NotEqual(t, light, b.eval(`getComputedStyle(document.body).backgroundColor`))
	b.capture("overview-dark")
	b.resize(390, 900)
	b.await("html", "e.scrollWidth <= innerWidth")
	b.capture("overview-narrow")
	b.resize(1280, 900)

	b.click(`#aside a[href*="order-3"]`)
	b.see("#error", markup)
	require.Equal(t, "\n"+markup+"\n"+`\x00\xff\u202e`, b.eval(`document.querySelector("#payload").textContent`))
	noMarkupRan()
	b.capture("message-dark")
	b.prefer("light")
	s.mended.Store(true)
	b.click("#retry button")
	b.see("#done", "Marked 1 for retry")
	testenv.Eventually(t, "the retried and the held message to be applied", func() bool { return s.count("inbox_aside") == 0 })
	require.Equal(t, 2, s.count("inbox WHERE biz_id LIKE 'order-3%' OR biz_id = 'order-4'"))

	// A search leads to the outbox's parked event, and afterwards shows its discard.
	search := func(bizID string) {
		b.fill("[name=biz_id]", bizID)
		b.click("header button")
	}
	search(" order-large ")
	b.click("#timeline a")
	b.see("main", "the first 64 KiB")
	b.fill("#discard input", "sent by post "+markup)
	b.click("#discard button")
	b.see("#done", "Discarded 1")
	b.see("#aside", "Nothing is parked")
	search("order-large")
	b.see("#timeline", "by night-shift, dashboard at 127.0.0.1: sent by post "+markup)
	noMarkupRan()
	b.capture("search")

	b.click(".brand")
	b.see("h1", "Overview")
	server.Close()
	b.see("#stale", "out of date")
	require.Empty(t, b.complaints)
}
