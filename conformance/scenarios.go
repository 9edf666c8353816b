package conformance

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/pace"
)

// keys is how many keys a scenario spreads its events over.
const keys = 6

// A scenario is a series of steps. Once one fails, the rest do nothing.
type scenario func(*world) error

var scenarios = map[string]scenario{
	"OnlyCommittedEventsArriveIntact": onlyCommittedEventsArriveIntact,
	"Duplicates":                      duplicates,
	"LostAcknowledgement":             lostAcknowledgement,
	"ConsumerKilledBeforeCommit":      consumerKilled(beforeCommit),
	"ConsumerKilledAfterCommit":       consumerKilled(afterCommit),
	"OrderPerKey":                     orderPerKey,
	"PoisonMessage":                   poisonMessage,
}

func onlyCommittedEventsArriveIntact(w *world) error {
	w.startRelay(nil)
	w.startConsumer(nil)
	w.rollBack()
	events := w.rounds(keys, 1)
	events[0].Payload = nil
	events[1].Payload = []byte{0, 1, 2, 0xff, 0xfe}
	events[2].Payload = []byte(strings.Repeat("large", 20_000))
	events[3].Headers = map[string]string{"tenant": "Zoë & 李", "DELAY": "18", "empty": "", "controls": "a\x01b\x02c"}
	events[4].BizID = "order 7/ü\x01"
	w.commit(events)
	return w.finish()
}

// One key has a tombstone between two events, and another an empty payload.
func tombstones(w *world) error {
	events := w.rounds(keys, 2)
	events[keys].Payload, events[keys].Tombstone = nil, true
	events[keys+1].Payload = nil
	w.before = func(m inbox.Message, _ int) error {
		if sent := m.BizID == events[keys].BizID; sent != (m.Payload == nil) {
			w.fail(fmt.Errorf("%q was sent as a tombstone: %t, and arrived as one: %t", m.BizID, sent, !sent))
		}
		return nil
	}
	w.startRelay(nil)
	w.startConsumer(nil)
	w.commit(events)
	return w.finish()
}

// An operation that is enqueued twice gets two event IDs, and two message IDs from
// the broker. Only the biz ID shows that both are the same operation.
func duplicates(w *world) error {
	w.startRelay(nil)
	w.startConsumer(nil)
	events := w.rounds(keys, 5)
	w.commit(events)
	w.commit(events)
	for _, event := range events {
		w.awaitRedelivery(event.BizID)
	}
	return w.finish()
}

// The broker stores some events and the relay hears of a failure. Then the
// inbox commits one and the broker hears of a failure.
func lostAcknowledgement(w *world) error {
	events := w.rounds(keys, 6)
	unconfirmed, unacknowledged := events[keys:2*keys], events[len(events)-1]
	w.startRelay(failOnce(afterSending, unconfirmed))
	w.startConsumer(&fault{bizID: unacknowledged.BizID, kind: refuseOnce})
	w.commit(events[:3*keys])
	for _, event := range unconfirmed {
		if w.relayed() {
			w.awaitRedelivery(event.BizID)
		}
	}
	w.commit(events[3*keys:])
	w.awaitRedelivery(unacknowledged.BizID)
	return w.finish()
}

// The consumer dies in the middle of a backlog, and another takes over.
func consumerKilled(when faultKind) scenario {
	return func(w *world) error {
		w.startRelay(nil)
		events := w.rounds(keys, 10)
		w.commit(events)
		w.awaitPublished()
		death := &fault{bizID: events[3*keys].BizID, kind: when}
		stop := w.startConsumer(death)
		w.await("the consumer to reach "+death.bizID, death.struck.Load)
		stop()
		w.startConsumer(nil)
		if when == afterCommit {
			w.awaitRedelivery(death.bizID)
		}
		return w.finish()
	}
}

// Order meets failed sends, slow and failing handlers, a member that joins the
// group and one that leaves it.
func orderPerKey(w *world) error {
	w.before = func(m inbox.Message, n int) error {
		switch {
		case n%5 == 1:
			// A successor that another member got meanwhile has time to overtake.
			time.Sleep(30 * time.Millisecond)
		case n%10 == 3 && m.Attempt == 1:
			return errors.New("a passing failure")
		}
		return nil
	}
	events := w.rounds(keys, 5)
	w.startRelay(failOnce(beforeSending, events[keys:2*keys]))
	stopFirst := w.startConsumer(nil)
	w.commit(events)
	w.awaitEffects()
	w.startConsumer(nil)
	w.commit(w.rounds(1, 40))
	w.awaitEffects()
	w.commit(w.rounds(keys, 10))
	w.awaitPublished()
	stopFirst()
	return w.finish()
}

func poisonMessage(w *world) error {
	const rounds, poisonRound = 6, 2
	events := w.rounds(keys, rounds)
	poison := events[poisonRound*keys]
	var mended atomic.Bool
	w.before = func(m inbox.Message, _ int) error {
		if m.BizID == poison.BizID && !mended.Load() {
			return inbox.Permanent(errors.New("poison"))
		}
		return nil
	}
	w.startRelay(nil)
	w.startConsumer(nil)
	w.commit(events)
	const aside = rounds - poisonRound
	w.await("the poison to be parked, its key held and the other keys applied", func() bool {
		return w.checkEffects() == len(events)-aside && w.count(countParkedSQL) == 1 && w.count(countAsideSQL) == aside
	})
	mended.Store(true)
	w.exec(retryParkedSQL)
	return w.finish()
}

// One topic is in full flow while the broker restarts. Another has events that
// the broker has confirmed and nobody has read, so no client's buffer can hide
// their loss.
func brokerRestart(live *world) error {
	return scenario(func(unread *world) error {
		live.startRelay(nil)
		live.startConsumer(nil)
		live.commit(live.rounds(keys, 2))
		live.awaitEffects()
		unread.startRelay(nil)
		unread.commit(unread.rounds(keys, 10))
		unread.awaitPublished()
		live.commit(live.rounds(keys, 20))
		if err := errors.Join(live.err(), unread.err()); err != nil {
			return err
		}

		restarted := make(chan error, 1)
		go func() { restarted <- live.broker.Restart(live.ctx) }()
		for i := 0; i < 20 && len(restarted) == 0 && pace.Sleep(live.ctx, 100*time.Millisecond); i++ {
			live.commit(live.rounds(keys, 1))
		}
		if err := <-restarted; err != nil {
			return fmt.Errorf("restart the broker: %w", err)
		}

		unread.startConsumer(nil)
		if err := unread.finish(); err != nil {
			return fmt.Errorf("of the events confirmed before the restart: %w", err)
		}
		return live.finish()
	}).on(live.ctx, live.databaseURL, live.broker)
}
