package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

const eventSource, eventType = "conformance", "step"

// step is the nth event of its key.
type step struct {
	outbox.Event
	n int
}

// rounds makes the next events of the first keys: one for each key, in turn.
func (w *world) rounds(keys, rounds int) []step {
	steps := make([]step, keys*rounds)
	for i := range steps {
		key := "key-" + strconv.Itoa(i%keys)
		bizID := key + "#" + strconv.Itoa(w.made[key])
		payload := w.padding
		if payload == nil {
			payload = []byte(bizID)
		}
		steps[i] = step{outbox.Event{Topic: w.name, Type: eventType, Key: key, BizID: bizID, Payload: payload}, w.made[key]}
		w.made[key]++
	}
	return steps
}

func (w *world) commit(steps []step) {
	events := make([]outbox.Event, len(steps))
	w.mu.Lock()
	for i, s := range steps {
		events[i], w.committed[s.BizID] = s.Event, s
	}
	w.mu.Unlock()
	w.must("enqueue", pgx.BeginFunc(w.ctx, w.pool, func(tx pgx.Tx) error {
		_, err := w.box.EnqueueMany(w.ctx, tx, events)
		return err
	}))
}

// rollBack enqueues an event that must never arrive.
func (w *world) rollBack() {
	tx, err := w.pool.Begin(w.ctx)
	if err == nil {
		_, err = w.box.Enqueue(w.ctx, tx, outbox.Event{Topic: w.name, Type: eventType, Key: "key-0", BizID: "rolled back"})
		err = errors.Join(err, tx.Rollback(w.ctx))
	}
	w.must("enqueue and roll back", err)
}

func (w *world) handle(ctx context.Context, tx pgx.Tx, m inbox.Message, _ []byte) error {
	w.mu.Lock()
	want, known := w.committed[m.BizID]
	w.mu.Unlock()
	if !known {
		w.fail(fmt.Errorf("%q arrived, and no committed event has that biz ID", m.BizID))
	} else if part := changed(want.Event, m); part != "" {
		w.fail(fmt.Errorf("%q arrived with its %s changed", m.BizID, part))
	}
	if w.before != nil {
		if err := w.before(m, want.n); err != nil {
			return err
		}
	}
	_, err := tx.Exec(ctx, w.sql(insertEffectSQL), m.Key, want.n)
	w.handled.Add(1)
	return err
}

func changed(sent outbox.Event, got inbox.Message) (part string) {
	switch {
	case got.Key != sent.Key:
		return "key"
	case !bytes.Equal(got.Payload, sent.Payload):
		return "payload"
	}
	for name, value := range sent.Headers {
		if arrived, ok := got.Headers[name]; !ok || arrived != value {
			return "header " + strconv.Quote(name)
		}
	}
	return ""
}

// checkEffects returns how many effects are committed. It fails the world
// unless each key's are its first events, once each and in order.
func (w *world) checkEffects() (effects int) {
	var key string
	var n int
	next := map[string]int{}
	rows, _ := w.pool.Query(w.ctx, w.sql(listEffectsSQL))
	_, err := pgx.ForEachRow(rows, []any{&key, &n}, func() error {
		switch due := next[key]; {
		case n < due:
			return fmt.Errorf("%s#%d took effect twice", key, n)
		case n > due:
			return fmt.Errorf("%s#%d is lost or out of order: %s#%d took effect without it", key, due, key, n)
		}
		next[key]++
		effects++
		return nil
	})
	w.must("check the effects", err)
	if w.count(strayParkedSQL) > 0 {
		w.fail(errors.New("a message arrived without its source and type, and was parked"))
	}
	return effects
}

func (w *world) awaitEffects() {
	w.await("every committed event to take effect", func() bool { return w.checkEffects() == len(w.committed) })
}

func (w *world) awaitPublished() {
	w.await("the broker to confirm every event", func() bool { return !w.relayed() || w.published.distinct() == len(w.committed) })
}

// awaitRedelivery also proves that a scenario's fault happened.
func (w *world) awaitRedelivery(bizID string) {
	w.await(bizID+" to be delivered again", func() bool { return w.delivered.of(bizID) > 1 })
}

// finish sends one more event of each key. Any duplicate still on its way is
// ahead of those, and a lost event shows as a hole, with no wait for a timeout.
func (w *world) finish() error {
	w.commit(w.rounds(keys, 1))
	w.awaitEffects()
	if n := w.count(countAsideSQL); n > 0 {
		w.fail(fmt.Errorf("%d messages that no event accounts for are set aside", n))
	}
	return w.err()
}
