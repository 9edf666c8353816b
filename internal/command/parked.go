package command

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/shell"
)

// parked is what the subcommands of `relay parked` share.
type parked struct {
	*app
	connections connectionFlags
	chosen      admin.Selector
	within      timeRange
}

func (a *app) parkedCommand() *cobra.Command {
	p := &parked{app: a}
	cmd := &cobra.Command{
		Use:   "parked",
		Short: "Group, list, show, retry, discard or park stuck messages",
		Long: `Group, list, show, retry, discard or park stuck messages: the outbox's, or with
--consumer those of an inbox. A message must match every flag that is given.`,
		Example: `  relay parked groups
  relay parked retry --consumer stock --all`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().Var((*nonEmpty)(&p.chosen.Consumer), "consumer", "work on this consumer's inbox instead of the outbox")
	bindSelector(cmd.PersistentFlags(), &p.chosen)
	cmd.PersistentFlags().Int64Var(&p.chosen.Seq, "seq", 0, "only the inbox's message with this number, for those that share an ID")
	refuseSecondValue(cmd.PersistentFlags().Lookup("seq"))
	cmd.PersistentFlags().Var((*nonEmpty)(&p.chosen.Group), "group", "only the group with this ID, from relay parked groups")
	cmd.PersistentFlags().Var((*nonEmpty)(&p.chosen.Error), "error", "only those whose error contains this text, letter for letter")
	cmd.PersistentFlags().Var(&p.within.since, "since", "only those parked at or after this time, such as 2030-01-31T15:04:05Z, or this long ago, such as 2h")
	cmd.PersistentFlags().Var(&p.within.until, "until", "only those parked before this time, or this long ago")
	cmd.PersistentFlags().BoolVar(&p.chosen.Intercepted, "intercepted", false, "only the inbox's messages that an operator has parked by their identity")
	p.connections.bindConsumers(cmd.PersistentFlags())
	cmd.AddCommand(p.groupsCommand(), p.listCommand(), p.showCommand(), p.retryCommand(), p.discardCommand(), p.parkCommand())
	return cmd
}

// subcommand has cmd open an Admin and call do. It also gives cmd an optional
// argument, which means the same as --id.
func (p *parked) subcommand(cmd *cobra.Command, do func(context.Context, *admin.Admin) error) *cobra.Command {
	cmd.Use += " [ID]"
	cmd.Args = cobra.MaximumNArgs(1)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 1 {
			if p.chosen.ID != "" || args[0] == "" {
				return mistake("give one ID, as the argument or with --id")
			}
			p.chosen.ID = args[0]
		}
		if cmd.Flags().Changed("seq") && p.chosen.Seq == 0 {
			return mistake("--seq is 0: give a number from `relay parked list`, or leave the flag out")
		}
		operations, err := p.openAdmin(cmd.Context(), &p.connections)
		if err != nil {
			return err
		}
		p.chosen.Since, p.chosen.Until, err = p.within.resolveBy(func() (time.Time, error) { return operations.DatabaseTime(cmd.Context(), p.chosen.Consumer) })
		if err != nil {
			return err
		}
		return do(cmd.Context(), operations)
	}
	return cmd
}

// relative returns the command line of another subcommand, for the same outbox or inbox.
func (p *parked) relative(subcommand, consumer string, more ...string) string {
	args := []string{"relay", "parked", subcommand}
	if consumer != "" {
		args = append(args, "--consumer", consumer)
	}
	if p.schema != schema.Default {
		args = append(args, "--schema", p.schema)
	}
	if p.connections.consumerSchema != "" {
		args = append(args, "--consumer-schema", p.connections.consumerSchema)
	}
	return shell.Join(append(args, more...)...)
}
