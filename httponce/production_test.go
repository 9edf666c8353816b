package httponce_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/httponce"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAFailureInsideASuccessRollsBack(t *testing.T) {
	for name, fail := range map[string]func(w http.ResponseWriter, r *http.Request, status string){
		"header": func(w http.ResponseWriter, _ *http.Request, status string) { w.Header().Set("Grpc-Status", status) },
		"declared trailer": func(w http.ResponseWriter, _ *http.Request, status string) {
			w.Header().Set("Trailer", "grpc-status, Grpc-Message")
			w.WriteHeader(http.StatusOK)
			w.Header().Set("Grpc-Status", status)
		},
		"undeclared trailer": func(w http.ResponseWriter, _ *http.Request, status string) {
			w.WriteHeader(http.StatusOK)
			w.Header().Set(http.TrailerPrefix+"grpc-status", status)
		},
		"gRPC-Web": func(w http.ResponseWriter, _ *http.Request, status string) {
			w.Header().Set("Content-Type", "application/grpc-web+proto")
			_, _ = io.WriteString(w, "\x00\x00\x00\x00\x02\x80!\x80\x00\x00\x00\x11grpc-status: "+status+"\r\n")
		},
		"asked for": func(w http.ResponseWriter, r *http.Request, status string) {
			if w.Header().Set("Grpc-Status", "0"); status != "0" {
				httponce.Rollback(r.Context())
			}
			_, _ = io.WriteString(w, "grpc-status: "+status)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			server := httptest.NewServer(s.RequireKey(s.order(func(w http.ResponseWriter, r *http.Request) { fail(w, r, r.Header.Get("Status")) })))
			defer server.Close()
			call := func(status string) string {
				r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, nil)
				require.NoError(t, err)
				r.Header = http.Header{"Account": {"ann"}, keyHeader: {"k"}, "Status": {status}}
				answer, err := server.Client().Do(r)
				require.NoError(t, err)
				defer answer.Body.Close()
				body, err := io.ReadAll(answer.Body)
				require.NoError(t, err)
				require.Equal(t, http.StatusOK, answer.StatusCode)
				return answer.Header.Get("Grpc-Status") + answer.Trailer.Get("Grpc-Status") + string(body)
			}
			require.Contains(t, call("14"), "14")
			s.requireCommitted(0, 0)
			succeeded := call("0")
			require.Equal(t, succeeded, call("14"), "the success is repeated")
			require.NotEmpty(t, succeeded)
			s.requireCommitted(1, 1)
		})
	}
}

func TestHandlersThatAlsoUseThePoolAllFinish(t *testing.T) {
	s := newSite(t)
	pool := testenv.Connect(t, testenv.DatabaseURL(t)+"&pool_max_conns=6")
	entered, proceed := make(chan struct{}, 20), make(chan struct{})
	handler := s.replica(pool, httponce.Config{}).RequireKey(s.order(func(w http.ResponseWriter, r *http.Request) {
		entered <- struct{}{}
		<-proceed
		if pool.Ping(r.Context()) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	var clients sync.WaitGroup
	for i := range 20 {
		clients.Go(func() { assert.Equal(t, http.StatusOK, serve(handler, keyed(strconv.Itoa(i))).Code) })
	}
	testenv.Eventually(t, "handlers to hold all that they may", func() bool { return len(entered) >= 5 })
	close(proceed)
	clients.Wait()
	s.requireCommitted(20, 20)
}

func TestPortableWhateverTheSessionsSettings(t *testing.T) {
	s := newSite(t)
	for _, mode := range testenv.QueryModes() {
		handler := s.replica(testenv.Connect(t, testenv.DatabaseURL(t)+testenv.OddSettings(mode)), httponce.Config{}).RequireKey(s.order(nil))
		first, repeat := serve(handler, keyed(mode)), serve(handler, keyed(mode))
		require.Equal(t, []int{http.StatusCreated, http.StatusCreated}, []int{first.Code, repeat.Code}, mode)
		require.Equal(t, first.Body, repeat.Body, mode)
	}
}

// One server of their own serves both, since a role and a standby need a superuser.
func TestOnAServerWithTenantsAndAStandby(t *testing.T) {
	t.Parallel()
	primary := testenv.OwnPostgres(t)
	superuser := testenv.Connect(t, primary.AdminURL("postgres"))
	s := newSiteOn(t, testenv.Connect(t, primary.URL()))
	_, err := superuser.Exec(t.Context(), `CREATE ROLE tenant; GRANT tenant TO app`)
	require.NoError(t, err)
	s.exec(`CREATE FUNCTION {schema}.become(local boolean) RETURNS text LANGUAGE sql AS $$ SELECT set_config('role', 'tenant', local) $$`)

	t.Run("a handler's role reaches neither the guard nor the next request", func(t *testing.T) {
		alone := s.replica(testenv.Connect(t, primary.URL()+"&pool_max_conns=1"), httponce.Config{})
		for i, statement := range []string{`SET LOCAL ROLE tenant`, `SET ROLE tenant`, `SELECT {schema}.become(true)`, `SELECT {schema}.become(false)`, `SELECT`} {
			answer := serve(alone.RequireKey(s.order(func(_ http.ResponseWriter, r *http.Request) {
				_, err := httponce.Tx(r.Context()).Exec(r.Context(), s.sql(statement))
				require.NoError(t, err)
			})), keyed(strconv.Itoa(i)))
			require.Equal(t, http.StatusOK, answer.Code, "%s: %s", statement, answer.Body)
		}
		s.requireCommitted(5, 5)
	})

	t.Run("nothing is answered that the standby lacks", func(t *testing.T) {
		standby := testenv.SynchronousStandby(t, primary)
		standby.CutReplication()
		for _, request := range []string{"first", "repeat"} {
			status := make(chan int, 1)
			go func() { status <- serve(s.RequireKey(s.order(nil)), keyed("k")).Code }()
			testenv.Eventually(t, "an answer", func() bool {
				_, err := superuser.Exec(t.Context(), `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
				return err == nil && len(status) > 0
			})
			require.Equal(t, http.StatusServiceUnavailable, <-status, request)
		}
		standby.RestoreReplication()
		require.Equal(t, "true", serve(s.RequireKey(s.order(nil)), keyed("k")).Header().Get(replayedHeader))
		s.requireCommitted(6, 6)
	})
}
