package command

import (
	"cmp"
	"context"
	"slices"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/safe"
)

// problemsOfAKind is how many problems of one kind the text spells out. JSON has them all.
const problemsOfAKind = 5

// fleetStatus is `relay status` for many outboxes.
func (a *app) fleetStatus(ctx context.Context, connections *connectionFlags, exact, check bool) error {
	fleet, err := a.openFleet(ctx, connections)
	if err != nil {
		return err
	}
	read := fleet.Status
	if exact {
		read = fleet.ExactStatus
	}
	status, err := read(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case check && !status.Verdict.OK:
		err = answerIsNo("%s", status.Verdict.Summary)
	case len(status.Outboxes) == 0:
		err = answerIsNo("no outbox matches %s", a.outboxes.patterns)
	}
	return cmp.Or(a.print(status, func(p page) { p.fleet(status) }), err)
}

func (p page) fleet(s admin.FleetStatus) {
	shown, seen := s.Verdict, map[string]int{}
	shown.Problems = nil
	for _, problem := range s.Verdict.Problems {
		if seen[problem.Kind]++; seen[problem.Kind] <= problemsOfAKind {
			if problem.Database != "" {
				problem.Summary = outboxName(problem.Database, problem.Schema) + ": " + problem.Summary
			}
			shown.Problems = append(shown.Problems, problem)
		}
	}
	p.verdict(shown)
	if more := len(s.Verdict.Problems) - len(shown.Problems); more > 0 {
		p.linef("\nAnd %d more of these kinds: see the column PROBLEMS, or add --json.", more)
	}

	if len(s.Outboxes) > 0 {
		p.linef("\nDATABASE\tSCHEMA\tRELAY\tPROBLEMS\tPENDING\tSCHEDULED\tPARKED\tHELD\tCONSUMERS")
	}
	for _, o := range s.Outboxes {
		if len(o.Unreadable) > 0 { // Zeros would pass for good news.
			p.linef("%s\t%s\tunknown\t%d\t-\t-\t-\t-\t-", o.Database, cmp.Or(o.Schema, "all"), len(o.Verdict.Problems))
			continue
		}
		relay := cmp.Or(o.ActiveRelay, "none")
		if o.WithoutRelay {
			relay = "not needed"
		}
		p.linef("%s\t%s\t%s\t%d\t%s\t%s\t%s\t%s\t%d", o.Database, o.Schema, relay, len(o.Verdict.Problems),
			withOldest(counted(o.Pending, "pending", o.Estimated), o.OldestPendingSeconds), counted(o.Scheduled, "scheduled", o.Estimated),
			counted(o.Parked, "parked", o.Estimated), counted(o.Held, "held", o.Estimated), len(o.Consumers))
	}
	p.consumers(admin.Status{Consumers: s.Consumers, Anomalies: s.Anomalies})
	if len(s.LeftAlone) > 0 {
		p.linef("")
	}
	for _, o := range s.LeftAlone {
		p.linef("Left alone in %s: %s", o.Database, o.Detail)
	}
}

func outboxName(database, schema string) string {
	if schema == "" {
		return database
	}
	return database + ", " + schema
}

// fleetFindings lists what is not in order, and says each thing that several outboxes share once.
func (p page) fleetFindings(findings []admin.Finding) {
	// The value says that nothing is wrong with the outbox.
	sound := map[string]bool{}
	places := map[admin.Finding][]string{}
	var faults []admin.Finding
	for _, f := range findings {
		place := outboxName(f.Database, f.Schema)
		if was, known := sound[place]; f.Schema != "" && f.Check != "schemas" {
			sound[place] = (was || !known) && f.Level != "error"
		}
		if f.Level == "ok" {
			continue
		}
		f.Database, f.Schema = "", "" // The rest may be the same for many.
		if places[f] == nil {
			faults = append(faults, f)
		}
		places[f] = append(places[f], place)
	}
	slices.SortStableFunc(faults, func(a, b admin.Finding) int { return cmp.Compare(a.Level, b.Level) }) // "error" sorts first
	for _, f := range faults {
		p.finding(f)
		if at := places[f]; len(at) > 1 {
			p.linef("\t\tin: %s, and %d more", at[0], len(at)-1)
		} else if at[0] != "" {
			p.linef("\t\tin: %s", at[0])
		}
	}
	withoutError := 0
	for _, ok := range sound {
		if ok {
			withoutError++
		}
	}
	p.linef("Outboxes checked: %d, without an error: %d. --json has every finding.", len(sound), withoutError)
}

func (p page) finding(f admin.Finding) {
	p.linef("%s\t%s\t%s", f.Level, f.Check, f.Detail)
	if f.Fix != "" { // As bytes, a long list of grants is not cut.
		p.linef("\t\tfix: %s", []byte(safe.Text(f.Fix, shownPayloadBytes)))
	}
}
