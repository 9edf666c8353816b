package operatordb

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Growth describes a table's latest rows: up to MostCounted, from the last day.
type Growth struct {
	Rows int64
	// Since is how long ago the first of them was written.
	Since time.Duration
	// RowBytes is what one takes on disk on average, with its index entries.
	RowBytes float64
}

// Growth takes a query for a table's latest @most rows, with the columns written_at and bytes.
func (s DB) Growth(ctx context.Context, latest string, args pgx.NamedArgs) (g Growth, err error) {
	args["most"] = MostCounted
	err = s.BoundedRow(ctx, `
		SELECT count(*), coalesce(now() - min(written_at), '0'), coalesce(avg(bytes), 0)::float8
		FROM (`+latest+`) AS latest WHERE written_at > now() - interval '24 hours'`, args, &g.Rows, &g.Since, &g.RowBytes)
	return g, err
}
