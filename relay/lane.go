package relay

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// retryInMemory is how long events are retried in memory before they are set
	// aside. That is long enough for a broker to hand a partition to another.
	retryInMemory = 3 * time.Second
	// The back-off between attempts ends at maxRetryPause. Where many lanes fail,
	// it is at least pausePerTrouble for each of them, up to longestRetryPause, so
	// that together they make about a hundred attempts a second.
	maxRetryPause     = 2 * time.Second
	pausePerTrouble   = 10 * time.Millisecond
	longestRetryPause = 30 * time.Second
	// A missing topic waits for a person, which may take days, so it is tried less often.
	pausePerMissingTopic = 80 * time.Millisecond
	// With more troubles than this, the senders share one warning every 30 s.
	maxLoggedTroubles = 20
)

// lane is the events of one partition, or of a whole topic whose partitions are
// not known. It is in one call at a time, which keeps its keys in order.
type lane struct {
	partition int
	// queue holds the events that were read from the log and wait for a call.
	queue []*event
	call  *call
	pass  pass
	// called is when the lane's last call began.
	called time.Time
	// timeLimit replaces publishTimeout while that is too short for the broker.
	timeLimit time.Duration

	// err is the failure of the last call that had one, until the lane works again.
	err   error
	since time.Time
	pause *backoff.ExponentialBackOff
	// retryAt ends the back-off of a retry in memory.
	retryAt time.Time
	// failing says that events were set aside for failing, and still fail.
	failing bool
	// down says that the broker takes nothing. New events are then set aside untried,
	// so that attempts follow the back-off and not the traffic.
	down bool
	// reported is the lane's entry in troubles, if it has one.
	reported *target
}

// stopsLane reports whether err is about a whole topic or partition, and not about certain events.
func stopsLane(err error) bool {
	return errors.Is(err, ErrTopicUnavailable) || errors.Is(err, ErrPartitionUnavailable)
}

// nextPause returns the time before a failing lane's next attempt.
func (s *sender) nextPause(l *lane) time.Duration {
	if l.pause == nil {
		l.pause = pace.Backoff(20*time.Millisecond, maxRetryPause)
	}
	if !l.failing {
		return min(l.pause.NextBackOff(), maxRetryPause/2)
	}
	each := pausePerTrouble
	if errors.Is(l.err, ErrTopicUnavailable) {
		each = pausePerMissingTopic
	}
	// Without the jitter, lanes that failed together would go on trying together.
	shared := min(time.Duration(s.troubles.count())*each, longestRetryPause)
	return max(l.pause.NextBackOff(), shared-rand.N(shared/4+1))
}

// noteSuccess records a call in which nothing of the lane failed.
func (s *sender) noteSuccess(l *lane) {
	s.publishingStall.Clear()
	l.down, s.routing.topicUnavailable = false, false
	// A key that keeps failing is not mended by the success of others.
	if l.err != nil && (!l.failing || stopsLane(l.err)) {
		s.noteRecovery(l)
	}
}

func (s *sender) noteRecovery(l *lane) {
	l.err, l.pause, l.failing, l.down = nil, nil, false, false
	s.routing.doubted = true
	s.publishingStall.Clear()
	s.clearTrouble(l)
	if s.logged.Clear() && s.troubles.count() < maxLoggedTroubles {
		s.log.Info("publishing again", "topic", s.topic)
	}
}

// noteFailure records the failure of a call that began at a time, and decides
// whether the lane goes on retrying in memory.
func (s *sender) noteFailure(l *lane, p *part, began time.Time) {
	if l.err == nil {
		l.since = began
	}
	l.err, s.routing.doubted = p.err, true
	_, aside := byOrigin(p.unsent)
	if p.unavailable || len(aside) > 0 || time.Since(l.since) >= retryInMemory {
		l.failing = true
	}
	if l.failing {
		l.down = stopsLane(p.err) || len(p.acknowledged) == 0 && (l.down || len(aside) < len(p.unsent))
	} else {
		l.retryAt = time.Now().Add(s.nextPause(l))
	}

	at, what := target{topic: s.topic, partition: wholeTopic}, fmt.Sprintf("topic %q", s.topic)
	if p.unavailable {
		// One lane will do to find out when the topic is back.
		s.routing.latest, s.routing.topicUnavailable = partitions{}, true
	} else if s.routing.topicUnavailable = false; len(s.routing.latest.leaders) == len(s.lanes) {
		at.partition, what = l.partition, fmt.Sprintf("%s, partition %d", what, l.partition)
	}
	stall := fmt.Errorf("publish to %s: %w", what, p.err)
	if p.unavailable || len(p.acknowledged) > 0 {
		s.publishingStall.Clear()
	} else {
		s.publishingStall.Fail(stall)
	}
	if l.failing {
		if l.reported != nil && *l.reported != at {
			s.clearTrouble(l)
		}
		t := trouble{broker: s.leaderOf(l), err: p.err, since: l.since}
		if errors.Is(p.err, ErrPartitionUnavailable) {
			t.unready = stall
		}
		l.reported = &at
		s.troubles.set(at, t)
	}
	if troubles := s.troubles.count(); s.logged.Fail(p.err) && (troubles < maxLoggedTroubles || s.manyLogged.Fail(p.err)) {
		s.log.Warn("cannot publish; events wait and are retried", "topic", s.topic, "error", stall, "troubles", troubles)
	}
}

func (s *sender) clearTrouble(l *lane) {
	if l.reported != nil {
		s.troubles.clear(*l.reported)
		l.reported = nil
	}
}
