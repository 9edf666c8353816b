package inboxstore

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
)

// The transaction is the caller's, with settings that we may not change, so the text goes as bytes.
const (
	onceValues = `convert_from($1::bytea, ` + session.Encoding + `), convert_from($2::bytea, ` + session.Encoding + `),
		convert_from($3::bytea, ` + session.Encoding + `), convert_from($4::bytea, ` + session.Encoding + `), convert_from($5::bytea, ` + session.Encoding + `)`

	onceSQL        = `INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence) VALUES (` + onceValues + `) ON CONFLICT DO NOTHING`
	respellOnceSQL = `SELECT {schema}.inbox_respell(pg_client_encoding(), ` + onceValues + `)`

	awaitStandbySQL = `SELECT {schema}.await_standby()`
)

// Exec runs a statement in a caller's transaction, and returns how many rows it changed.
type Exec func(ctx context.Context, statement string, args ...any) (rows int64, err error)

// QueryText runs a statement in a caller's transaction, and returns its one value.
type QueryText func(ctx context.Context, statement string, args ...any) (string, error)

// ClaimIn claims identities in a caller's transaction, and returns the indexes
// of the new ones, in order. Of equal identities only the first can be new. If
// any is not, the caller's commit waits until its first claim is durable.
func (c *Consumer) ClaimIn(ctx context.Context, exec Exec, query QueryText, ids []identity.Parts) (fresh []int, err error) {
	if len(ids) == 1 {
		fresh, err = c.claimOneIn(ctx, exec, ids[0])
	} else {
		fresh, err = c.claimManyIn(ctx, exec, query, ids)
	}
	if err == nil && len(fresh) < len(ids) {
		_, err = exec(ctx, c.schema.SQL(awaitStandbySQL))
	}
	return fresh, c.schema.Explain(err)
}

// claimOneIn is ClaimIn for one identity, whose statement costs far less.
func (c *Consumer) claimOneIn(ctx context.Context, exec Exec, id identity.Parts) (fresh []int, err error) {
	args := []any{[]byte(c.name), []byte(id.BizID), []byte(id.Source), []byte(id.Type), []byte(id.Occurrence)}
	if !isASCII(c.name + id.BizID + id.Source + id.Type + id.Occurrence) {
		if _, err := exec(ctx, c.schema.SQL(respellOnceSQL), args...); err != nil {
			return nil, err
		}
	}
	if rows, err := exec(ctx, c.once, args...); err != nil || rows == 0 {
		return nil, err
	}
	return []int{0}, nil
}

// The identities travel as JSON, since every driver and query mode can pass bytes but not arrays.
const (
	givenSQL = `WITH given AS (
		SELECT convert_from($1::bytea, ` + session.Encoding + `) AS consumer, id ->> 0 AS biz_id, id ->> 1 AS source, id ->> 2 AS type, id ->> 3 AS occurrence, n
		FROM jsonb_array_elements(convert_from($2::bytea, ` + session.Encoding + `)::jsonb) WITH ORDINALITY AS ids(id, n)
	)`

	// A new identity stands in both lists. Grouping finds that in linear time, which a
	// join would not if PostgreSQL took the lists for short.
	onceManySQL = givenSQL + `, claimed AS (
			INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence)
			SELECT consumer, biz_id, source, type, occurrence FROM given ORDER BY n
			ON CONFLICT DO NOTHING RETURNING biz_id, source, type, occurrence
		)
		SELECT coalesce(json_agg(n - 1), '[]')::text FROM (
			SELECT max(n) AS n FROM (SELECT biz_id, source, type, occurrence, n FROM given UNION ALL SELECT *, NULL FROM claimed) AS both_lists
			GROUP BY biz_id, source, type, occurrence HAVING count(*) > 1
		) AS new`

	respellManySQL = givenSQL + `SELECT {schema}.inbox_respell(pg_client_encoding(), consumer, biz_id, source, type, occurrence) FROM given ORDER BY n`
)

func (c *Consumer) claimManyIn(ctx context.Context, exec Exec, query QueryText, ids []identity.Parts) (fresh []int, err error) {
	order := make([]int, len(ids))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return inLockOrder(ids[a], ids[b]) })
	order = slices.CompactFunc(order, func(a, b int) bool { return ids[a] == ids[b] })
	rows := make([][4]string, len(order))
	for n, i := range order {
		rows[n] = [4]string{ids[i].BizID, ids[i].Source, ids[i].Type, ids[i].Occurrence}
	}
	encoded, err := json.Marshal(rows)
	if err != nil {
		return nil, err
	}
	if !isASCII(c.name + string(encoded)) {
		if _, err := exec(ctx, c.schema.SQL(respellManySQL), []byte(c.name), encoded); err != nil {
			return nil, err
		}
	}
	places, err := query(ctx, c.schema.SQL(onceManySQL), []byte(c.name), encoded)
	if err == nil {
		err = json.Unmarshal([]byte(places), &fresh)
	}
	for n, place := range fresh {
		fresh[n] = order[place]
	}
	slices.Sort(fresh)
	return fresh, err
}

func isASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf })
}
