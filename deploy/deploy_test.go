// Package deploy_test checks the alert rules and the Grafana dashboard.
package deploy_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const rulesFile, grafanaFile = "prometheus/alerts.yml", "grafana/pgonce.json"

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(name)
	require.NoError(t, err)
	return string(text)
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), testenv.Program(t, "promtool"), args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// matches returns the first group of each match.
func matches(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

func grafanaQueries(t *testing.T) (queries []string) {
	t.Helper()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(read(t, grafanaFile)), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "5m"))
		}
	}
	require.NotEmpty(t, queries)
	return queries
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	t.Parallel()
	promtool(t, "test", "rules", "prometheus/alerts_test.yml")
}

func TestEveryAlertIsTestedAndInTheRunbook(t *testing.T) {
	t.Parallel()
	alerts := matches(`- alert: (\w+)`, read(t, rulesFile))
	require.NotEmpty(t, alerts)
	require.Subset(t, matches(`alertname: (\w+)`, read(t, "prometheus/alerts_test.yml")), alerts)
	require.ElementsMatch(t, alerts, matches("(?m)^\\| `(Pgonce\\w+)`", read(t, "../docs/monitoring.md")))
}

func TestGrafanaQueriesAreValid(t *testing.T) {
	t.Parallel()
	rules := "groups:\n- name: grafana\n  rules:\n"
	for i, query := range grafanaQueries(t) {
		rules += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, query)
	}
	file := filepath.Join(t.TempDir(), "rules.yml")
	require.NoError(t, os.WriteFile(file, []byte(rules), 0o600))
	promtool(t, "check", "rules", file)
}

func TestEveryMetricAndLabelInUseIsServed(t *testing.T) {
	t.Parallel()
	queries := read(t, rulesFile) + strings.Join(grafanaQueries(t), "\n")
	// Each pattern must match a line that is served. A recorded name has a colon before it.
	var wanted []string
	for _, name := range matches(`[^:](pgonce_\w+)`, queries+read(t, grafanaFile)) {
		wanted = append(wanted, "^"+name+"[{ ]")
	}
	for _, match := range regexp.MustCompile(`by \(([^)]*)\) \((?:\w+\()?(pgonce_\w+)`).FindAllStringSubmatch(queries, -1) {
		for label := range strings.SplitSeq(match[1], ", ") {
			if label != "job" { // Prometheus adds it.
				wanted = append(wanted, "^"+match[2]+`\S*[{,]`+label+"=")
			}
		}
	}
	for _, results := range matches(`result=~"([^"]*)"`, queries) {
		for result := range strings.SplitSeq(results, "|") {
			wanted = append(wanted, `^pgonce_inbox_messages_total\S*result="`+result+`"`)
		}
	}
	wanted = slices.Compact(slices.Sorted(slices.Values(wanted)))
	require.Greater(t, len(wanted), 25)
	defer func() {
		if t.Failed() {
			t.Logf("not served: %q", wanted)
		}
	}()

	// The stock service's own relay brings it an order, so one of each sees all there is to count.
	database, orders, group := testenv.Database(t), testenv.Topic(t, 1), testenv.Name()
	start := func(pkg string, args ...string) string {
		addr := stack.FreeAddr()
		testenv.Start(t, stack.Command{Path: testenv.Build(t, "github.com/pgonce/pgonce/"+pkg), Args: args, Env: []string{
			"DATABASE_URL=" + database, "KAFKA_BROKERS=" + strings.Join(testenv.Brokers(t), ","), "HTTP_ADDR=" + addr, "ADMIN_ADDR=" + addr,
			"ORDERS_TOPIC=" + orders, "STOCK_TOPIC=" + testenv.Topic(t, 1), "KAFKA_GROUP=" + group, "PGONCE_GROUPS=stock-service=" + group,
		}})
		testenv.Eventually(t, pkg+" to be ready", func() bool { return get(t, addr, "/readyz") != "" })
		return addr
	}
	service, relay := start("examples/stock-service"), start("cmd/relay", "run")
	// Only a relay of many outboxes has the labels database and schema.
	fleet := start("cmd/relay", "run", "--schemas", "pgonce")
	_, err := testenv.Connect(t, database).Exec(t.Context(),
		`SELECT pgonce.enqueue('test', $1, 'order.placed', '{"id":"1","sku":"A","quantity":1}')`, orders)
	require.NoError(t, err)

	_, err = testenv.Connect(t, database).Exec(t.Context(), `INSERT INTO pgonce.saga (id, name, tenant, consumer) VALUES ('1', 'checkout', '', 'shop')`)
	require.NoError(t, err)

	testenv.Eventually(t, "every metric to be served", func() bool {
		served := get(t, service, "/metrics") + get(t, relay, "/metrics") + get(t, fleet, "/metrics")
		wanted = slices.DeleteFunc(wanted, func(pattern string) bool { return regexp.MustCompile("(?m)" + pattern).MatchString(served) })
		return len(wanted) == 0
	})
}

// get returns the body of a successful answer, or nothing.
func get(t *testing.T, addr, path string) string {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+addr+path, nil)
	require.NoError(t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		return ""
	}
	return string(body)
}
