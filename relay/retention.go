package relay

import (
	"context"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/pace"
)

// cleanUp removes events that were published longer ago than the retention.
func (t *term) cleanUp(ctx context.Context) error {
	var trouble pace.Trouble
	for pace.Sleep(ctx, follow.CleanEvery(t.retention)) {
		if t.cues != nil && !t.cues.awaitCleanTurn(ctx) {
			break
		}
		// An event that a reset sequence put below the mark looks published, and
		// must be found before it is deleted.
		if err := t.audit(ctx); err != nil {
			return err
		}
		err := follow.CleanUp(ctx, t.store, t.lease, t.retention)
		if err != nil && ctx.Err() == nil && trouble.Fail(err) {
			t.log.Warn("cleanup failed; publishing goes on", "error", err)
		}
	}
	return nil
}
