package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
)

// Finding is the result of one check.
type Finding struct {
	// Database and Schema are set only by a [Fleet]. Its findings about a whole database
	// have no Schema, and those about all outboxes have neither.
	Database string `json:"database,omitempty"`
	Schema   string `json:"schema,omitempty"`
	// Level is "ok", "warning" (a risk) or "error" (events do not flow).
	Level string `json:"level"`
	// Check is "connection", "migrations", "durability", "privileges",
	// "sequence", "relay", "parked", "consumer", "anomalies", "forecast",
	// "kafka" (or another broker's name), "topic", "replication", "size" or "retention".
	Check  string `json:"check"`
	Detail string `json:"detail"`
	// Fix says how to mend a warning or an error.
	Fix string `json:"fix,omitempty"`
}

func finding(level, check, detail, fix string) Finding {
	return Finding{Level: level, Check: check, Detail: detail, Fix: fix}
}

func (f Finding) about(database string, name schema.Name) Finding {
	f.Database, f.Schema = database, string(name)
	return f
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
	// OutboxRetention is the relay's Config.Retention, for the forecast of the
	// outbox's size. The default is the relay's, 7 days; a negative value means for good.
	OutboxRetention time.Duration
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
	working := *a
	working.stores = nil
	usable := false
	for i, s := range a.stores {
		found, ok := checkDatabase(ctx, s)
		findings, usable = append(findings, found...), usable || i == 0 && ok
		if ok {
			working.stores = append(working.stores, s)
		}
	}
	a = &working
	var withoutRelay bool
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
			{"forecast", func(ctx context.Context) ([]Finding, error) { return a.forecastSizes(ctx, d.OutboxRetention) }},
			{"topic", func(ctx context.Context) (_ []Finding, err error) {
				var excluded []string
				if withoutRelay, excluded, err = a.own.outbox().Routing(ctx); err == nil {
					topics, consumers, err = a.topicsInUse(ctx)
				}
				topics = slices.DeleteFunc(topics, func(topic string) bool { return slices.Contains(excluded, topic) })
				return nil, err
			}},
		} {
			ctx, cancel := context.WithTimeout(ctx, checkTimeout)
			found, err := step.check(ctx)
			cancel()
			if err != nil {
				found = []Finding{finding(levelError, step.name, "cannot check: "+err.Error(), "mend that and run doctor again")}
			}
			findings = append(findings, found...)
		}
	}
	if slices.ContainsFunc(findings, func(f Finding) bool { return f.Check == strings.ToLower(cmp.Or(a.other.Name, "Kafka")) }) {
		return findings // The verdict has found that no broker answers.
	}
	if withoutRelay && a.kafka == nil && a.other.Name == "" {
		return findings
	}
	return append(findings, a.checkKafka(ctx, d, topics, consumers)...)
}

func checkDatabase(ctx context.Context, s store) (findings []Finding, usable bool) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	server, err := s.outbox().ServerSettings(ctx)
	if err != nil {
		return []Finding{finding(levelError, "connection", err.Error(), "check that PostgreSQL is up, and the URL's host, role, password and database")}, false
	}
	connection := finding(levelOK, "connection", fmt.Sprintf("database %s runs on PostgreSQL %d", s.Database, server.MajorVersion), "")
	switch {
	case server.MajorVersion < 14:
		connection.Level, connection.Fix = levelError, "upgrade to PostgreSQL 14 or later"
	case server.ReadOnly:
		connection = finding(levelError, "connection", "database "+s.Database+" is read-only", "connect to the primary")
	}
	durability := finding(levelOK, "durability", "database "+s.Database+" flushes each commit", "")
	if !server.Fsync || !server.SynchronousCommit {
		durability = finding(levelWarning, "durability", "database "+s.Database+" can lose commits in a crash, after they were published or acknowledged",
			"set fsync and synchronous_commit to on")
	}
	migrations := finding(levelOK, "migrations", s.String()+" is up to date", "")
	if err := s.Schema.Check(ctx, s.Pool); errors.Is(err, schema.ErrNotMigrated) {
		migrations = finding(levelError, "migrations", s.String()+" is not migrated", "run `relay migrate --schema "+string(s.Schema)+"`, with that database's URL as DATABASE_URL")
	} else if err != nil {
		migrations = finding(levelError, "migrations", s.String()+": "+err.Error(), "grant this role USAGE on the schema and SELECT on its table schema_version")
	}
	return []Finding{connection, durability, migrations}, migrations.Level == levelOK
}

func (a *Admin) checkPrivileges(ctx context.Context) ([]Finding, error) {
	restricted, err := a.own.outbox().TablesWithRowSecurity(ctx)
	if err != nil || len(restricted) > 0 {
		return []Finding{finding(levelError, "privileges", "row-level security could hide rows of "+strings.Join(restricted, ", ")+" from this role, so a relay stops",
			"disable it on those tables, or give the role BYPASSRLS")}, err
	}
	grants, err := a.own.outbox().LackingGrants(ctx)
	if len(grants) > 0 {
		return []Finding{finding(levelError, "privileges", "this role lacks privileges that a relay needs", "as the owner, run: "+strings.Join(grants, " "))}, err
	}
	return []Finding{finding(levelOK, "privileges", "this role can run a relay", "")}, err
}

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
		findings = []Finding{finding(levelOK, "sequence", "the sequences and the cursor fit their tables", "")}
	}
	return findings, nil
}

// sequenceFaults looks only at the outbox's own sequence, and scans no table, unless it is thorough.
func sequenceFaults(ctx context.Context, s store, thorough bool) ([]Finding, error) {
	const repair = "run `relay repair` on that database"
	faults, err := s.outbox().SequenceFaults(ctx, thorough)
	if err != nil || len(faults) > 0 {
		return convert(faults, func(f outboxstore.SequenceFault) Finding {
			if !f.Behind {
				return finding(levelError, "sequence", fmt.Sprintf("%s: the sequence %s can hand out numbers out of order", s, f.Name), "run: "+f.Alter)
			}
			return finding(levelError, "sequence", fmt.Sprintf("%s: the sequence %s is below the numbers in use, as after a reset or a copy by logical replication", s, f.Name), repair)
		}), err
	}
	if fits, err := s.outbox().CursorFits(ctx, thorough); err != nil || fits {
		return nil, err
	}
	return []Finding{finding(levelError, "sequence", s.String()+": the sequence was reset, and new events lie below the cursor", repair)}, nil
}

// checkFlow reports the verdict, so that doctor never passes what status does not.
func (a *Admin) checkFlow(ctx context.Context) ([]Finding, error) {
	s, _, err := a.readStatus(ctx, operatordb.MostCounted)
	if failed(err) {
		return nil, err
	}
	return verdictFindings(s), nil
}

func verdictFindings(s Status) (findings []Finding) {
	checks := map[string]string{
		kindDatabase: "connection", kindBroker: strings.ToLower(s.brokerName()), kindParked: "parked",
		kindNoRelay: "relay", kindRelayFrozen: "relay", kindCannotPublish: "relay", kindOutboxStalled: "relay", kindTopicUnread: "topic",
		kindSkipped: "anomalies", kindMismatch: "anomalies", kindRewind: "anomalies",
	}
	for _, p := range s.Verdict.Problems {
		f := finding(levelWarning, cmp.Or(checks[p.Kind], "consumer"), p.Summary, p.NextStep)
		if !strings.HasPrefix(p.Command, "relay doctor") {
			f.Fix += " Start with: " + p.Command
		}
		// Doctor also runs before a deployment, when no relay or consumer has started.
		// So what their absence explains is no error, and neither is what lies in the past.
		if p.Kind == kindDatabase || p.Kind == kindBroker || p.Kind == kindLimit || f.Check == "relay" && s.ActiveRelay != "" {
			f.Level = levelError
		}
		findings = append(findings, f)
	}
	relay := s.ActiveRelay + " is active"
	if s.WithoutRelay {
		relay = "consumers read the outbox themselves, so no relay is needed"
	}
	for _, fine := range []Finding{finding(levelOK, "relay", relay, ""), finding(levelOK, "parked", "nothing is parked", "")} {
		if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Check == fine.Check }) {
			findings = append(findings, fine)
		}
	}
	return findings
}
