package command

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/user"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
)

const (
	discardOutboxWarning = `this gives up the promise "Complete": the discarded events never reach the broker, and later events of their keys go ahead`
	discardInboxWarning  = `this gives up the promises "Complete" and "Ordered": the discarded messages are never applied, even if replayed, and later messages of their keys go ahead`
	forceWarning         = `--force gives up the promise "Once": a mismatch, or a message older than the inbox's retention, may apply its operation a second time`
)

func (p *parked) retryCommand() *cobra.Command {
	var r admin.RetryOptions
	cmd := p.subcommand(&cobra.Command{
		Use:   "retry",
		Short: "Give parked messages a fresh start, in their keys' order",
		Long: `Give parked messages a fresh start. This only marks them: the active relay or a
running consumer takes each, and then the ones held behind it.

A message that was intercepted may crash its consumer again. It is retried only
by its ID, --biz-id or --seq, or with --intercepted.`,
		Example: `  relay parked retry --topic orders
  relay parked retry --consumer stock --error "no such product" --since 2h
  relay parked retry --consumer stock --all`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		r.By = cmp.Or(r.By, operator())
		n, err := operations.Retry(ctx, p.chosen, r)
		if err != nil {
			return interrupted("retried", n, err)
		}
		if r.Force && n > 0 && p.chosen.Consumer != "" {
			p.warn(forceWarning)
		}
		if m, found, err := operations.Show(ctx, p.chosen); err == nil && found && m.Unprovable {
			p.warn("mismatches and other unprovable messages stay parked: their operations may have been applied before, and need --force")
		}
		intercepted := p.chosen
		intercepted.Intercepted = true
		if p.chosen.Consumer != "" {
			if left, err := operations.Parked(ctx, intercepted, 1); err == nil && len(left) > 0 {
				p.warn("intercepted messages were not retried, because they may crash the consumer: see `" + p.relative("list", p.chosen.Consumer, "--intercepted") +
					"`, and retry with --intercepted")
				// Something did match, so scripts get the exit code 0 even if that was all.
				return p.print(map[string]any{"retried": n}, func(out page) { out.linef("retried: %d", n) })
			}
		}
		return p.changed("retried", n, "no parked message was retried, so nothing has changed: "+p.whereToLook())
	})
	bindBy(cmd, &r.By)
	cmd.Flags().BoolVar(&r.Force, "force", false, "also retry mismatches and messages older than the inbox's retention, which may apply an operation twice")
	return cmd
}

func (p *parked) discardCommand() *cobra.Command {
	var d admin.DiscardOptions
	cmd := p.subcommand(&cobra.Command{
		Use:   "discard",
		Short: "Give parked messages up for good, and record who and why",
		Long: `Give parked messages up for good. Who, when and why are recorded, and shown by
` + "`relay trace`" + `. This gives up the promise that every event is delivered; the
messages held behind a discarded one then go ahead.`,
		Example: `  relay parked discard --biz-id order-17 --reason "refunded by hand"`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		if d.Reason == "" {
			return mistake("a discard is recorded: say why with --reason")
		}
		d.By = cmp.Or(d.By, operator())
		n, err := operations.Discard(ctx, p.chosen, d)
		switch {
		case n > 0 && p.chosen.Consumer == "":
			p.warn(discardOutboxWarning)
		case n > 0:
			p.warn(discardInboxWarning)
		}
		if err != nil {
			return interrupted("discarded", n, err)
		}
		return p.changed("discarded", n, "no parked message matches, so nothing has changed: "+p.whereToLook()+", and add --waiting for one that is not parked")
	})
	cmd.Flags().StringVar(&d.Reason, "reason", "", "why; required")
	cmd.Flags().BoolVar(&d.Waiting, "waiting", false, "also discard matching messages that are held or being retried; implied by an ID or --seq")
	bindBy(cmd, &d.By)
	return cmd
}

func (p *parked) whereToLook() string {
	if p.chosen.Consumer == "" {
		return "without --consumer this is about the outbox; see `" + p.relative("groups", "") + "`"
	}
	return "see `" + p.relative("list", p.chosen.Consumer) + "`"
}

// interrupted says how far a command that works in batches had got.
func interrupted(verb string, n int64, err error) error {
	if n == 0 {
		return err
	}
	return fmt.Errorf("%d were %s, and running this again takes the rest: %w", n, verb, err)
}

func bindBy(cmd *cobra.Command, by *string) {
	cmd.Flags().StringVar(by, "by", "", "who decides; your user and host if unset")
	flagenv.Bind(cmd.Flags(), "by", "PGONCE_OPERATOR")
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
