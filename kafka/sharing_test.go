package kafka_test

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestSlowTopicLeavesConnectionsToOthers(t *testing.T) {
	t.Parallel()
	s := script(t, 1, 1, kfake.SeedTopics(1, "slow"))
	publisher := newPublisher(t, s.config)
	publish(t, publisher, "slow", event(0, "a", 1))
	slow, answer := context.WithCancel(t.Context())
	defer answer()
	held := make(chan struct{}, 100)
	s.observe(kmsg.Produce, func(request kmsg.Request) {
		if request.(*kmsg.ProduceRequest).Topics[0].Topic == "slow" {
			held <- struct{}{}
			s.SleepControl(func() { <-slow.Done() })
		}
	})
	var outboxes sync.WaitGroup
	for range 20 {
		outboxes.Go(func() { assert.NoError(t, publisher.PublishBatch(t.Context(), "slow", events(0, 1, 1, 1))[0]) })
	}
	testenv.Eventually(t, "slow requests", func() bool { return len(held) >= 4 })
	require.NoError(t, errors.Join(publisher.PublishBatch(t.Context(), "events", events(0, 3, 3, 1))...))
	assert.Len(t, held, 4)
	answer()
	outboxes.Wait()
}
