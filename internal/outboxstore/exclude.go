package outboxstore

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/session"
)

const leftAloneTopicsSQL = `SELECT ARRAY(SELECT topic FROM {schema}.outbox_left_alone WHERE through IS NULL ORDER BY topic)`

// An event in a gap is sent or not by whichever relay finds it. So a stretch begins below
// the lowest gap and ends at the mark: nothing counts as published that may not be.
const leaveAloneSQL = `
	WITH ` + inTerm + `, ended AS (
		UPDATE {schema}.outbox_left_alone SET through = (SELECT mark FROM {schema}.outbox_cursor)
		WHERE through IS NULL AND topic <> ALL ($3::text[]) AND EXISTS (SELECT FROM in_term)
	), begun AS (
		INSERT INTO {schema}.outbox_left_alone (topic, after)
		SELECT t.topic, least((SELECT mark FROM {schema}.outbox_cursor), (SELECT min(first) - 1 FROM {schema}.outbox_gap))
		FROM unnest($3::text[]) AS t(topic), in_term
		WHERE NOT EXISTS (SELECT FROM {schema}.outbox_left_alone AS l WHERE l.topic = t.topic AND l.through IS NULL)
		ON CONFLICT ON CONSTRAINT outbox_left_alone_pkey DO UPDATE SET through = NULL
	)
	SELECT EXISTS (SELECT FROM in_term)`

// LeaveAlone records that from the stored cursor on, these sorted topics and no others
// go unpublished. Call it before the term reads. It writes only if that is a change.
func (l *Lease) LeaveAlone(ctx context.Context, topics []string) (changed bool, err error) {
	var before []string
	err = l.store.read(ctx, statementTimeout, func(b *pgx.Batch) { session.Scan(b.Queue(l.store.schema.SQL(leftAloneTopicsSQL)), &before) })
	if err != nil || slices.Equal(before, topics) {
		return false, err
	}
	return true, l.writeInTerm(ctx, leaveAloneSQL, append([]string{}, topics...))
}
