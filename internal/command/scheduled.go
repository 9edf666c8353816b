package command

import (
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

// scheduled is what the subcommands of `relay scheduled` share.
type scheduled struct {
	*app
	chosen admin.Selector
	due    timeRange
}

func (a *app) scheduledCommand() *cobra.Command {
	s := &scheduled{app: a}
	cmd := &cobra.Command{
		Use:   "scheduled",
		Short: "List or cancel events that wait for their time, or recur",
		Long:  "List or cancel the events that wait for their time, and list or stop those that recur. An event must match every flag that is given.",
		Example: `  relay scheduled list --until +2h
  relay scheduled cancel --type order.reminder --key order-17
  relay scheduled recurring`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	bindSelector(cmd.PersistentFlags(), &s.chosen)
	cmd.PersistentFlags().Var(&s.due.since, "since", "only those due at or after this time, such as 2030-01-31T15:04:05Z, or +2h for two hours from now")
	cmd.PersistentFlags().Var(&s.due.until, "until", "only those due before this time")
	cmd.AddCommand(s.listCommand(), s.cancelCommand(), s.recurringCommand(), s.stopCommand())
	return cmd
}

// subcommand has cmd open an Admin and call do.
func (s *scheduled) subcommand(cmd *cobra.Command, do func(context.Context, *admin.Admin) error) *cobra.Command {
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("occurrence") && s.chosen.Occurrence == "" {
			return mistake("--occurrence is empty, which would match every occurrence: give a value, or leave the flag out")
		}
		operations, err := s.openAdmin(cmd.Context(), &connectionFlags{})
		if err != nil {
			return err
		}
		for _, m := range []*moment{&s.due.since, &s.due.until} {
			if strings.HasPrefix(strings.TrimSpace(m.text), "+") {
				m.ago = -m.ago
			} else if m.ago > 0 {
				// Taken as "ago", as elsewhere, `cancel --since 2h` would cancel everything.
				return mistake("%[1]s could mean ago or ahead: give +%[1]s for that long from now, or a time", strings.TrimSpace(m.text))
			}
		}
		s.chosen.Since, s.chosen.Until, err = s.due.resolveBy(func() (time.Time, error) { return operations.DatabaseTime(cmd.Context(), "") })
		if err != nil {
			return err
		}
		return do(cmd.Context(), operations)
	}
	return cmd
}

func (s *scheduled) listCommand() *cobra.Command {
	var list listing
	cmd := s.subcommand(&cobra.Command{
		Use:     "list",
		Short:   "List scheduled events, soonest first",
		Example: "  relay scheduled list --type order.reminder --all --json",
	}, func(ctx context.Context, operations *admin.Admin) error {
		return printList(&list, s.app, s.chosen.All, "No scheduled event matches. For those that recur, see `relay scheduled recurring`.", "DUE AT\tID\tTOPIC\tKEY\tTYPE\tBIZ ID\tOCCURRENCE",
			func(after string, limit int) ([]admin.Message, string, error) {
				return operations.Scheduled(ctx, s.chosen, after, limit)
			},
			func(out page, m admin.Message) {
				out.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s", clock(m.DueAt), m.ID, m.Topic, m.Key, m.Type, bizIDOf(m.Tenant, m.BizID), m.Occurrence)
			})
	})
	list.bind(cmd.Flags())
	return cmd
}

func (s *scheduled) cancelCommand() *cobra.Command {
	return s.subcommand(&cobra.Command{
		Use:   "cancel",
		Short: "Delete scheduled events, so that they never go out",
		Long: `Delete the events that ` + "`relay scheduled list`" + ` shows with the same flags. They never go
out, and no record of them is kept. One that is released meanwhile is not counted.`,
		Example: "  relay scheduled cancel --biz-id order-17",
	}, func(ctx context.Context, operations *admin.Admin) error {
		n, err := operations.CancelScheduled(ctx, s.chosen)
		if err != nil {
			return interrupted("cancelled", n, err)
		}
		return s.changed("cancelled", n, "no scheduled event matches, so nothing has changed: see `relay scheduled list`")
	})
}
