package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	// hotEntries is more than a consumer keeps in memory for one partition.
	hotEntries = 5000

	// A mass failure strikes more keys than may be set aside, each with an entry behind
	// the one that fails. They are ordinary keys, so live traffic queues there too.
	massKeys     = workload.MaxFailingKeys + 20
	massEntries  = 2 * massKeys
	firstMassKey = 100

	// witnessKey is an ordinary key that no fault makes fail.
	witnessKey = firstMassKey + massKeys
)

// heatKey commits a burst on one key, whose handler is slow until the fault is lifted.
func (r *run) heatKey(ctx context.Context, s step) error {
	burst := workload.Transaction{Keys: slices.Repeat([]int64{workload.HotKey}, s.entries), Flaw: workload.Flaw{ID: s.id, Slow: true}}
	before, err := r.tally.Sums()
	if err != nil {
		return err
	}
	if err := r.write(ctx, s.id, burst); err != nil {
		return err
	}
	err = r.until(ctx, "the hot key has slowed a handler", func(context.Context) error {
		now, err := r.tally.Sums()
		if err == nil && now[workload.Slowed] == before[workload.Slowed] {
			return errors.New("it has not")
		}
		return err
	})
	if err := errors.Join(err, sleep(ctx, s.length)); err != nil {
		return err
	}
	r.consumerSite.history.RLock()
	defer r.consumerSite.history.RUnlock()
	return r.until(ctx, "the handler is quick again", func(ctx context.Context) error { return r.db.Mend(ctx, burst.Flaw) })
}

// failEnMasse makes keys fail until the consumers may set no more aside. It then
// plays the operator, who mends the cause and retries what has that error.
func (r *run) failEnMasse(ctx context.Context, s step) error {
	t := workload.Transaction{Flaw: workload.Flaw{ID: s.id, Permanent: s.choice%2 == 0}}
	for i := range int64(massEntries) {
		t.Keys = append(t.Keys, firstMassKey+i%massKeys)
	}
	countParked := func(ctx context.Context) (parked int, err error) {
		const count = `SELECT count(parked_at) FROM pgonce.inbox_aside WHERE strpos(reason, $1) > 0`
		err = r.db.Consumer.QueryRow(ctx, count, t.Flaw.Reason()).Scan(&parked)
		return parked, err
	}
	// The lock is held throughout. At the limit no other poison can be parked, and
	// one that waits for that with the lock would keep this fault from getting it.
	r.consumerSite.history.RLock()
	defer r.consumerSite.history.RUnlock()
	if err := r.write(ctx, s.id, t); err != nil {
		return err
	}
	err := r.until(ctx, "the failing keys have reached their limit", func(ctx context.Context) error {
		// The other poisons, and the hot key, may have a place each.
		const others = 3
		parked, err := countParked(ctx)
		if err == nil && parked < workload.MaxFailingKeys-others {
			return fmt.Errorf("%d are parked", parked)
		}
		return err
	})
	if err := errors.Join(err, sleep(ctx, s.length)); err != nil {
		return err
	}
	if err := r.until(ctx, "the failure's cause is mended", func(ctx context.Context) error { return r.db.Mend(ctx, t.Flaw) }); err != nil {
		return err
	}
	// An attempt that began before the mending may be parked after the retry, and needs another.
	return r.awaitApplied(ctx, t, func(ctx context.Context) error {
		parked, err := countParked(ctx)
		if parked > 0 {
			r.note("relay parked retry, with %d parked", parked)
			_, err = r.operate(ctx, r.db.Consumer, "parked", "retry", "--consumer", workload.Consumer, "--error", t.Flaw.Reason())
		}
		return err
	})
}

// awaitApplied returns when the consumers have applied all that t's keys have
// committed by now. It calls meanwhile, if that is set, before each look.
func (r *run) awaitApplied(ctx context.Context, t workload.Transaction, meanwhile func(context.Context) error) error {
	var keys, versions []int64
	err := r.until(ctx, "the keys' versions are read", func(ctx context.Context) error {
		return r.db.Producer.QueryRow(ctx, `SELECT array_agg(key), array_agg(version) FROM account WHERE key = ANY ($1)`, t.Keys).Scan(&keys, &versions)
	})
	if err != nil {
		return err
	}
	return r.until(ctx, "a scripted transaction is applied", func(ctx context.Context) error {
		if meanwhile != nil {
			if err := meanwhile(ctx); err != nil {
				return err
			}
		}
		const countBehind = `SELECT count(*) FROM turn JOIN unnest($1::bigint[], $2::bigint[]) AS wanted (key, version) USING (key) WHERE taken < version`
		var behind int
		if err := r.db.Consumer.QueryRow(ctx, countBehind, keys, versions).Scan(&behind); err != nil || behind == 0 {
			return err
		}
		return fmt.Errorf("%d of its keys are behind", behind)
	})
}
