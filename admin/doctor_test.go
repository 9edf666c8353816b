package admin_test

import (
	"context"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

// faults returns the fixes of the findings that are not ok, by level and check.
func faults(t *testing.T, a *admin.Admin, d admin.DoctorOptions) map[string]string {
	t.Helper()
	fixes := map[string]string{}
	for _, f := range a.Doctor(t.Context(), d) {
		if f.Level != "ok" {
			require.NotEmpty(t, f.Fix, f.Detail)
			fixes[f.Level+" "+f.Check] = f.Fix
		}
	}
	return fixes
}

func TestDoctorJudgesATopicByItsSettings(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	topic := testenv.TopicName(t)
	require.NoError(t, stack.CreateTopic(t.Context(), testenv.Brokers(t), topic, 1, map[string]string{"max.message.bytes": "50000", "retention.ms": "-1"}))
	b.exec(`UPDATE {schema}.inbox_consumer SET topics = ARRAY[$1]`, topic)
	a := b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: testenv.Brokers(t)}})

	found := faults(t, a, admin.DoctorOptions{})
	require.Contains(t, found["warning size"], "max.message.bytes")
	require.Contains(t, found["warning retention"], "retention.ms")
	require.Contains(t, found["warning replication"], "min.insync.replicas")
	require.NotContains(t, found, "error topic")

	require.Contains(t, faults(t, a, admin.DoctorOptions{InboxRetention: -1}), "warning retention", "the consumer's own setting counts")

	b.exec(`UPDATE {schema}.inbox_consumer SET retention = NULL`)
	found = faults(t, a, admin.DoctorOptions{MaxEventBytes: 40_000, Topics: []string{testenv.TopicName(t)}})
	require.NotContains(t, found, "warning size")
	require.NotContains(t, found, "warning retention")
	require.Contains(t, found, "error topic")
}

func TestDoctorNamesWhatIsUnreachableOrUnmigrated(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	found := faults(t, b.admin(b.pool, admin.Config{
		Consumers: []admin.Database{{Pool: b.pool, Schema: "unmigrated"}, {Pool: testenv.Connect(t, "postgres://"+stack.FreeAddr()+"/stock")}},
		Kafka:     &kafka.Config{Brokers: []string{stack.FreeAddr()}},
	}), admin.DoctorOptions{})
	require.Contains(t, found["error migrations"], "relay migrate --schema unmigrated")
	require.Contains(t, found, "error connection")
	require.Contains(t, found, "error kafka")
	require.Contains(t, found, "warning relay", "the outbox is checked all the same")
}

func TestDoctorsFixMendsACachedSequence(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`ALTER SEQUENCE {schema}.outbox_position CACHE 20`)
	fix := faults(t, b.Admin, admin.DoctorOptions{})["error sequence"]
	require.Contains(t, fix, "CACHE 1")
	b.exec(strings.TrimPrefix(fix, "run: "))
	require.NotContains(t, faults(t, b.Admin, admin.DoctorOptions{}), "error sequence")

	// A reset sequence that has since passed the mark again.
	b.enqueue("a", "b")
	b.publishAll()
	b.exec(`UPDATE {schema}.outbox SET created_at = now() + interval '1 second' WHERE position = 1`)
	require.Contains(t, faults(t, b.Admin, admin.DoctorOptions{})["error sequence"], "relay repair")
}

func TestTheRunbooksGrantsAreEnough(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	owner, err := url.Parse(server.URL())
	require.NoError(t, err)
	b := newBooksOn(t, testenv.Connect(t, server.URL()))
	superuser := testenv.Connect(t, server.AdminURL("postgres"))
	role := func(name string) *pgxpool.Pool {
		_, err := superuser.Exec(t.Context(), `CREATE ROLE `+name+` LOGIN PASSWORD 'test'`)
		require.NoError(t, err)
		owner.User = url.UserPassword(name, "test")
		return testenv.Connect(t, owner.String())
	}
	producer, relaying, consumer, operator, bare := role("producer"), role("relay"), role("consumer"), role("operator"), role("bare")
	runbook, err := os.ReadFile("../docs/deploying.md")
	require.NoError(t, err)
	grants := regexp.MustCompile("(?s)## Privileges.*?```sql\n(.*?)```").FindSubmatch(runbook)
	b.exec(strings.ReplaceAll(string(grants[1]), "pgonce", b.schema))

	_, err = producer.Exec(t.Context(), b.sql(`
		SELECT {schema}.enqueue('shop', 'orders', 'placed', ''), {schema}.cancel('shop', 'placed', 'none'),
			{schema}.enqueue('shop', 'orders', 'placed', '', deliver_at => now())`))
	require.NoError(t, err)
	require.NotContains(t, faults(t, b.admin(relaying, admin.Config{}), admin.DoctorOptions{}), "error privileges")
	stop := b.relay(relaying, relay.Config{Retention: time.Millisecond, Archive: true})
	testenv.Eventually(t, "events to be published and archived", func() bool {
		b.enqueue("more")
		return len(b.texts(`SELECT id FROM {schema}.outbox_archive WHERE scheduled_at IS NOT NULL`)) > 0
	})
	stop()

	in, err := inbox.New(consumer, inbox.Config{Consumer: "stock", Schema: b.schema})
	require.NoError(t, err)
	require.NoError(t, pgx.BeginFunc(t.Context(), consumer, func(tx pgx.Tx) error {
		_, err := in.Once(t.Context(), tx, inbox.Identity{Source: "shop", Type: "placed", BizID: "once"}, func(context.Context, pgx.Tx) error { return nil })
		return err
	}))

	b.Admin = b.admin(operator, admin.Config{})
	b.status()
	b.reconcile(admin.ReconcileOptions{Repair: true, Grace: -1})
	_, err = b.TraceWith(t.Context(), "more", admin.TraceOptions{Archives: true})
	require.NoError(t, err)
	b.enqueue("again")
	b.claim(`biz_id = 'again'`)
	_, err = b.reprocess(admin.ReprocessOptions{BizID: "again"})
	require.NoError(t, err)
	erased, err := b.Erase(t.Context(), admin.EraseOptions{Key: "a", By: "test", Reason: "test", Discard: true})
	require.NoError(t, err)
	require.EqualValues(t, 1, erased.Aside)
	for _, sel := range []admin.Selector{{BizID: "x"}, {Consumer: "stock", Source: "shop", Type: "placed", BizID: "x"}} {
		_, err = b.Park(t.Context(), sel, "")
		require.NoError(t, err)
		b.listed(sel)
		_, err = b.Retry(t.Context(), sel, admin.RetryOptions{Force: true})
		require.NoError(t, err)
		changes(t, 0)(b.Discard(t.Context(), sel, admin.DiscardOptions{By: "test", Reason: "test"}))
	}

	b.exec(`GRANT USAGE ON SCHEMA {schema} TO bare; GRANT SELECT ON {schema}.schema_version TO bare`)
	b.exec(strings.TrimPrefix(faults(t, b.admin(bare, admin.Config{}), admin.DoctorOptions{})["error privileges"], "as the owner, run: "))
	for fault := range faults(t, b.admin(bare, admin.Config{}), admin.DoctorOptions{}) {
		require.Contains(t, []string{"warning durability", "warning relay", "warning kafka"}, fault)
	}
}
