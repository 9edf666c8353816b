package command

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (a *app) traceCommand() *cobra.Command {
	var connections connectionFlags
	var options admin.TraceOptions
	cmd := &cobra.Command{
		Use:   "trace BIZ_ID|KEY|ID|CORRELATION",
		Short: "Show what happened to one business operation and what followed from it, or to a key",
		Long: `Show the timeline of a biz ID, a key or an event's ID: enqueued, published, applied
by whom, parked and why, retried by whom, and each mismatch. It covers the outbox
and the inboxes of every database given. If a consumer's database cannot be read,
the rest is shown and the exit code is not 0.

For a biz ID, an event's ID or a correlation it also shows the other events of that
correlation, whichever of those databases enqueued them.

A biz ID is found at once, and its correlation among the newest 10000 events. Any
other name takes a search of whole tables.`,
		Example: "  relay trace order-17 --consumer-database-url postgres://app@localhost/stock",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connections)
			if err != nil {
				return err
			}
			steps, unread := operations.TraceWith(cmd.Context(), args[0], options)
			if unread != nil && !errors.Is(unread, admin.ErrPartial) {
				return unread
			}
			err = a.print(steps, func(p page) {
				if len(steps) > 0 {
					p.linef("TIME\tWHAT\tWHERE\tTYPE\tBIZ ID\tID\tDETAIL")
				}
				for _, s := range steps {
					where := "topic " + s.Topic
					if s.Consumer != "" {
						where = "consumer " + s.Consumer
					} else if s.Topic == "" {
						where = "database " + s.Database
					}
					detail := s.Detail
					if s.Cause != "" && (s.What == "enqueued" || s.What == "scheduled") {
						detail = strings.TrimSuffix("caused by "+s.Cause+"; "+detail, "; ")
					}
					p.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s", clock(s.At), s.What, where, strings.TrimSpace(s.Type+" "+s.Occurrence),
						bizIDOf(s.Tenant, s.BizID), cmp.Or(s.ID, "-"), detail)
				}
			})
			if err = cmp.Or(err, unread); err == nil && len(steps) == 0 {
				return answerIsNo("no trace of %.300q: it never committed, was cancelled, is past retention (try --archives), is a tenant's key (add --tenant), or is in another database", args[0])
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&options.Search, "search", false, "search all events for this key and for its correlation, not only the newest 10000, even if it is a biz ID")
	cmd.Flags().BoolVar(&options.Archives, "archives", false, "also read the archive tables, from end to end")
	bindTenant(cmd.Flags(), &options.Tenant)
	connections.bindConsumers(cmd.Flags())
	return cmd
}
