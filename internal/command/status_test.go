package command

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
)

func TestStatusAndTraceShowTheRestWhileAConsumersDatabaseIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.enqueueNumbered(2)
	s.env["CONSUMER_DATABASE_URLS"] = "postgres://app:hunter2@" + stack.FreeAddr() + "/billing"

	require.EqualValues(t, 2, decoded[admin.Status](s, exitFailed, "status").Pending)
	traced := s.expect(exitFailed, "trace", "order-1")
	require.Contains(t, traced.stdout, "enqueued")
	require.Contains(t, traced.stderr, "left out: database billing")
	require.NotContains(t, traced.stderr, "hunter2")
	s.expect(exitFailed, "trace", "order-404") // The answer may lie there.
}
