package stack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Standby is a server that streams from a primary. Stop or Crash takes it away
// and Start brings it back. The primary keeps the WAL that it has yet to get.
type Standby struct {
	*Postgres
	primary *Postgres
	// name is its replication slot, and what synchronous_standby_names calls it.
	name string
	link *Proxy
}

// StartStandby copies the running server and starts the copy as an asynchronous
// standby, with the same roles, passwords and settings. It returns when the
// standby has caught up.
func (p *Postgres) StartStandby(ctx context.Context) (*Standby, error) {
	dir, err := newTempDir("standby", p.command.user)
	if err != nil {
		return nil, err
	}
	link, err := StartProxy(p.addr)
	if err != nil {
		return nil, errors.Join(err, dir.remove())
	}
	server := &Postgres{addr: FreeAddr(), password: p.password, adminPassword: p.adminPassword, binDir: p.binDir, dir: dir, command: p.command}
	server.command.Dir = dir.path
	// Of two values for one option the server takes the later.
	server.command.Args = slices.Concat(p.command.Args, []string{"-D", server.dataDir(), "-c", "port=" + PortOf(server.addr)})
	s := &Standby{Postgres: server, primary: p, name: "standby_" + PortOf(server.addr), link: link}
	if err := s.create(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("start a standby: %w", err), s.Close())
	}
	return s, nil
}

func (s *Standby) create(ctx context.Context) error {
	err := execSQL(ctx, s.primary.AdminURL("postgres"), "SELECT pg_create_physical_replication_slot('"+s.name+"', true)")
	if err != nil {
		return err
	}
	if err := s.primary.backUp(ctx, s.dataDir()); err != nil {
		return err
	}
	settingsFile := filepath.Join(s.dataDir(), "postgresql.auto.conf")
	settings, err := os.ReadFile(settingsFile)
	if err != nil {
		return err
	}
	// Once promoted, the standby must not wait for the primary's standbys.
	settings = fmt.Appendf(settings, `synchronous_standby_names = ''
primary_conninfo = 'host=127.0.0.1 port=%s user=postgres password=%s sslmode=disable application_name=%s'
primary_slot_name = '%[3]s'
wal_retrieve_retry_interval = '100ms'
`, PortOf(s.link.Addr()), s.adminPassword, s.name)
	err = errors.Join(
		writeFileFor(s.command.user, settingsFile, string(settings)),
		writeFileFor(s.command.user, filepath.Join(s.dataDir(), "standby.signal"), ""))
	if err != nil {
		return err
	}
	if err := s.Start(ctx); err != nil {
		return err
	}
	return s.CatchUp(ctx)
}

// SetSynchronous makes the primary's commits wait for this standby, or for
// none, and returns when that is in effect. To turn it on, the standby must be
// connected. Turning it off releases the commits that are waiting.
func (s *Standby) SetSynchronous(ctx context.Context, on bool) error {
	names := ""
	if on {
		names = s.name
	}
	if err := s.primary.Set(ctx, "synchronous_standby_names", names); err != nil {
		return err
	}
	// Commits learn of the setting from the checkpointer, which reads it before its next checkpoint.
	if err := execSQL(ctx, s.primary.AdminURL("postgres"), "CHECKPOINT"); err != nil || !on {
		return err
	}
	return s.primary.await(ctx, "SELECT EXISTS (SELECT FROM pg_stat_replication WHERE application_name = $1 AND sync_state = 'sync')", s.name)
}

// CutReplication leaves the standby running, but nothing more reaches it until RestoreReplication.
func (s *Standby) CutReplication() { s.link.Down() }

// RestoreReplication lets the standby stream again. CatchUp waits for it.
func (s *Standby) RestoreReplication() { s.link.Restore() }

// CatchUp returns when the standby shows everything that the primary had
// committed before the call, even with synchronous_commit off.
func (s *Standby) CatchUp(ctx context.Context) error {
	// Only flushed WAL is streamed. A commit that has written WAL flushes all that came before it.
	var position string
	err := s.primary.queryValue(ctx, &position,
		"SELECT pg_logical_emit_message(true, 'catch up', '')::text FROM set_config('synchronous_commit', 'local', true)")
	if err != nil {
		return err
	}
	return s.await(ctx, "SELECT pg_last_wal_replay_lsn() >= $1::text::pg_lsn", position)
}

// Promote makes the standby a primary, with what it has received so far, and
// returns when it takes writes. It does nothing to the old primary.
func (s *Standby) Promote(ctx context.Context) error {
	if err := execSQL(ctx, s.AdminURL("postgres"), "SELECT pg_promote(wait => false)"); err != nil {
		return fmt.Errorf("promote the standby: %w", err)
	}
	return s.await(ctx, "SELECT NOT pg_is_in_recovery()")
}

// StartAlone starts a stopped standby as a primary with the data that it has,
// like a server restored from a snapshot of its disk. Unlike Promote it begins
// no new timeline, so nothing in the WAL says that the server went back.
func (s *Standby) StartAlone(ctx context.Context) error {
	if err := os.Remove(filepath.Join(s.dataDir(), "standby.signal")); err != nil {
		return err
	}
	return s.Start(ctx)
}

// FailoverURL turns a URL of the primary into one that names the primary and
// then the standby, and connects to the first of them that takes writes.
func (s *Standby) FailoverURL(primaryURL string) string {
	u, err := url.Parse(primaryURL)
	if err != nil {
		panic("FailoverURL needs a URL that the primary gave")
	}
	query := u.Query()
	query.Set("target_session_attrs", "read-write")
	u.Host, u.RawQuery = s.primary.addr+","+s.addr, query.Encode()
	return withoutParams(u)
}

// Close stops the standby and removes its data.
func (s *Standby) Close() error { return errors.Join(s.Postgres.Close(), s.link.Close()) }

// Set changes a server parameter that needs no restart and that
// PostgresOptions did not set, and returns when new sessions have it. Write the
// value as SHOW prints it.
func (p *Postgres) Set(ctx context.Context, name, value string) error {
	err := execSQL(ctx, p.AdminURL("postgres"),
		"ALTER SYSTEM SET "+pgx.Identifier{name}.Sanitize()+" = '"+strings.ReplaceAll(value, "'", "''")+"'",
		"SELECT pg_reload_conf()")
	if err != nil {
		return fmt.Errorf("set %s: %w", name, err)
	}
	return p.await(ctx, "SELECT current_setting($1) = $2", name, value)
}

// backUp copies the running server's data to a new directory. The copy needs
// the WAL that was written meanwhile before it is consistent.
func (p *Postgres) backUp(ctx context.Context, to string) error {
	conn, err := pgx.Connect(ctx, p.AdminURL("postgres"))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	start, stop := "SELECT pg_backup_start('copy', true)", "SELECT labelfile FROM pg_backup_stop(false)"
	if strings.HasPrefix(conn.PgConn().ParameterStatus("server_version"), "14.") {
		start, stop = "SELECT pg_start_backup('copy', true, false)", "SELECT labelfile FROM pg_stop_backup(false, false)"
	}
	if _, err := conn.Exec(ctx, start); err != nil {
		return err
	}
	if err := p.copyData(to); err != nil {
		return err
	}
	var label string
	if err := conn.QueryRow(ctx, stop).Scan(&label); err != nil {
		return err
	}
	return writeFileFor(p.command.user, filepath.Join(to, "backup_label"), label)
}

func (p *Postgres) copyData(to string) error {
	return fs.WalkDir(os.DirFS(p.dataDir()), ".", func(path string, entry fs.DirEntry, err error) error {
		target := filepath.Join(to, path)
		switch {
		case err != nil:
		case !belongsInBackup(path):
			return nil
		case entry.IsDir():
			err = os.Mkdir(target, 0o700)
		default:
			err = copyFile(filepath.Join(p.dataDir(), path), target)
		}
		if errors.Is(err, fs.ErrNotExist) {
			// The server removed it meanwhile, and the WAL says so.
			return nil
		} else if err != nil {
			return err
		}
		return giveTo(p.command.user, target)
	})
}

func copyFile(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Close())
}

func belongsInBackup(path string) bool {
	if strings.HasPrefix(path, "pg_wal/") {
		return strings.HasSuffix(path, ".history")
	}
	return !strings.HasPrefix(path, "postmaster.") && !strings.HasPrefix(path, "pg_replslot/")
}

func (p *Postgres) dataDir() string { return filepath.Join(p.dir.path, "data") }

// await repeats a query, each time in a new session, until it returns true.
func (p *Postgres) await(ctx context.Context, condition string, args ...any) error {
	p.mu.Lock()
	process := p.process
	p.mu.Unlock()
	return process.WaitReady(ctx, func(ctx context.Context) error {
		var met bool
		if err := p.queryValue(ctx, &met, condition, args...); err != nil || met {
			return err
		}
		return fmt.Errorf("still false: %s, with %v", condition, args)
	})
}

func (p *Postgres) queryValue(ctx context.Context, value any, query string, args ...any) error {
	conn, err := pgx.Connect(ctx, p.AdminURL("postgres"))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	return conn.QueryRow(ctx, query, args...).Scan(value)
}
