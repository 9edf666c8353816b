package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	pollPause   = 250 * time.Millisecond
	reportPause = 15 * time.Second
)

// watch keeps the counts of committed and applied messages fresh.
func (r *run) watch(ctx context.Context) {
	for reported := time.Now(); pace.Sleep(ctx, pollPause); {
		if committed, err := workload.Committed(ctx, r.db.Producer); err == nil {
			r.committed.Store(committed)
		}
		count, db := workload.Applied, r.db.Consumer
		if r.mode == checkoutMode {
			count, db = workload.CheckedOut, r.db.Producer
		}
		if applied, err := count(ctx, db); err == nil {
			r.applied.Store(applied)
		}
		if time.Since(reported) >= reportPause {
			reported = time.Now()
			r.say("%d committed, %d applied", r.committed.Load(), r.applied.Load())
		}
	}
}

// until calls try until it succeeds. It gives up after a spell of r.patience in
// which the backlog has not shrunk by a thousandth of a round. So a slow machine
// passes, but new messages that flow past a stuck key do not prolong the wait.
func (r *run) until(ctx context.Context, what string, try func(context.Context) error) error {
	backlog := func() int64 { return max(r.committed.Load(), r.due.Load()) - min(r.applied.Load(), r.messages) }
	enough := max(min(r.messages, messagesPerRound)/1000, 1)
	peak, deadline, noted := backlog(), time.Now().Add(r.patience), time.Now()
	for {
		attempt, cancel := context.WithTimeout(ctx, r.patience)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		if time.Since(noted) >= reportPause {
			noted = time.Now()
			r.note("  still waiting until %s: %v", what, err)
		}
		now := backlog()
		if peak = max(peak, now); now <= peak-enough {
			peak, deadline = now, time.Now().Add(r.patience)
		} else if time.Now().After(deadline) {
			return fmt.Errorf("gave up after %s without progress, waiting until %s: %w", r.patience, what, err)
		}
		if err := sleep(ctx, pollPause); err != nil {
			return err
		}
	}
}

// drain empties each stage and stops its processes, from the producers on. It
// restarts nothing, and it does not count effects: a lost message is for the
// checker to find, and a late duplicate must reach the inbox first.
func (r *run) drain(ctx context.Context) error {
	if err := stopAll(r.producers); err != nil {
		return err
	}
	if r.mode == directMode {
		return r.drainDirect(ctx)
	}
	if err := r.until(ctx, "the outbox is empty", r.outboxIsEmpty); err != nil {
		return err
	}
	if err := stopAll(r.relays); err != nil {
		return err
	}
	if err := r.until(ctx, "the consumers have finished", r.inboxIsDone); err != nil {
		return err
	}
	return stopAll(r.consumers)
}

func stopAll(team []*member) error {
	var group errgroup.Group
	for _, m := range team {
		group.Go(m.stop)
	}
	return group.Wait()
}

func (r *run) outboxIsEmpty(ctx context.Context) error {
	out, err := r.operate(ctx, r.db.Producer, "status", "--json")
	var status struct{ Pending, Parked, Held int64 }
	if unreadable := json.Unmarshal(out, &status); unreadable != nil {
		return errors.Join(err, unreadable)
	}
	if status.Pending+status.Parked+status.Held > 0 {
		return fmt.Errorf("the outbox has %+v", status)
	}
	return err
}

func (r *run) inboxIsDone(ctx context.Context) error {
	_, unread, err := r.kafka.offsets()
	if err != nil {
		return err
	}
	if len(unread) > 0 {
		return fmt.Errorf("unread records by partition: %v", unread)
	}
	var aside int64
	if err := r.db.Consumer.QueryRow(ctx, `SELECT count(*) FROM pgonce.inbox_aside`).Scan(&aside); err != nil || aside == 0 {
		return err
	}
	return fmt.Errorf("%d messages are parked, held or retrying", aside)
}
