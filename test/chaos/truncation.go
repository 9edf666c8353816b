package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/check"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	inSyncSetting = "min.insync.replicas"
	// The first exposedPartitions partitions lose records. The others must not notice.
	exposedPartitions = partitions / 2
	// unreadRecords is the least that the log is to lose before a consumer has read it.
	unreadRecords = 20
)

// truncation is what the log held before an unclean election.
type truncation struct {
	began time.Time
	// from is at or before the offsets where the old log and the new one part.
	from places
	// events has the biz IDs in the old log from there on.
	events []string
}

// truncateLog has Kafka lose records that it acknowledged:
//
//  1. Some partitions are left with two replicas, of which one is enough for a write.
//  2. The follower dies. The leader takes more records, and the consumers apply them.
//  3. The consumers are held up, and the leader takes records that nobody reads.
//  4. The leader dies. The follower returns and is elected, without any of those.
//
// New records then get offsets that the consumers believe they have read. The
// consumers were either frozen for a moment and see it happen, or are stopped until
// the new log has grown past their offsets, when nothing looks wrong with those.
func (r *run) truncateLog(ctx context.Context, s step) error {
	leader, follower := s.choice%brokerCount, (s.choice+1)%brokerCount
	stopped := s.choice/brokerCount%2 == 0
	r.note("  broker %d leads, broker %d falls behind, consumers stopped: %t", leader, follower, stopped)
	hold, release := signalAll(r.consumers, syscall.SIGSTOP), signalAll(r.consumers, syscall.SIGCONT)
	if stopped {
		hold = func() error { return stopAll(r.consumers) }
	}
	wait := func(what string, try func() error) func() error {
		return func() error { return r.until(ctx, what, func(context.Context) error { return try() }) }
	}
	t := truncation{began: time.Now()}
	var ends, read places
	noteEnds := func(into *places) func() error {
		return wait("Kafka tells where the log ends", func() (err error) { *into, err = r.kafka.ends(); return err })
	}
	steps := []func() error{
		wait("one replica is enough", func() error { return r.kafka.configure(inSyncSetting, 1) }),
		wait("the partitions have two replicas", func() error { return r.kafka.assign(leader, follower) }),
		noteEnds(&t.from),
		func() error { return r.kafka.Kill(follower) },
		wait("the leader is alone", func() error { return r.kafka.ledAloneBy(leader) }),
		noteEnds(&ends),
		wait("the consumers have acknowledged records that only the leader has", func() (err error) {
			read, err = r.kafka.acknowledged()
			return errors.Join(err, ahead(read, ends, 1))
		}),
		hold,
		// The answer to a fetch that was under way may still reach a frozen consumer.
		func() error { return sleep(ctx, s.length) },
		noteEnds(&ends),
		wait("the leader has records that nobody has read", func() error {
			now, err := r.kafka.ends()
			return errors.Join(err, ahead(now, ends, unreadRecords))
		}),
		// With its clients cut off the leader acknowledges no more, so all that it can lose is known.
		func() error { r.kafka.proxies[leader].each((*stack.Proxy).Down); return nil },
		noteEnds(&ends),
		wait("the old log is read", func() (err error) { t.events, err = r.kafka.events(ctx, t.from, ends); return err }),
		func() error { defer r.kafka.proxies[leader].each((*stack.Proxy).Restore); return r.kafka.Kill(leader) },
		release,
		func() error { return r.kafka.Start(ctx, follower) },
		wait("the follower is elected", func() error { return r.kafka.electUncleanly(follower) }),
		func() error { return r.kafka.Start(ctx, leader) },
		wait("the partitions have three replicas", func() error { return r.kafka.assign(leader, follower, (follower+1)%brokerCount) }),
		wait("every replica is in sync", r.kafka.whole),
		wait("two replicas are needed again", func() error { return r.kafka.configure(inSyncSetting, 2) }),
	}
	for _, do := range steps {
		if err := do(); err != nil {
			return errors.Join(err, release())
		}
	}
	r.truncation = &t
	return nil
}

// signalAll returns a function that signals those of a team that are running.
func signalAll(team []*member, signal syscall.Signal) func() error {
	return func() (err error) {
		for _, m := range team {
			if process := m.current(); process != nil {
				err = errors.Join(err, process.Signal(signal))
			}
		}
		return err
	}
}

// ahead returns nil if a is ahead of b by so many records in the exposed partitions.
func ahead(a, b places, records int64) error {
	var sum int64
	for partition := range exposedPartitions {
		sum += max(a[partition]-b[partition], 0)
	}
	if sum < records {
		return fmt.Errorf("there are %d of %d", sum, records)
	}
	return nil
}

// repair ends the round of an unclean election by playing the operator. A repair
// sends whatever is missing, and would so hide a record that the relay never sent
// or that a consumer skipped. So first the consumers must apply, with no help,
// everything but the events that were in the old log and are not in the new one.
func (r *run) repair(ctx context.Context, round round) error {
	t := r.truncation
	r.truncation = nil
	err := r.until(ctx, "the round's messages are published", func(ctx context.Context) error {
		if err := r.db.Allow(ctx, round.allowance); err != nil {
			return err
		}
		if committed := r.committed.Load(); committed < round.messages {
			return fmt.Errorf("%d are committed", committed)
		}
		return r.outboxIsEmpty(ctx)
	})
	if err != nil {
		return err
	}
	for _, m := range r.consumers {
		if m.current() == nil {
			if err := m.start(); err != nil {
				return err
			}
		}
	}
	gone := map[string]bool{}
	err = r.until(ctx, "the new log is read", func(ctx context.Context) error {
		ends, err := r.kafka.ends()
		if err != nil {
			return err
		}
		kept, err := r.kafka.events(ctx, t.from, ends)
		slices.Sort(kept)
		for _, bizID := range t.events {
			_, found := slices.BinarySearch(kept, bizID)
			gone[bizID] = !found
		}
		return err
	})
	if err != nil {
		return err
	}

	err = r.until(ctx, "the consumers have applied all that the log still has", func(ctx context.Context) error {
		if err := r.inboxIsDone(ctx); err != nil {
			return err
		}
		_, err := r.reconcile(ctx, gone)
		return err
	})
	if err != nil {
		return err
	}
	// Without this an operator would have no reason to run the repair.
	var reported bool
	err = r.db.Consumer.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pgonce.inbox_skipped WHERE cause = 'truncated' AND noticed_at > $1)`, t.began).Scan(&reported)
	if err != nil {
		return err
	}
	if !reported {
		return errors.New("no consumer has reported that the log was truncated")
	}
	repaired, err := r.reconcile(ctx, gone, "--repair")
	if err != nil {
		return err
	}
	if len(repaired) == 0 {
		return errors.New("reconcile finds nothing to repair, though the log has lost records that nobody had read")
	}
	r.note("reconcile --repair sent %d events again", len(repaired))
	for _, op := range repaired {
		r.repaired[op] = true
	}
	return r.until(ctx, "reconcile finds nothing missing", func(ctx context.Context) error {
		_, err := r.reconcile(ctx, nil)
		return err
	})
}

// reconcile returns the events that the command finds missing. It is an error if
// any is in flight, or is missing without being gone from the log.
func (r *run) reconcile(ctx context.Context, gone map[string]bool, flags ...string) ([]check.Operation, error) {
	out, err := r.operate(ctx, r.db.Producer, append([]string{
		"reconcile", "--json", "--consumer", workload.Consumer, "--consumer-database-url", urlOf(r.db.Consumer),
		"--grace", "0", "--limit", strconv.Itoa(math.MaxInt32),
	}, flags...)...)
	var report struct {
		InFlight int64 `json:"in_flight"`
		Missing  []struct {
			BizID string `json:"biz_id"`
		} `json:"missing_events"`
	}
	// The command also fails when it has found something, and then prints its report.
	if unreadable := json.Unmarshal(out, &report); unreadable != nil {
		return nil, errors.Join(err, unreadable)
	}
	if report.InFlight > 0 {
		return nil, fmt.Errorf("%d events are in flight", report.InFlight)
	}
	var missing []check.Operation
	var unexplained []string
	for _, event := range report.Missing {
		var op check.Operation
		if _, err := fmt.Sscanf(event.BizID, workload.BizIDFormat, &op.Key, &op.Version, &op.Token); err != nil {
			return nil, fmt.Errorf("read the biz ID %q: %w", event.BizID, err)
		}
		if missing = append(missing, op); !gone[event.BizID] {
			unexplained = append(unexplained, event.BizID)
		}
	}
	if len(unexplained) > 0 {
		return nil, fmt.Errorf("%d events are missing that the election does not account for, such as %s", len(unexplained), unexplained[0])
	}
	return missing, nil
}

// assign gives the exposed partitions these replicas. It returns nil once they are the ones in sync.
func (c *cluster) assign(brokers ...int) error {
	var replicas []int32
	for _, broker := range brokers {
		replicas = append(replicas, int32(broker))
	}
	return c.ask(func(client sarama.Client, admin sarama.ClusterAdmin) error {
		if err := admin.AlterPartitionReassignments(workload.Topic, slices.Repeat([][]int32{replicas}, exposedPartitions)); err != nil {
			return err
		}
		return inSync(client, replicas...)
	})
}

// ledAloneBy returns nil if broker has the only replica in sync of each exposed partition.
func (c *cluster) ledAloneBy(broker int) error {
	return c.ask(func(client sarama.Client, _ sarama.ClusterAdmin) error { return inSync(client, int32(broker)) })
}

// electUncleanly asks for leaders from among the replicas that are behind. It returns nil once broker leads.
func (c *cluster) electUncleanly(broker int) error {
	var exposed []int32
	for partition := range int32(exposedPartitions) {
		exposed = append(exposed, partition)
	}
	return c.ask(func(client sarama.Client, admin sarama.ClusterAdmin) error {
		if _, err := admin.ElectLeaders(sarama.UncleanElection, map[string][]int32{workload.Topic: exposed}); err != nil {
			return err
		}
		return inSync(client, int32(broker))
	})
}

func inSync(client sarama.Client, want ...int32) error {
	for partition := range int32(exposedPartitions) {
		got, err := client.InSyncReplicas(workload.Topic, partition)
		if err != nil {
			return err
		}
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("partition %d has the replicas %v in sync", partition, got)
		}
	}
	return nil
}
