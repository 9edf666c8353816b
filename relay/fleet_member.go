package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/schema"
)

// member is the relay of one outbox in a fleet. It runs the same terms as a single
// relay, but asks the database nothing until one of its shard's looks gives it a reason.
type member struct {
	*Relay
	shard *shard
	name  schema.Name
	stop  context.CancelFunc

	// latest is the last look, and looked signals a new one.
	latest atomic.Pointer[outboxstore.Look]
	looked chan struct{}
	// wanted says that the fleet wants this outbox from the relay that has it.
	wanted atomic.Bool
	// term is nil while the member stands by.
	term atomic.Pointer[term]
	// lastFailure belongs to run.
	lastFailure string
}

func newMember(s *shard, name schema.Name) *member {
	m := &member{Relay: s.fleet.newRelay(s, name), shard: s, name: name, looked: make(chan struct{}, 1)}
	m.latest.Store(&outboxstore.Look{Err: errStarting})
	return m
}

func (m *member) look() outboxstore.Look { return *m.latest.Load() }

func (m *member) tell(look outboxstore.Look) {
	m.latest.Store(&look)
	pace.Signal(m.looked)
}

// run is Relay.Run for a member.
func (m *member) run(ctx, handover context.Context) {
	m.setActive(ctx, false)
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { m.watchActiveRelay(ctx, m.cutOffTerm) })
	held := false
	defer func() {
		if held {
			m.release(handover)
		}
	}()

	// Hundreds of outboxes may fail alike, so the pauses grow longer than a single relay's.
	pause := pace.Backoff(100*time.Millisecond, 15*time.Second)
	for receive(ctx, m.looked) {
		look, began := m.look(), time.Now()
		if look.Err != nil {
			m.fail(explainLook(look.Err))
			continue
		}
		var err error
		if held = look.Holder == "" || look.Holder == m.holder; held {
			err = m.serveTerm(ctx, handover, m.runTerm)
		} else {
			err = m.standBy(ctx, look)
		}
		if ctx.Err() != nil {
			return
		}
		if err == nil || time.Since(began) > time.Minute {
			pause.Reset()
		}
		if err != nil {
			m.fail(err)
			pace.Sleep(ctx, pause.NextBackOff())
		}
	}
}

// fail logs a new kind of failure at once, since a fleet's readiness does not show it.
func (m *member) fail(err error) {
	if _, shared := errors.AsType[databaseError](err); shared {
		m.dbTrouble.Fail(err)
		return
	}
	m.noteFailure(err, err.Error() != m.lastFailure)
	m.lastFailure = err.Error()
}

func explainLook(err error) error {
	if outboxstore.IsLocked(err) {
		return outboxstore.Locked(err)
	}
	return err
}

// standBy is what a member does with a look while another relay has the lease.
func (m *member) standBy(ctx context.Context, look outboxstore.Look) error {
	a := outboxstore.Acquired{Now: look.Sighting(), IDAtLastMark: m.seen.MarkID}
	var err error
	if m.seen.MarkID != "" && mayBeRewound(m.seen, a.Now) {
		// This finds out whether the last event seen is still there.
		a, err = m.store.Sight(ctx, m.seen)
	}
	if err == nil {
		err = m.noticeRewind(ctx, a)
	}
	if err == nil && m.wanted.Swap(false) {
		err = m.store.Ask(ctx, m.holder, look.Term, balanceRounds*m.shard.fleet.roundTime())
	}
	if err != nil {
		return fmt.Errorf("stand by: %w", err)
	}
	if m.databaseWorks() {
		m.log.Debug("standing by")
	}
	return nil
}

// cutOffTerm is outboxstore.Store.CutOffTerm, answered from the last look.
func (m *member) cutOffTerm(context.Context, string) (term int64, reached int, err error) {
	if look := m.look(); look.BrokersReached != nil && look.Holder != "" && look.Holder != m.holder {
		return look.Term, *look.BrokersReached, nil
	}
	return 0, 0, nil
}

// runTerm runs a term on the shard's looks, and ends it early for a relay that asks for the outbox.
func (m *member) runTerm(ctx, handover context.Context, t *term) error {
	t.cues, t.reader.poller.Log = newCues(m), sharedLog{t}
	m.wanted.Store(false)
	m.term.Store(t)
	defer m.term.Store(nil)

	ctx, end := context.WithCancel(ctx)
	defer end()
	var heir string
	t.cues.follow = func(working context.Context) (err error) {
		if heir, err = m.followLooks(working, t); heir != "" {
			end()
		}
		return err
	}
	err := t.run(ctx, handover)
	if heir == "" {
		return err
	}
	m.log.Info("handing the outbox to a relay that has fewer", "to", heir)
	return t.lease.HandOver(handover, heir)
}

// followLooks passes each look on to the term's workers. It returns when ctx is
// done, when the looks fail, or with the name of a relay that asks for the outbox.
func (m *member) followLooks(ctx context.Context, t *term) (heir string, err error) {
	for unlocked := time.Now(); receive(ctx, m.looked); {
		look := m.look()
		switch {
		case outboxstore.IsLocked(look.Err) && time.Since(unlocked) < m.leaseTime:
			continue // A look gives up on a lock at once, and most locks are brief.
		case look.Err != nil:
			return "", explainLook(look.Err)
		case look.Term == t.lease.Term && look.WantedBy != "" && look.WantedBy != m.holder:
			return look.WantedBy, nil
		}
		unlocked = time.Now()
		t.cues.give(look)
	}
	return "", nil
}

// receive waits for a signal. It returns false as soon as ctx is done.
func receive[T any](ctx context.Context, c <-chan T) bool {
	select {
	case <-ctx.Done():
		return false
	case <-c:
		return ctx.Err() == nil
	}
}
