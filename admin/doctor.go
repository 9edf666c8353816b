package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/schema"
)

// Finding is the result of one check.
type Finding struct {
	// Level is "ok", "warning" (a risk) or "error" (events do not flow).
	Level string `json:"level"`
	// Check is "connection", "migrations", "durability", "privileges",
	// "sequence", "relay", "parked", "kafka", "topic", "replication", "size" or
	// "retention".
	Check  string `json:"check"`
	Detail string `json:"detail"`
	// Fix says how to mend a warning or an error.
	Fix string `json:"fix,omitempty"`
}

const (
	levelOK      = "ok"
	levelWarning = "warning"
	levelError   = "error"

	checkTimeout = 30 * time.Second
)

// DoctorOptions describes the settings that the databases do not know.
type DoctorOptions struct {
	// InboxRetention is how long claims stay, for a topic whose consumers are in
	// none of the Admin's databases. The default is the inbox's, 90 days; a
	// negative value means for good.
	InboxRetention time.Duration
	// MaxEventBytes is the producers' limit. The default is the outbox's, 1,000,000.
	MaxEventBytes int
	// Topics are checked besides those of recent events and of the consumers.
	Topics []string
}

// Doctor checks the databases and Kafka, and changes nothing. What it cannot
// reach is a finding too. Privileges are judged for a relay that connects as the
// Admin's pool does.
func (a *Admin) Doctor(ctx context.Context, d DoctorOptions) []Finding {
	var findings []Finding
	// The checks below leave out the consumers' databases that these have found at fault.
	sound := *a
	sound.stores = nil
	usable := false
	for i, s := range a.stores {
		found, ok := checkDatabase(ctx, s)
		findings, usable = append(findings, found...), usable || i == 0 && ok
		if ok {
			sound.stores = append(sound.stores, s)
		}
	}
	a = &sound
	var topics []string
	var consumers []consumer
	if usable {
		for _, step := range []struct {
			name  string
			check func(context.Context) ([]Finding, error)
		}{
			{"privileges", a.checkPrivileges},
			{"sequence", a.checkSequences},
			{"relay", a.checkFlow},
			{"topic", func(ctx context.Context) (_ []Finding, err error) {
				topics, consumers, err = a.topicsInUse(ctx)
				return nil, err
			}},
		} {
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			found, err := step.check(ctx)
			cancel()
			if err != nil {
				found = []Finding{{levelError, step.name, "cannot check: " + err.Error(), "mend that and run doctor again"}}
			}
			findings = append(findings, found...)
		}
	}
	return append(findings, a.checkKafka(ctx, d, topics, consumers)...)
}

// Our own transactions turn synchronous_commit on, so this asks what a session starts with.
const serverSQL = `
	SELECT current_setting('server_version_num')::int / 10000, pg_is_in_recovery() OR current_setting('transaction_read_only')::boolean,
		current_setting('fsync')::boolean, (SELECT reset_val <> 'off' FROM pg_settings WHERE name = 'synchronous_commit')`

func checkDatabase(ctx context.Context, s store) (findings []Finding, usable bool) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var version int
	var readOnly, fsync, synchronous bool
	if err := s.row(ctx, serverSQL, nil, &version, &readOnly, &fsync, &synchronous); err != nil {
		return []Finding{{levelError, "connection", err.Error(), "check that PostgreSQL is up, and the URL's host, role, password and database"}}, false
	}
	connection := Finding{levelOK, "connection", fmt.Sprintf("database %s runs on PostgreSQL %d", s.database, version), ""}
	switch {
	case version < 14:
		connection.Level, connection.Fix = levelError, "upgrade to PostgreSQL 14 or later"
	case readOnly:
		connection = Finding{levelError, "connection", "database " + s.database + " is read-only", "connect to the primary"}
	}
	durability := Finding{levelOK, "durability", "database " + s.database + " flushes each commit", ""}
	if !fsync || !synchronous {
		durability = Finding{levelWarning, "durability", "database " + s.database + " can lose commits in a crash, after they were published or acknowledged",
			"set fsync and synchronous_commit to on"}
	}
	migrations := Finding{levelOK, "migrations", s.String() + " is up to date", ""}
	if err := s.schema.Check(ctx, s.pool); errors.Is(err, schema.ErrNotMigrated) {
		migrations = Finding{levelError, "migrations", s.String() + " is not migrated", "run `relay migrate --schema " + string(s.schema) + "` on it"}
	} else if err != nil {
		migrations = Finding{levelError, "migrations", s.String() + ": " + err.Error(), "grant this role USAGE on the schema and SELECT on its table schema_version"}
	}
	return []Finding{connection, durability, migrations}, migrations.Level == levelOK
}

// What a relay and its gauges need, as the statements that grant what is lacking.
const lackingSQL = `
	SELECT format('GRANT %s ON %s TO %I;', string_agg(privilege, ', '), relation, current_user)
	FROM (VALUES
		('outbox', 'SELECT INSERT DELETE'), ('outbox_position', 'SELECT USAGE'), ('outbox_scheduled', 'SELECT UPDATE DELETE'),
		('outbox_cursor', 'SELECT UPDATE'), ('outbox_gap', 'SELECT INSERT UPDATE DELETE'), ('outbox_aside', 'SELECT INSERT UPDATE DELETE'),
		('outbox_published', 'SELECT INSERT UPDATE DELETE'), ('outbox_archive', 'INSERT'),
		('inbox', 'SELECT'), ('inbox_consumer', 'SELECT'), ('inbox_aside', 'SELECT'),
		('inbox_mismatch', 'SELECT'), ('inbox_skipped', 'SELECT'), ('outbox_rewind', 'SELECT INSERT')
	) AS needed(name, privileges), format('%I.%I', @schema::text, name) AS relation, string_to_table(privileges, ' ') AS privilege
	WHERE NOT CASE WHEN name = 'outbox_position' THEN has_sequence_privilege(relation, privilege) ELSE has_table_privilege(relation, privilege) END
	GROUP BY relation ORDER BY relation`

// The relay's tables on which a row-level policy applies to this role.
const policedSQL = `
	SELECT relname::text FROM pg_class
	WHERE relnamespace = '{schema}'::regnamespace AND relname ~ '^outbox(_|$)' AND relkind = 'r' AND row_security_active(oid) ORDER BY relname`

func (a *Admin) checkPrivileges(ctx context.Context) ([]Finding, error) {
	policed, err := collect(ctx, a.own, policedSQL, nil, func(s *string) []any { return []any{s} })
	if err != nil || len(policed) > 0 {
		return []Finding{{levelError, "privileges", "row-level security could hide rows of " + strings.Join(policed, ", ") + " from this role, so a relay stops",
			"disable it on those tables, or give the role BYPASSRLS"}}, err
	}
	grants, err := collect(ctx, a.own, lackingSQL, pgx.NamedArgs{"schema": string(a.own.schema)}, func(s *string) []any { return []any{s} })
	if len(grants) > 0 {
		return []Finding{{levelError, "privileges", "this role lacks privileges that a relay needs", "as the owner, run: " + strings.Join(grants, " ")}}, err
	}
	return []Finding{{levelOK, "privileges", "this role can run a relay", ""}}, err
}

// An event that is newer than all the relay has read, yet below the mark, came
// from a sequence that was reset and has since passed the mark.
const cursorFitsSQL = `
	SELECT coalesce((SELECT id FROM {schema}.outbox WHERE position = c.mark), c.mark_id) = c.mark_id
		AND NOT EXISTS (SELECT FROM (SELECT position FROM {schema}.outbox WHERE created_at > c.newest AND @thorough::boolean OFFSET 0) AS o
			WHERE ` + passedSQL + `)
	FROM {schema}.outbox_cursor AS c`

const faultySequencesSQL = `
	SELECT name, behind FROM {schema}.faulty_sequences(CASE WHEN NOT @thorough::boolean THEN ARRAY['outbox_position'] END)`

// checkSequences covers the consumers' databases too.
func (a *Admin) checkSequences(ctx context.Context) ([]Finding, error) {
	var findings []Finding
	for _, s := range a.stores {
		faults, err := sequenceFaults(ctx, s, true)
		if err != nil {
			return nil, err
		}
		findings = append(findings, faults...)
	}
	if findings == nil {
		findings = []Finding{{levelOK, "sequence", "the sequences and the cursor fit their tables", ""}}
	}
	return findings, nil
}

// sequenceFaults looks only at the outbox's own sequence, and scans no table, unless it is thorough.
func sequenceFaults(ctx context.Context, s store, thorough bool) ([]Finding, error) {
	const repair = "run `relay repair` on that database"
	args := pgx.NamedArgs{"thorough": thorough}
	var faults []Finding
	err := s.query(ctx, faultySequencesSQL, args, func(rows pgx.Rows) error {
		var name string
		var behind bool
		err := rows.Scan(&name, &behind)
		fault := Finding{levelError, "sequence", fmt.Sprintf("%s: the sequence %s is below the numbers in use, as after a reset or a copy by logical replication", s, name), repair}
		if !behind {
			fault.Detail = fmt.Sprintf("%s: the sequence %s can hand out numbers out of order", s, name)
			fault.Fix = s.schema.SQL("run: ALTER SEQUENCE {schema}." + name + " CACHE 1 INCREMENT 1 NO CYCLE;")
		}
		faults = append(faults, fault)
		return err
	})
	if err != nil || faults != nil {
		return faults, err
	}
	var fits bool
	if err := s.row(ctx, cursorFitsSQL, args, &fits); err != nil || fits {
		return nil, err
	}
	return []Finding{{levelError, "sequence", s.String() + ": the sequence was reset, and new events lie below the cursor", repair}}, nil
}

func (a *Admin) checkFlow(ctx context.Context) ([]Finding, error) {
	s, _, err := a.databaseStatus(ctx, gaugeRows)
	if err != nil {
		return nil, err
	}
	relay := Finding{levelOK, "relay", s.ActiveRelay + " is active", ""}
	if s.ActiveRelay == "" {
		relay = Finding{levelWarning, "relay", fmt.Sprintf("no relay is active, and %d events are pending", s.Pending), "start `relay run`"}
	}
	var parked []Finding
	for _, c := range append([]ConsumerStatus{{Parked: s.Parked, Held: s.Held}}, s.Consumers...) {
		if c.Parked > 0 {
			parked = append(parked, Finding{levelWarning, "parked",
				fmt.Sprintf("%s has %d parked and %d held", cmp.Or(c.Name, "the outbox"), c.Parked, c.Held),
				"see `" + strings.TrimSuffix("relay parked list --consumer "+c.Name, " --consumer ") + "`, then retry or discard"})
		}
	}
	if parked == nil {
		parked = []Finding{{levelOK, "parked", "nothing is parked", ""}}
	}
	return append([]Finding{relay}, parked...), nil
}
