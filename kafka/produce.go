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

// send returns when each queue is empty or stopped. Brokers are served in parallel.
func (p *Publisher) send(ctx context.Context, topic string, leaders []string, queues []*partitionQueue) {
	byLeader := map[string][]*partitionQueue{}
	for _, q := range queues {
		if int(q.partition) >= len(leaders) || leaders[q.partition] == "" {
			q.stop(topic, sarama.ErrLeaderNotAvailable)
			continue
		}
		byLeader[leaders[q.partition]] = append(byLeader[leaders[q.partition]], q)
	}
	var brokers sync.WaitGroup
	for addr, queuesOfBroker := range byLeader {
		s := &brokerCall{
			cluster: p.cluster, sizer: p.cluster.pool(addr).sizer, addr: addr, topic: topic, queues: queuesOfBroker,
			reconnects: pace.Backoff(10*time.Millisecond, time.Second),
		}
		brokers.Go(func() {
			var err error
			for err == nil && slices.ContainsFunc(queuesOfBroker, (*partitionQueue).pending) {
				err = s.sendNext(ctx)
			}
			for _, q := range queuesOfBroker {
				q.stop(topic, err)
			}
		})
	}
	brokers.Wait()
}

// brokerCall is what one call sends to one broker, a request at a time.
type brokerCall struct {
	cluster     *cluster
	sizer       *requestSizer
	addr, topic string
	queues      []*partitionQueue

	// took is how long the last answer took, or zero before the first.
	took time.Duration
	// hangUps counts the requests in a row on which the broker hung up.
	hangUps    int
	reconnects *backoff.ExponentialBackOff
}

// sendNext sends one request. An error stops all the queues.
func (s *brokerCall) sendNext(ctx context.Context) error {
	budget, err := s.awaitTurn(ctx)
	if err != nil {
		return err
	}
	request, included, size := s.pack(min(budget, cmp.Or(s.cluster.config.MaxRequestBytes, budget)))
	if len(included) == 0 {
		return nil
	}
	var (
		response *sarama.ProduceResponse
		began    time.Time
	)
	err = s.cluster.callForTopic(ctx, s.addr, s.topic, silenceAllowed(size, budget), func(c *conn) (err error) {
		began = time.Now()
		if response, err = c.broker.Produce(request); err == nil {
			c.mutedUntil = time.Now().Add(response.ThrottleTime)
		}
		return err
	})
	_, unencodable := errors.AsType[sarama.PacketEncodingError](err)
	switch {
	case err == nil:
		s.settle(response, included, size, time.Since(began))
		return nil
	case began.IsZero():
		// There was no connection, which says nothing about the request.
	case unencodable && size > largestRequestBytes:
		included[0].settle(s.topic, s.cluster.config.codec(), &sarama.ProduceResponseBlock{Err: sarama.ErrMessageSizeTooLarge})
		return nil
	case isHangUp(err):
		return s.afterHangUp(ctx, included, size, err)
	case isAny(err, errSilent, context.DeadlineExceeded):
		s.sizer.timedOut(size)
	}
	return err
}

// awaitTurn waits out the broker's throttle time, and returns the size of a full
// request. It fails with pace.ErrBusy if ctx would end in the middle of that
// request: the broker might store it all the same, and the retry would repeat it.
func (s *brokerCall) awaitTurn(ctx context.Context) (budget int, err error) {
	deadline, bounded := ctx.Deadline()
	for {
		budget, pause := s.sizer.next(time.Now())
		needed := 2 * s.took // The next request may be twice as large.
		if pause == 0 {
			if bounded && s.took > 0 && time.Until(deadline) < needed {
				return 0, fmt.Errorf("%w: broker %s is slow, and took %s for the last request", pace.ErrBusy, s.addr, s.took.Round(time.Millisecond))
			}
			return budget, nil
		}
		tooLate := bounded && time.Until(deadline) < pause+needed+time.Second
		// If the pause outlasts ctx, a call that has had an answer returns at once to report
		// it. One that has had none waits, or its caller would retry in a tight loop.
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

// pack makes a request with one batch from each queue, until budget is used up.
// An event over the budget gets a request to itself, so that no other fails if the broker refuses it.
func (s *brokerCall) pack(budget int) (_ *sarama.ProduceRequest, included []*partitionQueue, size int) {
	request := &sarama.ProduceRequest{Version: 8, RequiredAcks: sarama.WaitForAll, Timeout: int32(replicaTimeout / time.Millisecond)}
	codec := s.cluster.config.codec()
	size = requestOverhead
	for _, q := range s.queues {
		batch, batchSize := q.nextBatch(budget - size)
		if batch == nil || size+batchSize > budget && len(included) > 0 {
			continue
		}
		batch.Codec, batch.CompressionLevel = codec, sarama.CompressionLevelDefault
		request.AddBatch(s.topic, q.partition, batch)
		included, size = append(included, q), size+batchSize
	}
	return request, included, size
}

func (s *brokerCall) settle(response *sarama.ProduceResponse, included []*partitionQueue, size int, took time.Duration) {
	s.took, s.hangUps = took, 0
	s.reconnects.Reset()
	s.sizer.answered(time.Now(), size, took, response.ThrottleTime)
	if config := s.cluster.config; response.ThrottleTime > 0 && s.sizer.throttled.Fail(pace.ErrBusy) {
		config.Logger.Warn("Kafka throttles the publisher, so events go out late; raise the client's produce quota",
			"broker", s.addr, "client_id", config.ClientID, "pause", response.ThrottleTime)
	}
	for _, q := range included {
		if q.settle(s.topic, s.cluster.config.codec(), response.GetBlock(s.topic, q.partition)); errors.Is(q.err, sarama.ErrRequestTimedOut) {
			s.sizer.timedOut(size) // The replicas may be slow to copy this much.
		}
	}
}

// afterHangUp prepares the next try, or returns cause if there should be none.
//
// Hanging up is how a broker refuses a request over its limit, and also how it
// dies. Nothing tells the two apart for certain, so no event is rejected here.
func (s *brokerCall) afterHangUp(ctx context.Context, included []*partitionQueue, size int, cause error) error {
	if s.hangUps++; s.hangUps == 1 {
		return nil // The connection may only have been stale. The next is a new one.
	}
	if size <= smallestRequestBytes {
		return cause
	}
	s.sizer.hungUp(time.Now(), size)
	if q := included[0]; len(included) == 1 && q.sent == 1 {
		err := fmt.Errorf("publish to topic %q: broker %s hangs up on one event of about %d bytes, so its key waits; "+
			"raise the broker's socket.request.max.bytes, or set KAFKA_MAX_REQUEST_BYTES (Config.MaxRequestBytes) to its limit to park such events",
			s.topic, s.addr, size)
		q.failFirst(err, err)
	}
	if !pace.Sleep(ctx, s.reconnects.NextBackOff()) {
		return cause
	}
	return nil
}
