package command

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

const reconcileWarning = `this gives up the promise "Ordered": the repaired events arrive after newer events of their keys`

type reconcileOptions struct {
	connectionFlags
	timeRange
	consumer string
	grace    duration
	repair   bool
	limit    int
}

type reconcileResult struct {
	Consumer string `json:"consumer"`
	admin.ReconcileReport
	Events     []admin.Message `json:"missing_events"`
	Mismatches []admin.Message `json:"mismatched_events"`
}

func (a *app) reconcileCommand() *cobra.Command {
	o := &reconcileOptions{grace: duration{Duration: time.Minute, mayBeZero: true}}
	cmd := &cobra.Command{
		Use:   "reconcile",
		Short: "Find published events that a consumer never got",
		Long: `Compare the outbox with a consumer's inbox, and list the events that were
published but are neither applied, parked nor still in flight. It exits 3 if there
are any, also when it has repaired them, and for mismatches: events that are not
applied because another payload has claimed their biz ID.

` + a.broker.kafkaOr("Give Kafka's addresses: without them the consumer's lag is unknown", "A consumer's lag is read only from Kafka. With BROKER it is unknown") + `, and only
--grace separates late from lost.`,
		Example: `  relay reconcile --consumer stock --consumer-database-url postgres://app@localhost/stock --since 24h
  relay reconcile --consumer stock --since 2030-01-31 --repair`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.reconcile(cmd.Context(), o) },
	}
	flags := cmd.Flags()
	flags.Var((*nonEmpty)(&o.consumer), "consumer", "the consumer's name; required")
	flags.Var(&o.grace, "grace", "how long a published event counts as in flight, on top of the consumer's lag")
	flags.BoolVar(&o.repair, "repair", false, "publish the missing events again; they arrive after newer events of their keys")
	flags.IntVar(&o.limit, "limit", 1000, "the most missing events to list; all are counted and repaired")
	o.bind(flags)
	o.bindConsumers(flags)
	a.bindBroker(&o.connectionFlags, flags)
	return cmd
}

func (a *app) reconcile(ctx context.Context, o *reconcileOptions) error {
	if o.consumer == "" {
		return mistake("say whose inbox to compare with --consumer; `relay status` lists the consumers")
	}
	operations, err := a.openAdmin(ctx, &o.connectionFlags)
	if err != nil {
		return err
	}
	result := reconcileResult{Consumer: o.consumer, Events: []admin.Message{}, Mismatches: []admin.Message{}}
	request := admin.ReconcileOptions{
		Consumer: o.consumer, Grace: cmp.Or(o.grace.Duration, -1), Repair: o.repair,
		OnMissing: keepUpTo(o.limit, &result.Events), OnMismatch: keepUpTo(o.limit, &result.Mismatches),
	}
	if request.Since, request.Until, err = o.resolve(ctx, a); err != nil {
		return err
	}
	var wipe func()
	request.Progress, wipe = a.progress("comparing")
	result.ReconcileReport, err = operations.Reconcile(ctx, request)
	wipe()
	if result.Repaired > 0 {
		a.warn(reconcileWarning)
	}
	if err != nil && result.Checked > 0 {
		return fmt.Errorf("after %d events, of which %d were missing and %d repaired: %w", result.Checked, result.Missing, result.Repaired, err)
	} else if err != nil {
		return err
	}
	switch err := a.print(result, func(p page) { p.reconciled(result) }); {
	case err != nil || result.Missing+result.Mismatched == 0:
		return err
	case result.Mismatched > 0:
		return answerIsNo("%d missing, and %d not applied because another payload has their biz ID: give each operation a biz ID of its own, and enqueue those again",
			result.Missing, result.Mismatched)
	case o.repair:
		return answerIsNo("%d missing, and queued for the relay to publish again", result.Missing)
	}
	return answerIsNo("%d missing: add --repair to publish them again", result.Missing)
}

func keepUpTo(limit int, kept *[]admin.Message) func(context.Context, admin.Message) error {
	return func(_ context.Context, m admin.Message) error {
		if len(*kept) < limit {
			*kept = append(*kept, m)
		}
		return nil
	}
}

func (p page) reconciled(r reconcileResult) {
	p.unapplied("MISSING", r.Events, r.Missing)
	p.unapplied("MISMATCHED", r.Mismatches, r.Mismatched)
	p.linef("checked\t%d\napplied\t%d\nparked, held or retrying\t%d\ndiscarded\t%d", r.Checked, r.Applied, r.Aside, r.Discarded)
	p.linef("in flight\t%d\npast the inbox's retention\t%d\nmismatched\t%d\nmissing\t%d", r.InFlight, r.Expired, r.Mismatched, r.Missing)
	p.linef("repaired\t%d\nerased, so not checked\t%d", r.Repaired, r.Erased)
}

func (p page) unapplied(kind string, events []admin.Message, total int64) {
	if len(events) == 0 {
		return
	}
	p.linef("%s ID\tENQUEUED\tTOPIC\tKEY\tTYPE\tBIZ ID", kind)
	for _, m := range events {
		p.linef("%s\t%s\t%s\t%s\t%s\t%s", m.ID, clock(m.Time), m.Topic, m.Key, m.Type, bizIDOf(m.Tenant, m.BizID))
	}
	if more := total - int64(len(events)); more > 0 {
		p.linef("and %d more: raise --limit to list them", more)
	}
	p.linef("")
}
