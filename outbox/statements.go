package outbox

import (
	"fmt"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// statements run in the caller's transaction, whose settings are not ours to
// change. So text travels as bytes, which client_encoding cannot alter. Only
// insertASCII takes strings: ASCII is the same in every encoding.
type statements struct{ insertASCII, insertOne, insertMany, cancel string }

// text reads the parameter $n, which is bytes, as text.
func text(n int) string { return fmt.Sprintf(`convert_from($%d::bytea, %s)`, n, session.Encoding) }

func newStatements(name schema.Name) statements {
	const insert = `INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, content_type, headers, payload) `
	return statements{
		insertASCII: name.SQL(insert + `VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)`),

		insertOne: name.SQL(insert + fmt.Sprintf(`VALUES ($1, %s, $3, %s, %s, %s, %s, %s::jsonb, $9)`,
			text(2), text(4), text(5), text(6), text(7), text(8))),

		insertMany: name.SQL(`
			WITH event AS (
				SELECT ` + text(1) + ` AS source, * FROM ROWS FROM (json_to_recordset(` + text(2) + `::json) AS (
					id text, topic text, type text, key text, biz_id text, content_type text, headers jsonb,
					payload text, deliver_at timestamptz, delay interval, occurrence text)) WITH ORDINALITY
			), later AS (
				INSERT INTO {schema}.outbox_scheduled
					(due_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
				SELECT coalesce(deliver_at, statement_timestamp() + delay), id, source, topic, type, key, biz_id,
					coalesce(occurrence, {schema}.occurrence_of(deliver_at, delay)), content_type, headers, decode(payload, 'base64')
				FROM event WHERE deliver_at IS NOT NULL OR delay IS NOT NULL ORDER BY ordinality
			)
			` + insert + `
			SELECT id, source, topic, type, key, biz_id, content_type, headers, decode(payload, 'base64')
			FROM event WHERE deliver_at IS NULL AND delay IS NULL ORDER BY ordinality`),

		// It yields a row if it was in time.
		cancel: name.SQL(`
			SELECT 1 WHERE {schema}.cancel(` + text(1) + `, ` + text(2) + `, ` + text(3) + `,
				coalesce(nullif(` + text(4) + `, ''), {schema}.occurrence_of($5::text::timestamptz, $6::text::interval)))`),
	}
}
