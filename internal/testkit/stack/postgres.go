package stack

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/jackc/pgx/v5"
)

// ordinaryRole is not named after the default schema, which "$user" would then
// put on the search path and so hide an unqualified name.
const ordinaryRole = "app"

// PostgresOptions configures StartPostgres. The zero value is a durable server.
type PostgresOptions struct {
	// NoFsync trades safety from a machine's crash for speed. Commits still survive Crash.
	NoFsync bool
	// Settings are server parameters, such as "wal_level": "logical". They
	// override the defaults, which include max_connections=400.
	Settings map[string]string
}

// Postgres is a throwaway PostgreSQL cluster.
type Postgres struct {
	addr          string
	password      string
	adminPassword string
	binDir        string
	dir           *tempDir
	command       Command

	mu      sync.Mutex
	process *Process
}

// StartPostgres creates and starts a cluster from the installed binaries, or
// from downloaded ones if none are installed.
func StartPostgres(ctx context.Context, opts PostgresOptions) (*Postgres, error) {
	return startPostgres(ctx, installedPostgres(ctx), opts)
}

// startPostgres downloads the binaries if binDir is empty.
func startPostgres(ctx context.Context, binDir string, opts PostgresOptions) (*Postgres, error) {
	user, err := unprivileged()
	if err != nil {
		return nil, err
	}
	dir, err := newTempDir("postgres", user)
	if err != nil {
		return nil, err
	}
	p := &Postgres{addr: FreeAddr(), password: rand.Text(), adminPassword: rand.Text(), binDir: binDir, dir: dir}
	if err := p.create(ctx, user, opts); err != nil {
		return nil, errors.Join(fmt.Errorf("start PostgreSQL: %w", err), p.Close())
	}
	return p, nil
}

func (p *Postgres) create(ctx context.Context, user *syscall.Credential, opts PostgresOptions) (err error) {
	if p.binDir == "" {
		if p.binDir, err = fetchPostgres(ctx, user, p.dir.path); err != nil {
			return err
		}
	}
	data, passwordFile := p.dataDir(), filepath.Join(p.dir.path, "password")
	if err := writeFileFor(user, passwordFile, p.adminPassword); err != nil {
		return err
	}
	// QUIT, unlike KILL, lets the server end its backends and free its shared memory.
	p.command = Command{Dir: p.dir.path, Env: []string{"LC_ALL=C"}, user: user, orphanSignal: "QUIT"}
	initdb := p.command
	initdb.Path = filepath.Join(p.binDir, "initdb")
	initdb.Args = []string{"-D", data, "-U", "postgres", "--pwfile", passwordFile, "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"}
	if err := run(ctx, initdb); err != nil {
		return err
	}

	settings := map[string]string{
		"listen_addresses":        "127.0.0.1",
		"port":                    PortOf(p.addr),
		"unix_socket_directories": "",
		"max_connections":         "400",
	}
	if opts.NoFsync {
		settings["fsync"] = "off"
	}
	maps.Copy(settings, opts.Settings)
	p.command.Path = filepath.Join(p.binDir, "postgres")
	p.command.Args = []string{"-D", data}
	for name, value := range settings {
		p.command.Args = append(p.command.Args, "-c", name+"="+value)
	}
	if err := p.Start(ctx); err != nil {
		return err
	}
	return execSQL(ctx, p.AdminURL("postgres"),
		"CREATE ROLE "+ordinaryRole+" LOGIN CREATEDB PASSWORD '"+p.password+"'",
		"CREATE DATABASE "+ordinaryRole+" OWNER "+ordinaryRole)
}

// Addr returns the server's host:port, which restarts do not change.
func (p *Postgres) Addr() string { return p.addr }

// URL names an empty database and the role that owns it. The role may create
// databases and has no other privilege.
func (p *Postgres) URL() string { return p.url(ordinaryRole, p.password, ordinaryRole) }

// AdminURL connects the superuser to a database, such as "postgres".
func (p *Postgres) AdminURL(database string) string {
	return p.url("postgres", p.adminPassword, database)
}

func (p *Postgres) url(role, password, database string) string {
	u := url.URL{Scheme: "postgres", User: url.UserPassword(role, password), Host: p.addr, Path: "/" + database, RawQuery: "sslmode=disable"}
	return u.String()
}

// CreateDatabase creates a database that the role in URL owns, and returns its URL.
func (p *Postgres) CreateDatabase(ctx context.Context, name string) (string, error) {
	return CreateDatabase(ctx, p.URL(), name)
}

// Binary returns the path of a client program, such as psql or pg_dump, of the
// server's version if there is one.
func (p *Postgres) Binary(name string) (string, error) {
	return findProgram(name, "postgresql-client", p.binDir)
}

// Start starts the server again after Stop or Crash, on the same port and data,
// and returns when it accepts connections.
func (p *Postgres) Start(ctx context.Context) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.process.running() {
		if p.process, err = StartProcess(p.command); err != nil {
			return err
		}
	}
	return p.process.WaitReady(ctx, func(ctx context.Context) error { return execSQL(ctx, p.AdminURL("postgres")) })
}

// Stop disconnects the clients and shuts down cleanly.
func (p *Postgres) Stop() error { return p.stop(syscall.SIGINT) }

// Crash ends every server process at once, with no checkpoint. WAL that is
// still in memory is lost, and the next Start runs crash recovery.
func (p *Postgres) Crash() error { return p.stop(syscall.SIGQUIT) }

func (p *Postgres) stop(sig syscall.Signal) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.process.running() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	if err := p.process.stopWith(ctx, sig); err != nil {
		return fmt.Errorf("stop PostgreSQL: %w", err)
	}
	return nil
}

// Close stops the server and removes its data.
func (p *Postgres) Close() error { return errors.Join(p.Crash(), p.dir.remove()) }

func execSQL(ctx context.Context, databaseURL string, statements ...string) error {
	conn, err := pgx.Connect(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	for _, statement := range statements {
		if _, err := conn.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}
