package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// A broker serves a connection's requests one by one. With several, a topic
	// that waits for its replicas does not hold up the others.
	connsPerBroker = 8
	// One outbox has at most two calls for a topic and a broker. A fleet has that for each
	// of its outboxes, so without connsPerTopic one slow topic would take every connection.
	connsPerTopic = connsPerBroker / 2
	// Brokers and load balancers drop idle connections, some without a word.
	maxIdle = time.Minute
	// slowMetadata is how long a broker whose host may be gone keeps the next from being asked.
	slowMetadata = 250 * time.Millisecond
	// longestQueue bounds the wait for one of a broker's connections to be free.
	longestQueue = 30 * time.Second
)

var errTopicBusy = fmt.Errorf("all %d connections that one topic may have were in use for %s", connsPerTopic, longestQueue)

// cluster makes single requests that a context can interrupt, which sarama's
// Client cannot. Each has a connection to itself, so cutting it harms no other.
type cluster struct {
	config *Config
	life   context.Context
	end    context.CancelCauseFunc

	mu    sync.Mutex
	pools map[string]*pool
	// known are the addresses to ask for metadata, most promising first.
	known []string
	// brokers are the addresses in the latest metadata.
	brokers []string
}

type pool struct {
	sizer *requestSizer
	slots chan struct{}
	// topics are the places that a produce request takes before it waits for a slot.
	topics *pace.Shares
	// cluster.mu guards the rest.
	idle     []*conn
	answered time.Time
}

func newCluster(config *Config) *cluster {
	life, end := context.WithCancelCause(context.Background())
	return &cluster{config: config, life: life, end: end, pools: map[string]*pool{}, known: slices.Clone(config.Brokers)}
}

// close fails the requests in flight. It waits for no broker.
func (c *cluster) close() {
	c.end(errClosed)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.pools {
		p.closeIdle()
	}
}

func (p *pool) closeIdle() {
	for _, idle := range p.idle {
		idle.close()
	}
	p.idle = nil
}

func (c *cluster) pool(addr string) *pool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pools[addr] == nil {
		c.pools[addr] = &pool{sizer: newRequestSizer(), slots: make(chan struct{}, connsPerBroker), topics: pace.NewShares(connsPerTopic)}
	}
	return c.pools[addr]
}

// call runs one request against the broker at addr, once it has a connection.
// The request may take any time, as long as no silence lasts longer than maxSilence.
func (c *cluster) call(ctx context.Context, addr string, maxSilence time.Duration, request func(*conn) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()

	var err error
	p := c.pool(addr)
	select {
	case p.slots <- struct{}{}:
		err = c.use(ctx, p, addr, maxSilence, request)
		<-p.slots
	case <-time.After(longestQueue):
		err = fmt.Errorf("all %d connections to it were in use for %s", connsPerBroker, longestQueue)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	switch {
	case err == nil:
		return nil
	case c.life.Err() != nil:
		return errClosed
	}
	return fmt.Errorf("broker %s: %w", addr, explain(err))
}

// callForTopic is call, within a topic's share of the broker's connections.
func (c *cluster) callForTopic(ctx context.Context, addr, topic string, maxSilence time.Duration, request func(*conn) error) error {
	// Closing the cluster ends the calls that have the places, and so this wait too.
	waiting, cancel := context.WithTimeoutCause(ctx, longestQueue, errTopicBusy)
	defer cancel()
	release, err := c.pool(addr).topics.Take(waiting, topic)
	if err != nil {
		return fmt.Errorf("broker %s: %w", addr, explain(err))
	}
	defer release()
	return c.call(ctx, addr, maxSilence, request)
}

func (c *cluster) use(ctx context.Context, p *pool, addr string, maxSilence time.Duration, request func(*conn) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	conn := c.takeIdle(p)
	if conn == nil {
		var err error
		// The idle connections stay: a broker that has too many still serves those that it has.
		if conn, err = openConn(ctx, c.life, c.config, addr); err != nil {
			return err
		}
	}
	intact, err := conn.watch(ctx, maxSilence, func() error { return request(conn) })

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.life.Err() != nil:
		conn.close()
	case intact:
		conn.used = time.Now()
		p.idle, p.answered = append(p.idle, conn), conn.used
	case !errors.Is(err, context.Canceled):
		// What broke this connection has likely broken its siblings.
		p.closeIdle()
	}
	return err
}

// takeIdle returns the connection that was used last and is not muted, or nil.
func (c *cluster) takeIdle(p *pool) *conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	p.idle = slices.DeleteFunc(p.idle, func(idle *conn) bool {
		old := now.Sub(idle.used) >= maxIdle
		if old {
			idle.close()
		}
		return old
	})
	for i, idle := range slices.Backward(p.idle) {
		if !now.Before(idle.mutedUntil) {
			p.idle = slices.Delete(p.idle, i, i+1)
			return idle
		}
	}
	return nil
}

// metadata describes the brokers and the given topics. It asks each known broker
// in turn, the next as soon as one fails or is slow, and takes the first answer.
// With create, a broker that creates topics on first use does so.
func (c *cluster) metadata(ctx context.Context, create bool, topics ...string) (*sarama.MetadataResponse, error) {
	c.mu.Lock()
	candidates := slices.Clone(c.known)
	c.mu.Unlock()

	type answer struct {
		addr     string
		response *sarama.MetadataResponse
		err      error
	}
	answers := make(chan answer, len(candidates))
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var failure error
	for asked, failed := 0, 0; failed < len(candidates); {
		var slow <-chan time.Time
		if asked < len(candidates) {
			addr := candidates[asked]
			asked, slow = asked+1, time.After(slowMetadata)
			go func() {
				response, err := c.metadataAt(ctx, addr, create, topics)
				answers <- answer{addr, response, err}
			}()
		}
		select {
		case <-slow:
		case got := <-answers:
			c.rank(got.addr, got.response, got.err)
			if got.err == nil {
				return got.response, nil
			}
			if failed++; failure == nil || errors.Is(got.err, ErrAccessDenied) {
				failure = got.err
			}
			if ctx.Err() != nil {
				return nil, failure
			}
		}
	}
	return nil, failure
}

func (c *cluster) metadataAt(ctx context.Context, addr string, create bool, topics []string) (response *sarama.MetadataResponse, err error) {
	err = c.call(ctx, addr, networkTimeout, askMetadata(create, topics, &response))
	return response, err
}

func askMetadata(create bool, topics []string, response **sarama.MetadataResponse) func(*conn) error {
	return func(conn *conn) (err error) {
		// A nil list would ask for every topic.
		request := &sarama.MetadataRequest{Version: 9, Topics: append([]string{}, topics...), AllowAutoTopicCreation: create}
		if *response, err = conn.broker.GetMetadata(request); err == nil && len((*response).Brokers) == 0 {
			err = sarama.ErrBrokerNotAvailable
		}
		return err
	}
}

// responsive returns the address of the broker that last gave metadata.
func (c *cluster) responsive() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.known[0]
}

// rank puts a broker that answered first, and one that did not last. The
// bootstrap addresses are never forgotten.
func (c *cluster) rank(addr string, response *sarama.MetadataResponse, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.known = append(slices.DeleteFunc(c.known, func(other string) bool { return other == addr }), addr)
		return
	}
	c.known, c.brokers = []string{addr}, addressesIn(response)
	add := func(other string) {
		if !slices.Contains(c.known, other) {
			c.known = append(c.known, other)
		}
	}
	for _, broker := range c.brokers {
		add(broker)
	}
	for _, seed := range c.config.Brokers {
		add(seed)
	}
	for other, p := range c.pools {
		if !slices.Contains(c.known, other) && len(p.slots) == 0 {
			p.closeIdle()
		}
	}
}

// topicIn finds a topic in a response, or says why it is not there.
func topicIn(response *sarama.MetadataResponse, name string) (*sarama.TopicMetadata, error) {
	for _, topic := range response.Topics {
		switch {
		case topic.Name != name:
		case !errors.Is(topic.Err, sarama.ErrNoError):
			return nil, topic.Err
		case len(topic.Partitions) > 0:
			return topic, nil
		}
	}
	return nil, sarama.ErrLeaderNotAvailable
}

// leadersOf returns each partition's leader's address, or "" where it has none.
func leadersOf(response *sarama.MetadataResponse, topic *sarama.TopicMetadata) []string {
	addrs := map[int32]string{}
	for _, broker := range response.Brokers {
		addrs[broker.ID()] = broker.Addr()
	}
	leaders := make([]string, len(topic.Partitions))
	for _, partition := range topic.Partitions {
		if partition.ID >= 0 && int(partition.ID) < len(leaders) {
			leaders[partition.ID] = addrs[partition.Leader]
		}
	}
	return leaders
}
