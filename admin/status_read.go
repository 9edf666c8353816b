package admin

import (
	"context"
	"sync"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/safe"
)

// countTimeout ends the counting in a database that has answered at first, as when
// a migration holds a lock. Exact counts take as long as they take.
const countTimeout = 10 * time.Second

// maxErrorBytes bounds the text of an error in a status.
const maxErrorBytes = 1000

// readStatus counts up to most rows of each kind. It also returns how long the
// counts took, without the wait for the broker or for databases that did not answer.
func (a *Admin) readStatus(ctx context.Context, most int64) (s Status, cost time.Duration, err error) {
	began := time.Now()
	if a.outboxOnly {
		s, err = a.readOutboxOnly(ctx, most)
		return s, time.Since(began), err
	}
	var brokerError string
	var asking sync.WaitGroup
	asking.Go(func() { brokerError = a.brokerError(ctx) })
	type part struct {
		Status
		cost time.Duration
	}
	answers := askAll(ctx, a, func(ctx context.Context, db store, consumers []consumer) (part, error) {
		s, err := a.countDatabase(ctx, db, consumers, most)
		cost := time.Since(began)
		a.addLags(ctx, s.Consumers)
		return part{s, cost}, err
	})
	asking.Wait()

	if a.own.Pool != nil { // What a Fleet's outboxes share has no outbox of its own.
		s, err = answers[0].value.Status, answers[0].err
	}
	s.OtherBroker = a.other.Name
	s.Database, s.Schema, s.BrokerError = a.own.Database, string(a.own.Schema), brokerError
	s.Unreadable, s.Consumers, s.Anomalies = []UnreadableDatabase{}, []ConsumerStatus{}, []AnomalyGroup{}
	s.Sagas = []SagaCount{}
	for i, d := range answers {
		s.Sagas = append(s.Sagas, d.value.Sagas...)
		if db := a.stores[i]; d.err != nil {
			s.Unreadable = append(s.Unreadable, UnreadableDatabase{db.Database, string(db.Schema), db == a.own, safe.Text(d.err.Error(), maxErrorBytes)})
		}
		s.Consumers, s.Anomalies, cost = append(s.Consumers, d.value.Consumers...), append(s.Anomalies, d.value.Anomalies...), max(cost, d.value.cost)
	}
	s.takeLagsFromReaders()
	s.Verdict = a.judge(s)
	if err == nil {
		_, err = sortOut(answers)
	}
	return s, cost, err
}

// countDatabase returns what one database adds to the status, or nothing with an error.
func (a *Admin) countDatabase(ctx context.Context, db store, consumers []consumer, most int64) (s Status, err error) {
	if most != operatordb.CountAll {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, countTimeout)
		defer cancel()
	}
	if db == a.own {
		s, err = a.outboxStatus(ctx, most)
	}
	if err == nil {
		s.Consumers, err = inboxStatuses(ctx, consumers, most)
	}
	if err == nil && len(consumers) > 0 {
		s.Sagas, err = sagaCounts(db.sagas().CountOpen(ctx, most))
	}
	if err == nil {
		s.Anomalies, err = a.anomalyGroups(ctx, db)
	}
	if err != nil {
		return Status{}, err
	}
	return s, nil
}

func (a *Admin) outboxStatus(ctx context.Context, most int64) (Status, error) {
	counts, err := a.own.outbox().Count(ctx, most)
	var holders []outboxstore.Transaction
	if err == nil && counts.Gaps > 0 {
		holders, err = a.own.outbox().GapHolders(ctx)
	}
	s := Status{
		Pending: counts.Pending, Scheduled: counts.Scheduled, Parked: counts.Parked, Held: counts.Held, OldestPendingSeconds: counts.OldestPendingSeconds,
		ActiveRelay: counts.ActiveRelay, Mark: counts.Mark, Gaps: counts.Gaps, OldestGapSeconds: counts.OldestGapSeconds,
		GapHolders: convert(holders, func(t outboxstore.Transaction) Transaction { return Transaction(t) }), Estimated: counts.Estimated,
	}
	if err == nil && counts.Parked > 0 {
		s.ParkedSince, err = a.own.outbox().ParkedSince(ctx)
	}
	if err == nil {
		var recurring outboxstore.RecurringCounts
		recurring, err = a.own.outbox().CountRecurring(ctx, most)
		s.Recurring = RecurringStatus(recurring)
	}
	if err == nil {
		err = a.addRelayState(ctx, &s)
	}
	if err == nil {
		err = a.addReaders(ctx, &s, most)
	}
	return s, err
}

func inboxStatuses(ctx context.Context, consumers []consumer, most int64) ([]ConsumerStatus, error) {
	statuses := make([]ConsumerStatus, len(consumers))
	for i, c := range consumers {
		n, err := c.inboxes().Count(ctx, c.Name, most)
		if err != nil {
			return nil, err
		}
		statuses[i] = ConsumerStatus{
			Name: c.Name, Database: c.Database, Schema: string(c.Schema), Topics: c.Topics,
			Parked: n.Parked, Retrying: n.Retrying, Held: n.Held, Estimated: n.Estimated, ParkedSince: n.ParkedSince,
			OldestRetryingSeconds: n.OldestRetryingSeconds, OverdueSeconds: n.OverdueSeconds, UnfinishedReprocessSeconds: n.UnfinishedReprocessSeconds,
			LastClaim: n.LastClaim, Idle: n.Now.Sub(n.LastClaim) > downAfter,
		}
		if reads, err := c.inboxes().ReadsAnOutbox(ctx, c.Name); err != nil {
			return nil, err
		} else if reads {
			statuses[i].LagUnknown = readsAnotherOutbox // unless it turns out to be this one
		}
		if err := c.addPausesAndLimits(ctx, &statuses[i]); err != nil {
			return nil, err
		}
	}
	return statuses, nil
}
