package command

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
)

func TestTwoTenantsInvoicesFromProducerToOperator(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ids := s.enqueue(outbox.Event{Tenant: "acme", BizID: "1001"}, outbox.Event{Tenant: "globex", BizID: "1001"})
	s.enqueue(outbox.Event{Tenant: "acme", BizID: "receipt", Headers: map[string]string{wire.Correlation: ids[0], wire.Cause: ids[0]}})
	s.start("relay")
	c := s.consume(s.pool, map[string]string{"1001": "no such customer"})
	testenv.Eventually(t, "both to be parked", func() bool { return len(decoded[[]admin.Message](s, 0, "parked", "list", "--consumer=stock")) == 2 })

	list := s.expect(0, "parked", "list", "--consumer=stock", "--tenant=globex").stdout
	require.Contains(t, list, "1001 (tenant globex)")
	require.NotRegexp(t, "acme|pgonce-tenant", list)
	s.expect(2, "parked", "retry", "--consumer=stock", "--tenant=")
	c.accept("1001")
	require.Equal(t, "retried: 1\n", s.expect(0, "parked", "retry", "--consumer=stock", "--tenant=acme", "--key=1001").stdout)
	require.ElementsMatch(t, []string{"receipt", "1001"}, c.await(t, 2))

	trace := s.expect(0, "trace", "1001", "--tenant=acme").stdout
	require.Regexp(t, `enqueued .* receipt \(tenant acme\) .* caused by `+ids[0], trace)
	require.NotContains(t, trace, "globex")

	require.Contains(t, s.expect(3, "erase", "--biz-id=1001", "--dry-run").stderr, "add --tenant")
	require.EqualValues(t, 1, decoded[admin.EraseReport](s, 0, "erase", "--biz-id=1001", "--tenant=globex", "--dry-run").Aside)
}
