package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/sagastore"
)

// SagaCount counts the sagas of one name that have the same status and step.
type SagaCount struct {
	Database string `json:"database"`
	Consumer string `json:"consumer"`
	Name     string `json:"name"`
	// Status is as in [Saga]. Step is empty for those that have ended.
	Status string `json:"status"`
	Step   string `json:"step"`

	Count int64 `json:"count"`
	// Stuck is how many of them have taken no step for longer than their saga.Options.StuckAfter.
	Stuck int64 `json:"stuck"`
	// More says that counting stopped at 10,000 of the name. The stuck ones are counted first.
	More bool `json:"more"`
	// IdleSeconds is the longest time for which one of them has taken no step.
	IdleSeconds float64 `json:"idle_seconds"`
}

// SagaSelector chooses sagas. A saga must match every field that is set. Without
// an ID or a Status, only those that have not ended are chosen.
type SagaSelector struct {
	ID, Name, Consumer, Tenant, Status, Step string
	// Stuck chooses those that have taken no step for longer than their saga.Options.StuckAfter.
	Stuck bool
	// IdleFor chooses those that have taken no step for this long.
	IdleFor time.Duration
}

// Saga is one run of a business process: see package saga.
type Saga struct {
	Database string `json:"database"`
	Consumer string `json:"consumer"`
	Name     string `json:"name"`
	Tenant   string `json:"tenant,omitempty"`
	ID       string `json:"id"`
	// Status is one of:
	//   - "unstarted": events have come, but not yet the one that starts it;
	//   - "running", "completed", "failed";
	//   - "expired", "erased": it has ended, and its state and history are gone.
	Status string `json:"status"`
	// Step names what it waits for, or was waiting for when it ended.
	Step      string    `json:"step"`
	StartedAt time.Time `json:"started_at"`
	EndedAt   time.Time `json:"ended_at,omitzero"`
	// IdleSeconds is how long it has taken no step, unless it has ended.
	IdleSeconds float64 `json:"idle_seconds"`
	Stuck       bool    `json:"stuck"`

	// Deadlines are those that are set.
	Deadlines []SagaDeadline `json:"deadlines"`
	// Compensations has the types of the events that a failure would send, in that order.
	Compensations []string `json:"compensations"`
	// Early has the types of the events that wait for the start.
	Early []string `json:"early"`

	// State, as JSON, and History are there only where the selector has an ID.
	// Version is the saga.Options.Version with which the state was stored.
	State   json.RawMessage `json:"state,omitempty"`
	Version int             `json:"version"`
	// History has the first entry and the newest ones, 50 in all. HistoryOmitted counts those between.
	History        []SagaEntry `json:"history,omitempty"`
	HistoryOmitted int         `json:"history_omitted,omitempty"`
}

// SagaDeadline is a time that a saga has set for itself, at which it takes a step unless it has cleared it.
type SagaDeadline struct {
	Name  string    `json:"name"`
	DueAt time.Time `json:"due_at"`
}

// SagaEntry is one entry of a saga's history: an event or a deadline that has reached it.
type SagaEntry struct {
	At time.Time `json:"at"`
	// What is one of:
	//   - "start", "step", "deadline", "late": that kind of function has run;
	//   - "early": the event was kept until the start;
	//   - "unhandled": the event had no function, as a second start has none;
	//   - "stale deadline": it had been cleared or replaced, and did nothing.
	What string `json:"what"`
	// Type, BizID and Key are the event's. A deadline has none.
	Type  string `json:"type,omitempty"`
	BizID string `json:"biz_id,omitempty"`
	Key   string `json:"key,omitempty"`
	// Sent has the types of the events that were sent, in order.
	Sent   []string `json:"sent,omitempty"`
	Detail string   `json:"detail,omitempty"`
}

func (s store) sagas() sagastore.Operator { return sagastore.Operator{DB: s.DB} }

func sagaCounts(counts []sagastore.Count, err error) ([]SagaCount, error) {
	return convert(counts, func(c sagastore.Count) SagaCount { return SagaCount(c) }), err
}

// CountSagas counts the sagas of every database by name, status and step. It takes
// about as long at any size. Its error may match [ErrPartial].
func (a *Admin) CountSagas(ctx context.Context) ([]SagaCount, error) {
	found, err := gather(ctx, a, func(ctx context.Context, db store, _ []consumer) ([]SagaCount, error) {
		open, err := db.sagas().CountOpen(ctx, operatordb.MostCounted)
		if err != nil {
			return nil, err
		}
		ended, err := db.sagas().CountEnded(ctx, operatordb.MostCounted)
		return sagaCounts(append(open, ended...), err)
	})
	counts := append([]SagaCount{}, slices.Concat(found...)...)
	slices.SortStableFunc(counts, func(a, b SagaCount) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Consumer, b.Consumer))
	})
	return counts, err
}

// Sagas lists up to limit (at most 10,000) of the chosen sagas in every database:
// those that have been idle longest, then those that have ended last. It reads all
// that have not ended or, for another status, all that have. Its error may match [ErrPartial].
func (a *Admin) Sagas(ctx context.Context, sel SagaSelector, limit int) ([]Saga, error) {
	statuses := []sagastore.Status{sagastore.Unstarted, sagastore.Running, sagastore.Completed, sagastore.Failed, sagastore.Expired, sagastore.Erased}
	if sel.Status != "" && !slices.Contains(statuses, sagastore.Status(sel.Status)) {
		return nil, invalid("status %.40q is unknown: give one of %s", sel.Status, statuses)
	}
	if sel.IdleFor < 0 {
		return nil, invalid("the time for which sagas have been idle is negative: give zero or more")
	}
	if err := checkLimit(limit); err != nil {
		return nil, err
	}
	for _, name := range []*string{&sel.ID, &sel.Name, &sel.Consumer, &sel.Tenant} {
		*name = identity.Typed(*name)
	}
	if !isText(sel.Step) {
		return nil, invalid("the step is not text: copy it from the counts")
	}
	found, err := gather(ctx, a, func(ctx context.Context, db store, _ []consumer) ([]Saga, error) {
		rows, err := db.sagas().List(ctx, sagastore.Selector(sel), limit)
		return convert(rows, db.sagaOf), err
	})
	sagas := append([]Saga{}, slices.Concat(found...)...)
	slices.SortStableFunc(sagas, func(a, b Saga) int {
		return cmp.Or(cmp.Compare(b.IdleSeconds, a.IdleSeconds), b.EndedAt.Compare(a.EndedAt))
	})
	return sagas[:min(len(sagas), limit)], err
}

func (s store) sagaOf(row sagastore.Saga) Saga {
	typeOf := func(k sagastore.Kept) string { return k.Type }
	g := Saga{
		Database: s.Database, Consumer: row.Consumer, Name: row.Name, Tenant: row.Tenant, ID: row.ID, Status: row.Status, Step: row.Step,
		StartedAt: row.StartedAt, EndedAt: row.EndedAt, IdleSeconds: row.IdleSeconds, Stuck: row.Stuck, State: row.State, Version: row.Version,
		Deadlines:     convert(row.Pending.Deadlines, func(d sagastore.Deadline) SagaDeadline { return SagaDeadline{d.Name, d.DueAt} }),
		Compensations: convert(row.Pending.Compensations, typeOf), Early: convert(row.Pending.Early, typeOf),
		History: convert(row.History, func(e sagastore.Entry) SagaEntry { return SagaEntry(e) }),
	}
	slices.Reverse(g.Compensations)
	if len(g.History) > 0 {
		g.HistoryOmitted = row.Entries - len(g.History)
	}
	return g
}

// sagasByName adds up the counts of each consumer and name. Step is the one at
// which most are stuck, and IdleSeconds is of the steps at which any is.
func sagasByName(counts []SagaCount) (sums []SagaCount) {
	mostStuckFirst := func(a, b SagaCount) int { return cmp.Compare(b.Stuck, a.Stuck) }
	for _, c := range slices.SortedStableFunc(slices.Values(counts), mostStuckFirst) {
		i := slices.IndexFunc(sums, func(sum SagaCount) bool { return sum.Consumer == c.Consumer && sum.Name == c.Name })
		if i < 0 {
			sums = append(sums, c)
			continue
		}
		sum := &sums[i]
		if sum.Count, sum.Stuck = sum.Count+c.Count, sum.Stuck+c.Stuck; c.Stuck > 0 {
			sum.IdleSeconds = max(sum.IdleSeconds, c.IdleSeconds)
		}
	}
	return sums
}

func (j *judgement) sagas() {
	for _, c := range sagasByName(j.Sagas) {
		if c.Stuck == 0 {
			continue
		}
		stuck := fmt.Sprint(c.Stuck)
		if c.More && c.Stuck == c.Count {
			stuck = "at least " + stuck
		}
		j.add(Problem{Kind: kindSagaStuck, Consumer: c.Consumer, Since: j.ago(c.IdleSeconds),
			Summary:  fmt.Sprintf("saga %s has %s stuck, most at step %q", c.Name, stuck, c.Step),
			NextStep: "See what one waits for, then check the service that should answer, and this consumer's parked messages."},
			"sagas", "list", "--name", c.Name, "--stuck")
	}
}
