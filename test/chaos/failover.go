package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// While a standby is away, waiting commits are cancelled for cancelSpell. The
	// rest of standbyAway outlasts the 10 s after which pgonce gives up on a
	// commit, and leaves it time to act on a retry.
	cancelSpell = 3 * time.Second
	standbyAway = cancelSpell + 12*time.Second
	// maxAbsences bounds the attempts to catch a message's commit with the standby away.
	maxAbsences = 5
	// replayWait is how long a standby may take to show what it has received.
	replayWait = 10 * time.Second
)

// What these faults count.
const (
	acknowledgedEarly = "acknowledged before the standby had it"
	healed            = "healed"
)

// siteFault is a fault that can strike either database.
type siteFault func(*run, context.Context, step, *site) error

func atProducer(f siteFault) func(*run, context.Context, step) error {
	return func(r *run, ctx context.Context, s step) error { return f(r, ctx, s, r.producerSite) }
}

func atConsumer(f siteFault) func(*run, context.Context, step) error {
	return func(r *run, ctx context.Context, s step) error { return f(r, ctx, s, r.consumerSite) }
}

func (r *run) crashDatabase(ctx context.Context, s step, at *site) error {
	if err := at.primary.Crash(); err != nil {
		return err
	}
	// The server comes back even if the run has failed meanwhile, for the checker.
	pace.Sleep(ctx, s.length)
	defer at.pool.Reset()
	return at.primary.Start(context.WithoutCancel(ctx))
}

func (r *run) failOver(ctx context.Context, _ step, at *site) error {
	return at.replacePrimary(ctx, at.standby.Promote)
}

// switchOver turns the primary read-only and promotes the standby. The old
// primary stays up, with its connections, until every member has left it by itself.
func (r *run) switchOver(ctx context.Context, _ step, at *site) error {
	old, err := at.open(ctx, at.primary)
	if err != nil {
		return err
	}
	defer old.Close()
	if err := at.primary.Set(ctx, "default_transaction_read_only", "on"); err != nil {
		return err
	}
	// A transaction that began before the setting could still write.
	readOnlySince := time.Now()
	err = r.until(ctx, "the old primary's writers have ended", func(ctx context.Context) error {
		return noRows(ctx, old, "transactions are open", `
			SELECT pg_terminate_backend(pid) FROM pg_stat_activity
			WHERE backend_type = 'client backend' AND xact_start <= $1`, readOnlySince)
	})
	if err != nil {
		return err
	}
	if err := at.standby.CatchUp(ctx); err != nil {
		return err
	}
	return at.handOver(ctx, at.standby.Promote, func(ctx context.Context) error {
		return r.until(ctx, fmt.Sprintf("%v have reached the new primary", at.direct), func(ctx context.Context) error {
			return noRows(ctx, at.pool, "have not", `SELECT unnest($1::text[]) EXCEPT SELECT application_name FROM pg_stat_activity`, at.direct)
		})
	})
}

// noRows returns an error, with their number and the complaint, if a query returns rows.
func noRows(ctx context.Context, db *pgxpool.Pool, complaint, query string, args ...any) error {
	result, err := db.Exec(ctx, query, args...)
	if err == nil && result.RowsAffected() > 0 {
		return fmt.Errorf("%d %s", result.RowsAffected(), complaint)
	}
	return err
}

// failOverAfterAbsence loses commits that everyone could see. With the
// synchronous standby away, a commit waits. If that wait is cancelled or its client
// gives up, the commit becomes visible on the primary alone. Then the primary dies.
//
// A producer whose commit ends so has been promised nothing: its entries go with
// the primary, and it writes others. But if the relay has published their events,
// the checker finds effects that were never committed.
//
// A consumer must not have acknowledged such a commit. The checker would miss
// that, because the consumer heals after the failover, so it is checked here.
func (r *run) failOverAfterAbsence(ctx context.Context, s step, at *site) error {
	at.history.Lock()
	defer at.history.Unlock()
	standby, err := at.open(ctx, at.standby.Postgres)
	if err != nil {
		return err
	}
	defer standby.Close()
	var before places
	if at == r.consumerSite {
		if before, err = r.acknowledged(ctx); err != nil {
			return err
		}
	}
	if err := r.strandCommits(ctx, at, standby); err != nil {
		return err
	}
	if err := sleep(ctx, s.length-cancelSpell); err != nil {
		return err
	}
	if at == r.consumerSite {
		if err := r.countEarlyAcknowledgements(ctx, before, standby); err != nil {
			return err
		}
	}
	return at.replacePrimary(ctx, at.standby.Promote)
}

// strandCommits cuts the standby off, and cancels the members' waits for it until
// the primary shows messages that the standby lacks. Other faults can stop the
// flow just then, so it may have to let the standby back and try again.
func (r *run) strandCommits(ctx context.Context, at *site, standby *pgxpool.Pool) error {
	for range maxAbsences {
		if err := r.awaitFlow(ctx, at); err != nil {
			return err
		}
		at.standby.CutReplication()
		for end := time.Now().Add(cancelSpell); time.Now().Before(end) && pace.Sleep(ctx, feedPause); {
			// A failure only means fewer cancellations, and the counts below tell if there were enough.
			_, _ = at.pool.Exec(ctx, `
				SELECT pg_cancel_backend(pid) FROM pg_stat_activity
				WHERE wait_event = 'SyncRep' AND application_name <> $1`, operatorName)
		}
		visible, primaryErr := at.count(ctx, at.pool)
		safe, standbyErr := at.count(ctx, standby)
		if errors.Join(primaryErr, standbyErr) == nil && visible > safe {
			r.note("  the %s's standby lacks %d messages that its primary shows", at.name, visible-safe)
			return nil
		}
		at.standby.RestoreReplication()
	}
	return fmt.Errorf("no message was committed while the standby was away, in %d attempts", maxAbsences)
}

// awaitFlow returns when a site has just committed more messages.
func (r *run) awaitFlow(ctx context.Context, at *site) error {
	first := int64(-1)
	return r.until(ctx, "the "+at.name+" commits messages", func(ctx context.Context) error {
		n, err := at.count(ctx, at.pool)
		if err != nil || (first >= 0 && n > first) {
			return err
		}
		first = n
		return fmt.Errorf("it stays at %d", n)
	})
}

func (r *run) countEarlyAcknowledgements(ctx context.Context, since places, standby *pgxpool.Pool) error {
	events, err := r.acknowledgedSince(ctx, since)
	if err != nil {
		return err
	}
	for end := time.Now().Add(replayWait); ; pace.Sleep(ctx, pollPause) {
		missing, err := unclaimed(ctx, standby, events)
		if err != nil || missing == 0 {
			return err
		}
		if time.Now().After(end) {
			r.say("DEFECT: %d messages are acknowledged that the synchronous standby lacks", missing)
			r.tally.Add(acknowledgedEarly, missing)
			return nil
		}
	}
}

// failOverAsynchronously promotes a standby that commits have not waited for, and that has fallen behind.
func (r *run) failOverAsynchronously(ctx context.Context, s step, at *site) error {
	return r.rewind(ctx, s, at, func() error { at.standby.CutReplication(); return nil }, at.standby.Promote)
}

// restoreBackup uses the stopped standby's files as a backup. A server that
// starts on them has the old one's identity and timeline, unlike a promoted standby.
func (r *run) restoreBackup(ctx context.Context, s step, at *site) error {
	return r.rewind(ctx, s, at, at.standby.Stop, at.standby.StartAlone)
}

// rewind takes the consumer's database back to the moment when detach was called,
// past messages that Kafka has as acknowledged. It returns when the consumers, with
// no help, have claimed those again.
func (r *run) rewind(ctx context.Context, s step, at *site, detach func() error, promote func(context.Context) error) error {
	at.history.Lock()
	defer at.history.Unlock()
	if err := at.standby.SetSynchronous(ctx, false); err != nil {
		return err
	}
	if err := detach(); err != nil {
		return err
	}
	before, err := r.acknowledged(ctx)
	if err != nil {
		return err
	}
	detached := time.Now()
	if err := sleep(ctx, s.length); err != nil {
		return err
	}
	// A duplicate's acknowledgement would not do: the copy has its claim.
	var doomed []string
	err = r.until(ctx, "new messages are applied and acknowledged", func(ctx context.Context) (err error) {
		if doomed, err = r.acknowledgedSince(ctx, before); err != nil {
			return err
		}
		if doomed, err = claimedAfter(ctx, at.pool, doomed, detached); err == nil && len(doomed) == 0 {
			return errors.New("none is")
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := at.replacePrimary(ctx, promote); err != nil {
		return err
	}
	r.note("  the consumer's database has lost at least %d acknowledged messages", len(doomed))
	err = r.until(ctx, "the consumers have claimed again what their database lost", func(ctx context.Context) error {
		missing, err := unclaimed(ctx, at.pool, doomed)
		if err == nil && missing > 0 {
			return fmt.Errorf("%d of %d messages are missing", missing, len(doomed))
		}
		return err
	})
	if err == nil {
		r.tally.Add(healed, int64(len(doomed)))
	}
	return err
}

func (r *run) acknowledged(ctx context.Context) (offsets places, err error) {
	err = r.until(ctx, "the consumers' offsets are known", func(ctx context.Context) error {
		if r.mode == directMode {
			offsets, err = r.readerPlace(ctx)
		} else {
			offsets, err = r.kafka.acknowledged()
		}
		return err
	})
	return offsets, err
}

// acknowledgedSince returns the biz IDs of the events that the group's offsets have passed since they were at from.
func (r *run) acknowledgedSince(ctx context.Context, from places) (events []string, err error) {
	to, err := r.acknowledged(ctx)
	if err != nil {
		return nil, err
	}
	err = r.until(ctx, "the acknowledged records are read", func(ctx context.Context) error {
		if r.mode == directMode {
			events, err = r.outboxEvents(ctx, from, to)
		} else {
			events, err = r.kafka.events(ctx, from, to)
		}
		return err
	})
	return events, err
}

// unclaimed counts the events that a consumer's database has neither applied nor set aside.
func unclaimed(ctx context.Context, db *pgxpool.Pool, events []string) (n int64, err error) {
	err = db.QueryRow(ctx, `
		SELECT count(*) FROM unnest($1::text[]) AS event (id)
		WHERE NOT EXISTS (SELECT FROM pgonce.inbox WHERE biz_id = event.id)`, events).Scan(&n)
	return n, err
}

// claimedAfter returns those of events whose transactions began after a moment.
func claimedAfter(ctx context.Context, db *pgxpool.Pool, events []string, moment time.Time) (later []string, err error) {
	err = db.QueryRow(ctx, `SELECT array_agg(biz_id) FROM pgonce.inbox WHERE biz_id = ANY ($1) AND applied_at > $2`, events, moment).Scan(&later)
	return later, err
}
