package main

import (
	"cmp"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

func (a *app) traceCommand() *cobra.Command {
	var connections connectionFlags
	cmd := &cobra.Command{
		Use:   "trace BIZ_ID",
		Short: "Show what happened to one business operation",
		Long: `Show the timeline of one biz ID: enqueued, published, applied by whom, parked and
why, and each mismatch. It covers the outbox and the inboxes of every database
given. An event with no biz ID of its own is found by its ULID. If a consumer's
database cannot be read, the rest is shown and the exit code is not 0.`,
		Example: "  relay trace order-17 --consumer-database-url postgres://app@localhost/stock",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			operations, err := a.openAdmin(cmd.Context(), &connections)
			if err != nil {
				return err
			}
			steps, unread := operations.Trace(cmd.Context(), args[0])
			if unread != nil && !errors.Is(unread, admin.ErrPartial) {
				return unread
			}
			err = a.print(steps, func(p page) {
				if len(steps) > 0 {
					p.linef("TIME\tWHAT\tWHERE\tTYPE\tID\tDETAIL")
				}
				for _, s := range steps {
					where := "topic " + s.Topic
					if s.Consumer != "" {
						where = "consumer " + s.Consumer
					}
					p.linef("%s\t%s\t%s\t%s\t%s\t%s", clock(s.At), s.What, where, strings.TrimSpace(s.Type+" "+s.Occurrence), cmp.Or(s.ID, "-"), s.Detail)
				}
			})
			if err = cmp.Or(err, unread); err == nil && len(steps) == 0 {
				return answerIsNo("no trace of biz ID %.300q: it never committed, was cancelled, is past retention, or is in another database", args[0])
			}
			return err
		},
	}
	connections.bindConsumers(cmd.Flags())
	return cmd
}
