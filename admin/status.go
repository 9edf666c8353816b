package admin

import (
	"context"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// Status is the state of the outbox and of its consumers. The first four
// counts come from one snapshot, and no event is in two of them.
type Status struct {
	// Pending events are due and not yet published: the backlog.
	Pending int64 `json:"pending"`
	// Scheduled events are not yet due.
	Scheduled int64 `json:"scheduled"`
	// Parked events wait for an operator.
	Parked int64 `json:"parked"`
	// Held events wait behind a parked event of their key.
	Held int64 `json:"held"`
	// OldestPendingSeconds is how long the oldest pending event has been due.
	// A replayed event counts from when it was first enqueued.
	OldestPendingSeconds float64 `json:"oldest_pending_seconds"`

	// ActiveRelay names the holder of the lease, and is empty if nobody holds it.
	ActiveRelay string `json:"active_relay"`
	// RelayOverdueSeconds is how long ago the active relay should have renewed its
	// lease. More than a second or two means that it is frozen, dead or cut off.
	RelayOverdueSeconds float64 `json:"relay_overdue_seconds"`
	// RelayTrouble is up to 100 things that the active relay cannot publish to,
	// brokers first. RelayTroubleOmitted counts the others.
	RelayTrouble        []RelayTrouble `json:"relay_trouble"`
	RelayTroubleOmitted int            `json:"relay_trouble_omitted"`
	// Mark is the highest position that the relay has dealt with.
	Mark int64 `json:"mark"`

	// Gaps counts the ranges of positions below Mark that are not yet seen.
	// They delay no other event.
	Gaps             int64   `json:"gaps"`
	OldestGapSeconds float64 `json:"oldest_gap_seconds"`
	// GapHolders are up to ten transactions that keep gaps open.
	GapHolders []Transaction `json:"gap_holders"`

	// Estimated has the JSON names of the counts above that are estimates, such as
	// "pending". The age that goes with such a count may be too low.
	Estimated []string `json:"estimated"`

	Consumers []ConsumerStatus `json:"consumers"`

	// Anomalies wait for an operator to deal with them and clear them.
	Anomalies []AnomalyGroup `json:"anomalies"`
}

// Transaction is an open transaction. PostgreSQL shows the State and Seconds of
// another role's only to members of pg_read_all_stats.
type Transaction struct {
	// PID is 0 for a prepared transaction.
	PID         int     `json:"pid"`
	Database    string  `json:"database"`
	User        string  `json:"user"`
	Application string  `json:"application"`
	State       string  `json:"state"`
	Seconds     float64 `json:"seconds"`
	// Enqueued says that it has written to this outbox. Any other transaction
	// only delays the proof that a gap will never fill.
	Enqueued bool `json:"enqueued"`
}

// ConsumerStatus is the state of one inbox.
type ConsumerStatus struct {
	Name     string   `json:"name"`
	Database string   `json:"database"`
	Topics   []string `json:"topics"`
	// Parked messages wait for an operator, Retrying ones for their next
	// attempt, and Held ones behind either.
	Parked   int64 `json:"parked"`
	Retrying int64 `json:"retrying"`
	Held     int64 `json:"held"`
	// LastClaim is when the consumer last took a new message.
	LastClaim time.Time `json:"last_claim,omitzero"`
	// Lag counts the messages at the broker that are not yet acknowledged, and
	// LagSeconds is the age of the oldest. Where LagUnknown gives a reason, both are 0.
	Lag        int64   `json:"lag"`
	LagSeconds float64 `json:"lag_seconds"`
	LagUnknown string  `json:"lag_unknown,omitempty"`
	// Pauses are in force until [Admin.Resume]. That of the whole consumer comes first.
	Pauses []Pause `json:"pauses"`
	// Limits are up to ten that its running instances have reached, the oldest first.
	Limits []Limit `json:"limits"`
}

// Status takes about as long at any size. It counts up to 10,000 rows of each
// kind, and estimates where there are more: see Status.Estimated.
//
// A broker that does not answer is no error: see
// ConsumerStatus.LagUnknown. Where a consumer's database cannot be read, the rest
// comes with an error that matches [ErrPartial].
func (a *Admin) Status(ctx context.Context) (Status, error) {
	return a.statusWithLags(ctx, operatordb.MostCounted)
}

// ExactStatus is [Admin.Status] without estimates, so it takes longer as the
// backlog grows. Published events cost nothing.
func (a *Admin) ExactStatus(ctx context.Context) (Status, error) {
	return a.statusWithLags(ctx, operatordb.CountAll)
}

func (a *Admin) statusWithLags(ctx context.Context, most int64) (Status, error) {
	s, _, err := a.readStatus(ctx, most, true)
	a.addLags(ctx, s.Consumers)
	return s, err
}

// readStatus counts up to most rows of each kind. It also returns how long the
// counts took, without the wait for consumers' databases that did not answer.
func (a *Admin) readStatus(ctx context.Context, most int64, withAnomalies bool) (s Status, cost time.Duration, err error) {
	began := time.Now()
	counts, err := a.own.outbox().Count(ctx, most)
	var holders []outboxstore.Transaction
	if err == nil && counts.Gaps > 0 {
		holders, err = a.own.outbox().GapHolders(ctx)
	}
	if err != nil {
		return Status{}, time.Since(began), err
	}
	s = Status{
		Pending: counts.Pending, Scheduled: counts.Scheduled, Parked: counts.Parked, Held: counts.Held, OldestPendingSeconds: counts.OldestPendingSeconds,
		ActiveRelay: counts.ActiveRelay, Mark: counts.Mark, Gaps: counts.Gaps, OldestGapSeconds: counts.OldestGapSeconds,
		GapHolders: convert(holders, func(t outboxstore.Transaction) Transaction { return Transaction(t) }),
		Estimated:  counts.Estimated, Consumers: []ConsumerStatus{}, Anomalies: []AnomalyGroup{},
	}
	if err := a.addRelayState(ctx, &s); err != nil {
		return Status{}, time.Since(began), err
	}
	type inboxes struct {
		statuses  []ConsumerStatus
		anomalies []AnomalyGroup
		finished  time.Time
	}
	databases, err := gather(ctx, a, func(ctx context.Context, db store, consumers []consumer) (inboxes, error) {
		statuses, err := inboxStatuses(ctx, consumers, most)
		var anomalies []AnomalyGroup
		if err == nil && withAnomalies {
			anomalies, err = a.anomalyGroups(ctx, db)
		}
		return inboxes{statuses, anomalies, time.Now()}, err
	})
	if failed(err) {
		return Status{}, time.Since(began), err
	}
	for _, d := range databases {
		s.Consumers, cost = append(s.Consumers, d.statuses...), max(cost, d.finished.Sub(began))
		s.Anomalies = append(s.Anomalies, d.anomalies...)
	}
	return s, cost, err
}

func inboxStatuses(ctx context.Context, consumers []consumer, most int64) ([]ConsumerStatus, error) {
	statuses := make([]ConsumerStatus, len(consumers))
	for i, c := range consumers {
		n, err := c.inboxes().Count(ctx, c.Name, most)
		if err != nil {
			return nil, err
		}
		statuses[i] = ConsumerStatus{
			Name: c.Name, Database: c.Database, Topics: c.Topics, Parked: n.Parked, Retrying: n.Retrying, Held: n.Held, LastClaim: n.LastClaim,
		}
		if err := c.addPausesAndLimits(ctx, &statuses[i]); err != nil {
			return nil, err
		}
	}
	return statuses, nil
}

func (a *Admin) addLags(ctx context.Context, consumers []ConsumerStatus) {
	var asking sync.WaitGroup
	for i := range consumers {
		asking.Go(func() { a.addLag(ctx, &consumers[i]) })
	}
	asking.Wait()
}

func (a *Admin) addLag(ctx context.Context, c *ConsumerStatus) {
	if a.kafka == nil {
		c.LagUnknown = "no broker is given"
		return
	}
	lags, err := a.lags(ctx, c.Name, c.Topics)
	if err != nil {
		c.LagUnknown = err.Error()
		return
	}
	for _, l := range lags {
		c.Lag += l.messages
		c.LagSeconds = max(c.LagSeconds, l.age.Seconds())
	}
}
