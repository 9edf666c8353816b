package httponce_test

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAtomicAFailedRequestLeavesNothingAndMayBeRetried(t *testing.T) {
	s := newSite(t)
	s = s.replica(s.direct, httponce.Config{MaxResponseBytes: 200})
	run := func(sql string) func(context.Context, http.ResponseWriter) {
		return func(ctx context.Context, _ http.ResponseWriter) { _, _ = httponce.Tx(ctx).Exec(ctx, s.sql(sql)) }
	}
	for i, c := range []struct {
		does          func(context.Context, http.ResponseWriter)
		answers, gets int
		logs          string
	}{
		{run("SELECT"), 500, 500, ""},
		{run("SELECT"), 429, 429, ""},
		{run("SELECT 1/0"), 409, 409, ""},
		{run("SELECT 1/0"), 201, 500, "answered 201 after a statement failed"},
		{run("SELECT 1/0"), 303, 500, "answered 303 after a statement failed"},
		{run("COMMIT"), 201, 500, "only lent"},
		{run("INSERT INTO {schema}.orders (code) VALUES (1), (1)"), 201, 503, "commit: ERROR"},
		{run("SELECT pg_terminate_backend(pg_backend_pid())"), 404, 500, "connection closed"},
		{func(ctx context.Context, _ http.ResponseWriter) { _ = httponce.Tx(ctx).Commit(ctx) }, 201, 500, "only lent"},
		{func(ctx context.Context, _ http.ResponseWriter) { _, _ = httponce.Tx(ctx).Query(ctx, "SELECT") }, 201, 500, "unfinished"}, //nolint:sqlclosecheck // The mistake under test.
		{func(_ context.Context, w http.ResponseWriter) { _, _ = w.Write(make([]byte, 201)) }, 201, 500, "MaxResponseBytes"},
	} {
		logged := len(s.logs.String())
		got := serve(s.RequireKey(s.order(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", "/orders/1")
			c.does(r.Context(), w)
			w.WriteHeader(c.answers)
		})), keyed(fmt.Sprint(i)))
		require.Equal(t, c.gets, got.Code, "case %d", i)
		require.Equal(t, c.gets == c.answers, got.Header().Get("Location") != "")
		require.Contains(t, s.logs.String()[logged:], c.logs)
		s.requireCommitted(i, i)
		s.retry(fmt.Sprint(i))
		s.requireCommitted(i+1, i+1)
	}
}

// retry requires that key runs anew, once the server has noticed any lost connection.
func (s *site) retry(key string) {
	s.t.Helper()
	testenv.Eventually(s.t, "the key to be free", func() bool {
		got := serve(s.RequireKey(s.order(nil)), keyed(key))
		require.Contains(s.t, []int{201, 409}, got.Code)
		require.Empty(s.t, got.Header().Get(replayedHeader))
		return got.Code == 201
	})
}

func TestAtomicAPanicRollsBackAndGoesOn(t *testing.T) {
	s := newSite(t)
	var kept pgx.Tx
	require.PanicsWithValue(t, "oops", func() {
		serve(s.RequireKey(s.order(func(_ http.ResponseWriter, r *http.Request) {
			kept = httponce.Tx(r.Context())
			panic("oops")
		})), keyed("k"))
	})
	_, err := kept.Exec(t.Context(), "SELECT")
	require.ErrorIs(t, err, pgx.ErrTxClosed)
	require.Panics(t, func() {
		serve(s.RequireKey(s.order(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(0) })), keyed("k"))
	})
	s.requireCommitted(0, 0)
	require.Equal(t, 201, serve(s.RequireKey(s.order(nil)), keyed("k")).Code)
	s.requireCommitted(1, 1)
}

func TestAtomicAHandlerThatGivesUpInSilenceCommitsNothing(t *testing.T) {
	s := newSite(t)
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	got := serve(s.RequireKey(s.order(func(http.ResponseWriter, *http.Request) { hangUp() })), keyed("k").WithContext(ctx))
	requireProblem(t, got, 503, "same key")
	require.Empty(t, s.logs.String())

	hasty := s.replica(s.direct, httponce.Config{Timeout: 200 * time.Millisecond})
	got = serve(hasty.RequireKey(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })), keyed("k"))
	requireProblem(t, got, 503, "same key")
	s.requireCommitted(0, 0)
	s.retry("k")
}

func TestARefusalIsAnOutcomeAndIsStored(t *testing.T) {
	s := newSite(t)
	declines := s.RequireKey(s.order(func(w http.ResponseWriter, r *http.Request) {
		err := pgx.BeginFunc(r.Context(), httponce.Tx(r.Context()), func(savepoint pgx.Tx) error {
			_, err := savepoint.Exec(r.Context(), "SELECT 1/0")
			return err
		})
		require.Error(t, err)
		w.WriteHeader(http.StatusPaymentRequired)
	}))
	require.Equal(t, 402, serve(declines, keyed("k")).Code)
	require.Equal(t, 402, serve(s.RequireKey(s.order(nil)), keyed("k")).Code)
	s.requireCommitted(1, 1)
}

func TestAFrozenProcessLosesItsKey(t *testing.T) {
	s := newSite(t)
	frozen := s.replica(s.direct, httponce.Config{Timeout: 3 * time.Second})
	finish := frozen.inFlight(frozen.RequireKey, keyed("k"))
	frozen.retry("k")
	requireProblem(t, finish(), 503, "same key")
	s.requireCommitted(1, 1)
}

func TestOnceAfterACommitWhoseReplyIsLost(t *testing.T) {
	s := newSite(t)
	// The commit stops in a trigger, at a lock that the test holds.
	s.exec(`CREATE TABLE {schema}.gate ();
		CREATE FUNCTION {schema}.pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN LOCK {schema}.gate; RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER pass AFTER INSERT ON {schema}.orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {schema}.pass()`)
	gate, err := s.direct.Begin(t.Context())
	require.NoError(t, err)
	defer gate.Rollback(t.Context())
	_, err = gate.Exec(t.Context(), s.sql(`LOCK {schema}.gate`))
	require.NoError(t, err)

	url, proxy := testenv.ProxiedDatabase(t, testenv.DatabaseURL(t))
	cutOff := s.replica(testenv.Connect(t, url), httponce.Config{})
	status := make(chan int, 1)
	go func() { status <- serve(cutOff.RequireKey(s.order(nil)), keyed("k")).Code }()
	testenv.Eventually(t, "the commit to start", func() (waits bool) {
		require.NoError(t, s.direct.QueryRow(t.Context(),
			s.sql(`SELECT EXISTS (SELECT FROM pg_locks WHERE relation = '{schema}.gate'::regclass AND NOT granted)`)).Scan(&waits))
		return waits
	})
	proxy.Down()
	require.Equal(t, 503, <-status)
	require.NoError(t, gate.Rollback(t.Context()))
	testenv.Eventually(t, "the commit to end", func() bool { return s.count("orders") == 1 })
	require.Equal(t, "order 1: a lamp", serve(s.RequireKey(s.order(nil)), keyed("k")).Body.String())
	s.requireCommitted(1, 1)
}
