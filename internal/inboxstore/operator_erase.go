package inboxstore

import (
	"context"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// AsideKey is a key of which a consumer has messages aside.
type AsideKey struct {
	Consumer, Topic, Key string
	// Messages stops at 10,000.
	Messages int64
}

// The primary key leads with the consumer and the topic, so this jumps from one
// such pair to the next, and looks for the key in each.
const opAsideOfKeySQL = `
	WITH RECURSIVE topics AS (
		(SELECT consumer, topic FROM {schema}.inbox_aside ORDER BY consumer, topic LIMIT 1)
		UNION ALL
		SELECT next.* FROM topics AS t, LATERAL (
			SELECT consumer, topic FROM {schema}.inbox_aside WHERE (consumer, topic) > (t.consumer, t.topic) ORDER BY consumer, topic LIMIT 1) AS next
	)
	SELECT consumer, topic, @key::text, count(*) FROM topics AS t, LATERAL (
		SELECT FROM {schema}.inbox_aside WHERE (consumer, topic, key) = (t.consumer, t.topic, @key::text) LIMIT 10000) AS a
	GROUP BY consumer, topic`

const opAsideOfBizIDSQL = `
	SELECT consumer, topic, key, count(*) FROM (
		SELECT * FROM {schema}.inbox_aside WHERE biz_id = @biz_id::text AND ` + operatordb.OfErasedTenant + ` LIMIT 10000) AS a
	GROUP BY consumer, topic, key`

// FindErasable returns where an erasure's messages are aside.
func (o Operator) FindErasable(ctx context.Context, e operatordb.Erasure) ([]AsideKey, error) {
	sql := opAsideOfKeySQL
	if e.BizID != "" {
		sql = opAsideOfBizIDSQL
	}
	return operatordb.Collect(ctx, o.DB.AlongIndexes(), sql, e.Args(), func(k *AsideKey) []any { return []any{&k.Consumer, &k.Topic, &k.Key, &k.Messages} })
}

// An interception has no key. A message without one is keyed by its biz ID.
const opBlankInterceptsSQL = `
	WITH blanked AS (
		UPDATE {schema}.inbox_intercept SET reason = ''
		WHERE biz_id IN (@plain_key::text, @biz_id::text) AND ` + operatordb.OfErasedTenant + ` AND reason <> '' RETURNING 1
	) SELECT count(*) FROM blanked`

// BlankTexts empties what the inboxes have noted about an erasure's messages: why
// they failed, and where the broker keeps a mismatch. It returns in how many rows.
func (o Operator) BlankTexts(ctx context.Context, e operatordb.Erasure) (total int64, err error) {
	for table, column := range map[string]string{"inbox_discarded": "failure", "inbox_mismatch": "origin"} {
		n, err := o.DB.Blank(ctx, e, table, column)
		if total += n; err != nil {
			return total, err
		}
	}
	n, err := o.DB.Change(ctx, opBlankInterceptsSQL, e.Args())
	return total + n, err
}
