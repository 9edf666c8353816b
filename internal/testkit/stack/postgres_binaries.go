package stack

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	embeddedpostgres "github.com/fergusstrange/embedded-postgres"
)

const (
	fetchedPostgresVersion = embeddedpostgres.V17
	// postgresBinVariable names the directory of the PostgreSQL to run, in place of the installed one.
	postgresBinVariable = "TEST_POSTGRES_BIN"
)

// checkChosenPostgres refuses a postgresBinVariable that would not be obeyed.
func checkChosenPostgres() error {
	// A relative path would not do, since each test package runs in its own directory.
	if dir := os.Getenv(postgresBinVariable); dir != "" && (!filepath.IsAbs(dir) || !hasServer(dir)) {
		return fmt.Errorf("%s is %q: give the absolute path of the directory that holds initdb and postgres", postgresBinVariable, dir)
	}
	return nil
}

// installedPostgres returns the directory of the server's programs, or "".
func installedPostgres(ctx context.Context) string {
	if dir := os.Getenv(postgresBinVariable); dir != "" {
		return dir
	}
	var dirs []string
	if initdb, err := exec.LookPath("initdb"); err == nil {
		if initdb, err = filepath.EvalSymlinks(initdb); err == nil {
			dirs = append(dirs, filepath.Dir(initdb))
		}
	}
	if out, err := exec.CommandContext(ctx, "pg_config", "--bindir").Output(); err == nil {
		dirs = append(dirs, strings.TrimSpace(string(out)))
	}
	debian, _ := filepath.Glob("/usr/lib/postgresql/[1-9][0-9]/bin")
	slices.Reverse(debian)
	for _, dir := range append(dirs, debian...) {
		if hasServer(dir) {
			return dir
		}
	}
	return ""
}

func hasServer(binDir string) bool {
	return exists(filepath.Join(binDir, "initdb")) && exists(filepath.Join(binDir, "postgres"))
}

// fetchPostgres downloads the server from Maven Central, or from the mirror in
// MVNW_REPOURL, and returns the directory of its programs. Another user cannot
// read root's cache, and so gets a copy in scratch.
func fetchPostgres(ctx context.Context, user *syscall.Credential, scratch string) (string, error) {
	home, err := Cached(ctx, "postgres-"+string(fetchedPostgresVersion), func(dir string) error {
		defer http.DefaultClient.CloseIdleConnections()
		// The library has no call that only downloads. An unknown encoding stops
		// it after unpacking, before it starts a server that nothing would guard.
		config := embeddedpostgres.DefaultConfig().Version(fetchedPostgresVersion).Encoding("none").
			Port(0).Logger(io.Discard).BinariesPath(dir).
			CachePath(filepath.Join(scratch, "archive")).RuntimePath(filepath.Join(scratch, "runtime"))
		if mirror := os.Getenv("MVNW_REPOURL"); mirror != "" {
			config = config.BinaryRepositoryURL(strings.TrimRight(mirror, "/"))
		}
		if err := embeddedpostgres.NewDatabase(config).Start(); !hasServer(filepath.Join(dir, "bin")) {
			return fmt.Errorf("it is not installed and the download failed; install it or set TEST_DATABASE_URL: %w", err)
		}
		return nil
	})
	if err != nil {
		return "", err
	}
	if user != nil {
		readable := filepath.Join(scratch, "server")
		if err := run(ctx, Command{Path: "cp", Args: []string{"-RP", home, readable}}); err != nil {
			return "", err
		}
		if err := run(ctx, Command{Path: "chmod", Args: []string{"-R", "a+rX", readable}}); err != nil {
			return "", err
		}
		home = readable
	}
	return filepath.Join(home, "bin"), nil
}

// findProgram looks in dir and then on PATH.
func findProgram(name, debianPackage, dir string) (string, error) {
	if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
		return path, nil
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%w; install it (Debian's package is %s)", err, debianPackage)
	}
	return path, nil
}
