package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (a *app) statusCommand() *cobra.Command {
	var connections connectionFlags
	var exact bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the backlog, the active relay, and what is stuck",
		Long: `Show the backlog, the active relay, open gaps, each consumer's state, and the
anomalies that wait to be cleared: skipped records, mismatches and rewinds.
No event is counted twice. A consumer's lag needs Kafka's addresses. If a
consumer's database cannot be read, the rest is shown and the exit code is not 0.

Counts above 10,000 are estimates, so that status is quick at any size. They
read "about", and JSON lists them under "estimated".`,
		Example: `  relay status
  relay status --json --consumer-database-url postgres://app@localhost/stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connections)
			if err != nil {
				return err
			}
			read := operations.Status
			if exact {
				read = operations.ExactStatus
			}
			status, err := read(cmd.Context())
			if err != nil && !errors.Is(err, admin.ErrPartial) {
				return err
			}
			return cmp.Or(a.print(status, func(p page) { p.status(status) }), err)
		},
	}
	cmd.Flags().BoolVar(&exact, "exact", false, "count every row instead of estimating, however long that takes")
	connections.bindConsumers(cmd.Flags())
	connections.bindGroups(cmd.Flags())
	connections.bindKafka(cmd.Flags())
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

func (p page) status(s admin.Status) {
	p.linef("active relay\t%s", cmp.Or(s.ActiveRelay, "none"))
	p.linef("pending\t%s", withOldest(counted(s.Pending, "pending", s.Estimated), s.OldestPendingSeconds))
	p.linef("scheduled\t%s", counted(s.Scheduled, "scheduled", s.Estimated))
	p.linef("parked\t%s", counted(s.Parked, "parked", s.Estimated))
	p.linef("held\t%s", counted(s.Held, "held", s.Estimated))
	p.linef("gaps\t%s", withOldest(counted(s.Gaps, "gaps", s.Estimated), s.OldestGapSeconds))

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

	if len(s.Consumers) > 0 {
		p.linef("\nCONSUMER\tDATABASE\tTOPICS\tPARKED\tRETRYING\tHELD\tLAST CLAIM\tLAG")
	}
	for _, c := range s.Consumers {
		lag := withOldest(strconv.FormatInt(c.Lag, 10), c.LagSeconds)
		if c.LagUnknown != "" {
			lag = "unknown: " + c.LagUnknown
		}
		p.linef("%s\t%s\t%s\t%d\t%d\t%d\t%s\t%s", c.Name, c.Database, strings.Join(c.Topics, ","), c.Parked, c.Retrying, c.Held, clock(c.LastClaim), lag)
	}
	p.anomalyGroups(s.Anomalies)
}
