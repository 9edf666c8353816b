package inboxstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/pace"
)

// Fate is what a consumer has done with one event.
type Fate struct {
	// Claimant is the ID of the event that claimed its identity. It is nil if there
	// is no claim, and empty if the claim does not say.
	Claimant *string
	// WasParked says that it was parked as a mismatch, whatever came of that.
	Aside, Discarded, WasParked bool
	// Horizon is the time before which cleanup may have deleted the claims.
	Horizon time.Time
}

// A discard that is older than the event's own claim has been overruled since.
const opFatesSQL = `
	WITH discards AS MATERIALIZED (
		SELECT biz_id, message_id, max(discarded_at) AS discarded_at FROM {schema}.inbox_discarded
		WHERE biz_id = ANY (@biz_ids::text[]) AND consumer || '' = @consumer GROUP BY biz_id, message_id
	)
	SELECT claim.message_id,
		(biz_id, id) IN (SELECT biz_id, message_id FROM {schema}.inbox_aside WHERE biz_id = ANY (@biz_ids::text[]) AND consumer || '' = @consumer),
		CASE WHEN (biz_id, id) IN (SELECT biz_id, message_id FROM discards) THEN NOT coalesce(claim.message_id IN (id, '')
			AND claim.applied_at > (SELECT d.discarded_at FROM discards AS d WHERE (d.biz_id, d.message_id) = (e.biz_id, e.id)), false) ELSE false END,
		(biz_id, id) IN (SELECT biz_id, message_id FROM {schema}.inbox_mismatch WHERE biz_id = ANY (@biz_ids::text[]) AND consumer || '' = @consumer AND parked),
		(SELECT horizon FROM {schema}.inbox_consumer WHERE consumer = @consumer)
	FROM unnest(@biz_ids::text[], @sources::text[], @types::text[], @occurrences::text[], @ids::text[])
		WITH ORDINALITY AS e(biz_id, source, type, occurrence, id, n)
	LEFT JOIN LATERAL (SELECT i.message_id, i.applied_at FROM {schema}.inbox AS i
		WHERE (i.biz_id, i.consumer, i.source, i.type, i.occurrence) = (e.biz_id, @consumer, e.source, e.type, e.occurrence) OFFSET 0
	) AS claim ON true ORDER BY n`

// Fates returns a Fate for each event, which are given as the outbox has them.
func (o Operator) Fates(ctx context.Context, consumer string, events []operatordb.Message) ([]Fate, error) {
	return operatordb.Collect(ctx, o.DB.AlongIndexes(), opFatesSQL, eventArgs(consumer, events), func(f *Fate) []any {
		return []any{&f.Claimant, &f.Aside, &f.Discarded, &f.WasParked, operatordb.Time(&f.Horizon)}
	})
}

const opKeysAsideSQL = `
	SELECT key FROM unnest(@topics::text[], @keys::text[]) AS k(topic, key)
	WHERE EXISTS (SELECT FROM {schema}.inbox_aside AS a WHERE (a.consumer, a.topic, a.key) = (@consumer, k.topic, k.key) OFFSET 0)`

func keyArgs(consumer string, keys []Key) pgx.NamedArgs {
	topics, names := make([]string, len(keys)), make([]string, len(keys))
	for i, k := range keys {
		topics[i], names[i] = identity.Stored(k.Topic), identity.Stored(k.Key)
	}
	return pgx.NamedArgs{"consumer": consumer, "topics": topics, "keys": names}
}

// KeysAside returns those of some keys that have messages aside.
func (o Operator) KeysAside(ctx context.Context, consumer string, keys []Key) ([]string, error) {
	return o.DB.AlongIndexes().Texts(ctx, opKeysAsideSQL, keyArgs(consumer, keys))
}

// Every role may see locks. A transaction that has claimed holds this one until it ends.
const opClaimersSQL = `
	SELECT virtualtransaction FROM pg_locks
	WHERE mode = 'RowExclusiveLock' AND relation = '{schema}.inbox'::regclass
		AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
		AND (@among::text[] IS NULL OR virtualtransaction = ANY (@among))`

const opClaimersTimeout = 2 * time.Minute

// AwaitClaimers returns once every transaction that now holds a claim has ended.
func (o Operator) AwaitClaimers(ctx context.Context) (err error) {
	var running []string
	for deadline := time.Now().Add(opClaimersTimeout); time.Now().Before(deadline); pace.Sleep(ctx, 50*time.Millisecond) {
		if running, err = o.DB.Texts(ctx, opClaimersSQL, pgx.NamedArgs{"among": running}); err != nil || len(running) == 0 {
			return err
		}
	}
	return fmt.Errorf("a transaction has held a claim in %s for over %s: end it, or try again later", o.DB, opClaimersTimeout)
}

// Reprocess is the row of inbox_reprocess for one run. Package admin explains its steps.
type Reprocess struct {
	// Complete says that all its rows are stored, so that they may be started.
	Complete bool

	db                    operatordb.DB
	consumer              string
	first, last, nextFree int64
}

func (r *Reprocess) args() pgx.NamedArgs {
	return pgx.NamedArgs{"consumer": r.consumer, "first": r.first, "last": r.last}
}

const opFindReprocessSQL = `SELECT first_seq, last_seq, complete FROM {schema}.inbox_reprocess WHERE consumer = @consumer`

// UnfinishedReprocess returns the consumer's run that was interrupted or is still under way, or nil.
func (o Operator) UnfinishedReprocess(ctx context.Context, consumer string) (*Reprocess, error) {
	r := &Reprocess{db: o.DB, consumer: consumer}
	if err := o.DB.Row(ctx, opFindReprocessSQL, r.args(), &r.first, &r.last, &r.Complete); err != nil || r.first == 0 {
		return nil, err
	}
	return r, nil
}

const opBeginReprocessSQL = `
	INSERT INTO {schema}.inbox_reprocess (consumer, asked_by, first_seq, last_seq)
	SELECT @consumer::text, coalesce(nullif(@by::text, ''), session_user), first, first + @rows::int - 1 FROM {schema}.inbox_reserve(@rows::int) AS first
	ON CONFLICT DO NOTHING RETURNING first_seq, last_seq`

var errOtherReprocess = errors.New("another reprocess of this consumer has begun meanwhile: let it finish")

// BeginReprocess reserves the numbers for up to so many rows.
func (o Operator) BeginReprocess(ctx context.Context, consumer, by string, rows int64) (*Reprocess, error) {
	r := &Reprocess{db: o.DB, consumer: consumer}
	if err := o.DB.Row(ctx, opBeginReprocessSQL, pgx.NamedArgs{"consumer": consumer, "by": by, "rows": rows}, &r.first, &r.last); err != nil {
		return nil, err
	}
	if r.nextFree = r.first; r.first == 0 {
		return nil, errOtherReprocess
	}
	return r, nil
}

// ErrKeyAside says that a key has set a message aside since it was checked.
var ErrKeyAside = errors.New("a key has got a message aside meanwhile")

const (
	opThisRunSQL = `consumer = @consumer AND first_seq = @first::bigint`
	// The run may still store rows. Undo takes that away, by setting started_at to infinity.
	opStoringSQL = opThisRunSQL + ` AND NOT complete AND started_at < 'infinity'`

	opCheckRunSQL = `
		SELECT EXISTS (SELECT FROM {schema}.erasure WHERE coalesce(key, biz_id) = ANY (@keys::text[] || @biz_ids::text[]) AND erased_at >= started_at),
			@heads::boolean AND EXISTS (` + opKeysAsideSQL + `)
		FROM {schema}.inbox_reprocess WHERE ` + opStoringSQL + ` FOR SHARE`

	opStoreAgainSQL = `
		INSERT INTO {schema}.inbox_aside (seq, consumer, topic, key, source, type, biz_id, occurrence, message_id,
			exact, headers, payload, event_time, origin, reason, retry_at, waits_for, deferred)
		OVERRIDING SYSTEM VALUE
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, ` + opCopyOriginSQL + `,
			CASE WHEN $14::boolean THEN 'waits until relay reprocess has queued everything: if that was interrupted, run it again' ELSE '' END,
			now() + CASE WHEN $14::boolean THEN interval '10 years' ELSE interval '0' END, CASE WHEN NOT $14::boolean THEN 'key' END, true)`

	// The origin that marks a reprocess's rows. inbox_take_rows and its index know it too.
	opCopyOriginSQL = `'reprocessed from the outbox'`

	// The row is a head that has not been started.
	opWaitingHeadSQL = `(origin = ` + opCopyOriginSQL + ` AND retry_at > now() + interval '5 years')`

	// The row a is such a head, or a copy behind one. Were an operator to retry the head,
	// or discard the others, an old event would be applied without its later ones.
	opUnstartedSQL = `(a.origin = ` + opCopyOriginSQL + ` AND (SELECT ` + opWaitingHeadSQL + ` FROM {schema}.inbox_aside AS h
		WHERE (h.consumer, h.topic, h.key) = (a.consumer, a.topic, a.key) ORDER BY h.seq LIMIT 1))`
)

// Store adds messages to inbox_aside, ahead of all that the consumer has set aside
// since the run began. With heads, each is the first of its key, and waits for Start.
func (r *Reprocess) Store(ctx context.Context, messages []Message, heads bool) error {
	if r.nextFree+int64(len(messages))-1 > r.last {
		return errors.New("too many events have been applied since they were counted: pause the consumer, and try again")
	}
	keys, bizIDs := make([]Key, len(messages)), make([]string, len(messages))
	for i, m := range messages {
		keys[i], bizIDs[i] = Key{m.Topic, m.Key}, identity.Stored(m.Identity.BizID)
	}
	args := keyArgs(r.consumer, keys)
	args["first"], args["biz_ids"], args["heads"] = r.first, bizIDs, heads
	insert := r.db.Schema.SQL(opStoreAgainSQL)
	err := r.db.AlongIndexes().Write(ctx, func(b *pgx.Batch) {
		b.Queue(r.db.Schema.SQL(operatordb.LockForCopying))
		b.Queue(r.db.Schema.SQL(opCheckRunSQL), args).QueryRow(checkRun)
		for i, m := range messages {
			var exact, headers [][]byte
			for _, part := range m.exactParts() {
				exact = append(exact, []byte(*part))
			}
			for name, value := range m.Headers {
				headers = append(headers, []byte(name), []byte(value))
			}
			id := m.Identity.Stored()
			b.Queue(insert, r.nextFree+int64(i), r.consumer, identity.Stored(m.Topic), identity.Stored(m.Key),
				id.Source, id.Type, id.BizID, id.Occurrence, identity.Stored(m.ID), exact, headers, m.Payload, m.Time, heads)
		}
	})
	r.nextFree += int64(len(messages))
	return err
}

func checkRun(row pgx.Row) error {
	var erased, aside bool
	switch err := row.Scan(&erased, &aside); {
	case errors.Is(err, pgx.ErrNoRows):
		return errOtherReprocess
	case err != nil:
		return err
	case erased:
		return errors.New("one of the keys is being erased: try again")
	case aside:
		return ErrKeyAside
	}
	return nil
}

// A page of the run's rows. The pages go backwards, so the heads are the last to be touched.
const opRunPageSQL = `
	WITH page AS MATERIALIZED (
		SELECT seq, biz_id, source, type, occurrence, message_id, topic, key, ` + opWaitingHeadSQL + ` AS waiting,
			coalesce(octet_length(payload), 0) AS bytes
		FROM {schema}.inbox_aside
		WHERE consumer = @consumer AND seq > 0 AND seq >= @first::bigint AND seq < @below::bigint AND (parked_at IS NOT NULL) = @parked::boolean
		ORDER BY seq DESC LIMIT 1000
	), own AS MATERIALIZED (
		SELECT * FROM (SELECT *, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) - bytes AS bytes_before FROM page) AS p WHERE bytes_before < 16000000
	)%s
	SELECT coalesce(min(seq), 0), count(*) FILTER (WHERE waiting) FROM own`

// The row a is on the page.
const opOnPageSQL = `a.consumer = @consumer AND (a.topic, a.key, a.seq) = (own.topic, own.key, own.seq)`

// eachPage runs more CTEs on each page of the run's rows, and counts the heads that were waiting.
func (r *Reprocess) eachPage(ctx context.Context, ctes string) (heads int64, err error) {
	args := r.args()
	for _, parked := range []bool{true, false} { // An operator may have parked some.
		for below := r.last + 1; below > 0; {
			args["parked"], args["below"] = parked, below
			var n int64
			if err := r.db.AlongIndexes().Row(ctx, fmt.Sprintf(opRunPageSQL, ctes), args, &below, &n); err != nil {
				return 0, err
			}
			heads += n
		}
	}
	return heads, nil
}

// change runs a statement on the run's own row, and fails if another run has got there first.
func (r *Reprocess) change(ctx context.Context, sql string) error {
	return r.db.Write(ctx, func(b *pgx.Batch) {
		b.Queue(r.db.Schema.SQL(sql), r.args()).Exec(func(tag pgconn.CommandTag) error {
			if tag.RowsAffected() == 0 {
				return errOtherReprocess
			}
			return nil
		})
	})
}

// MarkComplete is the point after which the run is no longer undone, but finished.
// heads is how many were stored.
func (r *Reprocess) MarkComplete(ctx context.Context, heads int64) error {
	waiting, err := r.eachPage(ctx, "")
	if err != nil {
		return err
	}
	if waiting != heads {
		return fmt.Errorf("%d keys were retried or discarded while they were being queued, so old events may have been applied over new ones: "+
			"run this again, and let the later events follow", heads-waiting)
	}
	return r.change(ctx, `UPDATE {schema}.inbox_reprocess SET complete = true WHERE `+opStoringSQL)
}

// The note's ID depends only on the row, so a second try adds none.
const opStartRowsSQL = `, started AS (
		UPDATE {schema}.inbox_aside AS a SET retry_at = now(), reason = '' FROM own WHERE own.waiting AND ` + opOnPageSQL + `
	), noted AS (
		INSERT INTO {schema}.message_history (id, what, consumer, biz_id, source, type, occurrence, message_id, topic, key, asked_by)
		SELECT lpad(to_hex(seq), 32, '0')::uuid, 'reprocessed', @consumer, biz_id, source, type, occurrence, message_id, topic, key,
			coalesce((SELECT asked_by FROM {schema}.inbox_reprocess WHERE ` + opThisRunSQL + `), '')
		FROM own ON CONFLICT DO NOTHING
	)`

// Start lets the consumer run the rows of a complete run, and ends it.
func (r *Reprocess) Start(ctx context.Context) error { return r.finish(ctx, opStartRowsSQL) }

// Undo deletes the rows of a run that is not complete, and ends it. If that run is
// still under way elsewhere, its next step fails.
func (r *Reprocess) Undo(ctx context.Context) error {
	if err := r.change(ctx, `UPDATE {schema}.inbox_reprocess SET started_at = 'infinity' WHERE NOT complete AND `+opThisRunSQL); err != nil {
		return err
	}
	return r.finish(ctx, `, gone AS (DELETE FROM {schema}.inbox_aside AS a USING own WHERE `+opOnPageSQL+`)`)
}

func (r *Reprocess) finish(ctx context.Context, ctes string) error {
	if _, err := r.eachPage(ctx, ctes); err != nil {
		return err
	}
	_, err := r.db.Change(ctx, `WITH ended AS (DELETE FROM {schema}.inbox_reprocess WHERE `+opThisRunSQL+`) SELECT 0`, r.args())
	return err
}
