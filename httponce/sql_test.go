package httponce_test

import (
	"database/sql"
	"fmt"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

func newSQLSite(t *testing.T) *site {
	s := newSite(t)
	return s.replica(s.direct, httponce.Config{UseSQL: true})
}

// orderSQL is order for database/sql. It answers 201 unless then has answered.
func (s *site) orderSQL(then func(http.ResponseWriter, *http.Request, *sql.Tx)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, tx := r.Context(), httponce.TxSQL(r.Context())
		assert.Nil(s.t, httponce.Tx(ctx))
		var id int
		assert.NoError(s.t, tx.QueryRowContext(ctx, s.sql(`INSERT INTO {schema}.orders DEFAULT VALUES RETURNING id`)).Scan(&id))
		_, err := s.box.EnqueueSQL(ctx, tx, outbox.Event{Topic: "orders", Type: "order.placed"})
		assert.NoError(s.t, err)
		if then != nil {
			then(w, r, tx)
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, "order %d", id)
	})
}

func TestSQLAndPgxGuardsApplyOneKeyOnce(t *testing.T) {
	s := newSQLSite(t)
	viaSQL, other := s.RequireKey(s.orderSQL(nil)), s.replica(s.direct, httponce.Config{})
	viaPgx := other.RequireKey(other.order(func(w http.ResponseWriter, r *http.Request) {
		assert.Nil(t, httponce.TxSQL(r.Context()))
		w.WriteHeader(http.StatusCreated)
	}))

	require.Equal(t, "order 1", serve(viaSQL, keyed("a")).Body.String())
	for _, h := range []http.Handler{viaSQL, viaPgx} {
		repeat := serve(h, keyed("a"))
		require.Equal(t, "order 1", repeat.Body.String())
		require.Equal(t, "true", repeat.Header().Get(replayedHeader))
	}
	storm(t, []http.Handler{viaSQL, viaPgx}, func() *http.Request { return keyed("b") })
	s.requireCommitted(2, 2)
}

func TestWhatCommitsWithSQL(t *testing.T) {
	s := newSQLSite(t)
	run := func(statements ...string) func(http.ResponseWriter, *http.Request, *sql.Tx) {
		return func(_ http.ResponseWriter, r *http.Request, tx *sql.Tx) {
			for _, statement := range statements {
				_, _ = tx.ExecContext(r.Context(), s.sql(statement))
			}
		}
	}
	var kept *sql.Tx
	commits := 0
	for _, c := range []struct {
		name   string
		then   func(http.ResponseWriter, *http.Request, *sql.Tx)
		status int
	}{
		{"an answer of 502", func(w http.ResponseWriter, _ *http.Request, _ *sql.Tx) { w.WriteHeader(502) }, 502},
		{"its own Commit", func(_ http.ResponseWriter, _ *http.Request, tx *sql.Tx) { _ = tx.Commit() }, 500},
		{"its own Rollback", func(_ http.ResponseWriter, _ *http.Request, tx *sql.Tx) { _ = tx.Rollback() }, 500},
		{"COMMIT as text", run(`COMMIT`), 500},
		{"a swallowed error", run(`SELECT 1/0`), 500},
		{"a deferred constraint", run(`INSERT INTO {schema}.orders (code) VALUES (1), (1)`), 503},
		{"a savepoint", run(`SAVEPOINT s`, `SELECT 1/0`, `ROLLBACK TO SAVEPOINT s`), 201},
		{"a setting", run(`SET LOCAL search_path = nowhere`), 201},
		{"rows left open", func(_ http.ResponseWriter, r *http.Request, tx *sql.Tx) {
			kept = tx
			rows, err := tx.QueryContext(r.Context(), `SELECT generate_series(1, 10000)`) //nolint:sqlclosecheck // The guard must close them.
			assert.True(t, err == nil && rows.Next() && rows.Err() == nil)
		}, 201},
	} {
		require.Equal(t, c.status, serve(s.RequireKey(s.orderSQL(c.then)), keyed(c.name)).Code, c.name)
		if c.status == http.StatusCreated {
			commits++
		}
		s.requireCommitted(commits, commits)
	}
	_, err := kept.ExecContext(t.Context(), `SELECT 1`)
	require.ErrorIs(t, err, sql.ErrTxDone)

	require.Panics(t, func() {
		serve(s.RequireKey(s.orderSQL(func(http.ResponseWriter, *http.Request, *sql.Tx) { panic("broken") })), keyed("panic"))
	})
	requireProblem(t, serve(s.RequireKey(s.OptionalKey(s.orderSQL(nil))), keyed("twice")), http.StatusInternalServerError, "failed")
	require.Contains(t, s.logs.String(), "guarded twice")
	s.requireCommitted(commits, commits)
	// The pool closes a broken connection in the background.
	testenv.Eventually(t, "every connection to be given back", func() bool { return s.direct.Stat().AcquiredConns() == 0 })
}

func TestTokenIssuedWithSQLIsPartOfTheTransaction(t *testing.T) {
	s := newSQLSite(t)
	var token string
	issuing := func(status int) http.Handler {
		return s.OptionalKey(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var err error
			token, err = s.IssueToken(r)
			assert.NoError(t, err)
			w.WriteHeader(status)
		}))
	}
	submit := func() int {
		form := post(url.Values{httponce.TokenField: {token}}.Encode(), "Content-Type", "application/x-www-form-urlencoded")
		return serve(s.RequireToken(s.orderSQL(nil)), form).Code
	}

	serve(issuing(http.StatusBadGateway), post(""))
	require.Equal(t, http.StatusForbidden, submit())
	serve(issuing(http.StatusOK), post(""))
	require.Equal(t, []int{http.StatusCreated, http.StatusCreated}, []int{submit(), submit()})
	s.requireCommitted(1, 1)
}
