package schema

import (
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ErrNoOutbox reports a schema whose name matches a pattern, but which is not pgonce's.
var ErrNoOutbox = errors.New("holds no outbox")

var validPattern = regexp.MustCompile(`^[a-z_*][a-z0-9_*]{0,62}$`)

// Patterns are checked names of schemas, in which * stands for any text.
type Patterns []string

// ParsePatterns checks configured patterns. It folds letter case, as Parse does.
func ParsePatterns(configured []string) (Patterns, error) {
	var patterns Patterns
	for _, one := range configured {
		pattern := strings.ToLower(strings.TrimSpace(one))
		if !validPattern.MatchString(pattern) || strings.HasPrefix(pattern, "pg_") {
			return nil, fmt.Errorf("the pattern %.80q is invalid: give a schema's name, with * for any text, such as tenant_*", one)
		}
		patterns = append(patterns, pattern)
	}
	if len(patterns) == 0 {
		return nil, errors.New("no schema is given: give a schema's name, with * for any text, such as tenant_*")
	}
	return patterns, nil
}

func (p Patterns) String() string { return strings.Join(p, ",") }

// Match reports whether any of the patterns matches a schema's name.
func (p Patterns) Match(name string) bool {
	// To path.Match a slash is special, and to PostgreSQL it is not.
	name = strings.ReplaceAll(name, "/", "|")
	return slices.ContainsFunc(p, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // A checked pattern is well formed.
		return matched
	})
}

// Found is a schema that matches a pattern.
type Found struct {
	// Name is unchecked if Err is ErrNoOutbox.
	Name Name
	// Err says why no relay can serve it. It may wrap ErrNoOutbox or ErrNotMigrated.
	Err error
	// Vacant says that it holds no outbox, and that one may be put there unasked:
	// it is empty, or a pattern names it in full.
	Vacant bool
}

// This reads only the catalog, so no lock on a schema's tables can hold it up.
// The catalog has no index on a table's schema alone, but pg_depend has.
const findSQL = `
	SELECT n.nspname, has_schema_privilege(n.oid, 'USAGE') IS TRUE,
		EXISTS (SELECT FROM pg_class WHERE relname = 'outbox_cursor' AND relnamespace = n.oid OFFSET 0),
		EXISTS (SELECT FROM pg_proc WHERE proname = 'outbox_look_at' AND pronamespace = n.oid OFFSET 0),
		n.nspname <> 'public' AND NOT EXISTS (SELECT FROM pg_depend
			WHERE refclassid = 'pg_namespace'::regclass AND refobjid = n.oid AND classid = 'pg_class'::regclass OFFSET 0)
	FROM pg_namespace AS n WHERE n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'`

// Find returns the schemas that match, by name. A pattern without * yields its
// schema even if that does not exist. The patterns are never sent to the database.
func (p Patterns) Find(ctx context.Context, pool *pgxpool.Pool) ([]Found, error) {
	var found []Found
	var name string
	var usable, outbox, current, empty bool
	rows, _ := pool.Query(ctx, findSQL)
	_, err := pgx.ForEachRow(rows, []any{&name, &usable, &outbox, &current, &empty}, func() error {
		f := Found{Name: Name(name)}
		switch {
		case !p.Match(name):
			return nil
		case !validName.MatchString(name):
			f.Err = fmt.Errorf("schema %q %w: pgonce takes only names of lower-case letters, digits and underscores", name, ErrNoOutbox)
		case !outbox && slices.Contains(p, name):
			f.Err, f.Vacant = f.Name.NotMigrated(), true
		case !outbox:
			f.Err, f.Vacant = fmt.Errorf("schema %s %w: to give it one, run `relay migrate --schema %[1]s`", name, ErrNoOutbox), empty
		case !usable:
			f.Err = fmt.Errorf("schema %s is forbidden: grant this role USAGE on it, and a relay's privileges", name)
		case !current:
			f.Err = f.Name.NotMigrated()
		}
		found = append(found, f)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the schemas: %w", err)
	}
	for _, pattern := range p {
		if name := Name(pattern); !strings.Contains(pattern, "*") && !slices.ContainsFunc(found, func(f Found) bool { return f.Name == name }) {
			found = append(found, Found{Name: name, Err: name.NotMigrated(), Vacant: true})
		}
	}
	slices.SortFunc(found, func(a, b Found) int { return strings.Compare(string(a.Name), string(b.Name)) })
	return found, nil
}
