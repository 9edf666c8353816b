package outboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
	"github.com/pgonce/pgonce/internal/wire"
)

// Retention says which events go, and how.
type Retention struct {
	// Keep is how long an event stays after it was published.
	Keep time.Duration
	// Archive moves the events to outbox_archive instead of deleting them.
	Archive bool
	// Discards, if positive, is how long the record of a discard stays.
	Discards time.Duration
	// WithoutRelay says that only readers follow the outbox. Keep then counts from enqueuing.
	WithoutRelay bool
	// Batch bounds one transaction.
	Batch Limit
}

// readByAll is the position up to which every reader has finished, and NULL if there is none.
const readByAll = `(SELECT min(position) FROM {schema}.outbox_reader)`

// atAMark is true where the relay or a reader goes on from the position. A dropped relay's
// mark does not count: its row would stay for good, and hide from readers that they were overtaken.
const atAMark = `position = ANY (ARRAY(
	SELECT mark FROM {schema}.outbox_cursor WHERE NOT ` + opWithoutRelaySQL + `
	UNION ALL SELECT unnest(ARRAY[r.position, r.mark]) FROM {schema}.outbox_reader AS r))`

// The result stays below the lowest gap, where an event may yet commit.
const expiredUpToSQL = `
	SELECT least(coalesce(max(position), 0), ` + readByAll + `,
		(SELECT mark FROM {schema}.outbox_cursor), (SELECT min(first) - 1 FROM {schema}.outbox_gap))
	FROM (SELECT * FROM {schema}.outbox_published WHERE NOT late ORDER BY late, position LIMIT $2::bigint) AS oldest
	WHERE published_at < now() - make_interval(secs => $1)`

// ExpiredUpTo looks at a batch of the oldest checkpoints, and returns the highest
// position that they show to have expired.
func (s *Store) ExpiredUpTo(ctx context.Context, r Retention) (position int64, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(s.schema.SQL(expiredUpToSQL), r.Keep.Seconds(), r.Batch.Events), &position)
	})
	return position, err
}

// Without a relay there are no checkpoints, and an event's age counts from its enqueuing.
const agedUpToSQL = `
	WITH page AS MATERIALIZED (
		SELECT position, created_at FROM {schema}.outbox WHERE position > $3::bigint AND position <= ` + readByAll + ` ORDER BY position LIMIT $2::bigint
	)
	SELECT coalesce(max(position), 0) FROM page
	WHERE (position >= (SELECT min(position) FROM page WHERE created_at >= now() - make_interval(secs => $1))) IS NOT TRUE`

// AgedUpTo is ExpiredUpTo for an outbox that only readers follow. It looks at a batch
// of the events above after, and returns 0 if the first of them is to stay.
func (s *Store) AgedUpTo(ctx context.Context, r Retention, after int64) (position int64, err error) {
	err = s.read(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(s.schema.SQL(agedUpToSQL), r.Keep.Seconds(), r.Batch.Events, after), &position)
	})
	return position, err
}

// A mark's row is replaced by a blank one, which keeps only its position and ID.
// Relays of the first release stop without it, and a reader would think that
// retention had overtaken it. Deleting and inserting
// needs no privilege to update the outbox, which a relay's role lacks.
const deleteExpiredSQL = `
	WITH ` + inTerm + `, page AS MATERIALIZED (
		SELECT position, ` + eventSize + ` AS size FROM {schema}.outbox AS o
		WHERE EXISTS (SELECT FROM in_term) AND position > $3 AND position <= least($4, ` + readByAll + `)
			AND (` + wire.NotBlank + ` OR NOT ` + atAMark + `)
		ORDER BY position LIMIT $5::bigint
	), short AS MATERIALIZED (
		SELECT position FROM (SELECT position, sum(size) OVER (ORDER BY position) - size AS bytes_before FROM page) AS p
		WHERE bytes_before < $6::bigint
	), deleted AS (
		DELETE FROM {schema}.outbox WHERE position = ANY (ARRAY(
			SELECT position FROM short
			WHERE (SELECT true FROM {schema}.outbox_aside AS a WHERE a.position = short.position) IS NULL
				AND (SELECT published_at >= now() - make_interval(secs => $7) FROM {schema}.outbox_published AS p
					WHERE p.late AND p.position = short.position) IS NOT TRUE))
		RETURNING *
	), blanked AS (
		INSERT INTO {schema}.outbox (position, id, created_at, source, topic, type, key, biz_id, payload)
		SELECT position, id, 'epoch', '', '', '', '', '', '' FROM deleted WHERE ` + atAMark + `
	), history AS (
		DELETE FROM {schema}.outbox_published WHERE late AND position = ANY (ARRAY(SELECT position FROM deleted))
	), archived AS (
		INSERT INTO {schema}.outbox_archive
			(position, created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
		SELECT position, created_at, scheduled_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload
		FROM deleted AS o WHERE $8::boolean AND ` + wire.NotBlank + `
	)
	SELECT coalesce(max(position), 0) FROM short`

// DeleteExpired removes a batch of the events above after, up to and including
// upTo. It spares those that are set aside, and those that were published late and
// have not expired yet. It returns the last position that it looked at, or 0 if
// there was none or the term is over. It takes turns with [Store.RegisterReader].
func (l *Lease) DeleteExpired(ctx context.Context, r Retention, after, upTo int64) (reached int64, err error) {
	err = l.store.inTurns().write(ctx, statementTimeout, func(b *pgx.Batch) {
		session.Scan(b.Queue(l.store.schema.SQL(deleteExpiredSQL), l.holder, l.Term,
			after, upTo, r.Batch.Events, r.Batch.Bytes, r.Keep.Seconds(), r.Archive), &reached)
	})
	return reached, err
}

const forgetCheckpointsSQL = `
	WITH ` + inTerm + `
	DELETE FROM {schema}.outbox_published WHERE NOT late AND position < $3 AND EXISTS (SELECT FROM in_term)`

// ForgetCheckpoints removes the records of checkpoints below a position, and returns
// how many. The one at that position stays, to date the events that were spared.
func (l *Lease) ForgetCheckpoints(ctx context.Context, below int64) (removed int64, err error) {
	return l.store.change(ctx, forgetCheckpointsSQL, l.holder, l.Term, below)
}

const forgetHistorySQL = `
	DELETE FROM {schema}.message_history WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.message_history WHERE consumer = '' AND noted_at < now() - make_interval(secs => $1) LIMIT $2::bigint))`

// Without its record, a discarded event would pass for published, and a replay would send it.
const forgetDiscardsSQL = `
	DELETE FROM {schema}.outbox_discarded WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM {schema}.outbox_discarded AS d WHERE discarded_at < now() - make_interval(secs => $1)
			AND NOT EXISTS (SELECT FROM {schema}.outbox AS o WHERE (o.position, o.id) = (d.position, d.id) AND ` + wire.NotBlank + ` OFFSET 0)
		LIMIT $2::bigint))`

// ForgetRecords removes a batch each of the outbox's expired history and, if they
// have a retention, of the records of discards. It returns how many rows.
func (s *Store) ForgetRecords(ctx context.Context, r Retention) (removed int64, err error) {
	if r.Keep > 0 {
		if removed, err = s.change(ctx, forgetHistorySQL, r.Keep.Seconds(), r.Batch.Events); err != nil {
			return 0, err
		}
	}
	if r.Discards <= 0 {
		return removed, nil
	}
	discards, err := s.change(ctx, forgetDiscardsSQL, max(r.Discards, r.Keep).Seconds(), r.Batch.Events)
	return removed + discards, err
}
