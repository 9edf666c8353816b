package admin_test

import (
	"context"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

var givenUp = admin.DiscardOptions{By: "test", Reason: "test"}

// fillForOperator gives every operation something to work on.
func (b *books) fillForOperator() {
	b.t.Helper()
	b.enqueue("café", "lost", "refused", "too-large")
	b.publishAll()
	b.claim(`biz_id = 'café'`)
	b.setAside("refused", true)
	b.setAside("too-large", true)
	b.setAsideInInbox("café", true, false)
	b.setAsideInInbox("failing", true, false)
	b.noteAnomalies()
}

// everyChange has one call of each kind that changes something in fillForOperator's schema.
func everyChange(a *admin.Admin) map[string]func(context.Context) (int64, error) {
	retry := func(sel admin.Selector) func(context.Context) (int64, error) {
		return func(ctx context.Context) (int64, error) { return a.Retry(ctx, sel, admin.RetryOptions{}) }
	}
	discard := func(sel admin.Selector) func(context.Context) (int64, error) {
		return func(ctx context.Context) (int64, error) { return a.Discard(ctx, sel, givenUp) }
	}
	return map[string]func(context.Context) (int64, error){
		"retry in the outbox":   retry(admin.Selector{BizID: "refused"}),
		"retry in an inbox":     retry(admin.Selector{Consumer: "stock", BizID: "failing"}),
		"discard in the outbox": discard(admin.Selector{BizID: "too-large"}),
		"discard in an inbox":   discard(admin.Selector{Consumer: "stock", BizID: "café"}),
		"park": func(ctx context.Context) (int64, error) {
			return a.Park(ctx, admin.Selector{Consumer: "stock", Source: "shop", Type: "placed", BizID: "crashes"}, "")
		},
		"replay": func(ctx context.Context) (int64, error) {
			return a.Replay(ctx, admin.ReplayOptions{Selector: admin.Selector{BizID: "café"}})
		},
		"repair": func(ctx context.Context) (int64, error) {
			report, err := a.Reconcile(ctx, admin.ReconcileOptions{Consumer: "stock", Repair: true})
			return report.Repaired, err
		},
		"clear": func(ctx context.Context) (int64, error) {
			return a.ClearAnomalies(ctx, admin.AnomalySelector{Kind: "rewind"})
		},
	}
}

func TestNoChangeIsAnsweredAsDoneWhileTheStandbyLacksIt(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	b := newBooksOn(t, testenv.Connect(t, primary.URL()))
	b.fillForOperator()
	standby := testenv.SynchronousStandby(t, primary)
	superuser := testenv.Connect(t, primary.AdminURL("postgres"))
	hasty := b.admin(testenv.Connect(t, primary.URL()+"&synchronous_commit=local&client_min_messages=error"), admin.Config{})
	standby.CutReplication()

	// On the second try most of them find their work done, by a commit that the standby lacks.
	for try := range 2 {
		for name, change := range everyChange(hasty) {
			result := make(chan error, 1)
			go func() {
				_, err := change(t.Context())
				result <- err
			}()
			testenv.Eventually(t, name+" to end", func() bool {
				_, err := superuser.Exec(t.Context(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
				require.NoError(t, err)
				return len(result) > 0
			})
			require.ErrorContains(t, <-result, "check that the synchronous standby is up", "%s, try %d", name, try)
		}
	}
	_, err := hasty.Status(t.Context())
	require.NoError(t, err, "an operator can still look")
	_, err = everyChange(hasty)["clear"](t.Context())
	require.ErrorContains(t, err, "no answer to a commit within", "nobody has cancelled this wait")

	standby.RestoreReplication()
	changes(t, 0)(everyChange(hasty)["discard in an inbox"](t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	b.pool = testenv.Connect(t, standby.URL())
	require.Equal(t, []string{"café"}, b.texts(`SELECT biz_id FROM {schema}.inbox_discarded`))
}

func TestAnOldPrimaryThatTurnsReadOnlyIsLeft(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	b := newBooksOn(t, testenv.Connect(t, primary.URL()))
	b.fillForOperator()
	standby := testenv.Standby(t, primary)
	connected := func(url string) *admin.Admin {
		pool := testenv.Connect(t, url+"&pool_max_conns=1")
		require.NoError(t, pool.Ping(t.Context()))
		return b.admin(pool, admin.Config{})
	}
	looking, changing := connected(standby.FailoverURL(primary.URL())), connected(standby.FailoverURL(primary.URL()))
	replica := connected(standby.URL())
	status, err := replica.Status(t.Context())
	require.NoError(t, err, "a replica that was chosen on purpose can be read")
	require.EqualValues(t, 2, status.Parked)
	_, err = everyChange(replica)["clear"](t.Context())
	require.ErrorContains(t, err, "connect to the primary")

	require.NoError(t, standby.Promote(t.Context()))
	require.NoError(t, primary.Set(t.Context(), "default_transaction_read_only", "on"))
	changes(t, 1)(everyChange(changing)["retry in the outbox"](t.Context()))
	status, err = looking.Status(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 1, status.Parked, "the old primary still has two")
}

func TestNoSettingChangesWhatAnOperatorSeesOrDoes(t *testing.T) {
	t.Parallel()
	// The times of a trace are left out, because some are the present.
	observed := func(b *books, a *admin.Admin) []any {
		ctx := b.t.Context()
		status, err := a.Status(ctx)
		require.NoError(b.t, err)
		anomalies, err := a.Anomalies(ctx, admin.AnomalySelector{}, 10)
		require.NoError(b.t, err)
		inOutbox, _, err := a.Show(ctx, admin.Selector{})
		require.NoError(b.t, err)
		inInbox, found, err := a.Show(ctx, admin.Selector{Consumer: "stock", BizID: "café"})
		require.NoError(b.t, err)
		require.True(b.t, found)
		report, err := a.Reconcile(ctx, admin.ReconcileOptions{Consumer: "stock", Since: time.Now().Add(-time.Hour)})
		require.NoError(b.t, err)
		b.Admin = a
		return []any{status, anomalies, inOutbox, inInbox, report, b.story("café")}
	}
	for _, mode := range testenv.QueryModes() {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			b.fillForOperator()
			b.exec(`UPDATE {schema}.inbox_aside SET payload = '\x00ff5c', headers = ARRAY['n', '\xc3a95c']::bytea[], reason = 'déjà vu';
				UPDATE {schema}.outbox SET headers = '{"n": "é€"}'`)
			want := observed(b, b.Admin)
			odd := b.admin(testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode)), admin.Config{})
			require.Equal(t, want, observed(b, odd))
			for name, change := range everyChange(odd) {
				n, err := change(t.Context())
				require.NoError(t, err, name)
				require.EqualValues(t, 1, n, name)
			}
			require.Equal(t, []string{"café"}, b.texts(`SELECT biz_id FROM {schema}.inbox_discarded`))
		})
	}
}

func TestAShorterLockTimeoutWins(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.setAsideInInbox("a", true, false)
	handler, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer handler.Rollback(context.Background())
	_, err = handler.Exec(t.Context(), b.sql(`SELECT FROM {schema}.inbox_aside FOR UPDATE`))
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), 25*time.Second)
	defer cancel()
	impatient := b.admin(testenv.Connect(t, testenv.DatabaseURL(t)+"&lock_timeout=500ms"), admin.Config{})
	_, err = impatient.Discard(ctx, admin.Selector{Consumer: "stock", All: true}, givenUp)
	require.ErrorContains(t, err, "holds a lock")
}

func TestLoudAPolicyThatHidesRowsIsAnError(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	b := newBooksOn(t, testenv.Connect(t, server.URL()))
	b.fillForOperator()
	_, err := testenv.Connect(t, server.AdminURL("postgres")).Exec(t.Context(), `CREATE ROLE tenant LOGIN PASSWORD 'test'`)
	require.NoError(t, err)
	b.exec(`GRANT USAGE ON SCHEMA {schema} TO tenant; GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO tenant;
		GRANT ALL ON ALL SEQUENCES IN SCHEMA {schema} TO tenant`)
	asTenant, err := url.Parse(server.URL())
	require.NoError(t, err)
	asTenant.User = url.UserPassword("tenant", "test")
	pool := testenv.Connect(t, asTenant.String()+"&pool_max_conns=1")
	a := b.admin(pool, admin.Config{})

	status := func(ctx context.Context) (int64, error) {
		_, err := a.Status(ctx)
		return 0, err
	}
	for table, operation := range map[string]func(context.Context) (int64, error){
		"outbox": everyChange(a)["replay"], "inbox": everyChange(a)["repair"], "inbox_aside": everyChange(a)["retry in an inbox"],
		"inbox_consumer": status, "outbox_aside": status, "inbox_skipped": status, "inbox_mismatch": status, "outbox_rewind": status,
	} {
		b.exec(`ALTER TABLE {schema}.` + table + ` ENABLE ROW LEVEL SECURITY`)
		_, err := operation(t.Context())
		require.ErrorContains(t, err, `"`+table+`"`)
		require.ErrorContains(t, err, "BYPASSRLS")
		b.exec(`ALTER TABLE {schema}.` + table + ` DISABLE ROW LEVEL SECURITY`)
	}
	b.pool = pool
	require.Equal(t, []string{"on"}, b.texts(`SHOW row_security`), "the pool's other users keep their policies")
}
