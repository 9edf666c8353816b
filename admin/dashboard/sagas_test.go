package dashboard_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pgonce/pgonce/admin/dashboard"
)

func TestAStuckSagaLeadsFromTheOverviewToItsHistory(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.register("shop")
	s.exec(`INSERT INTO {schema}.saga (id, name, tenant, consumer, status, step, stepped_at, stuck_at, entries, state, pending, history)
		SELECT id, 'checkout', 'acme', 'shop', 'running', 'shipment', now() - interval '2 hours', stuck_at, 1, '{"note": "<script>"}',
			'{"deadlines": [{"name": "reply", "due_at": "2031-01-02T03:04:05Z"}], "compensations": [{"type": "refund"}]}',
			ARRAY['{"what": "start", "type": "placed", "biz_id": "1", "sent": ["ship"]}'::json]
		FROM (VALUES ('<b>&1', now()), ('unhurried', NULL)) AS given (id, stuck_at)`)
	handler := s.handler(s.pool, dashboard.Config{})

	overview := get(t, handler, "/")
	assert.Contains(t, overview, "saga checkout has 1 stuck")
	stuck := get(t, handler, target(t, overview, `sagas`))
	assert.NotContains(t, stuck, "unhurried")
	assert.Contains(t, get(t, handler, "/sagas?minutes=90"), "unhurried")
	assert.Contains(t, get(t, handler, "/sagas?minutes=150"), "No saga matches")

	page := get(t, handler, target(t, stuck, `saga\?`))
	for _, want := range []string{"&lt;b&gt;&amp;1", "shipment, for 2 h", "2031-01-02 03:04:05", "refund", "&lt;script&gt;", "placed"} {
		assert.Contains(t, page, want)
	}
	for request, want := range map[string]int{"/sagas?minutes=-1": http.StatusBadRequest, "/sagas?status=done": http.StatusBadRequest, "/saga?id=2": http.StatusNotFound} {
		status, _ := send(handler, "GET "+request, "")
		assert.Equal(t, want, status, request)
	}
}
