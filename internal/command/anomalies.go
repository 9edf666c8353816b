package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

// anomalies is what the subcommands of `relay anomalies` share.
type anomalies struct {
	*app
	connections connectionFlags
	chosen      admin.AnomalySelector
}

func (a *app) anomaliesCommand() *cobra.Command {
	n := &anomalies{app: a}
	cmd := &cobra.Command{
		Use:   "anomalies",
		Short: "List or clear skipped records, mismatches and rewinds",
		Long: `List or clear the times that something outside pgonce broke a promise. Each
stays in ` + "`relay status`" + ` and in the metrics until you clear it. KIND is one of:

  skipped   records left the broker or the outbox before a consumer had read them
  mismatch  a message had the identity of an earlier one, but another payload
  rewind    the relay or a reader found the outbox back at an earlier state`,
		Example: `  relay anomalies list
  relay anomalies clear skipped --consumer stock`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	flags := cmd.PersistentFlags()
	flags.Var((*nonEmpty)(&n.chosen.Consumer), "consumer", "only this consumer's")
	flags.Var((*nonEmpty)(&n.chosen.Topic), "topic", "only this topic's")
	flags.Var((*nonEmpty)(&n.chosen.BizID), "biz-id", "only the mismatches of this biz ID")
	flags.Var((*nonEmpty)(&n.chosen.Tenant), "tenant", "only the mismatches of this tenant")
	n.connections.bindConsumers(flags)
	cmd.AddCommand(n.listCommand(), n.clearCommand())
	return cmd
}

// subcommand has cmd open an Admin and call do. It takes a kind as its argument.
func (n *anomalies) subcommand(cmd *cobra.Command, do func(context.Context, *admin.Admin) error) *cobra.Command {
	cmd.Use += " [skipped|mismatch|rewind]"
	cmd.Args = cobra.MaximumNArgs(1)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 1 {
			if n.chosen.Kind = args[0]; args[0] == "" {
				return mistake("the kind is empty: give skipped, mismatch or rewind, or leave it out")
			}
		}
		operations, err := n.openAdmin(cmd.Context(), &n.connections)
		if err != nil {
			return err
		}
		return do(cmd.Context(), operations)
	}
	return cmd
}

func (n *anomalies) listCommand() *cobra.Command {
	var limit int
	cmd := n.subcommand(&cobra.Command{
		Use:   "list",
		Short: "List the anomalies that are not yet cleared, oldest first",
		Example: `  relay anomalies list
  relay anomalies list mismatch --consumer stock --json`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		found, unread := operations.Anomalies(ctx, n.chosen, limit)
		if unread != nil && !errors.Is(unread, admin.ErrPartial) {
			return unread
		}
		return cmp.Or(n.print(found, func(out page) {
			if len(found) == 0 {
				out.linef("No anomaly was found.")
				return
			}
			out.linef("NOTICED\tKIND\tCONSUMER\tTOPIC\tBIZ ID\tID\tDETAIL")
			for _, one := range found {
				out.linef("%s\t%s\t%s\t%s\t%s\t%s\t%s", clock(one.NoticedAt), one.Kind, cmp.Or(one.Consumer, "-"), cmp.Or(one.Topic, "-"),
					bizIDOf(one.Tenant, one.BizID), cmp.Or(one.ID, "-"), one.Detail)
			}
			if len(found) == limit {
				out.linef("There may be more: raise --limit, or narrow the choice.")
			}
		}), unread)
	})
	cmd.Flags().IntVar(&limit, "limit", 100, "the most to list, up to 10000")
	return cmd
}

func (n *anomalies) clearCommand() *cobra.Command {
	cmd := n.subcommand(&cobra.Command{
		Use:   "clear",
		Short: "Say that anomalies are dealt with, which ends their alerts",
		Long: `Say that anomalies are dealt with, which ends their alerts. This mends nothing:
skipped records stay lost, and a parked mismatch stays parked.`,
		Example: `  relay anomalies clear skipped --consumer stock --topic orders
  relay anomalies clear --all`,
	}, func(ctx context.Context, operations *admin.Admin) error {
		cleared, err := operations.ClearAnomalies(ctx, n.chosen)
		if err != nil && cleared > 0 {
			return fmt.Errorf("after clearing %d: %w", cleared, err)
		} else if err != nil {
			return err
		}
		return n.changed("cleared", cleared, "no anomaly matches: see `relay anomalies list`")
	})
	cmd.Flags().BoolVar(&n.chosen.All, "all", false, "everything that no other flag rules out")
	return cmd
}

// anomalyGroups is the last part of the status.
func (p page) anomalyGroups(groups []admin.AnomalyGroup) {
	if len(groups) > 0 {
		p.linef("\nANOMALY\tCOUNT\tCONSUMER\tDATABASE\tTOPIC\tSINCE")
	}
	var onePerKind []admin.AnomalyGroup
	for _, g := range groups {
		count := strconv.FormatInt(g.Count, 10)
		if g.More && g.Count == 0 {
			count = "unknown"
		} else if g.More {
			count += " or more"
		}
		p.linef("%s\t%s\t%s\t%s\t%s\t%s", g.Kind, count, cmp.Or(g.Consumer, "-"), g.Database, cmp.Or(g.Topic, "-"), clock(g.Since))
		if !slices.ContainsFunc(onePerKind, func(seen admin.AnomalyGroup) bool { return seen.Kind == g.Kind }) {
			onePerKind = append(onePerKind, g)
		}
	}
	for _, g := range onePerKind {
		p.linef("\n%s: %s", g.Kind, g.NextStep)
	}
}
