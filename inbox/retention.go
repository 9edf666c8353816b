package inbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	defaultRetention = 90 * 24 * time.Hour
	minRetention     = time.Minute
	// gateRetention is how long an idle group's rate and breaker are remembered.
	gateRetention = time.Hour
	cleanEvery    = time.Minute
)

// CleanUp removes the consumer's claims that are older than Config.Retention,
// and returns how many, also after an error. Run does this by itself; a service
// that only calls Once calls it from a timer.
//
// It works in short transactions, rests as long as it works, and is safe beside
// any number of consumers and cleaners. The claim of a message that is retrying,
// parked or held stays.
func (in *Inbox) CleanUp(ctx context.Context) (removed int64, err error) {
	if in.cfg.Retention < 0 {
		return 0, nil
	}
	step, cancel := context.WithTimeout(ctx, statementTimeout)
	pass, err := in.store.StartCleanup(step, in.cfg.Retention, in.cfg.Archive)
	cancel()
	if err == nil {
		removed, err = removeAll(ctx, pass.RemoveClaims)
	}
	if err != nil {
		return removed, fmt.Errorf("inbox %s: clean up: %w", in.cfg.Consumer, err)
	}
	return removed, nil
}

// removeAll calls removeBatch until nothing is left, and rests as long as it works.
func removeAll(ctx context.Context, removeBatch func(context.Context) (int64, error)) (removed int64, err error) {
	for {
		began := time.Now()
		step, cancel := context.WithTimeout(ctx, statementTimeout)
		n, err := removeBatch(step)
		cancel()
		if removed += n; err != nil || n == 0 {
			return removed, err
		}
		if !pace.Sleep(ctx, time.Since(began)) {
			return removed, ctx.Err()
		}
	}
}

// cleanUpRecords removes what has expired of the records that are kept for operators.
func (in *Inbox) cleanUpRecords(ctx context.Context) error {
	claims, discards := in.cfg.Retention, in.cfg.DiscardRetention
	var errs []error
	for _, kind := range []struct {
		wanted      bool
		retention   time.Duration
		removeBatch func(context.Context, time.Duration) (int64, error)
	}{
		{claims > 0, claims, in.store.RemoveMismatches},
		{claims > 0, claims, in.store.RemoveHistory},
		{true, gateRetention, in.store.RemoveGates},
		{discards > 0, discards, in.store.BlankDiscards},
		{discards > 0 && claims > 0, max(discards, claims), in.store.RemoveDiscards},
	} {
		if kind.wanted {
			_, err := removeAll(ctx, func(ctx context.Context) (int64, error) { return kind.removeBatch(ctx, kind.retention) })
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func (in *Inbox) keepClean(ctx context.Context) {
	for more := true; more; more = pace.Sleep(ctx, cleanEvery) {
		removed, err := in.CleanUp(ctx)
		if err == nil {
			err = errors.Join(in.cleanUpRecords(ctx), in.runAddedCleanups(ctx))
		}
		if removed > 0 {
			in.report.log.DebugContext(ctx, "expired claims removed", "claims", removed)
		}
		if err != nil && ctx.Err() == nil {
			in.report.log.WarnContext(ctx, "cleanup failed; consuming goes on", "error", describe(err))
		}
	}
}
