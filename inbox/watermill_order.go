package inbox

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
)

// inOrder is a subscriber whose messages get through a router in the order in
// which they came.
//
// A router starts a goroutine for each message. If a subscriber sends the second
// before the first is acknowledged, the two race through the middleware, and the
// second may reach the inbox first. So inOrder gives the router the next message
// only when the last is in the inbox's queue, or the middleware has answered
// for it. Handlers still run side by side.
type inOrder struct{ message.Subscriber }

type queuedKey struct{}

func (s inOrder) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	messages, err := s.Subscriber.Subscribe(ctx, topic)
	if err != nil {
		return nil, err
	}
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		for msg := range messages {
			queued := make(chan struct{})
			msg.SetContext(context.WithValue(msg.Context(), queuedKey{}, sync.OnceFunc(func() { close(queued) })))
			acked, nacked := msg.Acked(), msg.Nacked()
			out <- msg // a router reads until the channel closes
			select {
			case <-queued:
			case <-acked:
			case <-nacked:
			case <-ctx.Done():
			}
		}
	}()
	return out, nil
}

// markQueued lets inOrder send the next message. If middleware has replaced
// the message's context, inOrder waits for its acknowledgement instead.
func markQueued(msg *message.Message) {
	if mark, ok := msg.Context().Value(queuedKey{}).(func()); ok {
		mark()
	}
}
