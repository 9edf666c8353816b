package inbox

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

const (
	// limitLasts is how long a limit counts as reached after it last stopped a message.
	limitLasts = 3 * state.CapWait
	// mostLimits is how many keys an instance names in the status.
	mostLimits = 10

	maxFailingKeys = "MaxFailingKeys"
	maxHeldPerKey  = "MaxHeldPerKey"
)

// reportCaps tells Ready and the status of the batch's messages that a cap has stopped.
func (w *worker) reportCaps() {
	for i, j := range w.batch.Jobs {
		// Of a batch that only reaches past the cap, the first messages still have room.
		if j.StoppedBy == state.NoCap || i > 0 && w.batch.Jobs[i-1].Key() == j.Key() {
			continue
		}
		l := inboxstore.Limit{Topic: identity.Stored(j.Item.Topic), Key: identity.Stored(j.Item.orderKey)}
		if j.StoppedBy == state.MaxHeldPerKey {
			l.Setting = maxHeldPerKey
			w.run.health.capped(fmt.Errorf("key %q of topic %q has %d held messages (Config.MaxHeldPerKey), so its partition waits: "+
				"retry or discard the message that holds them or, if none fails, make the key's handler faster", l.Key, l.Topic, w.in.cfg.MaxHeldPerKey))
		} else {
			l.Setting = maxFailingKeys
			w.run.health.capped(fmt.Errorf("%d keys are failing (Config.MaxFailingKeys), so consumption waits: mend the handler, then retry or discard what is parked; "+
				"the latest failure, of key %q of topic %q: %s", w.in.cfg.MaxFailingKeys, l.Key, l.Topic, j.Verdict.Reason))
		}
		w.run.limits.note(l)
	}
}

// limits remembers when each limit last stopped a message. Polls store them for the status.
type limits struct {
	mu   sync.Mutex
	seen map[inboxstore.Limit]time.Time
}

func (ls *limits) note(l inboxstore.Limit) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	// MaxFailingKeys stops many keys for one reason, so the first stands for all.
	for other := range ls.seen {
		if l.Setting == maxFailingKeys && other.Setting == maxFailingKeys {
			l = other
		}
	}
	if ls.seen == nil {
		ls.seen = map[inboxstore.Limit]time.Time{}
	}
	if _, known := ls.seen[l]; known || len(ls.seen) < mostLimits {
		ls.seen[l] = time.Now()
	}
}

func (ls *limits) reached() []inboxstore.Limit {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	maps.DeleteFunc(ls.seen, func(_ inboxstore.Limit, at time.Time) bool { return time.Since(at) > limitLasts })
	return slices.Collect(maps.Keys(ls.seen))
}

// failingKeys estimates how many keys count against Config.MaxFailingKeys: the last
// count, and those that this instance has added since.
type failingKeys struct {
	mu             sync.Mutex
	counted, added int
	countedAt      time.Time
	counting       bool
}

func (f *failingKeys) add() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.added++
}

// full reports whether the cap is reached. A count reads every key, so the more
// there are, the rarer it is: once they have grown by a tenth, or after a time
// that grows with them. That keeps the cost for each message the same.
func (f *failingKeys) full(ctx context.Context, in *Inbox) (bool, error) {
	const timePerKey = 20 * time.Microsecond
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.counting && (f.added > f.counted/10 || time.Since(f.countedAt) > max(state.CapWait, time.Duration(f.counted)*timePerKey)) {
		ctx, cancel := context.WithTimeout(ctx, statementTimeout)
		defer cancel()
		addedBefore := f.added
		f.counting = true
		f.mu.Unlock()
		counted, err := in.store.CountFailingKeys(ctx, in.cfg.MaxFailingKeys)
		f.mu.Lock()
		if f.counting = false; err != nil {
			return false, err
		}
		f.counted, f.added, f.countedAt = counted, f.added-addedBefore, time.Now()
	}
	return f.counted+f.added >= in.cfg.MaxFailingKeys, nil
}
