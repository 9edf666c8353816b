package dashboard_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin/dashboard"
)

func TestLinksAndFormsKeepToATenant(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.register("stock")
	s.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at)
		SELECT 'stock', 'orders', {schema}.for_tenant(tenant, 'k'), {schema}.for_tenant(tenant, 'shop'), 'placed', '1001', '', '', now()
		FROM unnest(ARRAY['acme', 'globex', '', $1]) AS tenant`, markup)
	handler := s.handler(s.pool, dashboard.Config{})
	require.NotContains(t, get(t, handler, "/parked?consumer=stock")+get(t, handler, "/search?biz_id=1001"), "<img id=injected")

	list := get(t, handler, "/parked?consumer=stock&tenant=acme")
	require.NotContains(t, list, "globex")
	message := get(t, handler, target(t, list, `message\?`))
	require.Contains(t, message, "<dt>Tenant<dd>acme")
	timeline := get(t, handler, target(t, message, `search\?`))
	require.NotContains(t, timeline, "globex")
	require.Contains(t, get(t, handler, target(t, timeline, `message\?`)), "<dt>Tenant<dd>acme")

	for page, action := range map[string]string{
		get(t, handler, target(t, list, `confirm\?action=retry-all`)): "retry-all",
		get(t, handler, "/erase?key=k&tenant=globex"):                 "erase",
	} {
		status, body := send(handler, "POST "+target(t, page, action+`\?`), hiddenFields(page)+"reason=asked&discard=yes")
		require.Less(t, status, http.StatusBadRequest, body)
	}
	require.Equal(t, 2, s.parked())
	require.Equal(t, 1, s.count(`inbox_aside WHERE parked_at IS NULL AND source LIKE '%acme%'`))
	require.Zero(t, s.count(`inbox_aside WHERE source LIKE '%globex%'`))
}
