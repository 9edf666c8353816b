package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/pgonce/pgonce/test/chaos/workload"
)

// poison is an event that one side must park, with the rest of its key behind it.
type poison struct {
	transaction workload.Transaction
	// site and table are where it is parked.
	site  *site
	table string
	// flags tell the operator's commands which side to work on.
	flags []string
	// mend removes the cause.
	mend func(context.Context) error
}

// poisonedKey returns a hot key or, as often, an ordinary one. Each of the three
// kinds of poison has keys of its own, so one's retry never frees another.
func poisonedKey(s step, kind int64) int64 { return kind + 3*int64(s.choice%5) }

func (r *run) poisonRelay(ctx context.Context, s step) error {
	t := entriesOf(poisonedKey(s, 0))
	// JSON turns three bytes of padding into four.
	t.Padding = (sizeLimit(s.round) + sizeLimit(s.round+1)) / 2 * 3 / 4
	return r.poison(ctx, s, poison{t, r.producerSite, "outbox_aside", nil, func(context.Context) error {
		return r.kafka.configure(sizeSetting, sizeLimit(s.round+1))
	}})
}

func (r *run) poisonWithError(ctx context.Context, s step) error {
	return r.poisonHandler(ctx, s, poisonedKey(s, 1), workload.Flaw{ID: s.id})
}

func (r *run) poisonPermanently(ctx context.Context, s step) error {
	return r.poisonHandler(ctx, s, poisonedKey(s, 2), workload.Flaw{ID: s.id, Permanent: true})
}

func (r *run) poisonHandler(ctx context.Context, s step, key int64, flaw workload.Flaw) error {
	t := entriesOf(key)
	t.Flaw = flaw
	return r.poison(ctx, s, poison{t, r.consumerSite, "inbox_aside", []string{"--consumer", workload.Consumer}, func(ctx context.Context) error {
		return r.db.Mend(ctx, flaw)
	}})
}

// poison plays the operator, who retries that key and no other: anything else
// that gets parked stays so, and fails the run.
func (r *run) poison(ctx context.Context, s step, p poison) error {
	key := strconv.FormatInt(p.transaction.Keys[0], 10)
	aside := func(ctx context.Context) (parked, all int, err error) {
		err = p.site.pool.QueryRow(ctx, `SELECT count(parked_at), count(*) FROM pgonce.`+p.table+` WHERE key = $1`, key).Scan(&parked, &all)
		return parked, all, err
	}
	if err := r.write(ctx, s.id, p.transaction); err != nil {
		return err
	}
	const parking = "key %s is parked in %s, with events held behind it"
	isParked := func(ctx context.Context) error {
		parked, all, err := aside(ctx)
		if err == nil && (parked != 1 || all < scriptedEntries) {
			return fmt.Errorf("%d are aside, %d of them parked", all, parked)
		}
		return err
	}
	if err := errors.Join(r.until(ctx, fmt.Sprintf(parking, key, p.table), isParked), sleep(ctx, s.length)); err != nil {
		return err
	}
	p.site.history.RLock()
	defer p.site.history.RUnlock()
	// If the database has gone back meanwhile, the event must be parked again.
	if err := r.until(ctx, fmt.Sprintf(parking, key, p.table), isParked); err != nil {
		return err
	}
	if err := r.until(ctx, "the poison's cause is mended", p.mend); err != nil {
		return err
	}
	// A broker may hear of the new limit late, and the event is then parked again.
	return r.until(ctx, "key "+key+" has left "+p.table, func(ctx context.Context) error {
		parked, all, err := aside(ctx)
		if err != nil || all == 0 {
			return err
		}
		if parked > 0 {
			r.note("relay parked retry --key %s", key)
			_, err = r.operate(ctx, p.site.pool, append([]string{"parked", "retry", "--key", key}, p.flags...)...)
		}
		return errors.Join(fmt.Errorf("%d are still aside", all), err)
	})
}
