package inboxstore

import (
	"github.com/pgonce/pgonce/internal/operatordb"
)

// A Selector as a condition on each table. A skipped record has no biz ID or tenant.
const (
	opTopicChosenSQL    = `(@consumer::text = '' OR consumer = @consumer) AND (@topic::text = '' OR topic = @topic)`
	opSkippedChosenSQL  = opTopicChosenSQL + ` AND @biz_id::text = '' AND @tenant::text = ''`
	opMismatchChosenSQL = opTopicChosenSQL + ` AND (@biz_id::text = '' OR biz_id = @biz_id) AND cleared_at IS NULL AND ` + operatordb.OfTenant
)

const opGroupSkippedSQL = `
	SELECT consumer, topic, coalesce(sum(records), 0)::bigint, bool_or(records IS NULL), min(noticed_at)
	FROM {schema}.inbox_skipped GROUP BY consumer, topic ORDER BY consumer, topic`

const opListSkippedSQL = `
	SELECT noticed_at, consumer, topic,
		CASE WHEN cause = 'overtaken' THEN format('outbox %s, an unknown number unread from position %s: they were deleted', topic_id, first_offset) ELSE
		format('partition %s, %s from offset %s: %s', partition, coalesce(records || ' unread', 'an unknown number unread'), first_offset,
			CASE cause WHEN 'retention' THEN 'retention removed them' WHEN 'truncated' THEN 'the log was truncated'
				WHEN 'recreated' THEN 'the topic was deleted and made again' ELSE cause END) END,
		coalesce(records, 0), '', '', '', '', '', ''
	FROM {schema}.inbox_skipped WHERE ` + opSkippedChosenSQL + ` ORDER BY noticed_at LIMIT @limit::int`

const opClearSkippedSQL = `WITH gone AS (DELETE FROM {schema}.inbox_skipped WHERE ` + opSkippedChosenSQL + ` RETURNING 1) SELECT count(*) FROM gone`

// Skipped is the records that left the broker before a consumer had read them.
func (o Operator) Skipped() operatordb.Anomalies {
	return operatordb.Anomalies{DB: o.DB, Kind: "skipped", GroupSQL: opGroupSkippedSQL, ListSQL: opListSkippedSQL, ClearSQL: opClearSkippedSQL}
}

// The consumers that have a mismatch to clear, at one index probe each. They do
// not come from inbox_consumer, which may lack one that only calls Once.
const opMismatchedConsumersSQL = `mismatched (consumer) AS (
	(SELECT consumer FROM {schema}.inbox_mismatch WHERE cleared_at IS NULL ORDER BY consumer LIMIT 1)
	UNION ALL
	SELECT next.consumer FROM mismatched AS previous, LATERAL (
		SELECT consumer FROM {schema}.inbox_mismatch WHERE cleared_at IS NULL AND consumer > previous.consumer ORDER BY consumer LIMIT 1) AS next)`

const opMismatchDetailSQL = `'another payload under an identity that was claimed already, so it was '
	|| CASE WHEN parked THEN 'parked' ELSE 'skipped' END || coalesce(' (' || nullif(origin, '') || ')', '')`

const opGroupMismatchesSQL = `
	WITH RECURSIVE ` + opMismatchedConsumersSQL + `
	SELECT c.consumer, m.topic, count(*) FILTER (WHERE m.n <= @most::int), max(max(m.n)) OVER (PARTITION BY c.consumer) > @most::int, min(m.noticed_at)
	FROM mismatched AS c, LATERAL (
		SELECT topic, noticed_at, row_number() OVER (ORDER BY noticed_at ROWS UNBOUNDED PRECEDING) AS n FROM {schema}.inbox_mismatch
		WHERE consumer = c.consumer AND cleared_at IS NULL ORDER BY noticed_at LIMIT @most::int + 1) AS m
	GROUP BY c.consumer, m.topic ORDER BY c.consumer, m.topic`

const opListMismatchesSQL = `
	WITH RECURSIVE ` + opMismatchedConsumersSQL + `
	SELECT noticed_at, m.consumer, topic, ` + opMismatchDetailSQL + `, 0, message_id, source, type, biz_id, occurrence, key
	FROM mismatched AS c, LATERAL (
		SELECT * FROM {schema}.inbox_mismatch WHERE consumer = c.consumer AND ` + opMismatchChosenSQL + `
		ORDER BY noticed_at LIMIT @limit::int) AS m
	ORDER BY noticed_at LIMIT @limit::int`

// The row stays, so that a redelivery of the same payload is not reported again.
const opClearMismatchesSQL = `
	WITH changed AS (UPDATE {schema}.inbox_mismatch SET cleared_at = now() WHERE ` + opMismatchChosenSQL + ` RETURNING 1)
	SELECT count(*) FROM changed`

// Mismatches is the messages that had the identity of an earlier one, but another payload.
func (o Operator) Mismatches() operatordb.Anomalies {
	return operatordb.Anomalies{DB: o.DB, Kind: "mismatch", GroupSQL: opGroupMismatchesSQL, ListSQL: opListMismatchesSQL, ClearSQL: opClearMismatchesSQL}
}
