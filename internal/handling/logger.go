package handling

import (
	"context"
	"log/slog"
)

type loggerKey struct{}

// WithLogger passes an inbox's log to its source, and to the outbox that its handlers call.
func WithLogger(ctx context.Context, logger *slog.Logger) context.Context {
	return context.WithValue(ctx, loggerKey{}, logger)
}

// Logger returns the logger from WithLogger, else the default one.
func Logger(ctx context.Context) *slog.Logger {
	if logger, ok := ctx.Value(loggerKey{}).(*slog.Logger); ok {
		return logger
	}
	return slog.Default()
}
