package testenv

import (
	"log/slog"
	"testing"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Logs holds what a Logger has written.
type Logs = stack.Output

// Logger returns a logger that records every level in slog's text format. The
// last lines are shown only if the test fails.
func Logger(t testing.TB) (*slog.Logger, *Logs) {
	logs := &Logs{}
	showOnFailure(t, "log", logs)
	return slog.New(slog.NewTextHandler(logs, &slog.HandlerOptions{Level: slog.LevelDebug})), logs
}

func showOnFailure(t testing.TB, title string, logs *Logs) {
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s:\n%s", title, logs.Tail(200))
		}
	})
}
