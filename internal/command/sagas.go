package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

// sagas is what `relay sagas` and its subcommands share.
type sagas struct {
	*app
	connections connectionFlags
	chosen      admin.SagaSelector
}

func (a *app) sagasCommand() *cobra.Command {
	s := &sagas{app: a}
	cmd := s.subcommand(&cobra.Command{
		Use:   "sagas",
		Short: "Count sagas by name and step, list the stuck ones, or show one",
		Long: `Count the sagas of every database given, by name and step. A count stops at
10,000 of a name, and then has a plus sign.`,
		Example: `  relay sagas
  relay sagas list --idle-for 15m
  relay sagas show order-17`,
		Args: cobra.NoArgs,
	}, s.count)
	s.connections.bindConsumers(cmd.PersistentFlags())
	cmd.AddCommand(s.listCommand(), s.showCommand())
	return cmd
}

// subcommand has cmd open an Admin and call do.
func (s *sagas) subcommand(cmd *cobra.Command, do func(context.Context, *admin.Admin) error) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 {
			if s.chosen.ID = args[0]; args[0] == "" {
				return mistake("the ID is empty: give one from `relay sagas list`")
			}
		}
		operations, err := s.openAdmin(cmd.Context(), &s.connections)
		if err != nil {
			return err
		}
		return do(cmd.Context(), operations)
	}
	return cmd
}

func (s *sagas) bindChoice(cmd *cobra.Command) {
	cmd.Flags().Var((*nonEmpty)(&s.chosen.Name), "name", "only sagas of this name")
	cmd.Flags().Var((*nonEmpty)(&s.chosen.Consumer), "consumer", "only this consumer's")
	cmd.Flags().Var((*nonEmpty)(&s.chosen.Tenant), "tenant", "only this tenant's")
}

// printPartial prints a result unless unread leaves none. What is left out is still an error.
func (s *sagas) printPartial(result any, unread error, text func(page)) error {
	if unread != nil && !errors.Is(unread, admin.ErrPartial) {
		return unread
	}
	return cmp.Or(s.print(result, text), unread)
}

func (s *sagas) count(ctx context.Context, operations *admin.Admin) error {
	counts, err := operations.CountSagas(ctx)
	return s.printPartial(counts, err, func(p page) {
		if len(counts) == 0 {
			p.linef("There is no saga in the databases given.")
			return
		}
		p.linef("SAGA\tCONSUMER\tSTATUS\tSTEP\tCOUNT\tSTUCK\tLONGEST IDLE")
		for _, c := range counts {
			count := fmt.Sprint(c.Count)
			if c.More {
				count += "+"
			}
			p.linef("%s\t%s\t%s\t%s\t%s\t%d\t%s", c.Name, c.Consumer, c.Status, cmp.Or(c.Step, "-"), count, c.Stuck, idle(c.IdleSeconds))
		}
	})
}

func idle(seconds float64) string {
	if seconds == 0 {
		return "-"
	}
	return age(seconds)
}

func (s *sagas) listCommand() *cobra.Command {
	var idleFor duration
	var limit int
	cmd := s.subcommand(&cobra.Command{
		Use:     "list",
		Short:   "List the sagas that have not ended, the longest idle first",
		Example: "  relay sagas list --name checkout --idle-for 15m\n  relay sagas list --status failed",
		Args:    cobra.NoArgs,
	}, func(ctx context.Context, operations *admin.Admin) error {
		s.chosen.IdleFor = idleFor.Duration
		found, err := operations.Sagas(ctx, s.chosen, limit)
		if len(found) == limit {
			defer s.warn("there may be more: narrow the choice, or raise --limit")
		}
		return s.printPartial(found, err, func(p page) {
			if len(found) == 0 {
				p.linef("No saga matches.")
				return
			}
			p.linef("SAGA\tTENANT\tID\tSTATUS\tSTEP\tIDLE\tDEADLINES")
			for _, g := range found {
				p.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s", g.Name, cmp.Or(g.Tenant, "-"), g.ID, statusOf(g), cmp.Or(g.Step, "-"), idle(g.IdleSeconds), deadlinesOf(g))
			}
		})
	})
	s.bindChoice(cmd)
	flags := cmd.Flags()
	flags.Var((*nonEmpty)(&s.chosen.Step), "step", "only those at this step")
	flags.Var((*nonEmpty)(&s.chosen.Status), "status", "only those that are unstarted, running, completed, failed, expired or erased")
	flags.BoolVar(&s.chosen.Stuck, "stuck", false, "only those that have taken no step for longer than their own StuckAfter")
	flags.Var(&idleFor, "idle-for", "only those that have taken no step for this long, such as 15m or 2d")
	flags.IntVar(&limit, "limit", 100, "the most to list, up to 10000")
	return cmd
}

func statusOf(g admin.Saga) string {
	if g.Stuck {
		return g.Status + ", stuck"
	}
	return g.Status
}

func deadlinesOf(g admin.Saga) string {
	var each []string
	for _, d := range g.Deadlines {
		each = append(each, d.Name+" at "+clock(d.DueAt))
	}
	return listOrDash(each)
}

func listOrDash(items []string) string { return cmp.Or(strings.Join(items, ", "), "-") }

func (s *sagas) showCommand() *cobra.Command {
	const most = 100
	cmd := s.subcommand(&cobra.Command{
		Use:     "show ID",
		Short:   "Show a saga's history and state, and what it waits for",
		Long:    "Show a saga's history and state, and what it waits for. Sagas of several names or tenants may have one ID.",
		Example: "  relay sagas show order-17",
		Args:    cobra.ExactArgs(1),
	}, func(ctx context.Context, operations *admin.Admin) error {
		found, err := operations.Sagas(ctx, s.chosen, most)
		if len(found) == most {
			defer s.warn("there may be more with this ID: add --tenant or --name")
		}
		err = s.printPartial(found, err, func(p page) {
			for i, g := range found {
				if i > 0 {
					p.linef("")
				}
				showSaga(p, g)
			}
		})
		if err == nil && len(found) == 0 {
			return answerIsNo("no saga has ID %.300q: it never started, is past retention, or is in another database", s.chosen.ID)
		}
		return err
	})
	s.bindChoice(cmd)
	return cmd
}

func showSaga(p page, g admin.Saga) {
	p.linef("Saga\t%s %s, of consumer %s in database %s", g.Name, g.ID, g.Consumer, g.Database)
	if g.Tenant != "" {
		p.linef("Tenant\t%s", g.Tenant)
	}
	p.linef("Status\t%s", statusOf(g))
	if g.EndedAt.IsZero() {
		p.linef("Waits\t%s, for %s", g.Step, age(g.IdleSeconds))
		p.linef("Deadlines\t%s\nIf it fails\t%s", deadlinesOf(g), listOrDash(g.Compensations))
	} else {
		p.linef("Since\t%s", clock(g.EndedAt))
	}
	if len(g.Early) > 0 {
		p.linef("Kept for the start\t%s", listOrDash(g.Early))
	}
	if g.State != nil {
		p.linef("State, version %d\t%s", g.Version, string(g.State))
	}
	for i, e := range g.History {
		if i == 0 {
			p.linef("\nTIME\tWHAT\tTYPE\tBIZ ID\tSENT\tDETAIL")
		}
		p.linef("%s\t%s\t%s\t%s\t%s\t%s", clock(e.At), e.What, cmp.Or(e.Type, "-"), cmp.Or(e.BizID, "-"), listOrDash(e.Sent), e.Detail)
		if i == 0 && g.HistoryOmitted > 0 {
			p.linef("…\t%d more\t\t\t\t", g.HistoryOmitted)
		}
	}
}
