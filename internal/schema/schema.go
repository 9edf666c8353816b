// Package schema names the PostgreSQL schema that holds pgonce's tables and
// checks that it is migrated.
package schema

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// Default is the schema's name unless configured.
	Default = "pgonce"
	// Version is the migration that this code needs. A later one is fine, so
	// old replicas keep running during a rolling update.
	Version = 17
)

// ErrNotMigrated reports a schema that is missing or older than Version.
var ErrNotMigrated = errors.New("not migrated")

var validName = regexp.MustCompile(`^[a-z_][a-z0-9_]{0,62}$`)

// Name is a checked schema name.
type Name string

// Parse checks a configured name. Like PostgreSQL, it folds letter case.
func Parse(configured string) (Name, error) {
	name := strings.ToLower(strings.TrimSpace(configured))
	if name == "" {
		return Default, nil
	}
	if !validName.MatchString(name) || strings.HasPrefix(name, "pg_") {
		return "", fmt.Errorf("schema %.80q is invalid: use up to 63 letters, digits and underscores, not starting with a digit or pg_", configured)
	}
	return Name(name), nil
}

// SQL replaces each {schema} in a statement with the quoted name.
func (n Name) SQL(statement string) string {
	return strings.ReplaceAll(statement, "{schema}", pgx.Identifier{string(n)}.Sanitize())
}

// Querier is a pool, a connection or a transaction.
type Querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Check returns an error wrapping ErrNotMigrated if the schema is missing or
// too old. Any other error is the database's.
func (n Name) Check(ctx context.Context, db Querier) error {
	var version int64
	err := db.QueryRow(ctx, n.SQL(`SELECT coalesce(max(version_id), 0) FROM {schema}.schema_version`)).Scan(&version)
	if err != nil {
		return n.Explain(err)
	}
	if version < Version {
		return n.NotMigrated()
	}
	return nil
}

// Explain adds the remedy to the error of one of pgonce's own statements. Where
// a table or the schema is missing, the result wraps ErrNotMigrated.
func (n Name) Explain(err error) error {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	switch {
	case !ok:
	case pgErr.Code == pgerrcode.UndefinedTable || pgErr.Code == pgerrcode.InvalidSchemaName:
		return n.NotMigrated()
	case pgErr.Code == pgerrcode.InsufficientPrivilege && pgErr.Routine == "check_enable_rls":
		return fmt.Errorf("%w; pgonce must see every row of its tables: disable row-level security on that one, or give this role BYPASSRLS", err)
	}
	return err
}

// NotMigrated returns an error that wraps ErrNotMigrated, and names the remedy.
func (n Name) NotMigrated() error {
	command := "relay migrate"
	if n != Default {
		command += " --schema " + string(n)
	}
	return fmt.Errorf("schema %s is %w: run `%s` or call migrations.Apply", n, ErrNotMigrated, command)
}
