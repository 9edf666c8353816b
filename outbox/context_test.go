package outbox_test

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/baggage"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/outbox"
)

func TestSQLAndGoFoldATenantAlike(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	describe := strings.ReplaceAll(describeSQL, "{s}", r.schema)
	const room = 255 - len("pgonce-tenant:/shop")
	for _, c := range []struct{ tenant, key, refusal string }{
		{"", "k", ""}, {"acme", "k", ""}, {"acme", "", ""}, {" é/%2F'\n", "a/b", ""}, {"acme", "pgonce-tenant:acme/k", ""},
		{strings.Repeat("t", room), "k", ""},
		{strings.Repeat("t", room+1), "k", "1 bytes over the limit of 255: shorten or hash the tenant"},
		{strings.Repeat("/", 100), "k", "shorten or hash the tenant"},
		{"acme", strings.Repeat("k", 1024-len("pgonce-tenant:acme/")), ""},
		{"acme", strings.Repeat("k", 1024), "shorten or hash the key"},
	} {
		for _, delay := range []time.Duration{0, time.Hour} {
			fromGo, goErr := r.enqueueFromGo(" shop ", outbox.Event{Topic: "orders", Type: "placed", Tenant: c.tenant, Key: c.key, Delay: delay})
			var fromSQL, tenant string
			sqlErr := r.pool.QueryRow(r.Context(), strings.ReplaceAll(`SELECT {s}.tenant_of(source), {s}.schedule(source, 'orders', 'placed', '', $2, delay => nullif($3::interval, '0'))
				FROM {s}.for_tenant($1, ' shop ') AS source`, "{s}", r.schema), c.tenant, c.key, delay).Scan(&tenant, &fromSQL)
			if c.refusal != "" {
				require.ErrorContains(t, goErr, c.refusal)
				require.ErrorContains(t, sqlErr, c.refusal)
				continue
			}
			require.NoError(t, errors.Join(goErr, sqlErr))
			require.Equal(t, c.tenant, tenant)
			require.Equal(t, r.texts(describe, fromGo), r.texts(describe, fromSQL))
		}
	}
	stored := r.stored()
	require.Equal(t, []string{"shop", "k", ""}, []string{stored[0].Source, stored[0].Key, string(stored[0].Headers)}, "without a tenant nothing is added")
	require.Equal(t, []string{"pgonce-tenant:acme/shop", "pgonce-tenant:acme/k"}, []string{stored[2].Source, stored[2].Key})

	for _, text := range []string{"acme/shop", "pgonce-tenant:/a", "pgonce-tenant:a/", "pgonce-tenant:a%2f/b", "pgonce-tenant:%252F/\n", " pgonce-tenant:a/b"} {
		tenant, _ := identity.Unfold(text)
		require.Equal(t, []string{tenant}, r.texts("SELECT "+r.schema+".tenant_of($1)", text), text)
	}
	_, err := outbox.New(outbox.Config{Source: "pgonce-tenant:acme/shop"})
	require.ErrorContains(t, err, "Event.Tenant")
	_, err = r.enqueueFromGo("shop", outbox.Event{Topic: "orders", Type: "placed", Tenant: "a\x00"})
	require.ErrorContains(t, err, "Event.Tenant holds a NUL")
}

func TestTheContextsTenantIsTheDefaultAndCancelKeepsToIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	acme, reminder := outbox.WithTenant(t.Context(), "acme"), outbox.Event{Topic: "orders", Type: "remind", BizID: "1001", Delay: time.Hour}
	events := []outbox.Event{reminder, reminder, reminder}
	events[1].Tenant, events[2].Tenant = "globex", "initech"
	waiting := func() []string {
		return r.texts("SELECT " + r.schema + ".tenant_of(source) FROM " + r.schema + ".outbox_scheduled ORDER BY seq")
	}
	r.inTx(func(tx pgx.Tx) {
		_, err := r.box.EnqueueMany(acme, tx, events)
		require.NoError(t, err)
		_, err = r.box.Enqueue(outbox.WithTenant(acme, ""), tx, reminder)
		require.NoError(t, err)
	})
	require.Empty(t, events[0].Tenant, "the caller's events stay as they are")
	require.Equal(t, []string{"acme", "globex", "initech", ""}, waiting())

	r.inTx(func(tx pgx.Tx) {
		for _, want := range []bool{true, false} {
			inTime, err := r.box.Cancel(acme, tx, reminder)
			require.NoError(t, err)
			require.Equal(t, want, inTime)
		}
	})
	r.texts("SELECT " + r.schema + ".cancel(" + r.schema + ".for_tenant('initech', 'shop'), 'remind', '1001')::text")
	require.Equal(t, []string{"globex", ""}, waiting())
}

func TestAConsumedMessageThatIsPublishedAgainKeepsItsTenantOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	m := message.NewMessage("u", nil)
	m.Metadata = message.Metadata{wire.Source: identity.Fold("acme", "billing"), wire.Key: identity.Fold("acme", "k")}
	r.inTx(func(tx pgx.Tx) { require.NoError(t, r.box.Publisher(tx).Publish("orders", m)) })
	require.Equal(t, []string{identity.Fold("acme", "shop"), identity.Fold("acme", "k")}, []string{r.stored()[0].Source, r.stored()[0].Key})
}

func TestOnEnqueueSeesEveryEventBeforeItIsChecked(t *testing.T) {
	t.Parallel()
	r, refused := newRig(t, ""), errors.New("refused")
	box, err := outbox.New(outbox.Config{Source: "shop", Schema: r.schema})
	require.NoError(t, err)
	box.OnEnqueue(func(_ context.Context, e *outbox.Event) error {
		switch e.Headers["seen"] = e.Tenant; e.Type {
		case "forbidden":
			return refused
		case "spoiled":
			e.Headers[wire.ID] = "mine"
		}
		return nil
	})
	ctx, e := outbox.WithTenant(t.Context(), "acme"), outbox.Event{Topic: "orders", Type: "placed", Headers: map[string]string{}}
	must := func(_ string, err error) { require.NoError(t, err) }
	r.inTx(func(tx pgx.Tx) {
		_, err := box.EnqueueMany(ctx, tx, []outbox.Event{e, {Topic: "orders", Type: "forbidden"}})
		require.ErrorIs(t, err, refused)
		_, err = box.Enqueue(ctx, tx, outbox.Event{Topic: "orders", Type: "spoiled"})
		require.ErrorContains(t, err, "reserved")

		var batch pgx.Batch
		must(box.Enqueue(ctx, tx, e))
		must(box.EnqueueQueued(ctx, tx, e))
		must(box.EnqueueInBatch(ctx, &batch, e))
		require.NoError(t, tx.SendBatch(ctx, &batch).Close())
		require.NoError(t, box.Publisher(tx).Publish("orders", message.NewMessageWithContext(ctx, "u", nil)))
	})
	r.inSQLTx(func(tx *sql.Tx) { must(box.EnqueueSQL(ctx, tx, e)) })
	require.Equal(t, []string{"acme", "acme", "acme", "acme", "acme"}, r.texts("SELECT headers ->> 'seen' FROM "+r.schema+".outbox"))
	require.Empty(t, e.Headers, "the caller's map stays as it is")
}

func TestBaggageIsBoundedAndLeavesTheApplicationsHeaderAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	for _, valueBytes := range []int{1, 300} {
		var bag baggage.Baggage
		for i := range 200 {
			name, value := "m"+strconv.Itoa(i), strings.Repeat("v", valueBytes)
			switch i {
			case 0:
				value = strings.Repeat("huge", 10_000)
			case 1:
				value = ""
			}
			member, err := baggage.NewMemberRaw(name, value)
			require.NoError(t, err)
			bag, err = bag.SetMember(member)
			require.NoError(t, err)
		}
		r.inTx(func(tx pgx.Tx) {
			_, err := r.box.Enqueue(baggage.ContextWithBaggage(t.Context(), bag), tx, outbox.Event{Topic: "orders", Type: "placed", Headers: map[string]string{"baggage": "two suitcases"}})
			require.NoError(t, err)
		})
	}
	require.Len(t, r.stored(), 2)
	for _, e := range r.stored() {
		headers, err := e.Metadata()
		require.NoError(t, err)
		require.Equal(t, "two suitcases", headers["baggage"])
		sent, err := baggage.Parse(headers[wire.Baggage])
		require.NoError(t, err)
		require.Equal(t, "m1", sent.Member("m1").Key())
		require.LessOrEqual(t, len(headers[wire.Baggage]), wire.MaxBaggageBytes)
		require.True(t, 20 < sent.Len() && sent.Len() <= wire.MaxBaggageMembers, sent.Len())
	}
}

func TestEachPublishedMessageHasItsOwnContextsTenant(t *testing.T) {
	t.Parallel()
	r := newRig(t, "")
	var messages []*message.Message
	for _, tenant := range []string{"acme", "globex", ""} {
		messages = append(messages, message.NewMessageWithContext(outbox.WithTenant(t.Context(), tenant), "1001", nil))
	}
	r.inTx(func(tx pgx.Tx) { require.NoError(t, r.box.Publisher(tx).Publish("orders", messages...)) })
	require.Equal(t, []string{"acme", "globex", ""}, r.texts("SELECT "+r.schema+".tenant_of(source) FROM "+r.schema+".outbox ORDER BY position"))
}
