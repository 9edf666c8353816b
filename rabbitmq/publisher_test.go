package rabbitmq

import (
	"context"
	"testing"
	"testing/synctest"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

func TestTopicWhoseConfirmsNeverComeLeavesChannelsToOthers(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		p, err := NewPublisher(Config{URL: "amqp://127.0.0.1"})
		require.NoError(t, err)
		// Channels that pass for open, so that nothing connects.
		for range maxChannels {
			<-p.channels
			p.channels <- &channel{Channel: &amqp.Channel{}}
		}
		confirms := make(chan struct{})
		await := func(*channel) error { <-confirms; return nil }
		for range 2 * maxChannels {
			require.ErrorIs(t, p.onChannel(t.Context(), "stuck", await), context.DeadlineExceeded)
		}
		require.Len(t, p.channels, maxChannels-channelsPerTopic)
		require.NoError(t, p.onChannel(t.Context(), "sound", func(*channel) error { return nil }))
		close(confirms)
		require.NoError(t, p.onChannel(t.Context(), "stuck", await))
	})
}
