package command

import (
	"context"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const adminToken = "hunter2-hunter2-hunter2"

func fileWith(t *testing.T, content string) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(name, []byte(content), 0o600))
	return name
}

func TestBeyondLoopbackTheDashboardIsOffUntilItHasAToken(t *testing.T) {
	t.Parallel()
	operations, err := admin.New(testenv.Pool(t), admin.Config{})
	require.NoError(t, err)
	log, _ := testenv.Logger(t)
	for _, c := range []struct {
		addr, token string
		status      int
	}{
		{"127.0.0.1:9464", "", 200}, {"[::1]:9464", "", 200},
		{"0.0.0.0:9464", "", 403}, {"[::]:9464", " ", 403}, {"192.0.2.1:9464", "", 403},
		{"0.0.0.0:9464", adminToken, 401},
	} {
		handler, err := new(dashboardOptions).handler(func(cfg dashboard.Config) (http.Handler, error) { return dashboard.New(operations, cfg) }, net.TCPAddrFromAddrPort(netip.MustParseAddrPort(c.addr)), c.token, log)
		require.NoError(t, err)
		// The request comes over loopback, as a sidecar's would.
		ctx := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.IPv6loopback, Port: 9464})
		r, w := httptest.NewRequestWithContext(ctx, http.MethodGet, "http://localhost:9464/assets/style.css", nil), httptest.NewRecorder()
		r.RemoteAddr = "[::1]:50000"
		handler.ServeHTTP(w, r)
		require.Equal(t, c.status, w.Code, c)
		require.Equal(t, c.status == 403, strings.Contains(w.Body.String(), "set ADMIN_TOKEN"), c)
	}
}

func TestTheTokenGuardsTheDashboardButNotTheProbes(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start("open", "ADMIN_TOKEN=", "ADMIN_TOKEN_FILE=").await("/", http.StatusOK, "Active relay <code>open/")
	for _, setting := range []string{"ADMIN_TOKEN=" + adminToken, "ADMIN_TOKEN_FILE=" + fileWith(t, adminToken+"\n")} {
		p := s.start("locked", setting)
		for path, status := range map[string]int{"/healthz": 200, "/readyz": 200, "/metrics": 200, "/": 401, "/search?biz_id=a": 401} {
			p.await(path, status)
		}
		p.addr = "me:" + adminToken + "@" + p.addr
		p.await("/", http.StatusOK, "Active relay <code>open/")
		require.NotContains(t, p.Output().String(), adminToken)
	}
}

func TestADashboardMistakeNamesItsVariableAndNoSecret(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for fix, env := range map[string]map[string]string{
		"ADMIN_TOKEN (or ADMIN_TOKEN_FILE) is too short": {"ADMIN_TOKEN": "hunter2"},
		"keep one":                              {"ADMIN_TOKEN": adminToken, "ADMIN_TOKEN_FILE": fileWith(t, adminToken)},
		"cannot read ADMIN_TOKEN_FILE":          {"ADMIN_TOKEN_FILE": adminToken},
		"ADMIN_TOKEN_FILE holds no token":       {"ADMIN_TOKEN_FILE": fileWith(t, "\n")},
		"ADMIN_HOSTS lets other machines in":    {"ADMIN_HOSTS": "relay.example"},
		"CONSUMER_METRICS_URLS has no HTTP URL": {"CONSUMER_METRICS_URLS": "localhost:1 , ftp://me:hunter2@localhost"},
	} {
		maps.Copy(env, s.env)
		r := command(t, env, "run", s.kafkaFlag(), "--admin-addr=127.0.0.1:0")
		require.Equal(t, exitMistake, r.code, r.stderr)
		require.Regexp(t, `^relay: [^\n]+\n$`, r.stderr)
		require.Contains(t, r.stderr, fix)
		require.NotContains(t, r.stderr, "hunter2")
	}
}
