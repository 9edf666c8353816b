package command

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
)

const replayWarning = `this gives up the promise "Ordered": a consumer that lacks one of these events gets it after newer events of its key`

func (a *app) replayCommand() *cobra.Command {
	var request admin.ReplayOptions
	var within timeRange
	cmd := &cobra.Command{
		Use:   "replay",
		Short: "Publish events again",
		Long: `Queue published events for the active relay to send again, in their original
order. Each keeps its ID, identity and time, so consumers skip what they have
applied. An event must match every flag that is given.`,
		Example: `  relay replay --topic orders --since 2h --dry-run
  relay replay --biz-id order-17`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.replay(cmd.Context(), request, &within) },
	}
	bindSelector(cmd.Flags(), &request.Selector)
	within.bind(cmd.Flags())
	cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "only count the events")
	return cmd
}

func (a *app) replay(ctx context.Context, request admin.ReplayOptions, within *timeRange) error {
	operations, err := a.openAdmin(ctx, &connectionFlags{})
	if err != nil {
		return err
	}
	if request.Since, request.Until, err = within.resolve(ctx, a); err != nil {
		return err
	}
	var wipe func()
	request.Progress, wipe = a.progress("replaying")
	n, err := operations.Replay(ctx, request)
	wipe()
	queued := n > 0 && !request.DryRun
	if queued {
		a.warn(replayWarning)
	}
	if err != nil && queued {
		return fmt.Errorf("after queueing %d events: %w", n, err)
	} else if err != nil {
		return err
	}
	err = a.print(map[string]any{"events": n, "dry_run": request.DryRun}, func(p page) {
		if request.DryRun {
			p.linef("would be replayed: %d", n)
		} else {
			p.linef("queued for the relay: %d", n)
		}
	})
	if err == nil && n == 0 {
		return answerIsNo("no published event matches: it is unpublished, discarded or past retention")
	}
	return err
}
