package inboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// A Selector as a condition on the row a: first the part that is an identity, then all of it.
const opIdentityChosenSQL = `a.consumer = @consumer AND (@biz_id::text = '' OR a.biz_id = @biz_id)
	AND (@source::text = '' OR a.source = @source) AND (@type::text = '' OR a.type = @type)
	AND (@occurrence::text = '' OR a.occurrence = @occurrence)`

const opInboxChosenSQL = opIdentityChosenSQL + ` AND (@id::text = '' OR a.message_id = @id) AND (@seq::bigint = 0 OR a.seq = @seq)
	AND (@topic::text = '' OR a.topic = @topic) AND (@key::text = '' OR a.key = @key)`

// An inbox_intercept row has only an identity.
const opInterceptChosenSQL = opIdentityChosenSQL + ` AND @id::text = '' AND @topic::text = '' AND @key::text = '' AND @seq::bigint = 0`

const opListSQL = `
	SELECT state, consumer, message_id, source, type, biz_id, occurrence, topic, key, event_time, reason, attempts, parked_at,
		CASE WHEN state = 'retrying' THEN retry_at END, unprovable, origin,
		coalesce(seq, 0), seq IS NOT NULL AND payload IS NULL, coalesce(octet_length(payload), 0),
		CASE WHEN @bodies::boolean THEN headers END, CASE WHEN @bodies::boolean THEN payload END
	FROM (
		(SELECT ` + opInboxStateSQL + ` AS state, consumer, message_id, source, type, biz_id, occurrence, topic, key, event_time,
			reason, attempts, parked_at, retry_at, unprovable AND NOT forced AS unprovable, origin, headers, payload, seq
		FROM {schema}.inbox_aside AS a WHERE ` + opInboxChosenSQL + ` ORDER BY parked_at IS NULL, seq LIMIT @limit::int)
		UNION ALL
		SELECT 'intercepted', consumer, '', source, type, biz_id, occurrence, '', '', NULL, reason, 0, NULL, NULL, false, '', NULL, NULL, NULL
		FROM {schema}.inbox_intercept AS a WHERE ` + opInterceptChosenSQL + `
	) AS chosen ORDER BY parked_at IS NULL, seq LIMIT @limit::int`

// List returns the chosen messages that are aside or intercepted, the parked ones first.
func (o Operator) List(ctx context.Context, sel operatordb.Selector, limit int, bodies bool) ([]operatordb.Message, error) {
	return o.DB.Messages(ctx, opListSQL, sel.Args(pgx.NamedArgs{"limit": limit, "bodies": bodies}))
}

const opRetrySQL = `
	WITH changed AS (
		UPDATE {schema}.inbox_aside AS a SET parked_at = NULL, attempts = 0, retry_at = now(), forced = forced OR @force::boolean
		WHERE ` + opInboxChosenSQL + ` AND (NOT unprovable OR forced OR @force::boolean) AND ` + opInboxStateSQL + ` <> 'held'
		RETURNING 1
	), withdrawn AS (
		DELETE FROM {schema}.inbox_intercept AS a WHERE ` + opInterceptChosenSQL + ` RETURNING 1
	) SELECT (SELECT count(*) FROM changed) + (SELECT count(*) FROM withdrawn)`

// Retry makes the chosen messages due, and withdraws their interceptions. Without
// force it leaves out those that may have been applied before.
func (o Operator) Retry(ctx context.Context, sel operatordb.Selector, force bool) (int64, error) {
	return o.DB.Change(ctx, opRetrySQL, sel.Args(pgx.NamedArgs{"force": force}))
}

// Only the claim keeps a redelivery out, so one that was deleted is made anew.
// For a mismatch it gets that payload's hash: the first payload, should it come
// again, is then reported as a mismatch and not dropped as a duplicate.
const opDiscardSQL = `
	WITH gone AS (
		DELETE FROM {schema}.inbox_aside AS a WHERE (parked_at IS NOT NULL OR @waiting::boolean) AND ` + opInboxChosenSQL + `
		RETURNING seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, event_time, unprovable,
			clock_timestamp() AS discarded_at
	), recorded AS (
		INSERT INTO {schema}.inbox_discarded
			(seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, failure, discarded_by, reason, discarded_at)
		SELECT seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, @by::text, @reason::text, discarded_at FROM gone
	), claimed AS (
		INSERT INTO {schema}.inbox (biz_id, consumer, source, type, occurrence, message_id, event_time, applied_at, payload_hash)
		SELECT biz_id, consumer, source, type, occurrence, message_id, coalesce(event_time, discarded_at), discarded_at,
			(SELECT m.payload_hash FROM {schema}.inbox_mismatch AS m WHERE g.unprovable AND m.parked
				AND (m.biz_id, m.consumer, m.source, m.type, m.occurrence, m.message_id)
					= (g.biz_id, g.consumer, g.source, g.type, g.occurrence, g.message_id) LIMIT 1)
		FROM (SELECT DISTINCT ON (biz_id, source, type, occurrence) * FROM gone ORDER BY biz_id, source, type, occurrence, seq) AS g
		ON CONFLICT DO NOTHING
	) SELECT count(*) FROM gone`

// Discard gives up the chosen messages that are parked, or with waiting all that are aside.
func (o Operator) Discard(ctx context.Context, sel operatordb.Selector, by, reason string, waiting bool) (int64, error) {
	return o.DB.Change(ctx, opDiscardSQL, sel.Args(pgx.NamedArgs{"by": by, "reason": reason, "waiting": waiting}))
}

// A held message is parked only by name: it is stopped already.
const opParkSQL = `
	WITH changed AS (
		UPDATE {schema}.inbox_aside AS a SET parked_at = now(), reason = @reason
		WHERE ` + opInboxChosenSQL + ` AND parked_at IS NULL AND (@id <> '' OR @biz_id <> '' OR @seq <> 0 OR ` + opInboxStateSQL + ` = 'retrying')
		RETURNING 1
	) SELECT count(*) FROM changed`

const opInterceptSQL = `
	WITH added AS (
		INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id, occurrence, reason)
		SELECT @consumer::text, @source::text, @type::text, @biz_id::text, @occurrence::text, @reason::text
		WHERE NOT EXISTS (SELECT FROM {schema}.inbox
			WHERE (biz_id, consumer, source, type, occurrence) = (@biz_id, @consumer, @source, @type, @occurrence))
			AND NOT EXISTS (SELECT FROM {schema}.inbox_aside
				WHERE (biz_id, consumer, source, type, occurrence) = (@biz_id, @consumer, @source, @type, @occurrence))
		ON CONFLICT ON CONSTRAINT inbox_intercept_pkey DO UPDATE SET reason = excluded.reason
		RETURNING 1
	) SELECT count(*) FROM added`

// Park parks the chosen messages that are aside. If there are none and sel is a
// whole identity that is not yet claimed, it has that parked on arrival.
func (o Operator) Park(ctx context.Context, sel operatordb.Selector, reason string) (int64, error) {
	args := sel.Args(pgx.NamedArgs{"reason": reason})
	n, err := o.DB.Change(ctx, opParkSQL, args)
	if err != nil || n > 0 || sel.Seq != 0 || sel.Source == "" || sel.Type == "" || sel.BizID == "" {
		return n, err
	}
	return o.DB.Change(ctx, opInterceptSQL, args)
}
