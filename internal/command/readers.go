package command

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (a *app) readersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "readers",
		Short: "List or drop the consumers that read the outbox themselves",
		Long: `List or drop the consumers that read the outbox themselves, with inbox.FromOutbox.
Retention waits for the slowest of them, and for the relay once one has run.`,
		Example: `  relay readers list
  relay readers drop --consumer stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.listReadersCommand(), a.dropReaderCommand())
	return cmd
}

func (a *app) listReadersCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the readers, the slowest first",
		Long: `List the readers, the slowest first. CAN MOVE says that the relay publishes all that
a reader has still to read, so it may go on from the broker.`,
		Example: `  relay readers list --json`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connectionFlags{})
			if err != nil {
				return err
			}
			status, err := operations.Status(cmd.Context())
			if err != nil {
				return err
			}
			return a.print(status.Readers, func(p page) {
				if p.readers(status.Readers); len(status.Readers) == 0 {
					p.linef("No consumer reads this outbox itself.")
				}
			})
		},
	}
}

func (a *app) dropReaderCommand() *cobra.Command {
	var o admin.DropReaderOptions
	cmd := &cobra.Command{
		Use:   "drop",
		Short: "Have retention wait no longer for a reader, or for the relay",
		Long: `Have retention wait no longer for a reader that is gone for good or has moved to the
broker. With --relay, leave the outbox to its readers. Whichever runs again counts again.`,
		Example: `  relay readers drop --consumer stock
  relay readers drop --relay`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connectionFlags{})
			if err != nil {
				return err
			}
			var n int64
			if dropped, err := operations.DropReader(cmd.Context(), o); err != nil {
				return err
			} else if dropped {
				n = 1
			}
			if n > 0 && o.Force {
				a.warn("what it has not dealt with now expires undelivered")
			}
			return a.changed("dropped", n, "there is no such reader: see `relay readers list`")
		},
	}
	flags := cmd.Flags()
	flags.Var((*nonEmpty)(&o.Consumer), "consumer", "the reader's consumer name")
	flags.Var((*nonEmpty)(&o.Inbox), "inbox", "its inbox as listed, where readers share a name")
	flags.BoolVar(&o.Relay, "relay", false, "drop the relay instead")
	flags.BoolVar(&o.Force, "force", false, "drop it although it has events that it will get in no other way")
	return cmd
}

func (p page) readers(readers []admin.Reader) {
	if len(readers) > 0 {
		p.linef("READER\tINBOX\tTOPICS\tPOSITION\tUNREAD\tSTATE\tCAN MOVE")
	}
	for _, r := range readers {
		unread, state := fmt.Sprint(r.Unread), "running"
		if r.Estimated {
			unread = "about " + unread
		}
		if !r.Running {
			state = "away for " + age(r.AwaySeconds)
		}
		p.linef("%s\t%s\t%s\t%d\t%s\t%s\t%t", r.Consumer, r.Inbox, strings.Join(r.Topics, ","), r.Position, withOldest(unread, r.OldestUnreadSeconds), state, r.CanMove)
	}
}
