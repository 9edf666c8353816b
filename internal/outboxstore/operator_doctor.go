package outboxstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/wire"
)

// ServerSettings is what a server must get right for pgonce's promises.
type ServerSettings struct {
	MajorVersion                       int
	ReadOnly, Fsync, SynchronousCommit bool
}

// Our own transactions turn synchronous_commit on, so this asks what a session starts with.
const opServerSQL = `
	SELECT current_setting('server_version_num')::int / 10000, pg_is_in_recovery() OR current_setting('transaction_read_only')::boolean,
		current_setting('fsync')::boolean, (SELECT reset_val <> 'off' FROM pg_settings WHERE name = 'synchronous_commit')`

// ServerSettings works on a database that is not migrated too.
func (o Operator) ServerSettings(ctx context.Context) (s ServerSettings, err error) {
	err = o.DB.Row(ctx, opServerSQL, nil, &s.MajorVersion, &s.ReadOnly, &s.Fsync, &s.SynchronousCommit)
	return s, err
}

// What a relay and its gauges need, as the statements that grant what is lacking.
const opLackingSQL = `
	SELECT format('GRANT %s ON %s TO %I;', string_agg(privilege, ', '), relation, current_user)
	FROM (VALUES
		('outbox', 'SELECT INSERT DELETE'), ('outbox_position', 'SELECT USAGE'), ('outbox_scheduled', 'SELECT UPDATE DELETE'),
		('outbox_cursor', 'SELECT UPDATE'), ('outbox_gap', 'SELECT INSERT UPDATE DELETE'), ('outbox_aside', 'SELECT INSERT UPDATE DELETE'),
		('outbox_published', 'SELECT INSERT UPDATE DELETE'), ('outbox_archive', 'INSERT'),
		('outbox_report', 'SELECT INSERT UPDATE'), ('outbox_unparked', 'SELECT DELETE'), ('outbox_recurring', 'SELECT UPDATE'),
		('inbox', 'SELECT'), ('inbox_consumer', 'SELECT'), ('inbox_aside', 'SELECT'),
		('saga', 'SELECT'), ('inbox_mismatch', 'SELECT'), ('inbox_skipped', 'SELECT'), ('outbox_rewind', 'SELECT INSERT'),
		('inbox_pause', 'SELECT'), ('inbox_limit', 'SELECT'), ('inbox_gate', 'SELECT')
	) AS needed(name, privileges), format('%I.%I', @schema::text, name) AS relation, string_to_table(privileges, ' ') AS privilege
	WHERE NOT CASE WHEN name = 'outbox_position' THEN has_sequence_privilege(relation, privilege) ELSE has_table_privilege(relation, privilege) END
	GROUP BY relation ORDER BY relation`

// LackingGrants returns the statements that would let this role run a relay.
func (o Operator) LackingGrants(ctx context.Context) ([]string, error) {
	return o.DB.Texts(ctx, opLackingSQL, pgx.NamedArgs{"schema": string(o.DB.Schema)})
}

const opRowSecuritySQL = `
	SELECT relname::text FROM pg_class
	WHERE relnamespace = '{schema}'::regnamespace AND relname ~ '^outbox(_|$)' AND relkind = 'r' AND row_security_active(oid) ORDER BY relname`

// TablesWithRowSecurity names the relay's tables on which a row-level policy applies to this role.
func (o Operator) TablesWithRowSecurity(ctx context.Context) ([]string, error) {
	return o.DB.Texts(ctx, opRowSecuritySQL, nil)
}

// SequenceFault is a sequence that is Behind the numbers in use, or else one that
// can hand out numbers out of order, until the statement Alter is run.
type SequenceFault struct {
	Name, Alter string
	Behind      bool
}

const opFaultySequencesSQL = `
	SELECT name, behind FROM {schema}.faulty_sequences(CASE WHEN NOT @thorough::boolean THEN ARRAY['outbox_position'] END)`

// SequenceFaults looks only at the outbox's own sequence, unless it is thorough.
func (o Operator) SequenceFaults(ctx context.Context, thorough bool) ([]SequenceFault, error) {
	faults, err := operatordb.Collect(ctx, o.DB, opFaultySequencesSQL, pgx.NamedArgs{"thorough": thorough},
		func(f *SequenceFault) []any { return []any{&f.Name, &f.Behind} })
	for i, f := range faults {
		faults[i].Alter = o.DB.Schema.SQL("ALTER SEQUENCE {schema}." + f.Name + " CACHE 1 INCREMENT 1 NO CYCLE;")
	}
	return faults, err
}

// CursorFits is false if the sequence was reset and has put new events below the
// mark. Unless it is thorough, it looks only at the event at the mark.
func (o Operator) CursorFits(ctx context.Context, thorough bool) (fits bool, err error) {
	if err = o.DB.Row(ctx, markFitsSQL, nil, &fits); err != nil || !fits || !thorough {
		return fits, err
	}
	skipped, err := New(o.DB.Pool, o.DB.Schema).HasSkipped(ctx)
	return !skipped, err
}

// A sample of each table bounds the cost.
const opRecentTopicsSQL = `
	(SELECT topic FROM {schema}.outbox AS o WHERE ` + wire.NotBlank + ` ORDER BY position DESC LIMIT 100000)
	UNION (SELECT topic FROM {schema}.outbox_aside LIMIT 100000)
	UNION (SELECT topic FROM {schema}.outbox_scheduled ORDER BY due_at LIMIT 100000)
	UNION (SELECT topic FROM {schema}.outbox_recurring ORDER BY next_at LIMIT 100000)`

// RecentTopics returns the topics of recent, aside and scheduled events.
func (o Operator) RecentTopics(ctx context.Context) ([]string, error) {
	return o.DB.Texts(ctx, opRecentTopicsSQL, nil)
}
