package app_test

import (
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/examples/internal/app"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestNewConnectionsUseARotatedPassword(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	superuser := testenv.Connect(t, server.AdminURL("postgres"))
	file := filepath.Join(t.TempDir(), "secret")
	bare := "postgres://app@" + server.Addr() + "/app"
	for _, c := range []struct{ url, passwordFile, linePrefix string }{
		{bare, file, ""},
		{bare + "?passfile=" + url.PathEscape(file), "", "*:*:*:app:"},
	} {
		rotate := func(password string) {
			require.NoError(t, os.WriteFile(file, []byte(c.linePrefix+password+"\n"), 0o600))
			_, err := superuser.Exec(t.Context(), "ALTER ROLE app PASSWORD '"+password+"'")
			require.NoError(t, err)
		}
		rotate("first")
		pool, err := app.OpenPool(t.Context(), "DATABASE_URL", c.url, c.passwordFile)
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		rotate("second")
		require.NoError(t, pool.Ping(t.Context()))
	}
}
