package place

// In these, $1 is the consumer, $2 the cluster and $3 the group.
const (
	readPlaces = `
		SELECT topic, partition, next_offset, leader_epoch, topic_id, first_offset, start_at FROM {schema}.inbox_place
		WHERE consumer = $1 AND cluster_id = $2 AND consumer_group = $3 AND topic = ANY ($4::text[])`

	takePlaces = `
		INSERT INTO {schema}.inbox_place AS p
			(consumer, cluster_id, consumer_group, holder, topic, partition, next_offset, leader_epoch, topic_id, first_offset, start_at)
		SELECT $1::text, $2::text, $3::text, $4::bigint, taken.*
		FROM unnest($5::text[], $6::int[], $7::bigint[], $8::int[], $9::text[], $10::bigint[], $11::timestamptz[]) AS taken (topic, partition)
		ORDER BY topic, partition
		ON CONFLICT ON CONSTRAINT inbox_place_pkey DO UPDATE
		SET holder = excluded.holder, next_offset = excluded.next_offset, leader_epoch = excluded.leader_epoch,
			topic_id = excluded.topic_id, first_offset = excluded.first_offset, start_at = least(p.start_at, excluded.start_at)`

	movePlaces = `
		UPDATE {schema}.inbox_place AS p SET next_offset = m.next_offset, leader_epoch = m.leader_epoch
		FROM unnest($4::text[], $5::int[], $6::bigint[], $7::int[], $8::bigint[], $9::bigint[])
			AS m (topic, partition, next_offset, leader_epoch, holder, epoch)
		WHERE p.consumer = $1 AND p.cluster_id = $2 AND p.consumer_group = $3 AND p.topic = m.topic AND p.partition = m.partition
			AND p.holder = m.holder AND m.epoch = (SELECT {schema}.inbox_epoch())
		RETURNING p.topic, p.partition`
)

const (
	readEpoch = `SELECT {schema}.inbox_epoch()`

	noteLoss = `
		INSERT INTO {schema}.inbox_skipped AS s (consumer, topic, partition, topic_id, first_offset, cause, records)
		VALUES ($1, $2, $3, $4, $5, $6, nullif($7::bigint, 0))
		ON CONFLICT ON CONSTRAINT inbox_skipped_pkey DO UPDATE SET records = greatest(s.records, excluded.records)`

	// grants is only ever shown, to whoever runs a consumer without them.
	grants = `GRANT SELECT, INSERT, UPDATE ON {schema}.inbox_place, {schema}.inbox_skipped TO this role; and with DELETE too, ON {schema}.inbox_cursor, {schema}.inbox_gap`
)

const readDatabase = `SELECT current_database() || '@' || system_identifier FROM pg_control_system()`

// In these, $1 is the consumer and $2 the outbox.
const (
	readCursors = `
		SELECT outbox, inbox, mark, mark_id, first_position, newest, server, topics, finished::text FROM {schema}.inbox_cursor WHERE consumer = $1`

	addCursor = `INSERT INTO {schema}.inbox_cursor (consumer, outbox, inbox) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`

	copyCursor = `
		WITH copied AS (
			INSERT INTO {schema}.inbox_cursor (consumer, outbox, inbox, mark, mark_id, first_position, newest, server, topics, finished)
			SELECT consumer, $2::text, inbox, mark, mark_id, first_position, newest, server, topics, finished
			FROM {schema}.inbox_cursor WHERE consumer = $1 AND outbox = $3 ON CONFLICT DO NOTHING RETURNING 1
		)
		INSERT INTO {schema}.inbox_gap (consumer, outbox, first, last)
		SELECT consumer, $2::text, first, last FROM {schema}.inbox_gap WHERE consumer = $1 AND outbox = $3 AND EXISTS (SELECT FROM copied)`

	// A lease that seems to last over ten minutes was written by a server whose clock was ahead.
	takeCursor = `
		UPDATE {schema}.inbox_cursor SET holder = $3, term = term + 1, lease_until = clock_timestamp() + make_interval(secs => $4)
		WHERE consumer = $1 AND outbox = $2
			AND (holder = $3 OR lease_until NOT BETWEEN clock_timestamp() AND clock_timestamp() + interval '10 minutes')
		RETURNING term`

	readGaps = `
		SELECT first, last FROM {schema}.inbox_gap WHERE consumer = $1 AND outbox = $2
			AND EXISTS (SELECT FROM {schema}.inbox_cursor WHERE consumer = $1 AND outbox = $2 AND holder = $3) ORDER BY first`

	moveCursor = `
		UPDATE {schema}.inbox_cursor
		SET lease_until = clock_timestamp() + make_interval(secs => $6), mark = $7, mark_id = $8, first_position = $9
		WHERE consumer = $1 AND outbox = $2 AND holder = $3 AND term = $4 AND $5::bigint = (SELECT {schema}.inbox_epoch())
		RETURNING true`

	startCursor = `
		WITH forgotten AS (DELETE FROM {schema}.inbox_gap WHERE consumer = $1 AND outbox = $2 AND $7::boolean)
		UPDATE {schema}.inbox_cursor SET newest = $3, server = $4, topics = $5::text[], finished = $6::text::jsonb WHERE consumer = $1 AND outbox = $2`

	changeGaps = `
		WITH closed AS (
			DELETE FROM {schema}.inbox_gap WHERE consumer = $1 AND outbox = $2 AND first = ANY ($3::bigint[])
		), opened AS (
			INSERT INTO {schema}.inbox_gap (consumer, outbox, first, last) SELECT $1::text, $2::text, * FROM unnest($4::bigint[], $5::bigint[])
			ON CONFLICT ON CONSTRAINT inbox_gap_pkey DO UPDATE SET last = excluded.last
		)
		UPDATE {schema}.inbox_cursor SET newest = $6 WHERE consumer = $1 AND outbox = $2 AND newest < $6`

	readPosition = `SELECT coalesce((SELECT first - 1 FROM {schema}.inbox_gap WHERE consumer = $1 AND outbox = $2 ORDER BY first LIMIT 1), $3::bigint)`

	releaseCursor = `UPDATE {schema}.inbox_cursor SET holder = '', lease_until = 'epoch' WHERE consumer = $1 AND outbox = $2 AND holder = $3`
)
