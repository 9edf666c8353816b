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

// A record without an identity has its tenant only in its key.
const opInboxChosenSQL = opIdentityChosenSQL + ` AND (` + operatordb.OfTenant + ` OR a.source = '' AND {schema}.tenant_of(a.key) = @tenant)
	AND (@id::text = '' OR a.message_id = @id) AND (@seq::bigint = 0 OR a.seq = @seq)
	AND (@topic::text = '' OR a.topic = @topic) AND (@key::text = '' OR a.key = @key)`

// When the row was parked or else set aside.
const opAsideSinceSQL = `coalesce(a.parked_at, a.stored_at)`

// An operator has stopped the row by its identity: either while it was aside, or
// beforehand, so that the consumer parked it as it stored it.
const opInterceptedSQL = `(a.parked_at IS NOT NULL
	AND coalesce(a.intercepted, a.parked_at = a.stored_at AND starts_with(a.reason, '` + operatordb.ParkedByOperator + `')))`

// The rest of a Selector, but for its Group.
const opFailureChosenSQL = opInboxChosenSQL + ` AND (@error::text = '' OR strpos(a.reason, @error) > 0)
	AND (@since::timestamptz IS NULL OR ` + opAsideSinceSQL + ` >= @since) AND (@until::timestamptz IS NULL OR ` + opAsideSinceSQL + ` < @until)
	AND (NOT @intercepted::boolean OR ` + opInterceptedSQL + `)`

const opInBatchSQL = operatordb.InBatch + ` AND ` + opFailureChosenSQL

// The Selector asks for intercepted messages on purpose.
const opInterceptMeantSQL = `(@intercepted::boolean OR @id::text <> '' OR @biz_id::text <> '' OR @seq::bigint <> 0)`

// An inbox_intercept row has only an identity, a reason and a time.
const opInterceptChosenSQL = opIdentityChosenSQL + ` AND ` + operatordb.OfTenant + ` AND @id::text = '' AND @topic::text = '' AND @key::text = '' AND @seq::bigint = 0
	AND strpos(a.reason, @error::text) > 0
	AND (@since::timestamptz IS NULL OR a.created_at >= @since) AND (@until::timestamptz IS NULL OR a.created_at < @until)`

const opEntriesSQL = `SELECT seq, type, reason, biz_id, ` + opAsideSinceSQL + ` FROM {schema}.inbox_aside AS a
	WHERE ` + opFailureChosenSQL + ` AND ` + operatordb.InSpan

// Entries returns a span of the chosen messages that are aside.
func (o Operator) Entries(ctx context.Context, sel operatordb.Selector, span operatordb.Span) ([]operatordb.Entry, error) {
	return o.DB.Entries(ctx, opEntriesSQL, sel, span)
}

const opListSQL = `
	SELECT s.state, consumer, a.message_id, source, type, a.biz_id, occurrence, topic, key, event_time, reason, attempts, parked_at,
		CASE WHEN s.state = 'retrying' THEN retry_at END, unprovable AND NOT forced, origin,
		a.seq, payload IS NULL, coalesce(octet_length(payload), 0),
		CASE WHEN @bodies::boolean THEN headers END, CASE WHEN @bodies::boolean THEN payload END,
		` + opInterceptedSQL + `, coalesce(first.message_id, ''), coalesce(first.biz_id, ''), coalesce(first.seq, 0)
	FROM {schema}.inbox_aside AS a CROSS JOIN LATERAL (SELECT ` + opInboxStateSQL + ` AS state OFFSET 0) AS s
	LEFT JOIN LATERAL (
		SELECT f.message_id, f.biz_id, f.seq FROM {schema}.inbox_aside AS f
		WHERE s.state = 'held' AND (f.consumer, f.topic, f.key) = (a.consumer, a.topic, a.key) AND f.seq < a.seq ORDER BY f.seq LIMIT 1
	) AS first ON true
	WHERE ` + opInBatchSQL + ` ORDER BY a.seq`

// List returns a batch of messages.
func (o Operator) List(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, bodies bool) ([]operatordb.Message, error) {
	return o.DB.AlongIndexes().Messages(ctx, opListSQL, b.Args(sel, pgx.NamedArgs{"bodies": bodies}))
}

const opInterceptionsSQL = `
	SELECT source, type, biz_id, occurrence, reason FROM {schema}.inbox_intercept AS a WHERE ` + opInterceptChosenSQL + `
	ORDER BY biz_id, source, type, occurrence OFFSET @skip::bigint LIMIT @limit::int`

// Interceptions returns the chosen messages that will be parked when they arrive.
func (o Operator) Interceptions(ctx context.Context, sel operatordb.Selector, skip int64, limit int) ([]operatordb.Message, error) {
	return operatordb.Collect(ctx, o.DB, opInterceptionsSQL, sel.Args(pgx.NamedArgs{"skip": skip, "limit": limit}), func(m *operatordb.Message) []any {
		m.State, m.Consumer, m.Intercepted = "intercepted", sel.Consumer, true
		return []any{&m.Source, &m.Type, &m.BizID, &m.Occurrence, &m.Reason}
	})
}

const opWithdrawSQL = `
	WITH withdrawn AS (
		DELETE FROM {schema}.inbox_intercept AS a WHERE ` + opInterceptMeantSQL + ` AND ` + opInterceptChosenSQL + ` RETURNING 1
	) SELECT count(*) FROM withdrawn`

// Withdraw ends the chosen interceptions, if sel asks for them on purpose.
func (o Operator) Withdraw(ctx context.Context, sel operatordb.Selector) (int64, error) {
	return o.DB.Change(ctx, opWithdrawSQL, sel.Args(nil))
}

const opRetrySQL = `
	WITH changed AS (
		UPDATE {schema}.inbox_aside AS a SET parked_at = NULL, attempts = 0, tries = 0, forced = forced OR @force::boolean,
			retry_at = CASE WHEN lease IS NULL THEN now() ELSE retry_at END, -- a call may still be running
			intercepted = NULL, restarted_at = CASE WHEN parked_at IS NULL THEN restarted_at ELSE now() END
		WHERE ` + opInBatchSQL + ` AND (NOT unprovable OR forced OR @force::boolean) AND ` + opInboxStateSQL + ` <> 'held'
			AND (` + opInterceptMeantSQL + ` OR NOT ` + opInterceptedSQL + `) AND NOT ` + opUnstartedSQL + `
		RETURNING 1
	) SELECT count(*) FROM changed`

// Retry makes a batch of messages due. Without force it leaves out those that may
// have been applied before, and intercepted ones unless sel asks for them on purpose.
func (o Operator) Retry(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by string, force bool) (int64, error) {
	return o.DB.AskedBy(by).AlongIndexes().Change(ctx, opRetrySQL, b.Args(sel, pgx.NamedArgs{"force": force}))
}

// Only the claim keeps a redelivery out, so one that was deleted is made anew.
// For a mismatch it gets that payload's hash: the first payload, should it come
// again, is then reported as a mismatch and not dropped as a duplicate.
//
// Giving up a reprocess's copy does not change what became of the event the first
// time. A row in inbox_discarded would say that it was never applied, so only the history is told.
const opDiscardSQL = `
	WITH deleted AS (
		DELETE FROM {schema}.inbox_aside AS a WHERE ` + opInBatchSQL + ` AND (@erasing::boolean OR NOT ` + opUnstartedSQL + `)
		RETURNING seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, reason, event_time, unprovable,
			clock_timestamp() AS discarded_at, origin = ` + opCopyOriginSQL + ` AS is_copy
	), noted AS (
		INSERT INTO {schema}.message_history (what, consumer, biz_id, source, type, occurrence, message_id, topic, key, asked_by, detail)
		SELECT 'reprocess discarded', consumer, biz_id, source, type, occurrence, message_id, topic, key, @by::text, @reason::text FROM deleted WHERE is_copy
	), gone AS (
		SELECT * FROM deleted WHERE NOT is_copy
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
	) SELECT count(*) FROM deleted`

// Discard gives up a batch of messages, apart from those of an unfinished reprocess.
func (o Operator) Discard(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, by, reason string) (int64, error) {
	return o.DB.AlongIndexes().Change(ctx, opDiscardSQL, b.Args(sel, pgx.NamedArgs{"by": by, "reason": reason, "erasing": false}))
}

// DiscardErased is Discard for an erasure, which spares nothing.
func (o Operator) DiscardErased(ctx context.Context, sel operatordb.Selector, b operatordb.Batch, e operatordb.Erasure) (int64, error) {
	return o.DB.AlongIndexes().Change(ctx, opDiscardSQL, b.Args(sel, pgx.NamedArgs{"by": e.By, "reason": e.Reason, "erasing": true}))
}

// A held message is parked only by name: it is stopped already.
const opParkSQL = `
	WITH changed AS (
		UPDATE {schema}.inbox_aside AS a SET parked_at = now(), reason = @reason,
			intercepted = @source::text <> '' AND @type::text <> '' AND @biz_id::text <> ''
		WHERE ` + opInboxChosenSQL + ` AND parked_at IS NULL AND (@id <> '' OR @biz_id <> '' OR @seq <> 0 OR ` + opInboxStateSQL + ` = 'retrying')
			AND NOT ` + opUnstartedSQL + `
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
