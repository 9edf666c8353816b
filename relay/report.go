package relay

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/session"
)

const (
	// reportEvery is the least time between two writes of the report.
	reportEvery = time.Second
	// The report names this many troubles, and counts the rest.
	maxReported   = 100
	maxErrorBytes = 500
	// wholeTopic stands for a partition where the trouble is not that of one.
	wholeTopic = -1
)

// target is what cannot be published to: a topic, a partition of it, or a broker.
type target struct {
	topic     string
	partition int
	broker    string // only without a topic
}

type trouble struct {
	broker string
	err    error
	since  time.Time
	// unready is what Ready says about it, if anything.
	unready error
}

// troubles is what the active relay cannot publish to. The zero value is empty.
type troubles struct {
	mu      sync.Mutex
	current map[target]trouble
	// brokersReached is nil unless some brokers do not answer.
	brokersReached *int
	// version rises with each change.
	version int
}

func (ts *troubles) set(at target, t trouble) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.put(at, t)
}

// put needs mu to be held.
func (ts *troubles) put(at target, t trouble) {
	if old, known := ts.current[at]; known {
		if old.broker == t.broker && old.err.Error() == t.err.Error() {
			return
		}
		t.since = old.since
	}
	if ts.current == nil {
		ts.current = map[target]trouble{}
	}
	ts.current[at] = t
	ts.version++
}

func (ts *troubles) clear(at target) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if _, known := ts.current[at]; known {
		delete(ts.current, at)
		ts.version++
	}
}

// setBrokers records the outcome of pings that began at a time.
func (ts *troubles) setBrokers(reached int, failed map[string]error, began time.Time) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if len(failed) == 0 && ts.brokersReached == nil {
		return
	}
	before := len(ts.current)
	maps.DeleteFunc(ts.current, func(at target, _ trouble) bool { return at.broker != "" && failed[at.broker] == nil })
	if len(ts.current) != before || ts.brokersReached == nil || *ts.brokersReached != reached {
		ts.version++
	}
	ts.brokersReached = nil
	for broker, err := range failed {
		ts.put(target{partition: wholeTopic, broker: broker}, trouble{broker: broker, err: err, since: began})
		ts.brokersReached = &reached
	}
}

func (ts *troubles) reset() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.current, ts.brokersReached = nil, nil
}

func (ts *troubles) count() int {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return len(ts.current)
}

// unready returns the oldest trouble that makes the relay unready, or nil.
func (ts *troubles) unready() error {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	var oldest trouble
	for _, t := range ts.current {
		if t.unready != nil && (oldest.unready == nil || t.since.Before(oldest.since)) {
			oldest = t
		}
	}
	return oldest.unready
}

// report lists brokers first, since they explain the rest, and then the oldest troubles.
func (ts *troubles) report() (r outboxstore.Report, version int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	targets := slices.SortedFunc(maps.Keys(ts.current), func(a, b target) int {
		return cmp.Or(cmp.Compare(b.broker, a.broker), ts.current[a].since.Compare(ts.current[b].since))
	})
	r.BrokersReached, r.Omitted = ts.brokersReached, max(len(targets)-maxReported, 0)
	for _, at := range targets[:len(targets)-r.Omitted] {
		t := ts.current[at]
		entry := outboxstore.Trouble{
			Broker: safe.Text(t.broker, maxErrorBytes), Topic: safe.Text(at.topic, maxErrorBytes),
			Error: safe.Text(t.err.Error(), maxErrorBytes), Seconds: time.Since(t.since).Seconds(),
		}
		if at.partition != wholeTopic {
			entry.Partition = &at.partition
		}
		r.Trouble = append(r.Trouble, entry)
	}
	return r, ts.version
}

// keepReport stores the relay's report when the term begins, and whenever it has changed.
func (t *term) keepReport(ctx context.Context) error {
	stored := -1
	for wait := time.Duration(0); pace.Sleep(ctx, wait); wait = reportEvery {
		report, version := t.troubles.report()
		if version == stored {
			continue
		}
		report.RenewEvery = t.leaseTime / 6
		err := t.lease.Report(ctx, report)
		if session.Code(err) == pgerrcode.InsufficientPrivilege {
			t.log.Warn("status and standbys will not learn of this relay's trouble: grant this role SELECT, INSERT and UPDATE on outbox_report", "error", err)
			return nil
		} else if err != nil {
			return fmt.Errorf("store the relay's report: %w", err)
		}
		stored = version
	}
	return nil
}
