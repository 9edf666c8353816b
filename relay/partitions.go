package relay

import (
	"context"
	"time"
)

const (
	// A new sender waits this long to learn its topic's partitions, and otherwise
	// begins with one lane.
	firstPartitionsTimeout = 2 * time.Second
	// partitionsAge is how long the answer is believed, and doubtedPartitionsAge
	// how long after a failure, which may be a leader's move.
	partitionsAge        = 5 * time.Second
	doubtedPartitionsAge = 250 * time.Millisecond
)

// partitions is an answer of [ClusterPublisher.Partitions]. Without leaders, they are unknown.
type partitions struct {
	leaders []string
	of      func(key string) int
	asked   time.Time
}

// routing is what a sender knows of its topic's partitions. It only decides which
// events share a call, so it may be wrong: a key's order rests on its staying in one lane.
type routing struct {
	latest partitions
	// laneOf is the function that the lanes were made with.
	laneOf  func(key string) int
	doubted bool
	// topicUnavailable says that there is no use in asking.
	topicUnavailable bool
	// answer is not nil while the publisher is being asked.
	answer chan partitions
}

func (r *routing) outdatesLanes(lanes int) bool { return max(len(r.latest.leaders), 1) != lanes }

// accept keeps the partitions that are known if the publisher could not tell.
func (r *routing) accept(answer partitions) {
	if r.answer, r.latest.asked = nil, answer.asked; len(answer.leaders) > 0 && !r.topicUnavailable {
		r.latest = answer
	}
}

func (s *sender) askPartitions(ctx context.Context, timeout time.Duration) partitions {
	var p partitions
	if s.cluster != nil {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		// A failure needs no report: the next call meets it too.
		if leaders, of, err := s.cluster.Partitions(ctx, s.topic); err == nil {
			p.leaders, p.of = leaders, of
		}
	}
	p.asked = time.Now()
	return p
}

// refreshPartitions asks again in the background, if the last answer is old.
func (s *sender) refreshPartitions(ctx context.Context) {
	r := &s.routing
	age := time.Since(r.latest.asked)
	if s.cluster == nil || r.answer != nil || r.topicUnavailable || age < doubtedPartitionsAge || age < partitionsAge && !r.doubted {
		return
	}
	answer := make(chan partitions, 1)
	r.answer, r.doubted = answer, false
	go func() { answer <- s.askPartitions(ctx, publishTimeout) }()
}

// makeLanes makes a lane for each partition, and moves the queued events there.
// No call may be in flight.
func (s *sender) makeLanes() {
	old := s.lanes
	s.lanes, s.routing.laneOf = make([]*lane, max(len(s.routing.latest.leaders), 1)), s.routing.latest.of
	for i := range s.lanes {
		s.lanes[i] = &lane{partition: i}
		if s.hasAside.Load() {
			s.lanes[i].pass = pass{due: time.Now(), probe: true}
		}
	}
	for _, l := range old {
		if l.err != nil { // The new lanes will find out whether it lasts.
			s.clearTrouble(l)
			s.publishingStall.Clear()
		}
		s.enqueue(l.queue)
	}
}

func (s *sender) laneOf(key string) *lane {
	if len(s.lanes) == 1 {
		return s.lanes[0]
	}
	return s.lanes[uint(s.routing.laneOf(key))%uint(len(s.lanes))]
}

func (s *sender) enqueue(events []*event) {
	for _, e := range events {
		l := s.laneOf(e.Key)
		l.queue = append(l.queue, e)
	}
}

// leaderOf returns the address of the broker that takes a lane's events, if that is known.
func (s *sender) leaderOf(l *lane) string {
	if leaders := s.routing.latest.leaders; len(leaders) == len(s.lanes) {
		return leaders[l.partition]
	}
	return ""
}
