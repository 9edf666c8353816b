package command

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

func TestSagasAreCountedListedAndShown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	assert.Contains(t, s.expect(0, "sagas").stdout, "There is no saga")
	s.exec(`INSERT INTO {schema}.saga (id, name, tenant, consumer, status, step, stepped_at, stuck_at, version, entries, state, pending, history)
		SELECT 'order-' || n, 'checkout', '', 'shop', 'running', 'shipment', now() - n * interval '1 hour', now() + (2 - n) * interval '1 hour', 1, 7, '{"cents": 5}',
			'{"deadlines": [{"name": "reply", "due_at": "2031-01-02T03:04:05Z"}], "compensations": [{"type": "release"}, {"type": "refund"}]}',
			ARRAY['{"what": "start", "type": "placed"}', '{"what": "step", "type": "charged", "sent": ["ship"], "detail": "\u001b[2J"}']::json[]
		FROM generate_series(1, 3) AS n`)

	assert.Regexp(t, `checkout +shop +running +shipment +3 +2 +3h0m`, s.expect(0, "sagas").stdout)
	assert.Regexp(t, `(?s)order-3 +running, stuck +shipment.*order-2`, s.expect(0, "sagas", "list", "--stuck").stdout)
	idle := decoded[[]admin.Saga](s, 0, "sagas", "list", "--idle-for", "150m")
	require.Len(t, idle, 1)
	assert.Equal(t, "order-3", idle[0].ID)

	shown := s.expect(0, "sagas", "show", "order-1").stdout
	for _, want := range []string{"shipment, for 1h0m", "reply at 2031-01-02T03:04:05.000Z", "refund, release", `{"cents": 5}`, "5 more", "charged"} {
		assert.Contains(t, shown, want)
	}
	assert.NotContains(t, shown, "\x1b")

	s.expect(3, "sagas", "show", "order-\xff")
	s.expect(2, "sagas", "show", "")
	s.expect(2, "sagas", "list", "--status", "done")
	s.expect(2, "sagas", "list", "--limit", "0")
	s.expect(2, "sagas", "list", "--idle-for", "soon")
}
