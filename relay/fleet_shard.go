package relay

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
)

const (
	// The schemas are listed every findRounds rounds.
	findRounds  = 5
	findTimeout = 10 * time.Second
	// One of a database's idle outboxes may clean up every idleCleanEvery.
	idleCleanEvery = 3 * time.Second
)

// shard is one database of a fleet. Nothing in it waits for another shard.
type shard struct {
	fleet  *Fleet
	name   string
	pool   *pgxpool.Pool
	group  *outboxstore.Group
	holder string
	log    *slog.Logger
	watch  *watch
	// cleanTurns gives idle outboxes their turns at cleaning up.
	cleanTurns <-chan time.Time

	// members is replaced, never changed.
	members atomic.Pointer[[]*member]
	started atomic.Bool
	trouble pace.Trouble
	// unusable says why an outbox of the last listing got no member, if any did not.
	unusable pace.Trouble
	// said has the warnings that the last listing gave rise to, so that each is logged once.
	said map[string]bool
}

func newShard(f *Fleet, name string, pool *pgxpool.Pool, index int) *shard {
	s := &shard{fleet: f, name: name, pool: pool, group: outboxstore.NewGroup(pool), holder: f.holder, log: f.log.With("database", name)}
	if index > 0 {
		// Two of the pools may lead to one database. Under one name, each would take the other's leases.
		s.holder += fmt.Sprintf("%s%d", shardSeparator, index)
	}
	s.watch = newWatch(s.group)
	s.members.Store(new([]*member))
	return s
}

func (s *shard) currentMembers() []*member { return *s.members.Load() }

// run goes round the database's outboxes until ctx is done, and returns after their relays have.
func (s *shard) run(ctx, handover context.Context) {
	defer s.members.Store(new([]*member))
	defer s.started.Store(false)
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(func() { s.watch.run(ctx) })
	rounds, cleanTurns := time.NewTicker(s.fleet.roundTime()), time.NewTicker(idleCleanEvery)
	defer rounds.Stop()
	defer cleanTurns.Stop()
	s.cleanTurns = cleanTurns.C

	for round := 0; ; round++ {
		var err error
		if round%findRounds == 0 || s.trouble.Err() != nil {
			err = s.findMembers(ctx, func(m *member) {
				var serving context.Context
				serving, m.stop = context.WithCancel(ctx)
				workers.Go(func() { m.run(serving, handover) })
			})
		}
		err = s.lookAtMembers(ctx, err)
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			if s.started.Store(true); s.trouble.Clear() {
				s.log.Info("the database answers")
			}
		case s.trouble.Fail(err):
			s.log.Error("not publishing this database's outboxes; will keep trying", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-rounds.C:
		}
	}
}

// findMembers starts a member for each new outbox, and stops those whose outbox has gone.
func (s *shard) findMembers(ctx context.Context, start func(*member)) error {
	ctx, cancel := context.WithTimeout(ctx, findTimeout)
	defer cancel()
	found, err := s.fleet.patterns.Find(ctx, s.pool)
	if err != nil {
		return err
	}
	s.warnOnce(found)
	if i := slices.IndexFunc(found, isUnusable); i >= 0 {
		s.unusable.Fail(found[i].Err)
	} else {
		defer s.unusable.Clear() // Only once the new members are there to say whether they are ready.
	}
	gone := map[schema.Name]*member{}
	for _, m := range s.currentMembers() {
		gone[m.name] = m
	}
	var members []*member
	for _, f := range found {
		if f.Err != nil {
			continue
		}
		m := gone[f.Name]
		if delete(gone, f.Name); m == nil {
			m = newMember(s, f.Name)
			start(m)
		}
		members = append(members, m)
	}
	s.members.Store(&members)
	for _, m := range gone {
		m.log.Info("no longer serving this schema")
		m.stop()
	}
	return nil
}

// isUnusable reports whether a schema is meant to be served, and cannot be.
func isUnusable(f schema.Found) bool { return f.Err != nil && !errors.Is(f.Err, schema.ErrNoOutbox) }

// warnOnce says what is not served, and why.
func (s *shard) warnOnce(found []schema.Found) {
	said := map[string]bool{}
	say := func(level slog.Level, message, reason string) {
		if said[reason] = true; !s.said[reason] {
			s.log.Log(context.Background(), level, message, "reason", safe.Text(reason, maxErrorBytes))
		}
	}
	for _, pattern := range s.fleet.patterns {
		if !slices.ContainsFunc(found, func(f schema.Found) bool { return schema.Patterns{pattern}.Match(string(f.Name)) }) {
			say(slog.LevelWarn, "waiting for a schema", "no schema matches "+pattern)
		}
	}
	for _, f := range found {
		if isUnusable(f) {
			say(slog.LevelError, "not publishing a schema; will keep looking", f.Err.Error())
		} else if f.Err != nil {
			say(slog.LevelWarn, "leaving a schema alone", f.Err.Error())
		}
	}
	s.said = said
}

// lookAtMembers renews the leases that the members hold, and tells each the state of
// its outbox. Once the database has failed, or if it has already, they are told that.
func (s *shard) lookAtMembers(ctx context.Context, err error) error {
	for members := range slices.Chunk(s.currentMembers(), outboxstore.LookAtOnce) {
		names, terms := make([]schema.Name, len(members)), make([]int64, len(members))
		for i, m := range members {
			names[i] = m.name
			if t := m.term.Load(); t != nil {
				terms[i] = t.lease.Term
			}
		}
		var looks []outboxstore.Look
		if err == nil {
			looks, err = s.group.Look(ctx, names, &outboxstore.Renewal{Holder: s.holder, Duration: s.fleet.leaseTime, Terms: terms})
		}
		if ctx.Err() != nil {
			break
		}
		for i, m := range members {
			if err != nil {
				m.tell(outboxstore.Look{Err: databaseError{err}})
			} else {
				m.tell(looks[i])
			}
		}
	}
	return err
}

// databaseError is a failure that all outboxes of a database share. The shard logs it, once.
type databaseError struct{ error }

func (e databaseError) Unwrap() error { return e.error }
