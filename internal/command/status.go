package command

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/schema"
)

func (a *app) statusCommand() *cobra.Command {
	var connections connectionFlags
	var exact, check bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say whether anything needs a person, and show the backlog and the consumers",
		Long: `Say whether anything needs a person: what, since when, and the next step. With
--check, exit 3 if anything does.

Then show the backlog, the active relay, open gaps, each consumer's state, and the
anomalies that wait to be cleared: skipped records, mismatches and rewinds.
No event is counted twice. ` + a.broker.kafkaOr("A consumer's lag needs Kafka's addresses.", "Lag is read only from Kafka, not from BROKER.") + ` If a
database cannot be read, the rest is shown and the exit code is not 0.

Counts above 10,000 are estimates, so that status is quick at any size. They
read "about", and JSON lists them under "estimated".

With PGONCE_SCHEMAS or DATABASE_URLS it has a line for each outbox, and --schema
and --database choose one to show in full.`,
		Example: `  relay status --check
  relay status --json --consumer-database-url postgres://app@localhost/stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.outboxes.many {
				return a.fleetStatus(cmd.Context(), &connections, exact, check)
			}
			operations, err := a.openAdmin(cmd.Context(), &connections)
			if err != nil {
				return err
			}
			read := operations.Status
			if exact {
				read = operations.ExactStatus
			}
			status, err := read(cmd.Context())
			withOutbox := err == nil || errors.Is(err, admin.ErrPartial)
			// A mistake in the set-up is no incident, and an interruption says nothing about the servers.
			if !withOutbox && schema.Misconfigured(err) || cmd.Context().Err() != nil {
				return cmp.Or(err, cmd.Context().Err())
			}
			if check && !status.Verdict.OK {
				err = answerIsNo("%s", status.Verdict.Summary)
			}
			return cmp.Or(a.printStatus(status, withOutbox), err)
		},
	}
	cmd.Flags().BoolVar(&exact, "exact", false, "count every row instead of estimating, however long that takes")
	cmd.Flags().BoolVar(&check, "check", false, "exit 3 if anything needs a person")
	connections.bindConsumers(cmd.Flags())
	a.bindBroker(&connections, cmd.Flags())
	return cmd
}

// counted writes the count with the given JSON name, and says if it is an estimate.
func counted(n int64, name string, estimated []string) string {
	if slices.Contains(estimated, name) {
		return fmt.Sprintf("about %d", n)
	}
	return strconv.FormatInt(n, 10)
}

func withOldest(count string, seconds float64) string {
	if strings.TrimPrefix(count, "about ") == "0" {
		return count
	}
	return fmt.Sprintf("%s, the oldest for %s", count, age(seconds))
}

// printStatus leaves out the outbox's numbers if they could not be read, since zeros would pass for good news.
func (a *app) printStatus(s admin.Status, withOutbox bool) error {
	var result any = s
	if !withOutbox {
		result = map[string]any{"verdict": s.Verdict, "unreadable": s.Unreadable, "consumers": s.Consumers, "anomalies": s.Anomalies}
	}
	return a.print(result, func(p page) {
		p.verdict(s.Verdict)
		if !s.Verdict.OK && a.outboxes.urlIsFlag {
			p.linef("\nAdd the flags for databases and %s that you gave this command: they are left out, because they may hold secrets.", a.broker.Name)
		}
		if withOutbox {
			p.outbox(s)
		}
		if len(s.Consumers) == 0 && len(s.Unreadable) == 0 {
			p.linef("\nNo consumer was found, so none was checked. For those in other databases, set CONSUMER_DATABASE_URLS.")
		}
		p.consumers(s)
	})
}

func (p page) verdict(v admin.Verdict) {
	p.linef("%s", v.Summary)
	for _, unchecked := range v.Unchecked {
		p.linef("%s", unchecked)
	}
	for _, problem := range v.Problems {
		p.linef("\n%s: %s", problem.Severity, problem.Summary)
		if !problem.Since.IsZero() {
			p.linef("  since  %s", clock(problem.Since))
		}
		p.linef("  next   %s", problem.NextStep)
		p.linef("  run    %s", []byte(problem.Command)) // As bytes it is never cut, and it is safe to print.
	}
}

func (p page) outbox(s admin.Status) {
	p.linef("\nOUTBOX")
	if s.WithoutRelay {
		p.linef("active relay\tnone is needed: consumers read the outbox themselves")
	} else {
		p.linef("active relay\t%s", cmp.Or(s.ActiveRelay, "none"))
	}
	if len(s.ExcludedTopics) > 0 && !s.WithoutRelay {
		p.linef("excluded topics\t%s", strings.Join(s.ExcludedTopics, ","))
	}
	p.linef("pending\t%s", withOldest(counted(s.Pending, "pending", s.Estimated), s.OldestPendingSeconds))
	p.linef("scheduled\t%s", counted(s.Scheduled, "scheduled", s.Estimated))
	if s.Recurring.Events > 0 {
		p.linef("recurring\t%d", s.Recurring.Events)
	}
	p.linef("parked\t%s", counted(s.Parked, "parked", s.Estimated))
	p.linef("held\t%s", counted(s.Held, "held", s.Estimated))
	p.linef("gaps\t%s", withOldest(counted(s.Gaps, "gaps", s.Estimated), s.OldestGapSeconds))

	if len(s.Readers) > 0 {
		p.linef("")
		p.readers(s.Readers)
	}
	if len(s.GapHolders) > 0 {
		p.linef("\nGAP HELD BY PID\tDATABASE\tUSER\tAPPLICATION\tSTATE\tOPEN FOR\tENQUEUED")
	}
	for _, t := range s.GapHolders {
		open := "-"
		if t.Seconds > 0 {
			open = age(t.Seconds)
		}
		p.linef("%d\t%s\t%s\t%s\t%s\t%s\t%t", t.PID, t.Database, t.User, cmp.Or(t.Application, "-"), cmp.Or(t.State, "-"), open, t.Enqueued)
	}

}

func (p page) consumers(s admin.Status) {
	if len(s.Consumers) > 0 {
		p.linef("\nCONSUMER\tDATABASE\tTOPICS\tPARKED\tRETRYING\tHELD\tLAST CLAIM\tLAG")
	}
	for _, c := range s.Consumers {
		retrying := counted(c.Retrying, "retrying", c.Estimated)
		if c.OldestRetryingSeconds > 0 {
			retrying = withOldest(retrying, c.OldestRetryingSeconds)
		}
		lag := withOldest(strconv.FormatInt(c.Lag, 10), c.LagSeconds)
		if c.LagUnknown != "" {
			lag = "unknown: " + c.LagUnknown
		}
		p.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s", c.Name, c.Database, cmp.Or(strings.Join(c.Topics, ","), "-"),
			counted(c.Parked, "parked", c.Estimated), retrying, counted(c.Held, "held", c.Estimated), clock(c.LastClaim), lag)
	}
	p.anomalyGroups(s.Anomalies)
}
