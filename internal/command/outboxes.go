package command

import (
	"cmp"
	"context"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
)

// A relay of many outboxes has two pools on each database. The URL's pool_max_conns overrules the first.
const (
	fleetConnections      = 8
	fleetAdminConnections = 3
)

// outboxFlags are the flags for many outboxes, and what they come to.
type outboxFlags struct {
	schemas      string
	databaseURLs []string
	database     string

	// many says that a command that can is to cover all of patterns in all of urls.
	many     bool
	patterns schema.Patterns
	urls     map[string]string // by the database's name
	// urlIsFlag says that the databases were given on the command line.
	urlIsFlag bool
}

func (o *outboxFlags) bind(flags *pflag.FlagSet) {
	flags.StringVar(&o.schemas, "schemas", "", "many outboxes: schemas separated by commas, in which * stands for any text, such as 'tenant_*'")
	flags.StringArrayVar(&o.databaseURLs, "database-urls", nil, "many outboxes: one of their databases; may be repeated")
	flags.StringVar(&o.database, "database", "", "of several databases, only the one with this `NAME`, as status shows it")
	flagenv.Bind(flags, "schemas", "PGONCE_SCHEMAS", "database-urls", "DATABASE_URLS", "database", "PGONCE_DATABASE")
}

// chooseOutboxes settles which outboxes the command is about. Where that is one, a.databaseURL and a.schema name it.
func (a *app) chooseOutboxes(flags *pflag.FlagSet) error {
	o := &a.outboxes
	o.urlIsFlag = flags.Changed("database-url") || flags.Changed("database-urls")
	manySchemas, err := a.usesList(flags, "schema", "PGONCE_SCHEMA", "schemas", o.schemas != "")
	if err != nil {
		return err
	}
	manyURLs, err := a.usesList(flags, "database-url", "DATABASE_URL", "database-urls", len(o.databaseURLs) > 0)
	if err != nil {
		return err
	}
	if o.many = manySchemas || manyURLs && o.database == ""; !manySchemas && !manyURLs && o.database == "" {
		if urls := flagenv.SplitURLs(a.databaseURL); len(urls) > 1 && isURL(urls[0]) && isURL(urls[1]) {
			return mistake("DATABASE_URL has several URLs: put a list of databases in DATABASE_URLS")
		}
		return nil
	}

	if manySchemas {
		if o.patterns, err = schema.ParsePatterns(items(o.schemas)); err != nil {
			return mistake("--schemas or PGONCE_SCHEMAS: %w", err)
		}
	} else {
		name, err := schema.Parse(a.schema)
		if err != nil {
			return mistake("--schema or PGONCE_SCHEMA: %w", err)
		}
		o.patterns = schema.Patterns{string(name)}
	}
	if !manyURLs {
		o.databaseURLs = []string{a.databaseURL}
	}
	if err := o.nameDatabases(manyURLs); err != nil {
		return err
	}
	if a.databaseURL = ""; len(o.urls) == 1 {
		a.databaseURL = slices.Collect(maps.Values(o.urls))[0]
	} else if o.schemas != "" && !manySchemas {
		return mistake("say which database has the schema %s: add --database with one of %s", o.patterns, o.names())
	}
	return nil
}

func isURL(text string) bool {
	scheme, _, found := strings.Cut(text, "://")
	return found && !strings.Contains(scheme, "=")
}

// usesList reports whether a list counts, or else the setting for one outbox. A flag
// overrules the other's variable. Two variables are refused, since either may be left over.
func (a *app) usesList(flags *pflag.FlagSet, one, variable, list string, hasList bool) (bool, error) {
	switch {
	case !hasList:
		return false, nil
	case flags.Changed(one) != flags.Changed(list):
		return flags.Changed(list), nil
	case flags.Changed(one):
		return false, mistake("both --%s and --%s are given: keep one", one, list)
	case strings.TrimSpace(a.getenv(variable)) != "":
		return false, mistake("both %s and %[1]sS are set: keep one, or choose with --%s", variable, one)
	}
	return true, nil
}

// nameDatabases calls each HOST:PORT/DATABASE, which holds no secret, and applies --database.
func (o *outboxFlags) nameDatabases(isList bool) error {
	o.urls = map[string]string{}
	for i, url := range o.databaseURLs {
		cfg, err := service.DatabaseConfig(url, "")
		switch {
		case isList && !isURL(url):
			return mistake("item %d of DATABASE_URLS is no URL: give postgres://USER:PASSWORD@HOST:5432/DATABASE for each, separated by spaces", i+1)
		case isList && err != nil:
			return mistake("item %d of DATABASE_URLS: %w", i+1, err)
		case err != nil:
			return mistake("%w", err)
		}
		conn := cfg.ConnConfig
		name := net.JoinHostPort(conn.Host, strconv.Itoa(int(conn.Port))) + "/" + cmp.Or(conn.Database, conn.User)
		if o.urls[name] != "" {
			return mistake("DATABASE_URLS has the database %s twice: keep one", name)
		}
		o.urls[name] = strings.TrimSpace(url)
	}
	if o.database == "" {
		return nil
	}
	names := o.names()
	maps.DeleteFunc(o.urls, func(name, _ string) bool { return name != o.database && !strings.HasSuffix(name, "/"+o.database) })
	if len(o.urls) != 1 {
		return mistake("--database does not name one database: give one of %s", names)
	}
	return nil
}

func (o *outboxFlags) names() string { return strings.Join(slices.Sorted(maps.Keys(o.urls)), ", ") }

// requireOne refuses a command that acts on one outbox where several are given.
func (a *app) requireOne() error {
	o := &a.outboxes
	var add []string
	if o.many && (len(o.patterns) > 1 || strings.Contains(o.patterns[0], "*")) {
		add = append(add, "--schema NAME")
	} else if o.many {
		a.schema = o.patterns[0]
	}
	if len(o.urls) > 1 {
		add = append(add, "--database with one of "+o.names())
	}
	if len(add) > 0 {
		return mistake("this command acts on one outbox: add %s; `relay status` lists them", strings.Join(add, " and "))
	}
	return nil
}

// isOutboxURL reports whether url is that of an outbox's database.
func (a *app) isOutboxURL(url string) bool {
	url = strings.TrimSpace(url)
	return url == strings.TrimSpace(a.databaseURL) || slices.Contains(slices.Collect(maps.Values(a.outboxes.urls)), url)
}

// openDatabases returns a new pool on each database, whose size is chosen from its URL.
func (a *app) openDatabases(ctx context.Context, size func(url string, given int32) int32) (map[string]*pgxpool.Pool, error) {
	pools := map[string]*pgxpool.Pool{}
	for name, url := range a.outboxes.urls {
		pool, err := a.open(ctx, url, func(cfg *pgxpool.Config) {
			cfg.MaxConns = size(url, cfg.MaxConns)
			cfg.MinConns, cfg.MinIdleConns = min(cfg.MinConns, cfg.MaxConns), min(cfg.MinIdleConns, cfg.MaxConns)
		})
		if err != nil {
			return nil, mistake("database %s: %w", name, err)
		}
		pools[name] = pool
	}
	return pools, nil
}

func relayPoolSize(url string, given int32) int32 {
	if strings.Contains(url, "pool_max_conns") {
		return given
	}
	return fleetConnections
}

func adminPoolSize(string, int32) int32 { return fleetAdminConnections }

// openFleet is openAdmin for many outboxes.
func (a *app) openFleet(ctx context.Context, s *connectionFlags) (*admin.Fleet, error) {
	pools, err := a.openDatabases(ctx, adminPoolSize)
	if err != nil {
		return nil, err
	}
	cfg, err := a.adminConfig(ctx, s, a.outboxes.patterns)
	if err != nil {
		return nil, err
	}
	return admin.NewFleet(pools, a.outboxes.patterns, cfg)
}
