package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
)

const (
	reprocessWarning = `this gives up the promise "Once": the consumer applies these events a second time, so increments and calls to other systems repeat`
	skipLaterWarning = `--later skip gives up the promise "Ordered": old events are applied over newer ones of their keys`
)

type reprocessOptions struct {
	admin.ReprocessOptions
	connections connectionFlags
	within      timeRange
}

func (a *app) reprocessCommand() *cobra.Command {
	o := &reprocessOptions{}
	cmd := &cobra.Command{
		Use:   "reprocess",
		Short: "Have one consumer apply events again",
		Long: `Have one consumer apply events again that the outbox still has, in their keys'
order. This gives up the promise "Once". No other consumer is affected, and the
broker is not used. An event must match every flag that is given.

--since and --until go by when an event was enqueued, not applied.

It refuses keys that have messages parked, retrying or held. If a key has later events, choose:
  --later follow  applies those again too: restores the newest state, but repeats increments
  --later skip    leaves them out: an old value may overwrite a newer one

If it is interrupted, run it again. No event is applied an extra time by that.
If it had queued everything, the next run only finishes it, and exits 3.`,
		Example: `  relay reprocess --consumer stock --since 3h --until 1h --dry-run
  relay reprocess --consumer stock --since 3h --until 1h --later follow`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.reprocess(cmd.Context(), o) },
	}
	flags := cmd.Flags()
	flags.Var((*nonEmpty)(&o.Consumer), "consumer", "the consumer's name; required")
	flags.Var((*nonEmpty)(&o.Topic), "topic", "only this topic")
	flags.Var((*nonEmpty)(&o.Type), "type", "only this type")
	flags.Var((*nonEmpty)(&o.Key), "key", "only this key")
	flags.Var((*nonEmpty)(&o.BizID), "biz-id", "only this biz ID")
	bindTenant(flags, &o.Tenant)
	flags.BoolVar(&o.All, "all", false, "everything that no other flag rules out")
	flags.StringVar(&o.Later, "later", "", "follow or skip: what becomes of a key's later events; required if there are any")
	flags.BoolVar(&o.Discarded, "discarded", false, "also bring back chosen messages that were discarded from the inbox")
	flags.StringVar(&o.By, "by", "", "who asks, for the trace; your user and host if unset")
	flags.BoolVar(&o.DryRun, "dry-run", false, "only count the events")
	flagenv.Bind(flags, "by", "PGONCE_OPERATOR")
	o.within.bind(flags)
	o.connections.bindConsumers(flags)
	return cmd
}

func (a *app) reprocess(ctx context.Context, o *reprocessOptions) error {
	if o.Consumer == "" {
		return mistake("say who is to apply the events again with --consumer; `relay status` lists the consumers")
	}
	operations, err := a.openAdmin(ctx, &o.connections)
	if err != nil {
		return err
	}
	if o.Since, o.Until, err = o.within.resolve(ctx, a); err != nil {
		return err
	}
	o.By = cmp.Or(o.By, operator())
	r, err := operations.Reprocess(ctx, o.ReprocessOptions)
	if errors.Is(err, admin.ErrInvalid) && r.KeysAside == 0 && r.Later > 0 && o.Later == "" {
		return fmt.Errorf("%w: add --later follow or --later skip", err)
	} else if err != nil {
		return err
	}
	if r.Events > 0 || r.Resumed {
		a.warn(reprocessWarning)
	}
	if r.Later > 0 && o.Later == "skip" {
		a.warn(skipLaterWarning)
	}
	result := struct {
		admin.ReprocessReport
		DryRun bool `json:"dry_run"`
	}{r, o.DryRun}
	if err := a.print(result, func(p page) { p.reprocessed(r, o.ReprocessOptions) }); err != nil || r.Events > 0 {
		return err
	}
	if r.Resumed {
		return answerIsNo("only the earlier reprocess was finished: if this one asks for the same, nothing is left to do; otherwise run it again")
	}
	return answerIsNo("no event that the consumer has applied matches: it has not had them, ignores their type, or they are past retention")
}

func (p page) reprocessed(r admin.ReprocessReport, o admin.ReprocessOptions) {
	if r.Resumed {
		p.linef("An earlier reprocess had been interrupted after queueing everything. It is now finished, and nothing else was done.")
		return
	}
	p.linef("chosen events\t%d\tof %d keys", r.Events, r.Keys)
	p.linef("later events\t%d\tof %d keys", r.Later, r.KeysWithLater)
	for _, left := range []struct {
		events int64
		why    string
	}{
		{r.NotReceived, "not received: on their way, or for `relay reconcile --repair`"},
		{r.Discarded, "discarded: --discarded brings them back"},
		{r.Duplicates, "never applied, because another event had their identity"},
		{r.OutOfOrder, "past retention: only a replay's copy is left"},
	} {
		if left.events > 0 {
			p.linef("left out\t%d\t%s", left.events, left.why)
		}
	}
	if !o.DryRun {
		p.linef("queued\t%d\tto be applied once the consumer runs and is not paused", r.Queued)
		return
	}
	p.linef("This was a dry run.")
	if r.KeysAside > 0 {
		p.linef("It would be refused: %d keys have messages that are parked, retrying or held, such as %s. Retry or discard those first, or narrow the choice.", r.KeysAside, strings.Join(r.SomeKeysAside, ", "))
	}
	if r.Later > 0 && o.Later == "" {
		p.linef("It needs --later follow, which restores the newest state but repeats increments, or --later skip.")
	}
}
