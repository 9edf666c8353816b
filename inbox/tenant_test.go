package inbox_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// ofTenant is a record as a producer sends it for a tenant.
func ofTenant(tenant string, r inbox.Record) inbox.Record {
	r.Key = identity.Fold(tenant, r.Key)
	return with(r, wire.Source, identity.Fold(tenant, r.Headers[wire.Source]))
}

// noteTenant records, beside each effect, the message as its handler saw it, and the transaction.
func (w *world) noteTenant(after hook) hook {
	w.exec(`CREATE TABLE {schema}.seen (n bigserial, tenant text, message text, tx xid8 DEFAULT pg_current_xact_id())`)
	return func(ctx context.Context, tx handlerTx, m inbox.Message) error {
		err := tx.exec(`INSERT INTO {schema}.seen (tenant, message) VALUES ($1, $2)`, m.Tenant, identity.Plain(m.Tenant, m.Source)+" "+m.Key+" "+m.BizID)
		if err != nil || after == nil {
			return err
		}
		return after(ctx, tx, m)
	}
}

func (w *world) seenBy(tenant string) []string {
	return column[string](w, `SELECT message FROM {schema}.seen WHERE tenant = $1 ORDER BY n`, tenant)
}

func TestOnceAndOrderedWithinEachTenant(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		mended := make(chan struct{})
		c := w.start(inbox.Config{MaxAttempts: 1}, w.noteTenant(func(_ context.Context, _ handlerTx, m inbox.Message) error {
			select {
			case <-mended:
			default:
				if m.Tenant == "acme" && m.BizID == "k-0" {
					return errors.New("refused")
				}
			}
			return nil
		}))
		for range 2 {
			for _, tenant := range []string{"acme", "a/b", ""} {
				c.send(ofTenant(tenant, record("k", 0)), ofTenant(tenant, record("k", 1))).await()
			}
		}
		want := []string{"shop k k-0", "shop k k-1"}
		require.Equal(t, want, w.seenBy("a/b"))
		require.Equal(t, want, w.seenBy(""))
		require.Empty(t, w.seenBy("acme"))
		require.Contains(t, c.logs.String(), "source=shop type=changed tenant=acme topic=orders key=k ")

		close(mended)
		w.retry(false)
		w.awaitCount(aside, 0)
		require.Equal(t, want, w.seenBy("acme"))
	})
}

func TestATransactionHoldsOneTenant(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.start(inbox.Config{}, w.noteTenant(nil)).warm()
		var records []inbox.Record
		for i := range 15 {
			for _, tenant := range []string{"acme", "globex", ""} {
				rec := ofTenant(tenant, interleaved(15, 1)[i])
				// A producer that folds only the source puts several tenants under one key.
				oneKey := with(record("shared", i), wire.Source, identity.Fold(tenant, "shop"))
				records = append(records, rec, oneKey)
			}
		}
		c.send(records...).await()
		require.Equal(t, 64+len(records), w.count(effects))
		require.Zero(t, w.count(`(SELECT FROM {schema}.seen GROUP BY tx HAVING count(DISTINCT tenant) > 1) AS mixed`))
		require.Less(t, column[int](w, `SELECT count(DISTINCT tx) FROM {schema}.seen WHERE message LIKE 'shop k%'`)[0], 15, "interleaved tenants still get batches")
	}, shared, batch)
}

func TestRowsOfOneKeyRunOneTenantAtATime(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, batch), newGate("k-0")
	c := w.start(inbox.Config{}, w.noteTenant(g.hook)).warm()
	g.verdict <- inbox.Permanent(errors.New("refused"))
	c.send(record("k", 0)).await()
	for i := range 12 {
		c.send(with(record("k", i+1), wire.Source, identity.Fold([]string{"acme", "globex"}[i%2], "shop"))).await()
	}
	w.retry(false)
	w.awaitCount(aside, 0)
	require.Equal(t, ids("k", 13), w.applied("k"))
	require.Zero(t, w.count(`(SELECT FROM {schema}.seen GROUP BY tx HAVING count(DISTINCT tenant) > 1) AS mixed`))
}

func TestIdentifyKeepsOrNamesATenant(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.start(inbox.Config{Identify: func(rec inbox.Record) (inbox.Identity, error) {
		return inbox.Identity{Type: changed, BizID: "1001"}.ForTenant(rec.Headers["org"]), nil
	}}, w.noteTenant(nil))
	c.send(ofTenant("acme", record("k", 0)), with(record("k", 0), "org", "globex"), record("k", 0)).await()
	for _, tenant := range []string{"acme", "globex", ""} {
		require.Equal(t, []string{"orders k 1001"}, w.seenBy(tenant), tenant)
	}
	bad := with(record("k", 0), "org", "initech")
	bad.Payload = []byte("{")
	c.send(bad, with(record("long", 0), "org", strings.Repeat("t", 255))).await()
	require.Equal(t, 1, w.count(parkedRows+` AND key = 'k'`))
	require.Equal(t, 1, w.count(parkedRows+` AND reason LIKE '%hash the tenant'`))
	c.send(with(record("long", 1), "org", "hooli")).await()
	require.Equal(t, 2, w.count(aside+` WHERE key = 'long'`), "a record without an identity holds its key for every tenant")
}

// A consumer of the first release knows no tenants, and takes the folded source as it is.
func TestAReleasedConsumerAgreesOnATenantsIdentity(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	today := inbox.Identity{Source: "shop", Type: changed, BizID: "k-0"}.ForTenant("acme")
	released, other := inbox.Identity{Source: "pgonce-tenant:acme/shop", Type: changed, BizID: "k-0"}, today
	other = other.ForTenant("globex")
	require.Equal(t, released.IdempotencyKey("charge"), today.IdempotencyKey("charge"))
	require.NotEqual(t, other.IdempotencyKey("charge"), today.IdempotencyKey("charge"))

	c := w.start(inbox.Config{}, w.noteTenant(nil))
	added, err := c.Import(t.Context(), func(yield func(inbox.Identity, error) bool) { _ = yield(released, nil) && yield(today, nil) })
	require.NoError(t, err)
	require.EqualValues(t, 1, added)
	require.NoError(t, pgx.BeginFunc(t.Context(), w.db, func(tx pgx.Tx) error {
		_, err := c.Once(t.Context(), tx, other, func(context.Context, pgx.Tx) error { return nil })
		return err
	}))
	w.exec(`SELECT {schema}.claim('stock', {schema}.for_tenant('hooli', 'shop'), 'changed', 'k-0')`)
	for _, tenant := range []string{"acme", "globex", "hooli", "initech"} {
		c.send(ofTenant(tenant, record("k", 0))).await()
	}
	require.Equal(t, []string{"initech"}, column[string](w, `SELECT tenant FROM {schema}.seen`))
}
