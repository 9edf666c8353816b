package command

import (
	"cmp"
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (p *parked) groupsCommand() *cobra.Command {
	return p.subcommand(&cobra.Command{
		Use:   "groups",
		Short: "Count failed messages by type and cause",
		Long: `Count the parked and retrying messages by type and error, the largest group first:
those of the outbox and of every consumer, or with --consumer of that one.

In an error, <*> stands for an ID, a number, an address, a time or a quoted value.
Give a group's ID to list, retry or discard as --group, with its --consumer.`,
		Example: `  relay parked groups
  relay parked retry --consumer stock --group 3f9a0c51d2`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		groups, err := operations.ParkedGroups(ctx, p.chosen, admin.ParkedGroupOptions{Everywhere: true})
		if err != nil && !errors.Is(err, admin.ErrPartial) {
			return err
		}
		return cmp.Or(p.print(groups, func(out page) {
			if len(groups) == 0 {
				out.linef("Nothing is parked or retrying in the databases that were read.")
				return
			}
			out.linef("GROUP\tCONSUMER\tPARKED\tRETRYING\tSINCE\tTYPE\tERROR")
			for _, g := range groups {
				out.linef("%s\t%s\t%d\t%d\t%s\t%s\t%s", cmp.Or(g.ID, "-"), cmp.Or(g.Consumer, "(outbox)"), g.Count, g.Retrying, clock(g.First), g.Type, g.Error)
			}
			if first := groups[0]; first.ID != "" { // As bytes, a command is never cut.
				out.linef("\nSee one of the first group: %s", []byte(p.relative("show", first.Consumer, "--group", first.ID)))
				out.linef("Once its cause is mended:   %s", []byte(p.relative("retry", first.Consumer, "--group", first.ID)))
			}
		}), err)
	})
}
