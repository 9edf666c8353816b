package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
)

// kindNoOutbox is a problem only of a fleet.
const kindNoOutbox = "no_outbox"

// FleetStatus is the state of all of a fleet's outboxes.
type FleetStatus struct {
	// Verdict has the problems of them all, each with its Database and Schema.
	Verdict Verdict `json:"verdict"`
	// Outboxes are in the order of their databases and schemas. Each has the consumers in its
	// own schema. A database that cannot be listed is one status, which has no Schema.
	Outboxes []Status `json:"outboxes"`
	// LeftAlone has a warning for each schema that matches a pattern but holds no outbox.
	LeftAlone []Finding `json:"left_alone"`
	// Consumers, Anomalies and Unreadable are those of Config.Consumers.
	Consumers  []ConsumerStatus     `json:"consumers"`
	Anomalies  []AnomalyGroup       `json:"anomalies"`
	Unreadable []UnreadableDatabase `json:"unreadable"`

	// shared is the whole status of the broker and Config.Consumers.
	shared Status
}

// Status reads [Admin.Status] for every outbox. Whatever cannot be read is named in the
// verdict, and holds up little else. The error then has the first such cause.
func (f *Fleet) Status(ctx context.Context) (FleetStatus, error) {
	return f.status(ctx, operatordb.MostCounted)
}

// ExactStatus is [Fleet.Status] without estimates.
func (f *Fleet) ExactStatus(ctx context.Context) (FleetStatus, error) {
	return f.status(ctx, operatordb.CountAll)
}

func (f *Fleet) status(ctx context.Context, most int64) (FleetStatus, error) {
	return f.combine(ctx, most, func(s *shard, brokerError func() string) shardStatus {
		return f.readShard(ctx, s, most, brokerError, nil)
	})
}

// combine reads what the outboxes share, and adds the status of each database.
func (f *Fleet) combine(ctx context.Context, most int64, read func(s *shard, brokerError func() string) shardStatus) (FleetStatus, error) {
	var shared Status
	var err error
	readShared := sync.OnceValue(func() string {
		shared, _, err = f.shared.readStatus(ctx, most)
		return shared.BrokerError
	})
	go readShared()
	shards := eachShard(f, func(s *shard) shardStatus { return read(s, readShared) })
	readShared()

	// It has no outbox that could lack a relay.
	shared.Verdict.Problems = slices.DeleteFunc(shared.Verdict.Problems, func(p Problem) bool { return p.Kind == kindNoRelay })
	all := FleetStatus{
		Outboxes: []Status{}, LeftAlone: []Finding{},
		Consumers: shared.Consumers, Anomalies: shared.Anomalies, Unreadable: shared.Unreadable,
	}
	var listed listing
	var problems []Problem
	unchecked := slices.Clone(shared.Verdict.Unchecked)
	for _, s := range shards {
		listed.add(s.found, s.err)
		all.LeftAlone = append(all.LeftAlone, s.others...)
		for _, o := range s.outboxes {
			all.Outboxes, err, unchecked = append(all.Outboxes, o.Status), cmp.Or(err, o.err), append(unchecked, o.Verdict.Unchecked...)
			for _, p := range o.Verdict.Problems {
				p.Database, p.Schema = o.Database, o.Schema
				problems = append(problems, p)
			}
		}
	}
	shared.Verdict.Problems = append(shared.Verdict.Problems, listed.problems(f.patterns)...)
	slices.Sort(unchecked)
	all.shared, all.Verdict = shared, Verdict{Unchecked: slices.Compact(unchecked)}.with(slices.Concat(shared.Verdict.Problems, problems))
	return all, err
}

// shardStatus is what one database adds to the fleet's status.
type shardStatus struct {
	found    []schema.Found
	others   []Finding
	outboxes []outboxStatus
	// err says why it could not be listed. outboxes is then the one status that says so.
	err error
}

type outboxStatus struct {
	Status
	err error
	// look was taken just before the status, which may be used again while later ones
	// show the same, until goodUntil. That is zero unless the outbox was at rest.
	look      outboxstore.Look
	goodUntil time.Time
}

// An outbox at rest is read again after restFor, or up to twice that, so that not all
// are at once. That catches what no look shows, such as a new scheduled event.
const restFor = 5 * time.Minute

// readShard reads the outboxes of a database, but for those whose earlier status is still good.
func (f *Fleet) readShard(ctx context.Context, s *shard, most int64, brokerError func() string, earlier []outboxStatus) (result shardStatus) {
	var looks []outboxstore.Look
	if result.found, result.others, result.err = f.find(ctx, s); result.err == nil {
		looks, result.err = s.look(ctx, result.found)
	}
	if result.err != nil {
		return f.unreadableShard(s, result.err)
	}
	before := map[string]outboxStatus{}
	for _, o := range earlier {
		before[o.Schema] = o
	}
	result.outboxes = make([]outboxStatus, len(looks))
	s.eachOutbox(len(looks), func(i int) {
		name, look := result.found[i].Name, looks[i]
		if o := before[string(name)]; time.Now().Before(o.goodUntil) && look.Unchanged(o.look) {
			result.outboxes[i] = o
			return
		}
		a := f.adminOf(s, name, nil)
		if outboxstore.IsLocked(look.Err) {
			result.outboxes[i] = a.unreadable(outboxstore.Locked(look.Err))
			return
		} else if result.found[i].Err != nil || errors.Is(look.Err, schema.ErrNotMigrated) {
			result.outboxes[i] = a.unreadable(look.Err)
			return
		}
		a.sharedBrokerError = brokerError
		o := outboxStatus{look: look}
		if o.Status, _, o.err = a.readStatus(ctx, most); o.Verdict.OK && o.Pending+o.Gaps == 0 && len(o.Consumers)+len(o.Readers)+len(o.RelayTrouble) == 0 {
			o.goodUntil = time.Now().Add(restFor + rand.N(restFor))
		}
		result.outboxes[i] = o
	})
	return result
}

func (f *Fleet) unreadableShard(s *shard, err error) shardStatus {
	return shardStatus{err: err, outboxes: []outboxStatus{f.adminOf(s, "", nil).unreadable(err)}}
}

// unreadable returns the status of an outbox of which nothing is known.
func (a *Admin) unreadable(err error) outboxStatus {
	s := Status{Database: a.own.Database, Schema: string(a.own.Schema)}
	s.Unreadable = []UnreadableDatabase{{s.Database, s.Schema, true, safe.Text(err.Error(), maxErrorBytes)}}
	s.Verdict = a.judge(s)
	return outboxStatus{Status: s, err: fmt.Errorf("database %s: %w", s.Database, err)}
}
