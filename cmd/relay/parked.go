package main

import (
	"cmp"
	"context"
	"maps"
	"os"
	"os/user"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	discardOutboxWarning = `this sets aside the promise "Complete": the discarded events never reach the broker, and later events of their keys go ahead`
	discardInboxWarning  = `this sets aside the promises "Complete" and "Ordered": the discarded messages are never applied, even if replayed, and later messages of their keys go ahead`
	forceWarning         = `--force sets aside the promise "Once": a mismatch, or a message older than the inbox's retention, may apply its operation a second time`

	shownPayloadBytes = 64 << 10
)

// parked is what the subcommands of `relay parked` share.
type parked struct {
	*app
	connections connectionFlags
	chosen      admin.Selector
}

func (a *app) parkedCommand() *cobra.Command {
	p := &parked{app: a}
	cmd := &cobra.Command{
		Use:   "parked",
		Short: "List, show, retry, discard or park stuck messages",
		Long: `List, show, retry, discard or park stuck messages: the outbox's, or with
--consumer those of an inbox. A message must match every flag that is given.`,
		Example: `  relay parked list
  relay parked retry --consumer stock --all`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().Var((*nonEmpty)(&p.chosen.Consumer), "consumer", "work on this consumer's inbox instead of the outbox")
	bindSelector(cmd.PersistentFlags(), &p.chosen)
	cmd.PersistentFlags().Int64Var(&p.chosen.Seq, "seq", 0, "only the inbox's message with this number, for those that share an ID")
	p.connections.bindConsumers(cmd.PersistentFlags())
	cmd.AddCommand(p.listCommand(), p.showCommand(), p.retryCommand(), p.discardCommand(), p.parkCommand())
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
		return do(cmd.Context(), operations)
	}
	return cmd
}

func (p *parked) listCommand() *cobra.Command {
	var limit int
	cmd := p.subcommand(&cobra.Command{
		Use:   "list",
		Short: "List parked messages, then those that are held or being retried",
		Example: `  relay parked list
  relay parked list --consumer stock --topic orders --json`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		messages, err := operations.Parked(ctx, p.chosen, limit)
		if err != nil {
			return err
		}
		return p.print(messages, func(out page) {
			if len(messages) == 0 {
				out.linef("Nothing is parked or held.")
				return
			}
			out.linef("STATE\tID\tTOPIC\tKEY\tTYPE\tBIZ ID\tPARKED AT\tSEQ\tREASON")
			for _, m := range messages {
				out.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s", m.State, cmp.Or(m.ID, "-"), m.Topic, m.Key, m.Type, m.BizID,
					clock(m.ParkedAt), seqOf(m), m.Reason)
			}
			if shareAnIdentity(messages) {
				out.linef("Some of these are different payloads of one operation: choose among them with --seq.")
			}
			if len(messages) == limit {
				out.linef("There may be more: raise --limit, or narrow the choice.")
			}
		})
	})
	cmd.Flags().IntVar(&limit, "limit", 100, "the most to list, up to 10000")
	return cmd
}

func seqOf(m admin.Message) string {
	if m.Seq == 0 {
		return "-"
	}
	return strconv.FormatInt(m.Seq, 10)
}

// shareAnIdentity reports whether two messages of an inbox do, as a mismatch does with the first payload.
func shareAnIdentity(messages []admin.Message) bool {
	seen := map[[4]string]bool{}
	for _, m := range messages {
		identity := [4]string{m.Source, m.Type, m.BizID, m.Occurrence}
		if m.Seq != 0 && seen[identity] {
			return true
		}
		seen[identity] = true
	}
	return false
}

func (p *parked) showCommand() *cobra.Command {
	return p.subcommand(&cobra.Command{
		Use:   "show",
		Short: "Show the first message that matches, with its headers and payload",
		Example: `  relay parked show --biz-id order-17
  relay parked show --consumer stock --key order-17 --json | jq -r .payload | base64 -d`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		m, found, err := operations.Show(ctx, p.chosen)
		if err != nil {
			return err
		}
		if !found {
			return answerIsNo("no parked or held message matches: see `relay parked list`")
		}
		if matches, err := operations.Parked(ctx, p.chosen, 2); err == nil && shareAnIdentity(matches) {
			p.warn("other payloads of this operation match too: see `relay parked list`, and choose with --seq")
		}
		return p.print(m, func(out page) { out.message(m) })
	})
}

func (p page) message(m admin.Message) {
	for _, field := range [][2]string{
		{"state", m.State}, {"consumer", m.Consumer}, {"seq", seqOf(m)}, {"id", m.ID}, {"source", m.Source}, {"type", m.Type}, {"biz ID", m.BizID},
		{"occurrence", m.Occurrence}, {"topic", m.Topic}, {"key", m.Key}, {"origin", m.Origin},
		{"time", clock(m.Time)}, {"parked at", clock(m.ParkedAt)}, {"retry at", clock(m.RetryAt)},
	} {
		if field[1] != "" && field[1] != "-" {
			p.linef("%s\t%s", field[0], field[1])
		}
	}
	if m.Attempts > 0 {
		p.linef("attempts\t%d", m.Attempts)
	}
	if m.Unprovable {
		p.linef("unprovable\tit may have been applied before, so a retry needs --force")
	}
	// As bytes, these two are not cut to the size of a cell.
	p.linef("reason\t%s", []byte(safe.Text(m.Reason, shownPayloadBytes)))
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		p.linef("header\t%s: %s", name, m.Headers[name])
	}
	if m.Tombstone {
		p.linef("payload\tnone: this is a tombstone")
		return
	}
	p.linef("payload\t%d bytes\n%s", m.Bytes, []byte(safe.Text(string(m.Payload), shownPayloadBytes)))
}

func (p *parked) retryCommand() *cobra.Command {
	var force bool
	var by string
	cmd := p.subcommand(&cobra.Command{
		Use:   "retry",
		Short: "Give parked messages a fresh start, in their keys' order",
		Long: `Give parked messages a fresh start. This only marks them: the active relay or a
running consumer takes each, and then the ones held behind it.`,
		Example: `  relay parked retry --topic orders
  relay parked retry --consumer stock --all`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		n, err := operations.Retry(ctx, p.chosen, admin.RetryOptions{Force: force, By: cmp.Or(by, operator())})
		if err != nil {
			return err
		}
		if force && n > 0 && p.chosen.Consumer != "" {
			p.warn(forceWarning)
		}
		if m, found, err := operations.Show(ctx, p.chosen); err == nil && found && m.Unprovable {
			p.warn("mismatches and other unprovable messages stay parked: their operations may have been applied before, and need --force")
		}
		return p.changed("retried", n, "no parked message was retried: see `relay parked list`")
	})
	cmd.Flags().BoolVar(&force, "force", false, "also retry mismatches and messages older than the inbox's retention, which may apply an operation twice")
	cmd.Flags().StringVar(&by, "by", "", "who asks, for the trace; your user and host if unset")
	flagenv.Bind(cmd.Flags(), "by", "PGONCE_OPERATOR")
	return cmd
}

func (p *parked) discardCommand() *cobra.Command {
	var d admin.DiscardOptions
	cmd := p.subcommand(&cobra.Command{
		Use:   "discard",
		Short: "Give parked messages up for good, and record who and why",
		Long: `Give parked messages up for good. Who, when and why are recorded, and shown by
` + "`relay trace`" + `. This sets aside the promise that every event is delivered; the
messages held behind a discarded one then go ahead.`,
		Example: `  relay parked discard --biz-id order-17 --reason "refunded by hand"`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		if d.Reason == "" {
			return mistake("a discard is recorded: say why with --reason")
		}
		d.By = cmp.Or(d.By, operator())
		n, err := operations.Discard(ctx, p.chosen, d)
		switch {
		case err != nil:
			return err
		case n > 0 && p.chosen.Consumer == "":
			p.warn(discardOutboxWarning)
		case n > 0:
			p.warn(discardInboxWarning)
		}
		return p.changed("discarded", n, "no parked message matches: see `relay parked list`, and add --waiting for one that is not parked")
	})
	cmd.Flags().StringVar(&d.Reason, "reason", "", "why; required")
	cmd.Flags().StringVar(&d.By, "by", "", "who decides; your user and host if unset")
	cmd.Flags().BoolVar(&d.Waiting, "waiting", false, "also discard matching messages that are held or being retried; implied by an ID or --seq")
	flagenv.Bind(cmd.Flags(), "by", "PGONCE_OPERATOR")
	return cmd
}

func operator() string {
	name := "unknown"
	if current, err := user.Current(); err == nil {
		name = current.Username
	}
	host, _ := os.Hostname()
	return name + "@" + host
}

func (p *parked) parkCommand() *cobra.Command {
	var reason string
	cmd := p.subcommand(&cobra.Command{
		Use:   "park",
		Short: "Stop a message until it is retried or discarded",
		Long: `Stop a message until it is retried or discarded. Later ones of its key are held.

For a message that crashes its consumer, give --consumer, --source, --type,
--biz-id and any --occurrence from the consumer's log. It is then parked on
arrival, before any handler sees it.

In the outbox, only the first unpublished event of a key can be parked: one that
the relay is retrying, or any while no relay is active.`,
		Example: `  relay parked park --consumer stock --source order-service --type order.placed --biz-id order-17`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		n, err := operations.Park(ctx, p.chosen, reason)
		if err != nil {
			return err
		}
		ifNone := "no event that matches can be parked: it must be the first unpublished one of its key, and while a relay is active, one that it is retrying"
		if p.chosen.Consumer != "" {
			ifNone = "no message that matches can be parked: it is applied or parked already, or has not arrived and needs --source, --type and --biz-id"
		}
		return p.changed("parked", n, ifNone)
	})
	cmd.Flags().StringVar(&reason, "reason", "", "why, for the listing")
	return cmd
}
