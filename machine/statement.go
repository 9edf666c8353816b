package machine

import (
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/schema"
)

// Say two transactions move one row from "pending". The second waits for the
// first one's lock, and then its snapshot still shows "pending": only the row that
// FOR NO KEY UPDATE returns has the new status. So the update's condition reads
// that, and not the table. As a scalar subquery, it also fails if the ID matches
// several rows. $2 has no cast, so that it takes the column's type.
const moveSQL = `
	WITH pgonce_locked AS MATERIALIZED (
		SELECT t.%[3]s::text AS status FROM %[1]s AS t WHERE t.%[2]s = $1 FOR NO KEY UPDATE
	), pgonce_moved AS (
		UPDATE %[1]s AS t SET %[3]s = $2
		WHERE t.%[2]s = $1 AND (SELECT status FROM pgonce_locked) IN (%[4]s)
		RETURNING t.%[2]s AS id, t.%[3]s::text AS status
	)%[5]s
	SELECT coalesce((SELECT status FROM pgonce_locked), ''), EXISTS (SELECT FROM pgonce_locked), EXISTS (SELECT FROM pgonce_moved)`

const recordSQL = `, pgonce_recorded AS (
		INSERT INTO {schema}.machine_history (table_name, column_name, row_id, from_status, to_status)
		SELECT %s, %s, {schema}.machine_row_id(m.id), l.status, m.status FROM pgonce_moved AS m, pgonce_locked AS l
	)`

// statement is the move to one target.
type statement struct {
	from []string
	sql  string
	args []any // those after the ID: strings, which every driver can send
}

func newStatement(cfg *Config, own schema.Name, from []string, to string) statement {
	s := statement{from: from, args: []any{to}}
	text := func(value string) string {
		s.args = append(s.args, value)
		return fmt.Sprintf("$%d::text", len(s.args)+1)
	}
	allowed := make([]string, len(from))
	for i, status := range from {
		allowed[i] = text(status)
	}
	var record string
	if cfg.History {
		record = fmt.Sprintf(own.SQL(recordSQL), text(strings.Join(cfg.table(), ".")), text(cfg.StatusColumn))
	}
	s.sql = fmt.Sprintf(moveSQL, cfg.table().Sanitize(), pgx.Identifier{cfg.IDColumn}.Sanitize(),
		pgx.Identifier{cfg.StatusColumn}.Sanitize(), strings.Join(allowed, ", "), record)
	return s
}

func (cfg *Config) table() pgx.Identifier {
	if cfg.TableSchema == "" {
		return pgx.Identifier{cfg.Table}
	}
	return pgx.Identifier{cfg.TableSchema, cfg.Table}
}
