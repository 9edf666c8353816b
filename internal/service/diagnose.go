package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// replacements are what to use for other clients' parameters, by their names in lower case.
var replacements = map[string]string{
	"schema": "--schema or PGONCE_SCHEMA", "currentschema": "--schema or PGONCE_SCHEMA", "search_path": "--schema or PGONCE_SCHEMA",
	"connection_limit": "pool_max_conns", "pool": "pool_max_conns", "pool_size": "pool_max_conns",
	"ssl": "sslmode", "usessl": "sslmode", "sslaccept": "sslmode", "sslfactory": "sslmode",
	"targetservertype": "target_session_attrs", "applicationname": "application_name",
	"connecttimeout": "connect_timeout", "logintimeout": "connect_timeout", "username": "user",
}

// Diagnose tells a mistake in the URL from an outage, where err, a failure to
// connect, does not say which it is. It may connect again to find out. A mistake
// comes back as an error for which schema.Misconfigured is true, and any other
// error as it was.
func Diagnose(ctx context.Context, err error) error {
	failure, ok := errors.AsType[*pgconn.ConnectError](err)
	if _, unreachable := errors.AsType[net.Error](err); !ok || unreachable && session.Code(err) == "" || schema.Misconfigured(err) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	switch session.Code(err) {
	case pgerrcode.ProtocolViolation:
		if refusesSettings(ctx, failure.Config) {
			return fmt.Errorf("%w: %w: %s", schema.ErrMisconfigured, err, settingsFix(failure.Config))
		}
	case "":
		if !slices.ContainsFunc(hostsOf(failure.Config), func(h *pgconn.FallbackConfig) bool { return !refusesTLS(ctx, failure.Config, h) }) {
			return fmt.Errorf("%w: %w: turn TLS on at the server, or set sslmode=disable", schema.ErrMisconfigured, err)
		}
	}
	return err
}

// WithFix adds the remedy to an error for which schema.Misconfigured is true.
// PostgreSQL's refusals name none.
func WithFix(err error) error {
	failure, _ := errors.AsType[*pgconn.ConnectError](err)
	pgErr, refused := errors.AsType[*pgconn.PgError](err)
	byRowPolicy := refused && pgErr.Routine == "check_enable_rls"
	switch {
	case errors.Is(err, schema.ErrNotMigrated), errors.Is(err, schema.ErrMisconfigured), byRowPolicy: // These name their remedy already.
		return err
	case schema.RefusedSetting(err):
		return fmt.Errorf("%w: %s", err, settingsFix(failure.Config))
	case failure != nil && session.Code(err) == pgerrcode.InvalidPassword && failure.Config.Password != strings.TrimSpace(failure.Config.Password):
		return fmt.Errorf("%w: the password begins or ends with a space: remove that, unless it is part of it", err)
	case schema.UntrustedCertificate(err):
		return fmt.Errorf("%w: set sslrootcert to the file of the authority that signed the server's certificate, and use a host that it names", err)
	}
	return fmt.Errorf("%w: check the role, password and database in the URL or the password's file, and the role's grants", err)
}

// settingsFix names every parameter that may be at fault, because a server names only the first that it meets.
func settingsFix(conn *pgconn.Config) string {
	names := settingsOf(conn)
	for i, name := range names {
		if replacement, ok := replacements[strings.ToLower(name)]; ok {
			names[i] += " (use " + replacement + " instead)"
		}
	}
	return "these parameters of the database URL went to the server as settings, so remove or correct them: " + strings.Join(names, ", ")
}

// refusesSettings reports whether a pooler turns us away for the URL's settings.
// PgBouncer has one SQLSTATE for that and for troubles that pass, such as too many
// clients. So we try without the settings, and then with them once more, in case
// the trouble passed in between.
func refusesSettings(ctx context.Context, conn *pgconn.Config) bool {
	connect := func(config *pgconn.Config) error {
		c, err := pgconn.ConnectConfig(ctx, config)
		if err == nil {
			_ = c.Close(ctx)
		}
		return err
	}
	without := conn.Copy()
	without.RuntimeParams = nil
	return len(settingsOf(conn)) > 0 && connect(without) == nil && session.Code(connect(conn)) == pgerrcode.ProtocolViolation
}

// refusesTLS reports whether we insist on TLS with a host that is up and has none.
// pgx's error for this has no type, so we send the protocol's SSLRequest ourselves.
func refusesTLS(ctx context.Context, conn *pgconn.Config, host *pgconn.FallbackConfig) bool {
	if host.TLSConfig == nil {
		return false
	}
	network, address := pgconn.NetworkAddress(host.Host, host.Port)
	server, err := conn.DialFunc(ctx, network, address)
	if err != nil {
		return false
	}
	defer func() { _ = server.Close() }()
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	question, _ := new(pgproto3.SSLRequest).Encode(nil)
	var answer [1]byte
	if _, err = server.Write(question); err == nil {
		_, err = io.ReadFull(server, answer[:])
	}
	return err == nil && answer[0] == 'N'
}

// settingsOf returns the names of the parameters that pgx does not know, and so
// sends to the server. The application's name is always among those, and always taken.
func settingsOf(conn *pgconn.Config) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(conn.RuntimeParams)), func(name string) bool { return name == "application_name" })
}

// hostsOf returns each way to connect that pgx tries.
func hostsOf(conn *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: conn.Host, Port: conn.Port, TLSConfig: conn.TLSConfig}}, conn.Fallbacks...)
}
