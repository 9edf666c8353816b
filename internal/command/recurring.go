package command

import (
	"cmp"
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (s *scheduled) recurringCommand() *cobra.Command {
	var list listing
	cmd := s.subcommand(&cobra.Command{
		Use:     "recurring",
		Short:   "List recurring events, with their schedules and next ticks",
		Example: "  relay scheduled recurring --type report.due",
	}, func(ctx context.Context, operations *admin.Admin) error {
		return printList(&list, s.app, s.chosen.All, "No recurring event matches.", "NEXT TICK\tSCHEDULE\tSOURCE\tTOPIC\tTYPE\tBIZ ID\tPROBLEM",
			func(after string, limit int) ([]admin.RecurringEvent, string, error) {
				return operations.Recurring(ctx, s.chosen, after, limit)
			},
			func(out page, e admin.RecurringEvent) {
				next := "never"
				if !e.NextAt.IsZero() {
					next = clock(e.NextAt)
				}
				out.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s", next, scheduleOf(e), e.Source, e.Topic, e.Type, bizIDOf(e.Tenant, e.BizID), cmp.Or(e.Problem, "-"))
			})
	})
	list.bind(cmd.Flags())
	return cmd
}

func scheduleOf(e admin.RecurringEvent) string {
	text := e.Cron + " in " + cmp.Or(e.TimeZone, "UTC")
	if e.Cron == "" {
		text = "every " + time.Duration(e.EverySeconds*float64(time.Second)).String()
	}
	if e.SkipMissed {
		text += ", skips missed"
	}
	return text
}

func (s *scheduled) stopCommand() *cobra.Command {
	return s.subcommand(&cobra.Command{
		Use:   "stop",
		Short: "Remove recurring events",
		Long: `Remove the events that ` + "`relay scheduled recurring`" + ` shows with the same flags. A program
that declares one at its start brings it back.`,
		Example: "  relay scheduled stop --biz-id nightly-report",
	}, func(ctx context.Context, operations *admin.Admin) error {
		n, err := operations.StopRecurring(ctx, s.chosen)
		if err != nil {
			return interrupted("stopped", n, err)
		}
		return s.changed("stopped", n, "no recurring event matches, so nothing has changed: see `relay scheduled recurring`")
	})
}
