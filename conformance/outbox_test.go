package conformance

import (
	"context"
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// There is no broker to restart. The chaos run crashes the outbox's database instead.
func TestFromOutbox(t *testing.T) {
	t.Parallel()
	all := maps.Clone(scenarios)
	all["Tombstones"] = tombstones
	for name, play := range all {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := testenv.Pool(t)
			require.NoError(t, play.on(t.Context(), testenv.DatabaseURL(t), Broker{
				CreateTopic: func(context.Context, string) error { return nil },
				NewSource:   func(topic string) (inbox.Source, error) { return inbox.FromOutbox(pool, topic), nil },
			}))
		})
	}
}
