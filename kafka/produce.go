package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/cenkalti/backoff/v5"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// replicaTimeout lets the broker report slow replicas before networkTimeout strikes.
	replicaTimeout = 8 * time.Second
	// requestOverhead covers a request's header, with the longest client ID and topic name.
	requestOverhead = 600
)

// send returns when each lane is empty or stopped. Brokers are served in parallel.
func (p *Publisher) send(ctx context.Context, topic string, leaders []string, lanes []*lane) {
	byLeader := map[string][]*lane{}
	for _, l := range lanes {
		if int(l.partition) >= len(leaders) || leaders[l.partition] == "" {
			l.stop(topic, sarama.ErrLeaderNotAvailable)
			continue
		}
		byLeader[leaders[l.partition]] = append(byLeader[leaders[l.partition]], l)
	}
	var brokers sync.WaitGroup
	for addr, led := range byLeader {
		s := &shipment{
			cluster: p.cluster, flow: p.cluster.pool(addr).flow, addr: addr, topic: topic, lanes: led,
			reconnects: pace.Backoff(10*time.Millisecond, time.Second),
		}
		brokers.Go(func() {
			var err error
			for err == nil && slices.ContainsFunc(led, (*lane).pending) {
				err = s.sendNext(ctx)
			}
			for _, l := range led {
				l.stop(topic, err)
			}
		})
	}
	brokers.Wait()
}

// shipment is what one call sends to one broker, a request at a time.
type shipment struct {
	cluster     *cluster
	flow        *flow
	addr, topic string
	lanes       []*lane

	// took is how long the last answer took, or zero before the first.
	took time.Duration
	// hangUps counts the requests in a row on which the broker hung up.
	hangUps    int
	reconnects *backoff.ExponentialBackOff
}

// sendNext sends one request. An error stops all the lanes.
func (s *shipment) sendNext(ctx context.Context) error {
	budget, err := s.awaitTurn(ctx)
	if err != nil {
		return err
	}
	request, aboard, size := s.pack(min(budget, cmp.Or(s.cluster.config.MaxRequestBytes, budget)))
	if len(aboard) == 0 {
		return nil
	}
	var (
		response *sarama.ProduceResponse
		began    time.Time
	)
	err = s.cluster.call(ctx, s.addr, silenceAllowed(size, budget), func(c *conn) (err error) {
		began = time.Now()
		if response, err = c.broker.Produce(request); err == nil {
			c.mutedUntil = time.Now().Add(response.ThrottleTime)
		}
		return err
	})
	_, unencodable := errors.AsType[sarama.PacketEncodingError](err)
	switch {
	case err == nil:
		s.settle(response, aboard, size, time.Since(began))
		return nil
	case began.IsZero():
		// There was no connection, which says nothing about the request.
	case unencodable && size > largestRequestBytes:
		aboard[0].settle(s.topic, &sarama.ProduceResponseBlock{Err: sarama.ErrMessageSizeTooLarge})
		return nil
	case isHangUp(err):
		return s.afterHangUp(ctx, aboard, size, err)
	case isAny(err, errSilent, context.DeadlineExceeded):
		s.flow.timedOut(size)
	}
	return err
}

// awaitTurn waits out the broker's throttle time, and returns the size of a full
// request. It fails with pace.ErrBusy if ctx would end in the middle of that
// request: the broker might store it all the same, and the retry would repeat it.
func (s *shipment) awaitTurn(ctx context.Context) (budget int, err error) {
	deadline, bounded := ctx.Deadline()
	for {
		budget, pause := s.flow.next(time.Now())
		needed := 2 * s.took // The next request may be twice as large.
		if pause == 0 {
			if bounded && s.took > 0 && time.Until(deadline) < needed {
				return 0, fmt.Errorf("%w: broker %s is slow, and took %s for the last request", pace.ErrBusy, s.addr, s.took.Round(time.Millisecond))
			}
			return budget, nil
		}
		tooLate := bounded && time.Until(deadline) < pause+needed+time.Second
		// A call with answers to report returns at once. One without has to wait, or its caller would spin.
		if !tooLate || s.took == 0 {
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			case <-s.cluster.life.Done():
				return 0, errClosed
			}
		}
		if tooLate || ctx.Err() != nil {
			return 0, fmt.Errorf("%w: broker %s throttles this client for %s; raise its produce quota to go faster",
				pace.ErrBusy, s.addr, pause.Round(time.Millisecond))
		}
	}
}

// pack makes a request with one batch from each lane, until budget is used up.
// An event over the budget travels alone, and alone takes the blame.
func (s *shipment) pack(budget int) (_ *sarama.ProduceRequest, aboard []*lane, size int) {
	request := &sarama.ProduceRequest{Version: 8, RequiredAcks: sarama.WaitForAll, Timeout: int32(replicaTimeout / time.Millisecond)}
	codec := s.cluster.config.codec()
	size = requestOverhead
	for _, l := range s.lanes {
		batch, batchSize := l.nextBatch(budget - size)
		if batch == nil || size+batchSize > budget && len(aboard) > 0 {
			continue
		}
		batch.Codec, batch.CompressionLevel = codec, sarama.CompressionLevelDefault
		request.AddBatch(s.topic, l.partition, batch)
		aboard, size = append(aboard, l), size+batchSize
	}
	return request, aboard, size
}

func (s *shipment) settle(response *sarama.ProduceResponse, aboard []*lane, size int, took time.Duration) {
	s.took, s.hangUps = took, 0
	s.reconnects.Reset()
	s.flow.answered(time.Now(), size, took, response.ThrottleTime)
	if config := s.cluster.config; response.ThrottleTime > 0 && s.flow.throttled.Fail(pace.ErrBusy) {
		config.Logger.Warn("Kafka throttles the publisher, so events go out late; raise the client's produce quota",
			"broker", s.addr, "client_id", config.ClientID, "pause", response.ThrottleTime)
	}
	for _, l := range aboard {
		if l.settle(s.topic, response.GetBlock(s.topic, l.partition)); errors.Is(l.err, sarama.ErrRequestTimedOut) {
			s.flow.timedOut(size) // The link between the replicas may be the narrow one.
		}
	}
}

// afterHangUp prepares the next try, or returns cause if there should be none.
//
// Hanging up is how a broker refuses a request over its limit, and also how it
// dies. Nothing tells the two apart for certain, so no event is rejected here.
func (s *shipment) afterHangUp(ctx context.Context, aboard []*lane, size int, cause error) error {
	if s.hangUps++; s.hangUps == 1 {
		return nil // The connection may only have been stale. The next is a new one.
	}
	if size <= smallestRequestBytes {
		return cause
	}
	s.flow.hungUp(time.Now(), size)
	if l := aboard[0]; len(aboard) == 1 && l.sent == 1 {
		err := fmt.Errorf("publish to topic %q: broker %s hangs up on one event of about %d bytes, so its key waits; "+
			"raise the broker's socket.request.max.bytes, or set KAFKA_MAX_REQUEST_BYTES (Config.MaxRequestBytes) to its limit to park such events",
			s.topic, s.addr, size)
		l.failFirst(err, err)
	}
	if !pace.Sleep(ctx, s.reconnects.NextBackOff()) {
		return cause
	}
	return nil
}

// markOversized has the entries rejected that no request of limit bytes can hold. Zero is no limit.
func markOversized(entries []entry, limit int) {
	if limit == 0 {
		return
	}
	for i := range entries {
		if size := entries[i].size + batchOverhead + requestOverhead; size > limit {
			entries[i].invalid = fmt.Errorf("it takes a request of about %d bytes, and KAFKA_MAX_REQUEST_BYTES (Config.MaxRequestBytes) is %d", size, limit)
		}
	}
}
