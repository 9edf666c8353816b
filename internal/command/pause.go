package command

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
)

// pauseTarget is what `relay pause` and `relay resume` work on.
type pauseTarget struct {
	connections   connectionFlags
	consumer, typ string
}

func (t *pauseTarget) bind(cmd *cobra.Command, typeUsage string) {
	cmd.Args = cobra.NoArgs
	cmd.Flags().Var((*nonEmpty)(&t.consumer), "consumer", "the consumer's name; required")
	cmd.Flags().Var((*nonEmpty)(&t.typ), "type", typeUsage)
	t.connections.bindConsumers(cmd.Flags())
}

func (t *pauseTarget) open(a *app, cmd *cobra.Command) (*admin.Admin, error) {
	if t.consumer == "" {
		return nil, mistake("say which consumer with --consumer: `relay status` lists them")
	}
	return a.openAdmin(cmd.Context(), &t.connections)
}

func (a *app) pauseCommand() *cobra.Command {
	var target pauseTarget
	var by, reason string
	cmd := &cobra.Command{
		Use:   "pause",
		Short: "Stop a consumer's handlers, or those of one type",
		Long: `Stop a consumer's handlers until ` + "`relay resume`" + `. The pause reaches every instance
within 2 seconds, outlasts restarts, and costs no attempt.

The messages of a paused consumer stay at the broker, so resume it before the
topic's retention ends. With --type, messages of that type and the later ones of
their keys wait in PostgreSQL, and other keys go on.`,
		Example: `  relay pause --consumer stock --reason "bad deploy"
  relay pause --consumer stock --type order.placed`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := target.open(a, cmd)
			if err != nil {
				return err
			}
			changed, err := operations.Pause(cmd.Context(), target.consumer, admin.PauseOptions{Type: target.typ, By: cmp.Or(by, operator()), Reason: reason})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"consumer": target.consumer, "type": target.typ, "paused": true, "changed": changed}, func(out page) {
				what := "Consumer " + target.consumer
				if target.typ != "" {
					what = "Type " + target.typ + " of consumer " + target.consumer
				}
				if changed {
					out.linef("%s is paused. That reaches every instance within 2 seconds.", what)
				} else {
					out.linef("%s was paused already.", what)
				}
			})
		},
	}
	target.bind(cmd, "pause only this type, and the later messages of its keys")
	cmd.Flags().StringVar(&reason, "reason", "", "why, for the status")
	cmd.Flags().StringVar(&by, "by", "", "who decides; your user and host if unset")
	flagenv.Bind(cmd.Flags(), "by", "PGONCE_OPERATOR")
	return cmd
}

func (a *app) resumeCommand() *cobra.Command {
	var target pauseTarget
	cmd := &cobra.Command{
		Use:   "resume",
		Short: "End a consumer's pauses, or that of one type",
		Long: `End all of a consumer's pauses, or with --type that of one type. It reaches every
instance within 2 seconds. What has waited then runs in its keys' order.`,
		Example: "  relay resume --consumer stock",
		RunE: func(cmd *cobra.Command, _ []string) error {
			operations, err := target.open(a, cmd)
			if err != nil {
				return err
			}
			n, err := operations.Resume(cmd.Context(), target.consumer, target.typ)
			if err != nil {
				return err
			}
			return a.changed("resumed", n, "that is not paused: `relay status` lists the pauses")
		},
	}
	target.bind(cmd, "resume only this type")
	return cmd
}
