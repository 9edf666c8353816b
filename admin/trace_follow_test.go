package admin_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

// followUp enqueues an event of a tenant, whose type is its biz ID, and returns its ID.
func (b *books) followUp(tenant, bizID, correlation, cause, delay string) (id string) {
	b.t.Helper()
	require.NoError(b.t, b.pool.QueryRow(b.t.Context(), b.sql(`SELECT {schema}.schedule({schema}.for_tenant($1, 'shop'), 'orders', $2, '', 'k', $2,
		jsonb_strip_nulls(jsonb_build_object('pgonce_correlation', nullif($3, ''), 'pgonce_cause', nullif($4, ''))), delay => nullif($5, '')::interval)`),
		tenant, bizID, correlation, cause, delay).Scan(&id))
	return id
}

// traced lists the steps that are no event's later ones.
func traced(t *testing.T, a *admin.Admin, name string, o admin.TraceOptions) (all []string) {
	t.Helper()
	steps, err := a.TraceWith(t.Context(), name, o)
	require.NoError(t, err)
	for _, s := range steps {
		if s.What != "pending" {
			all = append(all, strings.Join(strings.Fields(s.What+" "+s.Tenant+" "+s.BizID), " "))
		}
	}
	return all
}

func TestTraceFollowsACorrelationAcrossServices(t *testing.T) {
	t.Parallel()
	orders, stock := newBooks(t), newBooks(t)
	both := orders.admin(orders.pool, admin.Config{Consumers: []admin.Database{{Pool: stock.pool, Schema: stock.schema}}})
	placed := orders.followUp("acme", "order", "", "", "")
	reserved := stock.followUp("acme", "reservation", placed, placed, "")
	stock.claim(`true`)
	orders.followUp("acme", "reminder", placed, reserved, "1 day")
	// These only share a biz ID or a key with the chain.
	stock.followUp("globex", "reservation", orders.followUp("globex", "order", "", "", ""), "", "")
	orders.followUp("acme", "another", "", "", "")

	want := []string{"enqueued acme order", "enqueued acme reservation", "applied acme reservation", "scheduled acme reminder"}
	for _, name := range []string{placed, strings.ToLower(reserved), "reminder"} {
		require.Equal(t, want, traced(t, both, name, admin.TraceOptions{}), name)
	}
	require.Equal(t, want, traced(t, both, "order", admin.TraceOptions{Tenant: "acme"}))
	require.Len(t, traced(t, both, "order", admin.TraceOptions{}), len(want)+2)
	require.Len(t, traced(t, both, "k", admin.TraceOptions{Tenant: "globex"}), 2)

	steps, err := both.Trace(t.Context(), placed)
	require.NoError(t, err)
	for _, s := range steps {
		require.Equal(t, []string{placed, "shop"}, []string{s.Correlation, s.Source})
		require.Equal(t, map[string]string{"reservation": placed, "reminder": reserved}[s.BizID], s.Cause)
	}

	// A producer may choose the correlation. Another producer's event is known only by its claim.
	stock.followUp("", "chosen", "request-7", "", "")
	require.Equal(t, []string{"enqueued chosen"}, traced(t, both, "request-7", admin.TraceOptions{}))
	stock.exec(`INSERT INTO {schema}.inbox (event_time, biz_id, consumer, source, type, occurrence, message_id) VALUES (now(), 'foreign', 'stock', 'erp', 'placed', '', 'e1')`)
	stock.followUp("", "reply", "e1", "e1", "")
	require.Equal(t, []string{"applied foreign", "enqueued reply"}, traced(t, both, "foreign", admin.TraceOptions{}))
}

func TestTraceSaysWhereItStopsFollowing(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	first := b.followUp("", "order", "", "", "")
	b.followUp("", "old", first, first, "")
	b.fill(10_000, `'other-' || i`)
	b.exec(`UPDATE {schema}.outbox SET created_at = now() - interval '2 days' WHERE biz_id = 'order'`)
	require.Equal(t, []string{"enqueued order"}, traced(t, b.Admin, "order", admin.TraceOptions{}), "nothing suggests that there are follow-ups")
	require.Equal(t, []string{"omitted", "enqueued old"}, traced(t, b.Admin, "old", admin.TraceOptions{}))

	b.followUp("", "new", first, first, "")
	require.Equal(t, []string{"omitted", "enqueued order", "enqueued new"}, traced(t, b.Admin, "order", admin.TraceOptions{}))
	require.Equal(t, []string{"enqueued order", "enqueued old", "enqueued new"}, traced(t, b.Admin, "order", admin.TraceOptions{Search: true}))

	recent := b.followUp("", "recent", "", "", "")
	require.Equal(t, []string{"enqueued recent"}, traced(t, b.Admin, "recent", admin.TraceOptions{}), "all that came after it was searched")
	b.exec(`SELECT {schema}.enqueue('shop', 'orders', 'tick', '', headers => jsonb_build_object('pgonce_correlation', $1::text)) FROM generate_series(1, 300)`, recent)
	steps := traced(t, b.Admin, "recent", admin.TraceOptions{})
	require.Len(t, steps, 202)
	require.Equal(t, []string{"omitted", "enqueued recent"}, steps[:2])
}
