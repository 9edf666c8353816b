package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/oklog/ulid/v2"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// testShop returns a shop that is neither prepared nor open.
func testShop(t *testing.T, mode string) *shop {
	t.Helper()
	s := newShop(&stack.Servers{DatabaseURL: testenv.DatabaseURL(t), Brokers: testenv.Brokers(t)}, mode)
	t.Cleanup(func() {
		for _, p := range s.programs() {
			if t.Failed() && p.process != nil {
				t.Logf("%s:\n%s", p.name, p.process.Output().Tail(20))
			}
		}
		require.NoError(t, s.close())
	})
	return s
}

// send makes a request such as "GET /healthz". The status is 0 if nothing answers.
func send(t *testing.T, p *program, request, body string, header ...string) (int, string) {
	t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(t.Context(), method, p.url()+path, strings.NewReader(body))
	require.NoError(t, err)
	req.Close = true
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	response, err := client.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(answer)
}

func outcome(t *testing.T, s *shop, id string) string {
	t.Helper()
	var order struct{ Status string }
	testenv.Eventually(t, "the order's outcome", func() bool {
		require.NoError(t, s.orders.call(t.Context(), http.MethodGet, "/orders/"+id, nil, &order))
		return order.Status != "pending"
	})
	return order.Status
}

func available(t *testing.T, s *shop, sku string) int64 {
	t.Helper()
	var level struct{ Available int64 }
	require.NoError(t, s.stock.call(t.Context(), http.MethodGet, "/stock/"+sku, nil, &level))
	return level.Available
}

func TestEveryInboxModeHasTheSameOutcomes(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"single", "shared", "batch"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), testShop(t, mode)
			require.NoError(t, s.open(ctx))
			stocked := map[string]int64{"A": 30, "B": 41, "C": 1000}
			for sku, n := range stocked {
				require.NoError(t, s.setStock(ctx, sku, n))
			}

			// The orders wait in the topic, so that they arrive together. Their
			// outcomes do not depend on the order in which they do.
			require.NoError(t, s.stock.stop(ctx))
			ids := map[string][]string{}
			place := func(sku string, quantity int64, times int) {
				for range times {
					id, err := s.order(ctx, sku, quantity)
					require.NoError(t, err)
					name := fmt.Sprint(quantity, sku)
					ids[name] = append(ids[name], id)
				}
			}
			for range 30 {
				place("A", 31, 1) // never fits, and must not keep the next from fitting
				place("A", 1, 1)
			}
			place("B", 2, 60)
			place("C", 3, 60)
			place("unknown", 1, 1)
			const placed = 181
			require.NoError(t, s.stock.start(ctx))

			outcomes := map[string]int{}
			for name := range ids {
				for _, id := range ids[name] {
					outcomes[name+" "+outcome(t, s, id)]++
				}
			}
			require.Equal(t, map[string]int{
				"31A rejected": 30, "1A confirmed": 30, "2B confirmed": 20, "2B rejected": 40, "3C confirmed": 60, "1unknown rejected": 1,
			}, outcomes)

			st := &story{shop: s, out: &screen{w: io.Discard}, stocked: stocked}
			st.accepted.Store(placed)
			require.NoError(t, st.replay(ctx))
			require.NoError(t, st.drain(ctx))
			l, err := st.ledger(ctx)
			require.NoError(t, err)
			require.NoError(t, l.check())
			require.GreaterOrEqual(t, l.duplicates, int64(placed))
			require.Equal(t, []int64{0, 1, 820}, []int64{available(t, s, "A"), available(t, s, "B"), available(t, s, "C")})

			var transactions int
			require.NoError(t, s.stockDB.QueryRow(ctx, `SELECT count(DISTINCT xmin::text) FROM pgonce.inbox`).Scan(&transactions))
			require.Equal(t, mode != "single", transactions < placed, "%d transactions", transactions)

			_, metrics := send(t, s.stock, "GET /metrics", "")
			require.Regexp(t, `pgonce_inbox_messages_total\{.*result="duplicate".*\} [1-9]`, metrics)
			_, metrics = send(t, s.orders, "GET /metrics", "")
			require.Regexp(t, fmt.Sprintf(`pgonce_outbox_enqueued_total(\{.*\})? %d\n`, placed), metrics)
			for _, p := range s.programs() {
				require.NoError(t, p.stop(ctx))
			}
		})
	}
}

func TestOneTraceRunsFromTheRequestThroughBothServices(t *testing.T) {
	t.Parallel()
	var exported stack.Output
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		// OTLP carries a trace's ID as its 16 bytes.
		for _, service := range []string{"order-service", "stock-service"} {
			if strings.Contains(string(body), "one-single-trace") && strings.Contains(string(body), "service.name\x12\x0f\n\r"+service) {
				_, _ = fmt.Fprintln(&exported, service)
			}
		}
	}))
	t.Cleanup(collector.Close)
	ctx, s := t.Context(), testShop(t, "single")
	require.NoError(t, s.prepare(ctx))
	for _, p := range s.programs() {
		p.env = append(p.env, "OTEL_EXPORTER_OTLP_ENDPOINT="+collector.URL)
		require.NoError(t, p.start(ctx))
	}

	traceID := fmt.Sprintf("%x", "one-single-trace")
	status, body := send(t, s.orders, "POST /orders", `{"sku":"A","quantity":2}`, "traceparent", "00-"+traceID+"-0000000000000001-01")
	require.Equal(t, http.StatusCreated, status)
	var order struct{ ID, Status string }
	require.NoError(t, json.Unmarshal([]byte(body), &order))
	require.Equal(t, "pending", order.Status)
	_, err := ulid.ParseStrict(order.ID)
	require.NoError(t, err)
	require.Equal(t, "rejected", outcome(t, s, order.ID))

	var parent string
	require.NoError(t, s.stockDB.QueryRow(ctx, `SELECT headers->>'traceparent' FROM pgonce.outbox`).Scan(&parent))
	require.Contains(t, parent, traceID)
	require.NoError(t, s.orders.stop(ctx))
	require.NoError(t, s.stock.stop(ctx))
	require.Contains(t, exported.String(), "order-service")
	require.Contains(t, exported.String(), "stock-service")
}

func TestReplicasStartTogetherAndRefuseBadRequests(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), testShop(t, "single")
	require.NoError(t, s.prepare(ctx))
	// An uncommitted table of the same name stalls the first migration until every replica has joined in.
	obstacle, err := s.ordersDB.Begin(ctx)
	require.NoError(t, err)
	defer obstacle.Rollback(ctx)
	_, err = obstacle.Exec(ctx, `CREATE TABLE orders ()`)
	require.NoError(t, err)
	var replicas []*program
	for range 6 {
		replica := *s.orders
		replica.addr = stack.FreeAddr()
		require.NoError(t, replica.launch(ctx))
		t.Cleanup(replica.process.Kill)
		replicas = append(replicas, &replica)
	}
	testenv.Eventually(t, "every replica to be migrating", func() bool {
		var waiting int
		require.NoError(t, s.ordersDB.QueryRow(ctx,
			`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`).Scan(&waiting))
		return waiting == len(replicas)
	})
	require.NoError(t, obstacle.Rollback(ctx))
	for _, replica := range replicas {
		require.NoError(t, replica.awaitReady(ctx))
		require.NotRegexp(t, `SQLSTATE`, replica.process.Output().String(), "no migration failed and was tried again")
	}
	require.NoError(t, s.stock.start(ctx))

	orders := replicas[0]
	for _, c := range []struct {
		to            *program
		request, body string
		status        int
		says          string
	}{
		{orders, "POST /orders", `{"sku":"A","quantity":0}`, 400, "quantity"},
		{orders, "POST /orders", `{"sku":"A","quantity":-1}`, 400, "quantity"},
		{orders, "POST /orders", `{"sku":"A","quantity":1.5}`, 400, "quantity"},
		{orders, "POST /orders", `{"sku":"A","quantity":99999999999999999999}`, 400, "quantity"},
		{orders, "POST /orders", `{"quantity":1}`, 400, "sku"},
		{orders, "POST /orders", `{"sku":"A\u0000","quantity":1}`, 400, "sku"},
		{orders, "POST /orders", `{"sku":"A","quantity":1} {}`, 400, "JSON"},
		{orders, "POST /orders", ``, 400, "JSON"},
		{orders, "POST /orders", strings.Repeat(" ", 70_000), 413, "bytes"},
		{orders, "GET /orders/" + ulid.Make().String(), ``, 404, "no such order"},
		{orders, "GET /orders/%00%ff", ``, 404, "no such order"},
		{orders, "POST /orders/" + ulid.Make().String() + "/pay", ``, 404, "no such order"},
		{orders, "POST /orders/%00%ff/pay", ``, 404, "no such order"},
		{orders, "GET /order", ``, 404, "POST /orders"},
		{orders, "DELETE /orders", ``, 405, "POST /orders"},
		{s.stock, "PUT /stock/A", `{"available":-1}`, 400, "available"},
		{s.stock, "PUT /stock/A", `{"count":1}`, 400, "available"},
		{s.stock, "PUT /stock/%00", `{"available":1}`, 400, "sku"},
		{s.stock, "GET /stock/A", ``, 404, "no such sku"},
	} {
		status, body := send(t, c.to, c.request, c.body)
		require.Equal(t, c.status, status, "%s %.50s: %s", c.request, c.body, body)
		var answer struct{ Error, Detail string }
		require.NoError(t, json.Unmarshal([]byte(body), &answer))
		require.Contains(t, answer.Error+answer.Detail, c.says)
	}
	var written int
	require.NoError(t, s.ordersDB.QueryRow(ctx, `SELECT (SELECT count(*) FROM orders) + (SELECT count(*) FROM pgonce.outbox)`).Scan(&written))
	require.Zero(t, written)
}

func TestServiceWaitsForItsServersAndTakesOrdersWithoutKafka(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), testShop(t, "single")
	require.NoError(t, s.prepare(ctx))
	url, database := testenv.ProxiedDatabase(t, s.ordersDB.Config().ConnString())
	broker := testenv.Proxy(t, s.servers.Brokers[0])
	database.Down()
	broker.Down()
	s.orders.env = append(s.orders.env, "DATABASE_URL="+url, "KAFKA_BROKERS= "+broker.Addr()+" ,")
	waitsFor := func(server string) {
		testenv.Eventually(t, "the service to wait for "+server, func() bool {
			require.NoError(t, s.orders.alive())
			status, body := send(t, s.orders, "GET /readyz", "")
			return status == http.StatusServiceUnavailable && strings.Contains(body, server) &&
				s.orders.process.Output().Count("waiting for "+server) > 0
		})
	}
	require.NoError(t, s.orders.launch(ctx))
	waitsFor("PostgreSQL")
	require.NoError(t, s.orders.stop(ctx))

	require.NoError(t, s.orders.launch(ctx))
	waitsFor("PostgreSQL")
	require.NoError(t, s.orders.call(ctx, http.MethodGet, "/healthz", nil, nil))
	_, err := s.order(ctx, "A", 1)
	require.ErrorContains(t, err, "503")

	database.Restore()
	waitsFor("Kafka")
	_, err = s.order(ctx, "A", 1)
	require.NoError(t, err)

	broker.Restore()
	require.NoError(t, s.orders.awaitReady(ctx))
	database.Blackhole()
	broker.Blackhole()
	waitsFor("PostgreSQL")
	require.NoError(t, s.orders.stop(ctx))
}

func TestBadSettingsGiveOneLineWithoutThePassword(t *testing.T) {
	t.Parallel()
	proxy := testenv.Proxy(t, testenv.Brokers(t)[0])
	proxy.Down()
	addr := proxy.Addr()
	absent := testenv.Name()
	url, err := stack.CreateDatabase(t.Context(), testenv.DatabaseURL(t), absent)
	require.NoError(t, err)
	require.NoError(t, stack.DropDatabase(t.Context(), testenv.DatabaseURL(t), absent))
	for setting, says := range map[string]string{
		"DATABASE_URL=": "set DATABASE_URL",
		"DATABASE_URL=postgres://app:hunter2%zz@" + addr + "/stock":          "percent-encode",
		"DATABASE_URL=" + testenv.DatabaseURL(t) + "&schema=public":          `"schema"`,
		"DATABASE_URL=" + testenv.DatabaseURL(t) + "&timezone=Mars":          `"Mars"`,
		"DATABASE_URL=host=127.0.0.1;password=hunter2":                       "semicolons",
		"DATABASE_URL=jdbc:postgresql://" + addr + "/stock?password=hunter2": "scheme",
		"DATABASE_PASSWORD_FILE=hunter2":                                     "DATABASE_PASSWORD_FILE",
		"KAFKA_BROKERS=":                                                     "set KAFKA_BROKERS",
		"INBOX_MODE=fast":                                                    "single, shared or batch",
		"LOG_LEVEL=loud":                                                     "LOG_LEVEL",
		"STOCK_TOPIC=a b":                                                    "STOCK_TOPIC",
		"HTTP_ADDR=" + addr:                                                  "set HTTP_ADDR",
		"DATABASE_URL=" + url:                                                "does not exist",
	} {
		p := &program{pkg: stockService, addr: stack.FreeAddr(),
			env: []string{"DATABASE_URL=postgres://app:hunter2@" + addr + "/stock", "KAFKA_BROKERS=" + addr, setting}}
		require.NoError(t, p.launch(t.Context()))
		t.Cleanup(p.process.Kill)
		require.Equal(t, 1, exitCode(t, p.process))
		output := p.process.Output()
		require.Contains(t, output.String(), says)
		require.Equal(t, 1, output.Count("\n"), output.String())
		require.NotContains(t, output.String(), "hunter2")
	}
}
