package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/migrations"
)

// migrated is what became of one schema, or with no Schema of a database that could not be listed.
type migrated struct {
	Database string `json:"database"`
	Schema   string `json:"schema"`
	// Result is "up_to_date", "left_alone" or "failed". Reason goes with the last two.
	Result string `json:"result"`
	Reason string `json:"reason,omitempty"`
	err    error
}

// migrateFleet is `relay migrate` for many outboxes. One that fails stops no other.
func (a *app) migrateFleet(ctx context.Context, wait time.Duration, shards int) error {
	pools, err := a.openDatabases(ctx, adminPoolSize)
	if err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(pools))
	each := make([][]migrated, len(names))
	var migrating sync.WaitGroup
	for i, name := range names {
		migrating.Go(func() {
			awaitDatabase(ctx, pools[name], wait)
			each[i] = migrateSchemas(ctx, name, pools[name], a.outboxes.patterns, shards)
		})
	}
	migrating.Wait()

	all, count := append([]migrated{}, slices.Concat(each...)...), map[string]int{}
	for _, m := range all {
		count[m.Result]++
		err = cmp.Or(err, m.err)
	}
	create := "relay migrate --schema NAME"
	if len(pools) > 1 {
		create += " --database NAME"
	}
	if err != nil {
		err = fmt.Errorf("failures: %d; the first: %w", count["failed"], err)
	} else if count["up_to_date"] == 0 {
		err = answerIsNo("no outbox matches %s: to make one, run `%s`", a.outboxes.patterns, create)
	}
	return cmp.Or(a.print(map[string]any{"version": schema.Version, "schemas": all}, func(p page) {
		for _, m := range all {
			if m.Reason != "" {
				p.linef("%s in %s: %s", map[string]string{"left_alone": "Left alone", "failed": "Failed"}[m.Result], m.Database, m.Reason)
			}
		}
		p.linef("Schemas that are up to date (version %d): %d.", schema.Version, count["up_to_date"])
		if a.outboxes.schemas != "" {
			p.linef("To add an outbox, run `%s`. Relays find it by themselves if its name matches.", create)
		}
	}), err)
}

// migrateSchemas upgrades each outbox that matches, and puts one into each vacant schema.
func migrateSchemas(ctx context.Context, database string, pool *pgxpool.Pool, patterns schema.Patterns, shards int) []migrated {
	outcome := func(name schema.Name, err error) migrated {
		if err = service.Diagnose(ctx, err); err != nil {
			return migrated{database, string(name), "failed", hidePasswords(service.Line(err)), fmt.Errorf("database %s: %w", database, err)}
		}
		return migrated{Database: database, Schema: string(name), Result: "up_to_date"}
	}
	listing, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	found, err := patterns.Find(listing, pool)
	if err != nil {
		return []migrated{outcome("", err)}
	}
	results := make([]migrated, len(found))
	var migrating errgroup.Group
	migrating.SetLimit(fleetAdminConnections)
	for i, f := range found {
		if errors.Is(f.Err, schema.ErrNoOutbox) && !f.Vacant {
			results[i] = migrated{Database: database, Schema: string(f.Name), Result: "left_alone", Reason: f.Err.Error()}
			continue
		}
		migrating.Go(func() error {
			results[i] = outcome(f.Name, migrations.Apply(ctx, pool, migrations.Config{Schema: string(f.Name), InboxShards: shards}))
			return nil
		})
	}
	_ = migrating.Wait()
	return results
}
