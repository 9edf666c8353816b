package session

import "github.com/jackc/pgx/v5"

// Scan has the one row of a batch's statement read into values.
func Scan(statement *pgx.QueuedQuery, values ...any) {
	statement.QueryRow(func(row pgx.Row) error { return row.Scan(values...) })
}

// ScanEach has each row of a batch's statement read into values, and then calls each.
func ScanEach(statement *pgx.QueuedQuery, values []any, each func()) {
	statement.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, values, func() error {
			each()
			return nil
		})
		return err
	})
}
