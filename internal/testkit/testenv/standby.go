package testenv

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Standby starts an asynchronous standby of a server from OwnPostgres.
func Standby(t testing.TB, primary *stack.Postgres) *stack.Standby {
	t.Helper()
	standby, err := primary.StartStandby(t.Context())
	require.NoError(t, err)
	closeAtEnd(t, standby)
	return standby
}

// SynchronousStandby starts a standby that the primary's commits wait for.
func SynchronousStandby(t testing.TB, primary *stack.Postgres) *stack.Standby {
	t.Helper()
	standby := Standby(t, primary)
	require.NoError(t, standby.SetSynchronous(t.Context(), true))
	return standby
}
