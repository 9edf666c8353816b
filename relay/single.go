package relay

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/wire"
)

const (
	// keysAtOnce is how many keys of one batch a plain publisher gets at a time.
	keysAtOnce = 256
	// maxCalls bounds its calls over all topics and outboxes, those that hang included.
	// One topic gets half of them.
	maxCalls = 4096
)

type publishFunc func(ctx context.Context, topic string, messages []*message.Message) []error

func publishThrough(publisher message.Publisher) publishFunc {
	if batcher, ok := publisher.(BatchPublisher); ok {
		return batcher.PublishBatch
	}
	return oneByOne{publisher, make(chan struct{}, maxCalls), pace.NewShares(maxCalls / 2)}.publishBatch
}

// oneByOne keeps BatchPublisher's contract with a plain Watermill publisher.
type oneByOne struct {
	publisher message.Publisher
	calls     chan struct{}
	topics    *pace.Shares
}

// publishBatch does not wait for a call that outlasts ctx, since Publish takes
// no context. Should that call succeed after all, it makes a duplicate.
func (p oneByOne) publishBatch(ctx context.Context, topic string, messages []*message.Message) []error {
	byKey := map[string][]int{}
	for i, m := range messages {
		key := wire.KeyOf(m)
		byKey[key] = append(byKey[key], i)
	}
	keys := make(chan []int, len(byKey))
	for i, m := range messages { // The key with the oldest message goes first.
		if indexes := byKey[wire.KeyOf(m)]; indexes[0] == i {
			keys <- indexes
		}
	}
	close(keys)

	var mu sync.Mutex
	errs := slices.Repeat([]error{errNotTried}, len(messages))
	// A slow publisher may not get through the batch in one attempt. Starting no
	// call after stopAt leaves the rest untried, where a timeout would fail them.
	stopAt := time.Now().Add(publishTimeout / 3)
	work := func() {
		for indexes := range keys {
			for _, i := range indexes {
				if ctx.Err() != nil || time.Now().After(stopAt) {
					return
				}
				err := p.publishOne(ctx, topic, messages[i])
				mu.Lock()
				errs[i] = err
				mu.Unlock()
				if err != nil {
					break
				}
			}
		}
	}

	var workers sync.WaitGroup
	for range min(keysAtOnce, len(byKey)) {
		workers.Go(work)
	}
	// Its only error is that ctx is done, which each unanswered message reports below.
	_, _ = detach.Call(ctx, 0, func() (struct{}, error) { workers.Wait(); return struct{}{}, nil })

	mu.Lock()
	defer mu.Unlock()
	results := slices.Clone(errs)
	for i, err := range results {
		if err == errNotTried && ctx.Err() != nil { //nolint:errorlint // Set above, never wrapped.
			results[i] = ctx.Err()
		}
	}
	return results
}

func (p oneByOne) publishOne(ctx context.Context, topic string, bare *message.Message) error {
	release, err := p.topics.Take(ctx, topic)
	if err != nil {
		return err
	}
	defer release()
	select {
	case p.calls <- struct{}{}:
		defer func() { <-p.calls }()
	case <-ctx.Done():
		return ctx.Err()
	}
	m := bare.Copy() // A plain publisher may change it, or wait for its Ack.
	m.SetContext(ctx)
	return p.publisher.Publish(topic, m)
}
