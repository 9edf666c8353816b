package admin

import (
	"context"

	"github.com/cespare/xxhash/v2"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

func messagesOf(events []outboxstore.Published) []operatordb.Message {
	return convert(events, func(e outboxstore.Published) operatordb.Message { return e.Message })
}

// findSkipped is for events whose identity another event has claimed. It says for
// each whether it is a mismatch that the consumer skips, and not a plain duplicate.
// It compares hashes, because consumers of the first release note no mismatches.
func findSkipped(ctx context.Context, box outboxstore.Operator, c consumer, events []outboxstore.Published) ([]bool, error) {
	if len(events) == 0 {
		return nil, nil
	}
	hashes := map[int64]int64{} // by position
	err := box.ReadEvents(ctx, events, func(batch []wire.Event) error {
		for _, e := range batch {
			hashes[e.Position] = int64(xxhash.Sum64(e.Payload))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return c.inboxes().FindSkipped(ctx, c.Name, messagesOf(events), convert(events, func(e outboxstore.Published) int64 { return hashes[e.Position] }))
}
