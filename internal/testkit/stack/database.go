package stack

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// CreateDatabase creates a database on the server at serverURL and returns its URL.
func CreateDatabase(ctx context.Context, serverURL, name string) (string, error) {
	u, err := parseDatabaseURL(serverURL)
	if err != nil {
		return "", err
	}
	// Nobody can be connected to template0, which would fail the copy.
	if err := execSQL(ctx, serverURL, "CREATE DATABASE "+pgx.Identifier{name}.Sanitize()+" TEMPLATE template0"); err != nil {
		return "", fmt.Errorf("create database %q: %w", name, err)
	}
	u.Path = "/" + name
	return withoutParams(u, "dbname"), nil
}

// DropDatabase drops a database on the server at serverURL, ending its sessions.
func DropDatabase(ctx context.Context, serverURL, name string) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for attempt := 1; ; attempt++ {
		err := execSQL(ctx, serverURL, "DROP DATABASE IF EXISTS "+pgx.Identifier{name}.Sanitize()+" WITH (FORCE)")
		if err == nil {
			return nil
		}
		// An ordinary role may not end an autovacuum worker, but those soon leave.
		pgErr, ok := errors.AsType[*pgconn.PgError](err)
		if !ok || pgErr.Code != pgerrcode.InsufficientPrivilege || attempt == 200 || pause(ctx) != nil {
			return fmt.Errorf("drop database %q: %w", name, err)
		}
	}
}

// ProxyDatabase puts a Proxy before the server at databaseURL, and returns a
// URL that reaches the same database through it, without TLS so that
// DropReplyTo can see the statements.
func ProxyDatabase(databaseURL string) (string, *Proxy, error) {
	u, err := parseDatabaseURL(databaseURL)
	if err != nil {
		return "", nil, err
	}
	config, err := pgconn.ParseConfig(databaseURL)
	if err != nil {
		return "", nil, err
	}
	proxy, err := StartProxy(net.JoinHostPort(config.Host, strconv.Itoa(int(config.Port))))
	if err != nil {
		return "", nil, err
	}
	return plainlyAt(u, proxy.Addr()), proxy, nil
}

func parseDatabaseURL(databaseURL string) (*url.URL, error) {
	u, err := url.Parse(databaseURL)
	if err != nil || (u.Scheme != "postgres" && u.Scheme != "postgresql") {
		// The parser's own error would quote the password.
		return nil, errors.New("the database URL must look like postgres://user:password@host:port/database")
	}
	return u, nil
}

// plainlyAt returns u with another address and no TLS.
func plainlyAt(u *url.URL, addr string) string {
	query := u.Query()
	query.Set("sslmode", "disable")
	u.Host, u.RawQuery = addr, query.Encode()
	return withoutParams(u, "host", "port")
}

func withoutParams(u *url.URL, names ...string) string {
	query := u.Query()
	for _, name := range names {
		query.Del(name)
	}
	// In a connection URL a plus sign is not a space.
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	return u.String()
}
