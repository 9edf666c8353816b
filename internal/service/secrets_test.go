package service_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func write(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func open(t *testing.T, url, passwordFile string) *pgxpool.Pool {
	t.Helper()
	cfg, err := service.DatabaseConfig(url, "test")
	require.NoError(t, err)
	if passwordFile != "" {
		require.NoError(t, service.UsePasswordFile(cfg, passwordFile))
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func reconnect(t *testing.T, pool *pgxpool.Pool) error {
	pool.Reset()
	return pool.Ping(t.Context())
}

func TestNewConnectionsUseARotatedPassword(t *testing.T) {
	server := testenv.OwnPostgres(t)
	superuser := testenv.Connect(t, server.AdminURL("postgres"))
	dir := t.TempDir()
	passfile, passwordFile, serviceFile := filepath.Join(dir, "pgpass"), filepath.Join(dir, "password"), filepath.Join(dir, "service")
	t.Setenv("PGPASSFILE", passfile)
	t.Setenv("PGPASSWORD", "")
	rotate := func(password string) {
		write(t, passfile, "*:*:*:app:"+password+"\n")
		write(t, passwordFile, password+"\n")
		write(t, serviceFile, "[shop]\npassword="+password+"\n")
		_, err := superuser.Exec(t.Context(), "ALTER ROLE app PASSWORD '"+password+"'")
		require.NoError(t, err)
	}
	rotate("first")
	url := "postgres://app@" + server.Addr() + "/app"
	pools := map[string]*pgxpool.Pool{
		"PGPASSFILE":    open(t, url, ""),
		"service file":  open(t, url+"?service=shop&servicefile="+serviceFile, ""),
		"password file": open(t, "postgres://app:stale@"+server.Addr()+"/app", passwordFile),
	}
	for _, password := range []string{"second", "first"} {
		rotate(password)
		for name, pool := range pools {
			require.NoError(t, reconnect(t, pool), name)
			var application string
			require.NoError(t, pool.QueryRow(t.Context(), "SHOW application_name").Scan(&application))
			require.Equal(t, "test", application)
		}
	}

	require.NoError(t, os.Remove(passfile))
	require.NoError(t, reconnect(t, pools["PGPASSFILE"]), "a file that is deleted after the start")
	write(t, passwordFile, "")
	require.ErrorContains(t, reconnect(t, pools["password file"]), "DATABASE_PASSWORD_FILE")
	rotate("third")
	write(t, passwordFile, "third \n")
	require.ErrorContains(t, service.WithFix(reconnect(t, pools["password file"])), "ends with a space")
	rotate("third")
	require.NoError(t, reconnect(t, pools["password file"]), "a file that was caught half written")
}

func TestAPasswordFileIsReadAsEditorsSaveIt(t *testing.T) {
	t.Parallel()
	read := func(path string) (string, error) {
		cfg, err := service.DatabaseConfig("postgres://app@127.0.0.1/shop", "test")
		require.NoError(t, err)
		err = service.UsePasswordFile(cfg, path)
		return cfg.ConnConfig.Password, err
	}
	file := filepath.Join(t.TempDir(), "hunter2")
	for text, want := range map[string]string{
		"pw": "pw", "pw\r\n \r\n": "pw", "\ufeffpw\n": "pw", "\xff\xfep\x00w\x00\r\x00\n\x00": "pw", " p:@%w \n": " p:@%w ", "p\xe9": "p\xe9",
	} {
		write(t, file, text)
		password, err := read(file)
		require.NoError(t, err)
		require.Equal(t, want, password)
	}
	for text, problem := range map[string]string{
		"\n": "empty", "app\nhunter2\n": "several lines", "p\x00w\x00": "UTF-8", strings.Repeat("hunter2", 10_000): "64 KiB",
	} {
		write(t, file, text)
		_, err := read(file)
		require.ErrorContains(t, err, problem)
		require.NotContains(t, err.Error(), "hunter2")
	}
	_, err := read(t.TempDir())
	require.ErrorContains(t, err, "directory")
	_, err = read(file + "-absent")
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NotContains(t, err.Error(), "hunter2")
}

// selfSigned returns a certificate for 127.0.0.1 and its key, in PEM.
func selfSigned(t *testing.T) (certificate, key string) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	template.Subject.CommonName = testenv.Name()
	der, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	require.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})), string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

func TestNewConnectionsUseRotatedCertificates(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	file := filepath.Join(t.TempDir(), "identity.pem")
	// One certificate is the server's, the client's, and the authority of both.
	rotate := func() {
		certificate, key := selfSigned(t)
		write(t, file, certificate+key)
		superuser := testenv.Connect(t, server.AdminURL("postgres"))
		// The server writes its own copy, since it takes a key only from a file that it owns.
		for _, statement := range []string{
			`DO $do$ BEGIN EXECUTE format('COPY (SELECT regexp_split_to_table(%L, chr(10))) TO %L', '` + certificate + key + `',
				current_setting('data_directory') || '/identity.pem'); END $do$`,
			`COPY (SELECT WHERE false) TO PROGRAM '/bin/chmod 600 identity.pem'`,
			`ALTER SYSTEM SET ssl = on`, `ALTER SYSTEM SET ssl_cert_file = 'identity.pem'`,
			`ALTER SYSTEM SET ssl_key_file = 'identity.pem'`, `ALTER SYSTEM SET ssl_ca_file = 'identity.pem'`,
		} {
			_, err := superuser.Exec(t.Context(), statement)
			require.NoError(t, err)
		}
		superuser.Close()
		require.NoError(t, server.Stop())
		require.NoError(t, server.Start(t.Context()))
	}
	rotate()
	pool := open(t, server.URL()+"&sslmode=verify-full&sslcertmode=require&sslrootcert="+file+"&sslcert="+file+"&sslkey="+file, "")
	require.NoError(t, reconnect(t, pool))
	rotate()
	require.NoError(t, reconnect(t, pool))

	stranger, _ := selfSigned(t)
	write(t, file, stranger)
	for _, mode := range []string{"verify-ca", "verify-full"} {
		err := open(t, server.URL()+"&sslmode="+mode+"&sslrootcert="+file, "").Ping(t.Context())
		require.True(t, schema.Misconfigured(err), err)
		require.ErrorContains(t, service.WithFix(err), "sslrootcert")
	}
}
