package admin

import (
	"context"

	"github.com/jackc/pgerrcode"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/session"
)

// RelayTrouble is something that the active relay cannot publish to: a broker,
// if Topic is empty, or else a topic or one of its partitions.
type RelayTrouble struct {
	// Broker is the address of the broker, or of the partition's leader, where it is known.
	Broker string `json:"broker,omitempty"`
	Topic  string `json:"topic,omitempty"`
	// Partition is nil where the trouble is not that of one partition.
	Partition *int   `json:"partition,omitempty"`
	Error     string `json:"error"`
	// Seconds is how long it has lasted.
	Seconds float64 `json:"seconds"`
}

// addRelayState adds what the active relay has reported. A role with only the
// first release's grants may not read that, and gets the rest of the status.
func (a *Admin) addRelayState(ctx context.Context, s *Status) error {
	state, err := a.own.outbox().RelayState(ctx)
	if err != nil && session.Code(err) != pgerrcode.InsufficientPrivilege {
		return err
	}
	s.RelayTrouble = convert(state.Trouble, func(t outboxstore.Trouble) RelayTrouble { return RelayTrouble(t) })
	s.RelayTroubleOmitted, s.RelayOverdueSeconds = state.Omitted, state.OverdueSeconds
	return nil
}
