package command

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
)

func (a *app) doctorCommand() *cobra.Command {
	var connections connectionFlags
	var settings admin.DoctorOptions
	var strict bool
	inboxRetention := duration{Duration: 90 * day, mayBeForever: true}
	outboxRetention := duration{Duration: 7 * day, mayBeForever: true}
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the set-up, and say how to mend it",
		Long: `Check connections, migrations, privileges, the sequence, and ` + a.broker.kafkaOr("each topic's\nreplication, size limit and retention", "that BROKER\nanswers (topics are checked only on Kafka)") + `, report the problems that status does, and
forecast the tables' size. It changes nothing. Run it with the relay's own
settings. It exits 3 on an error, or with --strict on a warning.`,
		Example: a.broker.kafkaOr("  relay doctor --topic orders --inbox-retention 30d", "  relay doctor --strict"),
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			settings.InboxRetention, settings.OutboxRetention = inboxRetention.Duration, outboxRetention.Duration
			findings, err := a.examine(cmd.Context(), &connections, settings)
			if err := cmp.Or(err, cmd.Context().Err()); err != nil {
				return err
			}
			count := map[string]int{}
			for _, f := range findings {
				count[f.Level]++
			}
			err = a.print(findings, func(p page) {
				if a.outboxes.many {
					p.fleetFindings(findings)
					return
				}
				for _, f := range findings {
					p.finding(f)
				}
			})
			if err == nil && (count["error"] > 0 || strict && count["warning"] > 0) {
				return answerIsNo("errors: %d, warnings: %d", count["error"], count["warning"])
			}
			return err
		},
	}
	flags := cmd.Flags()
	if a.broker.isKafka() {
		flags.StringSliceVar(&settings.Topics, "topic", nil, "also check this topic; may be repeated")
		flags.Var(&inboxRetention, "inbox-retention", "how long claims stay, or forever, for topics with no consumer in the databases given")
		flags.IntVar(&settings.MaxEventBytes, "max-event-bytes", 1_000_000, "the producers' limit on an event")
	}
	flags.Var(&outboxRetention, "retention", "how long the relay keeps published events, or forever, for the forecast of the outbox's size")
	flagenv.Bind(flags, "retention", "PGONCE_RETENTION")
	flags.BoolVar(&strict, "strict", false, "exit 3 on warnings too")
	connections.bindConsumers(flags)
	a.bindBroker(&connections, flags)
	return cmd
}

// examine checks one outbox, or many.
func (a *app) examine(ctx context.Context, connections *connectionFlags, settings admin.DoctorOptions) ([]admin.Finding, error) {
	if a.outboxes.many {
		fleet, err := a.openFleet(ctx, connections)
		if err != nil {
			return nil, err
		}
		return fleet.Doctor(ctx, settings), nil
	}
	operations, err := a.openAdmin(ctx, connections)
	if err != nil {
		return nil, err
	}
	return operations.Doctor(ctx, settings), nil
}
