package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
)

const eraseWarning = `--discard gives up the promise "Complete": what was not yet delivered never will be, unless the relay had handed it to the broker already`

func (a *app) eraseCommand() *cobra.Command {
	var request admin.EraseOptions
	var connections connectionFlags
	cmd := &cobra.Command{
		Use:   "erase",
		Short: "Erase the payloads, headers and error texts of a key or a biz ID",
		Long: `Erase the payloads, headers and error texts of a key or a biz ID, for good, in
every database given. Deduplication and publishing go on. Who, when and why are
recorded. The result lists what is out of reach, such as the broker and backups.

While anything is not yet delivered it erases nothing and exits 2, unless
--discard gives that up.`,
		Example: `  relay erase --key customer-17 --dry-run
  relay erase --key customer-17 --reason "request 2291" --consumer-database-url postgres://app@localhost/stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.erase(cmd.Context(), request, &connections) },
	}
	flags := cmd.Flags()
	flags.Var((*nonEmpty)(&request.Key), "key", "the key to erase, in every topic")
	flags.Var((*nonEmpty)(&request.BizID), "biz-id", "the biz ID to erase, instead of a key")
	flags.Var((*nonEmpty)(&request.Tenant), "tenant", "whose key or biz ID it is; without it, no tenant's events are erased")
	flags.StringVar(&request.Reason, "reason", "", "why; required, and kept for good")
	flags.StringVar(&request.By, "by", "", "who decides; your user and host if unset")
	flags.BoolVar(&request.Discard, "discard", false, "also give up what is scheduled, unpublished, or aside in an inbox")
	flags.BoolVar(&request.DryRun, "dry-run", false, "only count")
	flagenv.Bind(flags, "by", "PGONCE_OPERATOR")
	connections.bindConsumers(flags)
	return cmd
}

func (a *app) erase(ctx context.Context, request admin.EraseOptions, connections *connectionFlags) error {
	switch {
	case (request.Key == "") == (request.BizID == ""):
		return mistake("say what to erase with either --key or --biz-id")
	case request.Reason == "" && !request.DryRun:
		return mistake("an erasure is recorded: say why with --reason")
	}
	operations, err := a.openAdmin(ctx, connections)
	if err != nil {
		return err
	}
	request.By = cmp.Or(request.By, operator())
	r, err := operations.Erase(ctx, request)
	if errors.Is(err, admin.ErrInvalid) && r.Undelivered() > 0 {
		return fmt.Errorf("%w with --discard", err)
	}
	if r.Undelivered() > 0 && request.Discard && !request.DryRun {
		a.warn(eraseWarning)
	}
	if err != nil {
		return err
	}
	if len(connections.consumerURLs) == 0 {
		a.warn("no consumer's database was given, so only the outbox's was searched: if consumers have their own, run this again with CONSUMER_DATABASE_URLS")
	}
	result := struct {
		admin.EraseReport
		DryRun bool `json:"dry_run"`
	}{r, request.DryRun}
	err = a.print(result, func(p page) {
		if request.DryRun {
			p.linef("Would be erased:")
		} else {
			p.linef("Erased:")
		}
		p.linef("  events in the outbox\t%d\n  of those, unpublished\t%d\n  scheduled events\t%d", r.Events, r.Unpublished, r.Scheduled)
		p.linef("  archived events\t%d\n  messages aside in inboxes\t%d", r.Archived, r.Aside)
		p.linef("  sagas\t%d\n  of those, not ended\t%d", r.Sagas, r.OpenSagas)
		if !request.DryRun {
			p.linef("  error texts\t%d", r.Texts)
		} else if r.Undelivered() > 0 && !request.Discard {
			p.linef("%d of these are not yet delivered, so erasing needs --discard.", r.Undelivered())
		}
		p.linef("Out of reach:")
		for _, place := range r.OutOfReach {
			p.linef("  - %s", place)
		}
	})
	if err == nil && r.Events+r.Scheduled+r.Archived+r.Aside+r.Sagas+r.Texts == 0 {
		return answerIsNo("nothing matches: it is erased already, is past retention, is a tenant's (add --tenant), or is in another database")
	}
	return err
}
