package inbox

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/pace"
)

const (
	importBatch = 5000
	importTries = 10
)

// Import records identities that were applied before this inbox existed, so
// that their messages are duplicates. It returns how many were new to it.
//
// It commits 5,000 at a time, keeps no more in memory, and may run beside
// consumers. It stops at the first error, such as one from ids; what it has
// committed stays, and running it again is harmless. If ids reads from the
// inbox's pool, that pool needs a second connection.
func (in *Inbox) Import(ctx context.Context, ids iter.Seq2[Identity, error]) (added int64, err error) {
	if ids == nil {
		return 0, errors.New("inbox: import: ids is nil: pass the identities that are already applied")
	}
	batch := make([]identity.Parts, 0, importBatch)
	flush := func() error {
		n, err := in.importBatch(ctx, batch)
		if err != nil {
			return fmt.Errorf("inbox: import: %w", err)
		}
		added, batch = added+n, batch[:0]
		return nil
	}
	var read int64
	for id, err := range ids {
		read++
		if _, source := identity.UnfoldSource(id.Source); err == nil && (source == "" || id.Type == "" || id.BizID == "") {
			err = fmt.Errorf("%q has an empty part: give a source, a type and a biz ID", id.stored())
		}
		if err != nil {
			return added, fmt.Errorf("inbox: import: identity %d: %w", read, err)
		}
		if batch = append(batch, id.stored()); len(batch) == importBatch {
			if err := flush(); err != nil {
				return added, err
			}
		}
	}
	err = flush()
	return added, err
}

func (in *Inbox) importBatch(ctx context.Context, batch []identity.Parts) (added int64, err error) {
	// A handler may hold one of the claims until its timeout.
	ctx, cancel := context.WithTimeout(ctx, in.cfg.Timeout+statementTimeout)
	defer cancel()
	waits := pace.Backoff(10*time.Millisecond, time.Second)
	for try := 1; ; try++ {
		added, err = in.store.Import(ctx, batch)
		// Code that calls claim takes its identities in any order.
		if !isConflict(err) || try == importTries || !pace.Sleep(ctx, waits.NextBackOff()) {
			return added, err
		}
	}
}
