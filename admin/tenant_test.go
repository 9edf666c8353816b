package admin_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

// newTenantBooks has invoice 1001, under one key, for two tenants and for none. Each is published, and scheduled too.
func newTenantBooks(t *testing.T, key string) *books {
	b := newBooks(t)
	b.exec(`SELECT {schema}.schedule({schema}.for_tenant(tenant, 'shop'), 'orders', 'placed', 'x', $1, '1001', delay => delay)
		FROM unnest('{acme, "a/%", ""}'::text[]) AS tenant, unnest('{NULL, 1 day}'::interval[]) AS delay`, key)
	b.publishAll()
	b.claim(`true`)
	return b
}

func (b *books) parkAllInInbox() {
	b.exec(`INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, reason)
		SELECT 'stock', topic, {schema}.stored_form(key), source, type, biz_id, '', id, now(), 'secret' FROM {schema}.outbox ORDER BY source COLLATE "C"`)
}

func tenantsOf(messages []admin.Message) (tenants []string) {
	for _, m := range messages {
		tenants = append(tenants, m.Tenant)
	}
	return tenants
}

func TestSelectorsKeepToATenant(t *testing.T) {
	t.Parallel()
	// The long key fits an inbox as it is only without a tenant.
	for _, key := range []string{"k", strings.Repeat("k", 250)} {
		b, ctx := newTenantBooks(t, key), t.Context()
		for _, o := range []admin.ReprocessOptions{{Key: key}, {BizID: "1001"}, {Topic: "orders"}, {}} {
			o.Consumer, o.Tenant, o.DryRun = "stock", "acme", true
			report, err := b.Reprocess(ctx, o)
			require.NoError(t, err)
			require.EqualValues(t, 1, report.Events, "%+v", o)
		}
		b.parkAllInInbox()
		b.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key, parked_at) SELECT position, topic, key, now() FROM {schema}.outbox`)
		for sel, want := range map[admin.Selector][]string{
			{BizID: "1001"}:                                     {"acme", "a/%", ""},
			{Tenant: "a/%"}:                                     {"a/%"},
			{Tenant: "acme", BizID: "1001"}:                     {"acme"},
			{Tenant: "acme", Key: key}:                          {"acme"},
			{Tenant: "acme", Source: "shop"}:                    {"acme"},
			{Tenant: "acme", Source: "pgonce-tenant:acme/shop"}: {"acme"},
			{Tenant: "a"}:                                       nil,
			{Key: key}:                                          {""},
			{Source: "shop"}:                                    {""},
		} {
			scheduled, _, err := b.Scheduled(ctx, sel, "", 10)
			require.NoError(t, err)
			require.ElementsMatch(t, want, tenantsOf(scheduled), "%+v", sel)
			for _, sel.Consumer = range []string{"", "stock"} {
				parked, err := b.Parked(ctx, sel, 10)
				require.NoError(t, err)
				require.ElementsMatch(t, want, tenantsOf(parked), "%+v", sel)
				for _, m := range parked {
					again, err := b.Parked(ctx, admin.Selector{Consumer: m.Consumer, Tenant: m.Tenant, Source: m.Source, Key: m.Key}, 10)
					require.NoError(t, err)
					require.Equal(t, "shop", m.Source)
					require.Equal(t, []admin.Message{m}, again, "what a list shows chooses that message")
				}
			}
		}
		changes(t, 1)(b.Retry(ctx, admin.Selector{Consumer: "stock", Tenant: "acme"}, admin.RetryOptions{}))
		changes(t, 1)(b.Retry(ctx, admin.Selector{Tenant: "acme"}, admin.RetryOptions{}))
		changes(t, 1)(b.Discard(ctx, admin.Selector{Consumer: "stock", Tenant: "a/%"}, admin.DiscardOptions{By: "test", Reason: "gone"}))
		changes(t, 1)(b.CancelScheduled(ctx, admin.Selector{Tenant: "acme"}))
		changes(t, 1)(b.Park(ctx, admin.Selector{Consumer: "stock", Tenant: "acme", Source: "shop", Type: "placed", BizID: "1002"}, ""))
		require.Equal(t, []string{"pgonce-tenant:acme/shop"}, b.texts(`SELECT source FROM {schema}.inbox_intercept`))
		_, err := b.Parked(ctx, admin.Selector{Consumer: "stock", Tenant: "\x00"}, 10)
		require.ErrorIs(t, err, admin.ErrInvalid)
	}
}

func TestReplayAndAnomaliesKeepToATenant(t *testing.T) {
	t.Parallel()
	b, ctx := newTenantBooks(t, "k"), t.Context()
	changes(t, 1)(b.Replay(ctx, admin.ReplayOptions{Selector: admin.Selector{Tenant: "acme"}, Until: time.Now().Add(time.Hour), DryRun: true}))
	b.exec(`INSERT INTO {schema}.inbox_mismatch (consumer, topic, key, source, type, biz_id, occurrence, message_id, payload_hash, parked, origin)
		SELECT 'stock', topic, key, source, type, biz_id, '', id, 1, false, '' FROM {schema}.outbox`)
	found, err := b.Anomalies(ctx, admin.AnomalySelector{Tenant: "acme"}, 10)
	require.NoError(t, err)
	require.Len(t, found, 1)
	require.Equal(t, []string{"acme", "shop", "k"}, []string{found[0].Tenant, found[0].Source, found[0].Key})
	changes(t, 1)(b.ClearAnomalies(ctx, admin.AnomalySelector{Tenant: "acme"}))
}

func TestEraseTakesOnlyTheTenantThatItNames(t *testing.T) {
	t.Parallel()
	for name, what := range map[string]admin.EraseOptions{"key": {Key: "k"}, "biz ID": {BizID: "1001"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newTenantBooks(t, "k")
			b.parkAllInInbox()
			what.By, what.Reason, what.Discard = "test", "asked", true
			for _, what.Tenant = range []string{"", "acme"} {
				report, err := b.Erase(t.Context(), what)
				require.NoError(t, err)
				require.Equal(t, []int64{1, 1, 1}, []int64{report.Events, report.Scheduled, report.Aside})
			}
			for _, table := range []string{"outbox WHERE topic <> ''", "outbox_scheduled", "inbox_aside WHERE reason = 'secret'"} {
				require.Equal(t, []string{"a/%"}, b.texts(`SELECT {schema}.tenant_of(source) FROM {schema}.`+table), table)
			}
			require.Empty(t, b.texts(`SELECT failure FROM {schema}.inbox_discarded WHERE failure <> ''`))
			for tenant, want := range map[string]int{"acme": 1, "a/%": 0} {
				steps, err := b.TraceWith(t.Context(), what.Key+what.BizID, admin.TraceOptions{Tenant: tenant})
				require.NoError(t, err)
				erasures := 0
				for _, s := range steps {
					if s.What == "erasure" {
						erasures++
					} else {
						require.Equal(t, tenant, s.Tenant)
					}
				}
				require.Greater(t, len(steps), erasures)
				require.Equal(t, want, erasures)
			}
		})
	}
}
