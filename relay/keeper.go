package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

// checkpointEvery is the least time between two writes of the cursor.
const checkpointEvery = 100 * time.Millisecond

// keeper stores the cursor and, with the same write, renews the lease.
type keeper struct {
	*term
	// revision and mark are as last stored.
	revision, mark int64
	// failed says that changes may have been lost, so no later ones may be stored.
	failed bool
}

// run keeps the lease until stop is closed. A write in flight goes on under
// ctx, so that the stored revision is known at the handover.
func (k *keeper) run(ctx context.Context, stop <-chan struct{}) error {
	renew := time.NewTicker(k.lease / 6)
	defer renew.Stop()
	for next := time.Now(); ; next = time.Now().Add(checkpointEvery) {
		select {
		case <-stop:
			return nil
		case <-renew.C:
		case <-k.window.progressed:
		}
		pace.Sleep(ctx, time.Until(next))
		if err := k.checkpoint(ctx); err != nil {
			return err
		}
	}
}

func (k *keeper) checkpoint(ctx context.Context) error {
	if k.failed {
		return errors.New("store the cursor: an earlier write has failed")
	}
	p := k.window.takeProgress()
	closed, firsts, lasts, published := []int64{}, []int64{}, []int64{}, []int64{}
	for first, last := range p.gaps {
		if last == 0 {
			closed = append(closed, first)
		} else {
			firsts, lasts = append(firsts, first), append(lasts, last)
		}
	}
	for _, position := range p.late {
		if position <= k.mark {
			published = append(published, position)
		}
	}
	if p.mark > k.mark {
		published = append(published, p.mark)
	}

	var stored bool
	err := k.db.write(ctx, leaseTimeout, func(b *pgx.Batch) {
		scanRow(b.Queue(k.db.sql.checkpoint, k.holder, k.number, k.revision, k.lease.Seconds(),
			p.mark, p.markID, p.newest, closed, firsts, lasts, published, k.mark), &stored)
	})
	if err == nil && stored {
		k.revision, k.mark = k.revision+1, p.mark
		return nil
	}
	k.failed = true
	if err != nil {
		return fmt.Errorf("store the cursor: %w", err)
	}
	return errLeaseLost
}
