package stack

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

const pgBouncerConfig = `[databases]
* = host=%s port=%d

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = %s
auth_file = users.txt
pool_mode = transaction
max_client_conn = 400
default_pool_size = 10
server_login_retry = 1
log_connections = 0
log_disconnections = 0
`

// StartPgBouncer starts PgBouncer in transaction mode before the server at
// databaseURL. The result's URL reaches the same database as the same role.
func StartPgBouncer(ctx context.Context, databaseURL string) (*Service, error) {
	program, err := findProgram("pgbouncer", "pgbouncer", "/usr/sbin")
	if err != nil {
		return nil, err
	}
	u, err := parseDatabaseURL(databaseURL)
	if err != nil {
		return nil, err
	}
	target, err := pgconn.ParseConfig(databaseURL)
	if err != nil {
		return nil, err
	}
	user, err := unprivileged()
	if err != nil {
		return nil, err
	}
	dir, err := newTempDir("pgbouncer", user)
	if err != nil {
		return nil, err
	}
	s := &Service{addr: FreeAddr(), dir: dir}
	s.url = plainlyAt(u, s.addr)
	auth := "plain"
	if target.Password == "" {
		auth = "trust"
	}
	quote := func(s string) string { return `"` + strings.ReplaceAll(s, `"`, `""`) + `"` }
	err = errors.Join(
		writeFileFor(user, filepath.Join(dir.path, "users.txt"), quote(target.User)+" "+quote(target.Password)+"\n"),
		writeFileFor(user, filepath.Join(dir.path, "pgbouncer.ini"), fmt.Sprintf(pgBouncerConfig, target.Host, target.Port, PortOf(s.addr), auth)))
	if err != nil {
		return nil, errors.Join(err, dir.remove())
	}
	return s.start(ctx, Command{Path: program, Args: []string{"pgbouncer.ini"}, user: user},
		func(ctx context.Context) error { return execSQL(ctx, s.url, "SELECT 1") })
}
