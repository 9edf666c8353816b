package inbox

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/filter"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

// screen takes the duplicates that Config.Filter knows out of the jobs on their
// way to the dispatcher, and keeps the order of the rest.
type screen struct {
	in       *Inbox
	filter   *filter.Filter
	arrivals *filter.Mailbox[*job]
}

// newScreen returns nil if there is no filter.
func newScreen(in *Inbox) *screen {
	if in.cfg.Filter == nil {
		return nil
	}
	var trouble pace.Trouble
	return &screen{in: in, arrivals: filter.NewMailbox[*job](), filter: filter.New(in.cfg.Filter, in.store.Epoch, func(ctx context.Context, err error) {
		if ctx.Err() == nil && trouble.Fail(err) {
			in.report.log.WarnContext(ctx, "the filter failed; duplicates go to PostgreSQL meanwhile", "error", describe(err))
		}
	})}
}

// add returns false once the screen has stopped. The source bounds what waits here.
func (s *screen) add(jobs []*job) bool { return s.arrivals.Put(math.MaxInt, jobs...) }

func (s *screen) run(ctx context.Context, next *dispatcher) {
	for open := true; open; {
		var waiting []*job
		waiting, open = s.arrivals.Take(ctx)
		for jobs := range slices.Chunk(waiting, filter.BatchSize) {
			if ctx.Err() == nil && s.filter.Available() {
				jobs = s.turnAway(ctx, jobs)
			}
			if !next.add(jobs) {
				answer(jobs)
			}
		}
	}
}

// turnAway answers the jobs that are proven duplicates, and returns the others.
// A mismatch is among the others until PostgreSQL has heard of it.
func (s *screen) turnAway(ctx context.Context, jobs []*job) (others []*job) {
	began, keys := time.Now(), make([]string, len(jobs))
	for i, j := range jobs {
		keys[i] = s.key(&j.Item)
	}
	var known []*job
	s.filter.Lookup(ctx, keys, func(i int, e filter.Entry) {
		j, found := jobs[i], inboxstore.Finding{FirstClaimed: e.FirstClaimed, FirstHash: e.FirstHash}
		hash := payloadHash(j.Item.Payload)
		if mismatch := found.Differs(hash); !mismatch || hash == e.LastHash && !s.in.cfg.ParkMismatches {
			j.Item.firstClaimed, j.Progress = e.FirstClaimed, state.Next(j.Progress, state.Filtered{Mismatch: mismatch}, nil)
			known, jobs[i] = append(known, j), nil
		}
	})
	s.in.report.turnedAway(ctx, known, began)
	answer(known)
	return slices.DeleteFunc(jobs, func(j *job) bool { return j == nil })
}

// remember gives the filter the claims of a transaction that has committed.
func (s *screen) remember(jobs []*job, c *claimed) {
	now := time.Now().UnixMicro()
	keys, entries := make([]string, len(jobs)), make([]filter.Entry, len(jobs))
	for i, j := range jobs {
		hash, found := c.claims[i].Hash, c.findings[i]
		if !found.Duplicate() {
			found.FirstClaimed, found.FirstHash = now, hash
		}
		keys[i], entries[i] = s.key(&j.Item), filter.Entry{Epoch: c.epoch, FirstClaimed: found.FirstClaimed, FirstHash: found.FirstHash, LastHash: hash}
	}
	s.filter.Remember(keys, entries)
}

func (s *screen) key(it *item) string {
	if it.filterKey == "" {
		it.filterKey = filter.Key(string(s.in.schema), s.in.cfg.Consumer, it.stored)
	}
	return it.filterKey
}
