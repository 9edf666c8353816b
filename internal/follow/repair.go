package follow

import (
	"context"
	"fmt"

	"github.com/pgonce/pgonce/internal/outboxstore"
)

// NeedsRepair returns the error for a finding that only `relay repair` can mend.
func NeedsRepair(finding string) error {
	return fmt.Errorf("%s, so events could be skipped or reordered: run `relay repair`", finding)
}

// CheckSequences returns an error if a sequence would put events out of order.
func CheckSequences(ctx context.Context, store *outboxstore.Store) error {
	if faulty, err := store.FaultySequences(ctx); err != nil {
		return fmt.Errorf("check the sequences: %w", err)
	} else if faulty != "" {
		return NeedsRepair("numbers from " + faulty + " can come out of order, as after a reset or a copy of the tables")
	}
	return nil
}
