package dashboard_test

import (
	"fmt"
	"html"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestInChromium(t *testing.T) {
	t.Parallel()
	b := openBrowser(t)
	b.run("an incident", func(t *testing.T) { handleAnIncident(t, b) })
	b.run("a page that is left open", func(t *testing.T) { leaveThePageOpen(t, b) })
	b.run("sagas, readers and many outboxes", func(t *testing.T) { lookAtAFleet(t, b) })
	b.run("real traffic", func(t *testing.T) { watchRealTraffic(t, b) })
}

func withToken(address string) string {
	return strings.Replace(address, "://", "://night-shift:"+token+"@", 1) + prefix
}

func handleAnIncident(t *testing.T, b *browser) {
	s := newSite(t)
	s.fail("order", 84, `reserve stock: no such product "SKU-#"`)
	s.fail("refund", 31, `ERROR: column "warehouse_id" does not exist (SQLSTATE 42703)`)
	s.fail("gift", 6, `panic: runtime error: index out of range [#] with length 0\ngoroutine 7# [running]:\nmain.reserve({0x1a2b3c0, 0xc000412000})\n\t/src/stock/reserve.go:41 +0x1d\nmain.onOrderPlaced(...)\n\t/src/stock/handlers.go:88 +0x65`)
	s.hold("gift-1", "gift-1-cancelled")
	s.register("billing")
	s.lease()
	s.exec(`SELECT {schema}.enqueue('shop', 'orders', 'order.expired', '', 'order-' || i, 'order-' || i || '-expired', deliver_at => now() + i * interval '1 hour')
		FROM generate_series(1, 3) AS i`)
	server := s.mount(s.handler(s.pool, dashboard.Config{}))

	// Another site's form changes nothing, though the browser is on this machine.
	other := serve(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprintf(w, `<!doctype html><form method=post action="%s"><button id=lure>`, html.EscapeString(server.URL+prefix+"retry-all?consumer=stock"))
	}))
	b.visit(other.URL)
	b.click("#lure")
	b.see("body", "comes from another site")
	require.Equal(t, 121, s.parked())

	b.visit(server.URL + prefix)
	b.see("#verdict", "consumer stock has 121 parked and 1 held")
	b.click(`#consumers a[href="./consumer?consumer=stock"]`)
	b.fill("#pause [name=type]", "plced")
	b.fill("#pause [name=reason]", "bad deploy")
	b.click("#pause button")
	b.see("#problem", "no handler for type")
	b.await("#pause [name=reason]", `e.value === "bad deploy"`)
	b.fill("#pause [name=type]", "placed")
	b.click("#pause button")
	b.see("#verdict", "has type placed paused")
	b.inspect("overview")

	b.click("[data-kind=parked] .button")
	b.see("h1", "Failures by cause in stock")
	b.await("#failures table", "e.rows.length === 4")
	b.inspect("groups")
	b.click(`#failures a[href*="retry-all"]`)
	b.see("#confirm", "84 parked")
	require.Equal(t, 121, s.parked())
	b.inspect("confirm")
	b.click("#confirm button")
	b.see("#done", "Marked 84 for retry")
	require.Equal(t, 37, s.parked())

	// The search box keeps its text, and a held message leads to the one that holds it.
	b.fill("#search input", "gift-1")
	b.click("#search button")
	b.click("#further [name=all]")
	b.click("#further button")
	b.see("#timeline", "held")
	b.await("#search input", `e.value === "gift-1"`)
	b.inspect("search")
	b.click(`#timeline a[href*="gift-1-cancelled"]`)
	b.click("#holder")
	b.see("#error", "[running]:\nmain.reserve({0x1a2b3c0, 0xc000412000})\n\t/src")
	b.inspect("message")

	b.fill("#discard [name=reason]", " ")
	b.click("#discard button")
	b.see("#problem", "give a reason")
	b.fill("#discard [name=reason]", "sent by post")
	b.await("#discard button", "e.click(), setTimeout(() => e.click(), 5), true")
	b.see("#done", "Discarded 1")

	b.click(`#consumers a[href="./parked?consumer=stock"]`)
	b.see("#aside", "refund-1")
	b.click("#filter summary")
	b.inspect("list")
	b.click("nav [href=scheduled]")
	b.see("#scheduled", "order-3-expired")
	b.inspect("scheduled")
	b.click("nav [href=erase]")
	b.fill("#dry-run [name=key]", "refund-1")
	b.click("#dry-run button")
	b.see("#out-of-reach", "Kafka")
	b.inspect("erase")

	b.click(".brand")
	b.click("[data-kind=paused] .button")
	b.see("#pauses", "bad deploy")
	b.inspect("consumer")
	b.click("#pauses button")
	b.see("#done", "Resumed")
	b.await("#verdict", `!e.textContent.includes("paused")`)
}

func leaveThePageOpen(t *testing.T, b *browser) {
	s := newSite(t)
	s.lease()
	usual := s.handler(s.pool, dashboard.Config{Token: token})
	var serving atomic.Pointer[http.Handler]
	become := func(handler http.Handler) { serving.Store(&handler) }
	become(usual)
	b.visit(withToken(s.mount(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*serving.Load()).ServeHTTP(w, r) })).URL))
	b.see("h1", allWell)
	b.see("[data-chart=Duplicates]", "Not measured")

	// A relay that is frozen accepts connections, and answers none.
	thawed := make(chan struct{})
	var timedOut atomic.Bool
	become(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-thawed:
			usual.ServeHTTP(w, r)
		case <-r.Context().Done():
			timedOut.Store(true)
		case <-t.Context().Done():
		}
	}))
	b.see("#stale", "does not answer")
	require.False(t, timedOut.Load(), "the warning does not wait for a request to fail")
	b.await("h1", `!(e.checkVisibility() && e.matches(".good")) && document.title.startsWith("Out of date")`)
	b.inspect("stale")

	// Selected text hides no new trouble.
	b.await("h1", "getSelection().selectAllChildren(e), true")
	s.fail("order", 3, "no such product #")
	close(thawed)
	b.see("#verdict", "3 parked")
	b.await("#stale", "e.hidden")

	// Nor does new trouble take away what the operator is doing.
	b.resize(phone, 500)
	b.fill("#search input", "half a thou")
	b.await("#failures details", `e.open = true, e.querySelector("a").focus(),
		getSelection().selectAllChildren(e.querySelector("pre")), e.scrollIntoView(), window.kept = e, true`)
	s.fail("refund", 9, "timeout")
	b.see("#verdict", "12 parked")
	require.Equal(t, []any{true, true, "no such product 3", "half a thou", true}, b.eval(`[kept.isConnected && kept.open, kept.contains(document.activeElement),
		getSelection().toString(), document.querySelector("#search input").value, scrollY > 0]`))

	become(s.handler(s.pool, dashboard.Config{Token: "another-" + token}))
	b.see("#stale", "token is no longer accepted")
}

func watchRealTraffic(t *testing.T, b *browser) {
	s := newSite(t)
	s.topic = testenv.Topic(t, 1)
	s.enqueue("a", "order-1", "{}")
	b.visit(withToken(s.mount(s.handler(s.pool, dashboard.Config{Token: token, ConsumerMetrics: []string{s.flow()}})).URL))
	b.see(".outbox-status", "relay-1")
	testenv.Eventually(t, "all three charts to move", func() bool {
		s.enqueue("a", "order-1", "{}")
		s.enqueue("busy", testenv.Name(), "{}")
		return b.eval(`["Throughput] .outbox", "Throughput] .inbox", "Duplicates] .duplicates"].every(line =>
			parseFloat(document.querySelector("[data-chart=" + line + " b").textContent) > 0 &&
			document.querySelector("[data-chart=" + line + " .stroke").getBBox().y < 100)`) == true
	})

	// An open transaction is named while it keeps a gap open, and both sides park something.
	tx, err := s.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), "SELECT "+s.schema+".enqueue('shop', $1, 'order.placed', '')", s.topic)
	require.NoError(t, err)
	s.enqueue("b", "order-3 &#?"+markup, "\n"+markup+"\n\x00\xff\u202e")
	s.enqueue("b", "order-4", "{}")
	s.exec(`SELECT {schema}.enqueue('shop', $1, 'order.placed', repeat('x', 2000000)::bytea, 'c', 'order-large')
		FROM set_config('pgonce.max_event_bytes', '3000000', true)`, s.topic)
	b.see(".gaps", fmt.Sprint(tx.Conn().PgConn().PID()))
	b.see("#failures", "order-large")
	b.see("#failures", "no such product: "+markup)
	light := b.eval(`getComputedStyle(document.body).backgroundColor`)
	b.prefer("dark")
	require.NotEqual(t, light, b.eval(`getComputedStyle(document.body).backgroundColor`))
	b.inspect("overview-dark")
	require.NoError(t, tx.Commit(t.Context()))

	b.click(`#failures a[href*="order-3"]`)
	b.see("#error", markup)
	require.Equal(t, "\n"+markup+"\n"+`\x00\xff\u202e`, b.eval(`document.querySelector("#payload").textContent`))
	b.inspect("message-dark")
	b.prefer("light")
	s.mended.Store(true)
	b.click("#retry button")
	b.see("#done", "Marked 1 for retry")
	testenv.Eventually(t, "the retried and the held message to be applied", func() bool {
		return s.count("inbox WHERE biz_id LIKE 'order-3%' OR biz_id = 'order-4'") == 2 && s.count("inbox_aside") == 0
	})

	// A reprocess starts with a dry run, and asks about the key's later event.
	b.click(`#consumers a[href^="./consumer"]`)
	b.click("#to-reprocess")
	b.fill("#dry-run [name=biz_id]", "order-3 &#?"+markup)
	b.click("#dry-run button")
	b.see("#events", "1, of 1")
	b.await("#reprocess", "!e.checkValidity()")
	b.inspect("reprocess")
	b.click("#reprocess [value=follow]")
	b.click("#reprocess button")
	b.see("#done", "Queued 2")

	// A search leads to the outbox's parked event, and afterwards shows its discard.
	search := func(name string) {
		b.fill("#search input", name)
		b.click("#search button")
	}
	search(" order-large ")
	b.click("#timeline a")
	b.see("main", "the first 64 KiB")
	b.fill("#discard [name=reason]", "sent by post "+markup)
	b.click("#discard button")
	b.see("#done", "Discarded 1")
	search("order-large")
	b.see("#timeline", "by night-shift, dashboard at 127.0.0.1: sent by post "+markup)
	b.inspect("discarded")
}

func lookAtAFleet(t *testing.T, b *browser) {
	s, calm := newSite(t), newSite(t)
	calm.lease()
	s.register("shop")
	s.enqueue("order-1", "order-1", "{}")
	s.lease()
	s.exec(`INSERT INTO {schema}.outbox_reader (consumer, inbox, known_as, topics, position, mark, mark_id, holder, newest, archive, running, seen_at)
		VALUES ('search-index', 'shop', '', '{orders, payments}', 0, 0, '', 1, now(), false, false, now() - interval '3 hours'),
			('shop', 'shop', '', '{orders}', 1, 1, '', 1, now(), false, true, now())`)
	s.exec(`INSERT INTO {schema}.saga (id, name, tenant, consumer, status, step, stepped_at, stuck_at, entries, state, pending, history)
		SELECT gen_random_uuid(), 'checkout', 'acme', 'shop', 'running', step, now() - interval '2 hours', stuck_at, 60, json_build_object('note', $1::text),
			'{"deadlines": [{"name": "reply", "due_at": "2031-01-02T03:04:05Z"}], "compensations": [{"type": "stock.release"}, {"type": "payment.refund"}]}',
			ARRAY['{"at": "2030-01-02T03:04:05Z", "what": "start", "type": "order.placed", "biz_id": "1", "sent": ["stock.reserve", "payment.charge"]}'::json,
				'{"at": "2030-01-02T04:04:05Z", "what": "stale deadline", "detail": "payment"}']
		FROM (VALUES ('shipment', now()), ('shipment', now()), ('payment', NULL)) AS given (step, stuck_at)`, markup)
	logger, _ := testenv.Logger(t)
	pools := map[string]*pgxpool.Pool{"orders.db.internal:5432/shop": s.pool}
	fleet, err := admin.NewFleet(pools, []string{s.schema, calm.schema}, admin.Config{Logger: logger})
	require.NoError(t, err)
	handler, err := dashboard.NewFleet(fleet, dashboard.Config{Logger: logger})
	require.NoError(t, err)

	b.visit(s.mount(handler).URL + prefix)
	b.see("#outboxes", calm.schema)
	b.inspect("fleet")
	b.click("[data-kind=saga_stuck] .button")
	b.see(".readers", "away for")
	b.inspect("readers")
	b.click("[data-kind=saga_stuck] .button")
	b.see("#saga-list", "shipment")
	b.inspect("sagas")
	b.click("#saga-list a")
	b.see("main", "58 more")
	b.inspect("saga")
}
