package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (a *app) statusCommand() *cobra.Command {
	var connections connectionFlags
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the backlog, the active relay, and what is stuck",
		Long: `Show the backlog, the active relay, open gaps, each consumer's state, and the
anomalies that wait to be cleared: skipped records, mismatches and rewinds.
No event is counted twice. A consumer's lag needs Kafka's addresses. If a
consumer's database cannot be read, the rest is shown and the exit code is not 0.`,
		Example: `  relay status
  relay status --json --consumer-database-url postgres://app@localhost/stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connections)
			if err != nil {
				return err
			}
			status, err := operations.Status(cmd.Context())
			if err != nil && !errors.Is(err, admin.ErrPartial) {
				return err
			}
			return cmp.Or(a.print(status, func(p page) { p.status(status) }), err)
		},
	}
	connections.bindConsumers(cmd.Flags())
	connections.bindGroups(cmd.Flags())
	connections.bindKafka(cmd.Flags())
	return cmd
}

func (p page) status(s admin.Status) {
	withOldest := func(n int64, seconds float64) string {
		if n == 0 {
			return "0"
		}
		return fmt.Sprintf("%d, the oldest for %s", n, age(seconds))
	}
	p.linef("active relay\t%s", cmp.Or(s.ActiveRelay, "none"))
	p.linef("pending\t%s", withOldest(s.Pending, s.OldestPendingSeconds))
	p.linef("scheduled\t%d", s.Scheduled)
	p.linef("parked\t%d", s.Parked)
	p.linef("held\t%d", s.Held)
	p.linef("gaps\t%s", withOldest(s.Gaps, s.OldestGapSeconds))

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
		lag := withOldest(c.Lag, c.LagSeconds)
		if c.LagUnknown != "" {
			lag = "unknown: " + c.LagUnknown
		}
		p.linef("%s\t%s\t%s\t%d\t%d\t%d\t%s\t%s", c.Name, c.Database, strings.Join(c.Topics, ","), c.Parked, c.Retrying, c.Held, clock(c.LastClaim), lag)
	}
	p.anomalyGroups(s.Anomalies)
}
