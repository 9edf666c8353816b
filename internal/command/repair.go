package command

import (
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/relay"
)

const repairWarning = `this gives up the promise "Ordered": the moved events go out by enqueue time, which is only as good as the database's clock`

func (a *app) repairCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "repair",
		Short: "Make the sequences and the cursor fit their tables again",
		Long: `Make every sequence fit its table again, and the cursor fit the outbox. Run it
after a sequence was reset or altered, or the tables were copied by logical
replication: on the producer's database and on each consumer's. A relay that
needs this stops publishing and says so. Unpublished events may get new
positions, and running relays resume by themselves.

On a sound schema it changes nothing. Otherwise enqueuing waits while it runs.
It needs the role that owns the tables.`,
		Example: "  relay repair",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			pool, name, err := a.openDatabase(cmd.Context())
			if err != nil {
				return err
			}
			moved, err := relay.Repair(cmd.Context(), pool, string(name))
			if err != nil {
				return err
			}
			if moved > 0 {
				a.warn(repairWarning)
			}
			return a.print(map[string]any{"moved": moved}, func(p page) {
				p.linef("The sequences and the cursor fit their tables. Events moved to new positions: %d.", moved)
			})
		},
	}
}
