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
	grants = `GRANT SELECT, INSERT, UPDATE ON {schema}.inbox_place, {schema}.inbox_skipped TO this role`
)
