package relay

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/follow"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
)

// audit finds a sequence that would put events out of order, and events that a
// reset sequence put below the stored cursor while no relay was looking.
func (t *term) audit(ctx context.Context) error {
	if err := follow.CheckSequences(ctx, t.store); err != nil {
		return err
	}
	if skipped, err := t.store.HasSkipped(ctx); err != nil {
		return fmt.Errorf("check the cursor: %w", err)
	} else if skipped {
		return follow.NeedsRepair("the sequence was reset and new events lie below the cursor")
	}
	return nil
}

// Repair makes each of pgonce's sequences, the inbox's too, fit its table again,
// and the cursor fit the outbox. That is needed after a sequence was reset or
// altered, or the tables were copied without theirs, as logical replication does.
// It returns how many unpublished events it gave new positions. On a sound schema
// it changes nothing. schemaName may be empty for the default.
//
// The events are put in the order of their enqueue times, so their keys' order
// is only as good as the database's clock. Enqueuing waits while Repair runs.
// It needs the role that owns the tables. Running relays resume by themselves.
func Repair(ctx context.Context, pool *pgxpool.Pool, schemaName string) (moved int64, err error) {
	name, err := schema.Parse(schemaName)
	if err != nil {
		return 0, fmt.Errorf("relay: %w", err)
	}
	if pool == nil {
		return 0, errors.New("relay: the pool is nil: pass one")
	}
	if moved, err = outboxstore.New(pool, name).Repair(ctx); err != nil {
		return 0, fmt.Errorf("relay: repair: %w", name.Explain(err))
	}
	return moved, nil
}
