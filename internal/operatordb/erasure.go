package operatordb

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/identity"
)

// Erasure is an operator's decision to erase a key or a biz ID. One of the two is set.
type Erasure struct {
	// ID is a UUID, the same in every database.
	ID, Key, BizID, By, Reason string
	// Tenant is whose biz ID it is, or empty. Key has it folded in already.
	Tenant string
	// Discard also takes what is not yet delivered.
	Discard bool
}

// Erased is true of the rows that an Erasure is about. An inbox shows a long name as
// its digest, while the outbox has it in full.
const Erased = `(key = @key::text OR {schema}.stored_form(key) = @key_digest::text
	OR (biz_id = @biz_id::text OR {schema}.stored_form(biz_id) = @biz_id_digest::text) AND ` + OfErasedTenant + `)`

// OfErasedTenant is stricter than [OfTenant]: an erasure that names no tenant takes no tenant's rows.
const OfErasedTenant = `{schema}.tenant_of(source) = @tenant::text`

// digest returns name if that is a digest, and else nothing.
func digest(name string) zeronull.Text {
	if typed := identity.Typed(name); typed != identity.Stored(name) {
		return zeronull.Text(typed)
	}
	return ""
}

// Args returns the fields as named arguments.
func (e Erasure) Args() pgx.NamedArgs {
	return pgx.NamedArgs{
		"erasure": e.ID, "key": zeronull.Text(e.Key), "biz_id": zeronull.Text(e.BizID), "by": e.By, "reason": e.Reason, "discard": e.Discard,
		"tenant": e.Tenant, "plain_key": zeronull.Text(identity.Plain(e.Tenant, e.Key)), "key_digest": digest(e.Key), "biz_id_digest": digest(e.BizID),
	}
}

// Indexed reports whether an index finds the rows. Most tables have one on the biz ID, and none on the key.
func (e Erasure) Indexed() bool { return e.BizID != "" && digest(e.BizID) == "" }

// Whoever copies events holds the first lock, and an erasure takes the second. So
// a copy is either complete before the erasure looks, or made after it.
const (
	LockForCopying = `SELECT pg_advisory_xact_lock_shared(hashtextextended('pgonce erase {schema}', 0))`
	LockOutCopying = `SELECT pg_advisory_xact_lock(hashtextextended('pgonce erase {schema}', 0))`
)

const recordErasureSQL = `
	WITH recorded AS (
		INSERT INTO {schema}.erasure (id, key, biz_id, tenant, erased_by, reason, finished)
		VALUES (@erasure::uuid, @key::text, @biz_id::text, @tenant::text, @by::text, @reason::text, @finished::boolean)
		ON CONFLICT (id) DO UPDATE SET erased_at = excluded.erased_at, finished = excluded.finished
	) SELECT 1`

// RecordErasure writes down who erases and why, or renews the time of that record.
// It returns once the synchronous standby has that, and all that was erased before.
func (s DB) RecordErasure(ctx context.Context, e Erasure, finished bool) error {
	args := e.Args()
	args["finished"] = finished
	_, err := s.Change(ctx, recordErasureSQL, args, LockOutCopying)
	return err
}

// Blank empties a text column in the rows of an erasure, and returns in how many.
func (s DB) Blank(ctx context.Context, e Erasure, table, column string) (int64, error) {
	return s.ChangeIn(ctx, table, e.Indexed(), `
		WITH blanked AS (
			UPDATE {schema}.`+table+` SET `+column+` = '' WHERE ctid = ANY (ARRAY(
				SELECT ctid FROM {schema}.`+table+` WHERE `+InStretch+` AND `+Erased+` AND `+column+` <> '' LIMIT 1000 FOR UPDATE))
			RETURNING 1
		) SELECT count(*) FROM blanked`, e.Args())
}

// BlankHistory is Blank for the error texts in message_history.
func (s DB) BlankHistory(ctx context.Context, e Erasure) (int64, error) {
	return s.Blank(ctx, e, "message_history", "failure")
}
