// Package check compares what a producer committed with what a consumer applied.
// It imports nothing of pgonce and reads none of its tables, so a mistake there
// cannot hide itself here.
//
// The producer's database has a row for each committed operation:
//
//	entry(key, version, token)
//
// Versions rise within a key. The token is random, which tells an operation that
// was rolled back from the one that took its version afterwards. The consumer's
// database has a row for each application, and no constraint:
//
//	effect(key, version, token, turn)
//
// Turns rise within a key, in the order in which the effects were committed.
//
// An operation that the broker lost and an operator sent again is repaired. It
// comes late, so later operations of its key that were not repaired may overtake
// it. Nothing else is excused: it is applied once, and after every earlier
// operation of its key, repaired or not.
package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
)

const (
	entriesInOrder = `SELECT key, version, token, 0::bigint FROM entry ORDER BY key, version, token`
	effectsInOrder = `SELECT key, version, token, turn FROM effect ORDER BY key, version, token, turn`

	maxExamples = 5
)

// Operation identifies one write of the producer.
type Operation struct{ Key, Version, Token int64 }

// Defect counts one kind of broken promise.
type Defect struct {
	Count int64
	// Examples are the first few.
	Examples []Operation
}

// Result is the outcome of a comparison.
type Result struct {
	// Committed and Applied count the entries and the effects.
	Committed, Applied int64
	// Lost counts entries without an effect.
	Lost Defect
	// AppliedTwice counts the effects of an entry after its first.
	AppliedTwice Defect
	// OutOfOrder counts entries first applied before an earlier one of their
	// key, unless only the earlier one was repaired.
	OutOfOrder Defect
	// NeverCommitted counts effects without an entry.
	NeverCommitted Defect
}

// Defects returns the sum of the four counts.
func (r Result) Defects() int64 {
	return r.Lost.Count + r.AppliedTwice.Count + r.OutOfOrder.Count + r.NeverCommitted.Count
}

// Querier is a connection or a pool.
type Querier interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Compare merges the two tables, which nothing may be writing. PostgreSQL sorts
// them, and only the current row of each is kept in memory.
func Compare(ctx context.Context, producer, consumer Querier, repaired map[Operation]bool) (Result, error) {
	entries, err := open(ctx, producer, entriesInOrder)
	if err != nil {
		return Result{}, fmt.Errorf("read the entries: %w", err)
	}
	defer entries.rows.Close()
	effects, err := open(ctx, consumer, effectsInOrder)
	if err != nil {
		return Result{}, fmt.Errorf("read the effects: %w", err)
	}
	defer effects.rows.Close()

	result := merge(entries, effects, repaired)
	if err := errors.Join(entries.rows.Err(), effects.rows.Err()); err != nil {
		return Result{}, fmt.Errorf("compare entries and effects: %w", err)
	}
	return result, nil
}

func merge(entries, effects *stream, repaired map[Operation]bool) (r Result) {
	// The highest turns among the earlier versions of key: of all of them, and
	// of those that were not repaired.
	var key, latest, latestUnrepaired int64
	for entries.more || effects.more {
		switch order := entries.compare(effects); {
		case order < 0:
			r.Lost.add(entries.op)
			entries.next()
		case order > 0:
			r.NeverCommitted.add(effects.op)
			effects.next()
		default:
			op := entries.op
			if op.Key != key {
				key, latest, latestUnrepaired = op.Key, 0, 0
			}
			mustFollow := latest
			if !repaired[op] {
				mustFollow = latestUnrepaired
				latestUnrepaired = max(latestUnrepaired, effects.turn)
			}
			if effects.turn <= mustFollow {
				r.OutOfOrder.add(op)
			}
			latest = max(latest, effects.turn)
			for effects.next(); effects.more && effects.op == op; effects.next() {
				r.AppliedTwice.add(op)
			}
			entries.next()
		}
	}
	r.Committed, r.Applied = entries.count, effects.count
	return r
}

func (d *Defect) add(op Operation) {
	d.Count++
	if len(d.Examples) < maxExamples {
		d.Examples = append(d.Examples, op)
	}
}

// stream is a query's result, positioned on a row while more is true.
type stream struct {
	rows  pgx.Rows
	more  bool
	op    Operation
	turn  int64
	count int64
}

func open(ctx context.Context, db Querier, query string) (*stream, error) {
	rows, err := db.Query(ctx, query)
	if err != nil {
		return nil, err
	}
	s := &stream{rows: rows}
	s.next()
	return s, nil
}

// next leaves any failure, of Scan too, in rows.Err.
func (s *stream) next() {
	s.more = s.rows.Next() && s.rows.Scan(&s.op.Key, &s.op.Version, &s.op.Token, &s.turn) == nil
	if s.more {
		s.count++
	}
}

// compare orders the current rows. A stream that has ended comes last.
func (s *stream) compare(other *stream) int {
	switch {
	case !s.more:
		return 1
	case !other.more:
		return -1
	}
	a, b := s.op, other.op
	return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.Version, b.Version), cmp.Compare(a.Token, b.Token))
}
