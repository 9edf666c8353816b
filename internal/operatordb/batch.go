package operatordb

import (
	"context"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
)

// An operator may choose a million messages that are aside, so no statement takes
// them all. A Span of them is read, the caller keeps those that it wants, and a
// second statement lists or changes that Batch. The outbox and the inboxes both call
// their table a in the conditions below, whose "seq > 0" admits the indexes made for this.

// Span is the next stretch of the chosen messages, by seq.
type Span struct {
	// Parked takes the parked messages. Otherwise it takes all the others.
	Parked bool
	// Failed leaves out those that have never failed.
	Failed bool
	// Backwards starts with the newest.
	Backwards bool
	// After is the last seq of the stretch before, or 0.
	After int64
	Limit int
}

// Entry is as much of a message as it takes to tell why it has failed.
type Entry struct {
	Seq          int64
	Type, Reason string
	BizID        string
	// Since is when it was parked or, if it is not, set aside.
	Since time.Time
}

// InSpan is the condition that goes with a Span.
const InSpan = `a.seq > 0 AND a.seq > @above::bigint AND a.seq < @below::bigint AND (a.parked_at IS NOT NULL) = @parked::boolean
	AND (NOT @failed::boolean OR a.reason <> '')`

// Entries runs a statement whose columns are an Entry's, and which ends in a WHERE with InSpan.
func (s DB) Entries(ctx context.Context, sql string, sel Selector, span Span) ([]Entry, error) {
	args := pgx.NamedArgs{"above": span.After, "below": int64(math.MaxInt64), "parked": span.Parked, "failed": span.Failed, "limit": span.Limit}
	sql += ` ORDER BY a.seq`
	if span.Backwards {
		sql += ` DESC`
		if span.After > 0 {
			args["above"], args["below"] = 0, span.After
		}
	}
	if sel.BizID == "" { // A biz ID has an index of its own, and few rows to sort.
		s = s.AlongIndexes()
	}
	return Collect(ctx, s, sql+` LIMIT @limit::int`, sel.Args(args), func(e *Entry) []any {
		return []any{&e.Seq, &e.Type, &e.Reason, &e.BizID, Time(&e.Since)}
	})
}

// Batch is some of the messages of one Span.
type Batch struct {
	Parked bool
	Seqs   []int64
	// Reasons, if there are any, are the failures for which the messages were chosen.
	// One that has failed in another way since it was read is then left out.
	Reasons []string
}

// InBatch is the condition that goes with a Batch.
const InBatch = `a.seq > 0 AND a.seq = ANY (@seqs::bigint[]) AND (a.parked_at IS NOT NULL) = @parked::boolean
	AND (@any_reason::boolean OR a.reason = ANY (@reasons::text[]))`

// Args returns the arguments of InBatch and of sel, with more added to them.
func (b Batch) Args(sel Selector, more pgx.NamedArgs) pgx.NamedArgs {
	args := sel.Args(more)
	args["seqs"], args["parked"], args["any_reason"], args["reasons"] = b.Seqs, b.Parked, len(b.Reasons) == 0, b.Reasons
	return args
}

// After a mass failure the statistics still describe an empty table. Going by them,
// the planner would read and sort all that is left for each batch.
const alongIndexesSQL = `SELECT set_config(name, 'off', true)
	FROM unnest('{enable_seqscan, enable_bitmapscan, enable_sort, enable_hashjoin, enable_mergejoin}'::text[]) AS name`

// AlongIndexes returns a DB whose statements read rows in the order of an index,
// and so can stop at their LIMIT.
func (s DB) AlongIndexes() DB {
	s.alongIndexes = true
	return s
}
