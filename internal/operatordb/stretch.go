package operatordb

import (
	"context"
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"
)

// stretchPages bounds what one statement reads of a table: 4 MB.
const stretchPages = 512

// InStretch is true of the rows in the stretch that [DB.EachStretch] visits.
const InStretch = `ctid >= @from_row::tid AND ctid < @to_row::tid`

// A partitioned table has as many pages as its longest partition.
const pagesSQL = `
	SELECT coalesce(max(pg_relation_size(relid)), pg_relation_size('{schema}.%[1]s')) / current_setting('block_size')::int, greatest(count(*), 1)
	FROM pg_partition_tree('{schema}.%[1]s') WHERE isleaf`

// EachStretch reads a table where no index helps, in statements that stay short
// however large it is. It calls visit with args and the arguments of [InStretch],
// for each stretch of the table's pages. A row that is added or updated meanwhile
// may be missed.
//
// If indexed is set, the statement finds its rows by an index, and the whole table
// is one stretch.
func (s DB) EachStretch(ctx context.Context, table string, indexed bool, args pgx.NamedArgs, visit func(pgx.NamedArgs) error) error {
	var pages, partitions int64
	if err := s.Row(ctx, fmt.Sprintf(pagesSQL, table), nil, &pages, &partitions); err != nil {
		return err
	}
	step := max(stretchPages/partitions, 1)
	if indexed {
		step = pages
	}
	for page := int64(0); page < pages; page += step {
		stretch := pgx.NamedArgs{"from_row": fmt.Sprintf("(%d,0)", page), "to_row": fmt.Sprintf("(%d,0)", page+step)}
		maps.Copy(stretch, args)
		if err := visit(stretch); err != nil {
			return err
		}
	}
	return nil
}

// CountIn adds up what a statement counts in each stretch of a table.
func (s DB) CountIn(ctx context.Context, table string, indexed bool, sql string, args pgx.NamedArgs) (total int64, err error) {
	err = s.EachStretch(ctx, table, indexed, args, func(stretch pgx.NamedArgs) error {
		var n int64
		err := s.Row(ctx, sql, stretch, &n)
		total += n
		return err
	})
	return total, err
}

// ChangeIn repeats a statement in each stretch of a table until it changes
// nothing, and returns how many rows it has changed, also after an error. It does
// not wait for the synchronous standby where nothing has changed.
func (s DB) ChangeIn(ctx context.Context, table string, indexed bool, sql string, args pgx.NamedArgs) (total int64, err error) {
	err = s.EachStretch(ctx, table, indexed, args, func(stretch pgx.NamedArgs) error {
		for {
			var n int64
			if err := s.Row(ctx, sql, stretch, &n); err != nil || n == 0 {
				return err
			}
			total += n
		}
	})
	return total, err
}

// Write runs the statements that queue adds in one transaction. Each sees what
// those before it waited for. If a statement's callback fails, nothing commits.
func (s DB) Write(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.transact(ctx, func(tx pgx.Tx) error {
		var batch pgx.Batch
		queue(&batch)
		return tx.SendBatch(ctx, &batch).Close()
	})
}
