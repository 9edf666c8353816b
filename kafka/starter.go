package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/place"
)

// startTimeout bounds each step of starting partitions, in the database or in Kafka.
const startTimeout = 3 * networkTimeout

// keepStarting gives each assigned partition a reader, and another whenever that has ended.
func (m *member) keepStarting(ctx context.Context) {
	waits := pace.Backoff(50*time.Millisecond, 2*time.Second)
	for ctx.Err() == nil {
		idle, ended := m.withoutReader()
		if len(idle) == 0 {
			m.starting.Clear()
			select {
			case <-ctx.Done():
			case <-m.toStart:
			case <-time.After(metadataAge):
				waits.Reset()
				m.checkTopicIDs(ctx)
			}
			continue
		}
		m.checkpoint(ctx, ended, true)
		if err := m.start(ctx, idle); err != nil && ctx.Err() == nil {
			if err = fmt.Errorf("find where to read: %w", err); m.misconfigured(err) {
				m.interrupt(err)
				return
			}
			m.starting.Fail(err)
			m.warnRetrying(err)
		}
		// Also after a success, since a reader may end as soon as it has started.
		pace.Sleep(ctx, waits.NextBackOff())
	}
}

// withoutReader returns the assignments that need a reader, and the ended readers among them.
func (m *member) withoutReader() (idle []*assignment, ended []*reader) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, a := range m.assigned {
		if a.reader == nil {
			idle = append(idle, a)
		} else if a.reader.hasEnded() {
			idle, ended = append(idle, a), append(ended, a.reader)
		}
	}
	return idle, ended
}

// checkTopicIDs ends the membership if a topic has been made again. Both clients
// remember the old one, and the group may have to share other partitions.
func (m *member) checkTopicIDs(ctx context.Context) {
	known := map[place.Partition]string{}
	for _, r := range m.readers() {
		known[r.start.Partition] = r.start.TopicID
	}
	if len(known) == 0 {
		return
	}
	// An error is ignored here, because consumption.watch reports an unreachable cluster.
	if s, err := newSurvey(ctx, m.client, topicsOf(known)); err == nil {
		for p, id := range known {
			if now := s.topicIDs[p.Topic]; now != "" && now != id {
				m.interrupt(errTopicsChanged)
			}
		}
	}
}

// start gives a reader to each of the assignments whose position can be found.
// A partition without a leader holds up no other.
func (m *member) start(ctx context.Context, idle []*assignment) error {
	wanted := map[place.Partition]*assignment{}
	for _, a := range idle {
		wanted[a.Partition] = a
	}
	s, err := newSurvey(ctx, m.client, topicsOf(wanted))
	if err != nil {
		return explainFranz(err)
	}
	group := place.Group{ClusterID: s.clusterID, Name: m.group}
	var stored map[place.Partition]place.Place
	var lease place.Lease
	if m.store != nil {
		limited, cancel := context.WithTimeout(ctx, startTimeout)
		defer cancel()
		if stored, lease.Epoch, err = m.store.Read(limited, group, topicsOf(wanted)); err != nil {
			return err
		}
	}
	for p := range wanted {
		s.add(p)
	}
	commits := s.commits(ctx, m.group, m.signer())
	startTimes := m.startTimes(stored)
	for p := range s.partitions {
		var known *place.Place
		if row, ok := stored[p]; ok {
			known = &row
		}
		s.partitions[p] = resume(p, s.topicIDs[p.Topic], known, commits[p], m.store != nil)
		s.partitions[p].StartAt = startTimes[p.Topic]
	}
	// The log is measured last. Otherwise a position that was saved in between could
	// lie beyond the measured end, which would look like a truncation.
	s.fitToLogs(ctx)
	if len(s.partitions) == 0 {
		return explainFranz(s.failure)
	}

	if m.store != nil {
		var places []place.Place
		var losses []place.Loss
		for _, r := range s.partitions {
			places, losses = append(places, r.Place), append(losses, r.losses...)
		}
		limited, cancel := context.WithTimeout(ctx, startTimeout)
		defer cancel()
		if lease, err = m.store.Take(limited, group, lease.Epoch, places, losses); err != nil {
			return err
		}
	}
	m.started.Store(true)
	for p, r := range s.partitions {
		m.report(r, stored, commits[p])
		m.launch(wanted[p], r.Place, group, lease)
	}
	return explainFranz(s.failure)
}

// startTimes returns each topic's StartAt: the earliest that the consumer has
// ever had. With time.Now() there, a partition that was added while the consumer
// was down would otherwise lose its first records.
func (m *member) startTimes(stored map[place.Partition]place.Place) map[string]*time.Time {
	times := map[string]*time.Time{}
	if m.options.StartAt.IsZero() {
		return times
	}
	for _, topic := range m.options.Topics {
		times[topic] = &m.options.StartAt
	}
	for _, p := range stored {
		if p.StartAt != nil && p.StartAt.Before(*times[p.Topic]) {
			times[p.Topic] = p.StartAt
		}
	}
	return times
}

var lossWarnings = map[place.Cause]string{
	place.Retention: "records were deleted from the topic before this consumer had applied them",
	place.Truncated: "the topic's log has been truncated, as by an unclean election; records that this consumer had not read yet may be lost",
	place.Recreated: "the topic has been deleted and made again; records that this consumer had not read yet are lost",
}

// report logs a start that is not simply where the consumer had stopped.
func (m *member) report(r *resumption, stored map[place.Partition]place.Place, committed *commit) {
	log := m.log.With("topic", r.Topic, "partition", r.Number, "resuming_at", r.Offset)
	for _, loss := range r.losses {
		details := []any{"first_offset", loss.First}
		if loss.Records > 0 {
			details = append(details, "records", loss.Records)
		}
		log.Warn(lossWarnings[loss.Cause], details...)
	}
	switch row, known := stored[r.Partition]; {
	case len(r.losses) > 0:
	case committed == nil && known:
		log.Info("the group has no offset; resuming from the stored place")
	case committed == nil:
	case committed.ours && r.Offset < committed.Offset:
		log.Info("the database is behind the group's offset, as after a failover or a restore; reading again", "group_offset", committed.Offset)
	case !committed.ours && known && row.Offset != committed.Offset:
		log.Info("someone else has moved the group's offset; following it", "stored_offset", row.Offset)
	}
}

// launch starts a reader, unless the partition has been revoked meanwhile.
func (m *member) launch(a *assignment, start place.Place, group place.Group, lease place.Lease) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a.ctx.Err() != nil {
		return
	}
	ctx := a.ctx
	if m.store != nil {
		ctx = place.WithEpoch(ctx, lease.Epoch)
	}
	ctx, stop := context.WithCancelCause(ctx)
	r := &reader{
		member: m, start: start, storedUnder: group, lease: lease, stop: stop, ended: make(chan struct{}),
		progress: newProgress(start.Position), stored: start.Position, committed: atOffset(-1),
	}
	a.reader = r
	m.fetcher.add(r)
	go func() {
		r.run(ctx)
		if cause := context.Cause(ctx); !errors.Is(cause, context.Canceled) {
			m.log.Debug("stopped reading a partition", "topic", start.Topic, "partition", start.Number, "reason", cause)
		}
		close(r.ended)
		wake(m.toStart)
	}()
}

func topicsOf[V any](partitions map[place.Partition]V) (topics []string) {
	seen := map[string]bool{}
	for p := range partitions {
		if !seen[p.Topic] {
			topics, seen[p.Topic] = append(topics, p.Topic), true
		}
	}
	return topics
}
