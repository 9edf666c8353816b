package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// activeRelay returns the relay that holds the lease, or an error if none does.
func (r *run) activeRelay(ctx context.Context) (*member, error) {
	var holder string
	if err := r.db.Producer.QueryRow(ctx, `SELECT holder FROM pgonce.outbox_cursor WHERE lease_until > now()`).Scan(&holder); err != nil {
		return nil, err
	}
	for _, m := range r.relays {
		if strings.HasPrefix(holder, m.name) {
			return m, nil
		}
	}
	return nil, fmt.Errorf("the lease is held by %q", holder)
}

// onActiveRelay waits until a relay holds the lease, and passes it to harm.
func (r *run) onActiveRelay(ctx context.Context, harm func(*member) error) error {
	var active *member
	err := r.until(ctx, "a relay is active", func(ctx context.Context) (err error) {
		active, err = r.activeRelay(ctx)
		return err
	})
	if err != nil {
		return err
	}
	r.note("  that is %s", active.name)
	return harm(active)
}

func (r *run) killRelay(ctx context.Context, s step) error {
	return r.onActiveRelay(ctx, func(m *member) error { return m.restart(ctx, (*member).kill, s.length) })
}

func (r *run) stopRelay(ctx context.Context, s step) error {
	return r.onActiveRelay(ctx, func(m *member) error { return m.restart(ctx, (*member).stop, s.length) })
}

func (r *run) freezeRelay(ctx context.Context, s step) error {
	return r.onActiveRelay(ctx, func(m *member) error { return m.freeze(ctx, s.length) })
}

func (r *run) dropRelayReplies(ctx context.Context, s step) error {
	return r.onActiveRelay(ctx, func(m *member) error { return dropReplies(ctx, m, s) })
}

func dropReplies(ctx context.Context, m *member, s step) error {
	m.database.each((*stack.Proxy).SwallowReplies)
	defer m.database.each((*stack.Proxy).Restore)
	return sleep(ctx, s.length)
}

// cutRelayOff leaves the active relay its database, and so its lease, but no broker.
// It lasts until events that were committed after the cut have been applied, which
// only the standby can bring about.
func (r *run) cutRelayOff(ctx context.Context, s step) error {
	return r.onActiveRelay(ctx, func(m *member) error {
		m.kafka.each(victim(s, []func(*stack.Proxy){(*stack.Proxy).Blackhole, (*stack.Proxy).Down}))
		defer m.kafka.each((*stack.Proxy).Restore)
		witness := entriesOf(witnessKey)
		if err := errors.Join(r.write(ctx, s.id, witness), sleep(ctx, s.length)); err != nil {
			return err
		}
		err := r.until(ctx, "the standby has the lease", func(ctx context.Context) error {
			active, err := r.activeRelay(ctx)
			if active == m {
				return fmt.Errorf("%s still has it", m.name)
			}
			return err
		})
		if err != nil {
			return err
		}
		return r.awaitApplied(ctx, witness, nil)
	})
}

// Stranded connections stay silent for good: only their client's own timeouts free it.
func (r *run) strandRelay(ctx context.Context, _ step) error {
	return r.onActiveRelay(ctx, func(m *member) error { m.database.each((*stack.Proxy).Strand); return nil })
}

func (r *run) strandConsumer(_ context.Context, s step) error {
	r.pick(s, r.consumers).database.each((*stack.Proxy).Strand)
	return nil
}

func (r *run) strandBroker(_ context.Context, s step) error {
	victim(s, r.kafka.proxies[:]).each((*stack.Proxy).Strand)
	return nil
}

func (r *run) pick(s step, team []*member) *member {
	m := victim(s, team)
	r.note("  that is %s", m.name)
	return m
}

func (r *run) killConsumer(ctx context.Context, s step) error {
	return r.pick(s, r.consumers).restart(ctx, (*member).kill, s.length)
}

func (r *run) stopConsumer(ctx context.Context, s step) error {
	return r.pick(s, r.consumers).restart(ctx, (*member).stop, s.length)
}

func (r *run) freezeConsumer(ctx context.Context, s step) error {
	return r.pick(s, r.consumers).freeze(ctx, s.length)
}

func (r *run) killProducer(ctx context.Context, s step) error {
	return r.pick(s, r.producers).restart(ctx, (*member).kill, s.length)
}

func (r *run) dropConsumerCommitReply(ctx context.Context, s step) error {
	return r.dropCommitReply(ctx, r.pick(s, r.consumers))
}

func (r *run) dropProducerCommitReply(ctx context.Context, s step) error {
	return r.dropCommitReply(ctx, r.pick(s, r.producers))
}

// dropCommitReply waits for the member's next commit, and cuts it off from the outcome.
func (r *run) dropCommitReply(ctx context.Context, m *member) error {
	defer m.database.each((*stack.Proxy).Restore)
	var traps []<-chan struct{}
	for _, proxy := range m.database {
		traps = append(traps, proxy.DropReplyTo([]byte("commit\x00")))
	}
	return r.until(ctx, m.name+" commits", func(context.Context) error {
		for _, dropped := range traps {
			select {
			case <-dropped:
				return nil
			default:
			}
		}
		return errors.New("it has not")
	})
}

// killBroker returns when all replicas are in sync again, so that no later kill
// takes a second one away.
func (r *run) killBroker(ctx context.Context, s step) error {
	broker := s.choice % brokerCount
	if err := errors.Join(r.kafka.Kill(broker), sleep(ctx, s.length), r.kafka.Start(ctx, broker)); err != nil {
		return err
	}
	return r.until(ctx, "the restarted broker has caught up", func(context.Context) error { return r.kafka.whole() })
}

// dropAcknowledgements lets the brokers store records and offsets, and tells nobody.
func (r *run) dropAcknowledgements(ctx context.Context, s step) error {
	r.kafka.allProxies().each((*stack.Proxy).SwallowReplies)
	defer r.kafka.allProxies().each((*stack.Proxy).Restore)
	return sleep(ctx, s.length)
}

func (r *run) commitLate(ctx context.Context, s step) error { return r.endLate(ctx, s, false) }

func (r *run) rollBackLate(ctx context.Context, s step) error { return r.endLate(ctx, s, true) }

// endLate keeps events uncommitted while thousands pass them, and then follows
// them at once with more of their key.
func (r *run) endLate(ctx context.Context, s step, rollback bool) error {
	long := entriesOf(workload.QuietKey)
	long.Linger, long.Rollback = s.length, rollback
	if err := r.write(ctx, s.id, long); err != nil {
		return err
	}
	return r.write(ctx, s.id+1, entriesOf(workload.QuietKey))
}

func (r *run) write(ctx context.Context, number int, t workload.Transaction) error {
	return r.until(ctx, "a scripted transaction has ended", func(ctx context.Context) error { return r.scripted.Once(ctx, number, t) })
}

func sleep(ctx context.Context, d time.Duration) error {
	pace.Sleep(ctx, d)
	return ctx.Err()
}
