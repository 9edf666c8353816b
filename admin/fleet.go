package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/shell"
)

// Fleet looks at many outboxes at once: every schema that matches a pattern, in each
// of some databases. To act on one of them, get its Admin from [Fleet.Outbox]. A Fleet
// is safe for concurrent use, and never closes what it is lent.
type Fleet struct {
	patterns schema.Patterns
	shards   []*shard
	// shared has no outbox. It has the broker and Config.Consumers, which all outboxes share.
	shared *Admin
	cache  fleetCache
}

// shard is one database of a fleet.
type shard struct {
	name  string
	pool  *pgxpool.Pool
	group *outboxstore.Group
}

// NewFleet checks its arguments, which are as for relay.NewFleet. It does not touch a
// database. Config.Schema is only the default for Config.Consumers: an inbox in an
// outbox's own schema is found without being listed there.
func NewFleet(databases map[string]*pgxpool.Pool, schemas []string, cfg Config) (*Fleet, error) {
	patterns, err := schema.ParsePatterns(schemas)
	if err != nil {
		return nil, fmt.Errorf("admin: %w", err)
	}
	if len(databases) == 0 || slices.Contains(slices.Collect(maps.Values(databases)), nil) {
		return nil, errors.New("admin: a pool is missing: pass one for each database")
	}
	f := &Fleet{patterns: patterns}
	for _, name := range slices.Sorted(maps.Keys(databases)) {
		f.shards = append(f.shards, &shard{name, databases[name], outboxstore.NewGroup(databases[name])})
	}
	if f.shared, err = New(f.shards[0].pool, cfg); err != nil {
		return nil, err
	}
	f.shared.own, f.shared.stores = store{}, f.shared.stores[1:]
	return f, nil
}

// Outbox returns the Admin of one outbox, which also knows Config.Consumers. It does
// not touch the database, so the schema may turn out not to exist.
func (f *Fleet) Outbox(database, schemaName string) (*Admin, error) {
	i := slices.IndexFunc(f.shards, func(s *shard) bool { return s.name == database })
	name, err := schema.Parse(schemaName)
	if i < 0 || err != nil || !f.patterns.Match(string(name)) {
		return nil, invalid("database %.80q, schema %.80q is none of the fleet's outboxes", database, schemaName)
	}
	return f.adminOf(f.shards[i], name, f.shared.stores), nil
}

func (f *Fleet) adminOf(s *shard, name schema.Name, consumers []store) *Admin {
	a := *f.shared
	a.own = store{operatordb.DB{Pool: s.pool, Schema: name, Database: s.name}}
	a.stores, a.log = append([]store{a.own}, consumers...), f.shared.log.With(slog.String("database", s.name), slog.String("schema", string(name)))
	// A verdict's commands name any schema but the default by themselves.
	var choice []string
	if name == schema.Default {
		choice = []string{"--schema", schema.Default}
	}
	if len(f.shards) > 1 {
		choice = append(choice, "--database", s.name)
	}
	if len(choice) > 0 {
		a.choice = " " + shell.Join(choice...)
	}
	return &a
}

// find lists the schemas that match, and tells those that hold no outbox apart.
func (f *Fleet) find(ctx context.Context, s *shard) (outboxes []schema.Found, others []Finding, err error) {
	ctx, cancel := context.WithTimeout(ctx, contactTimeout)
	defer cancel()
	found, err := f.patterns.Find(ctx, s.pool)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("no answer within %s: %w", contactTimeout, context.DeadlineExceeded)
	}
	for _, one := range found {
		if errors.Is(one.Err, schema.ErrNoOutbox) {
			others = append(others, finding(levelWarning, "schemas", one.Err.Error(), "migrate it, or narrow the pattern").about(s.name, one.Name))
		} else {
			outboxes = append(outboxes, one)
		}
	}
	return outboxes, others, err
}

// eachShard returns a result for each database. They are all asked at once.
func eachShard[T any](f *Fleet, ask func(*shard) T) []T {
	results := make([]T, len(f.shards))
	var asking sync.WaitGroup
	for i, s := range f.shards {
		asking.Go(func() { results[i] = ask(s) })
	}
	asking.Wait()
	return results
}

// eachOutbox calls ask for the indexes of n outboxes, as many at a time as the pool has connections.
func (s *shard) eachOutbox(n int, ask func(i int)) {
	var asking errgroup.Group
	asking.SetLimit(int(s.pool.Stat().MaxConns()))
	for i := range n {
		asking.Go(func() error {
			ask(i)
			return nil
		})
	}
	_ = asking.Wait()
}

// Doctor is [Admin.Doctor] for every outbox. The check "schemas" also reports schemas that
// match but hold no outbox, and patterns that match nothing.
func (f *Fleet) Doctor(ctx context.Context, d DoctorOptions) []Finding {
	var all []Finding
	// A broker that is down is waited for once, not once for each outbox.
	brokerError := f.shared.brokerError(ctx)
	if brokerError != "" {
		all = append(all, finding(levelError, "kafka", brokerError, "check that the broker is up, and its addresses, TLS settings and credentials"))
	}
	var listed listing
	var mu sync.Mutex
	for _, findings := range eachShard(f, func(s *shard) []Finding {
		found, others, err := f.find(ctx, s)
		mu.Lock()
		listed.add(found, err)
		mu.Unlock()
		if err != nil {
			return []Finding{finding(levelError, "connection", err.Error(), "check that PostgreSQL is up, and the URL's host, role, password and database").about(s.name, "")}
		}
		each := make([][]Finding, len(found))
		s.eachOutbox(len(found), func(i int) {
			each[i] = convert(f.doctor(ctx, s, found[i], d, brokerError != ""), func(one Finding) Finding { return one.about(s.name, found[i].Name) })
		})
		return append(slices.Concat(each...), others...)
	}) {
		all = append(all, findings...)
	}
	for _, p := range listed.problems(f.patterns) {
		all = append(all, finding(levelError, "schemas", p.Summary, p.NextStep))
	}
	return append([]Finding{}, all...)
}

func (f *Fleet) doctor(ctx context.Context, s *shard, found schema.Found, d DoctorOptions, brokerDown bool) []Finding {
	if looks, err := s.look(ctx, []schema.Found{found}); err == nil && outboxstore.IsLocked(looks[0].Err) {
		// Each of the checks would wait for the lock.
		return []Finding{finding(levelError, "relay", outboxstore.Locked(looks[0].Err).Error(), "find it in pg_locks, and run doctor again once it has ended")}
	}
	a := f.adminOf(s, found.Name, f.shared.stores)
	a.sharedBrokerError = func() string { return "" }
	if !brokerDown {
		return a.Doctor(ctx, d)
	}
	a.kafka, a.other = nil, OtherBroker{}
	return slices.DeleteFunc(a.Doctor(ctx, d), func(one Finding) bool { return one.Check == "kafka" })
}

// look returns a look at each of the schemas. It waits for no lock.
func (s *shard) look(ctx context.Context, found []schema.Found) ([]outboxstore.Look, error) {
	looks := convert(found, func(f schema.Found) outboxstore.Look { return outboxstore.Look{Err: f.Err} })
	var usable []int
	for i, f := range found {
		if f.Err == nil {
			usable = append(usable, i)
		}
	}
	for some := range slices.Chunk(usable, outboxstore.LookAtOnce) {
		taken, err := s.group.Look(ctx, convert(some, func(i int) schema.Name { return found[i].Name }), nil)
		if err != nil {
			return nil, err
		}
		for j, i := range some {
			looks[i] = taken[j]
		}
	}
	return looks, nil
}

// listing is the outboxes of all of a fleet's databases.
type listing struct {
	names []schema.Name
	// err is that of a database that could not be listed.
	err error
}

func (l *listing) add(found []schema.Found, err error) {
	l.names, l.err = append(l.names, convert(found, func(f schema.Found) schema.Name { return f.Name })...), cmp.Or(l.err, err)
}

// problems names the patterns that are known to match no outbox in any database.
func (l *listing) problems(patterns schema.Patterns) (problems []Problem) {
	for _, pattern := range patterns {
		if l.err == nil && !slices.ContainsFunc(l.names, func(name schema.Name) bool { return schema.Patterns{pattern}.Match(string(name)) }) {
			problems = append(problems, Problem{
				Kind: kindNoOutbox, Severity: warning, Summary: "no outbox matches " + pattern, Command: "relay doctor",
				NextStep: "Check the pattern and the databases. To make an outbox, run `relay migrate --schema NAME`.",
			})
		}
	}
	return problems
}
