package app

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"

	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/migrations"
)

// partitions is the most replicas of a service that can share a topic's work.
const partitions = 6

// migrate brings pgonce's tables and the service's own up to date. Each set has
// its own version table, and any number of replicas may do this at once.
func migrate(ctx context.Context, pool *pgxpool.Pool, own fs.FS) error {
	if err := migrations.Apply(ctx, pool, migrations.Config{}); err != nil {
		return err
	}

	files, err := fs.Sub(own, "migrations")
	if err != nil {
		return backoff.Permanent(err)
	}
	db := stdlib.OpenDB(*pool.Config().ConnConfig, stdlib.OptionBeforeConnect(pool.Config().BeforeConnect))
	defer db.Close()
	provider, err := goose.NewProvider(goose.DialectPostgres, db, files)
	if err != nil {
		return backoff.Permanent(err)
	}
	// Replicas take turns. A transaction's lock ends with its process, and
	// cannot leak behind PgBouncer as a session's can.
	turn, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer turn.Rollback()
	if _, err := turn.ExecContext(ctx, `SELECT pg_advisory_xact_lock(hashtext('service migrations'))`); err != nil {
		return err
	}
	_, err = provider.Up(ctx)
	return err
}

func (a *App) createTopics(ctx context.Context) error {
	return kafka.EnsureTopics(ctx, a.Kafka, partitions, a.OrdersTopic, a.StockTopic)
}

// await repeats try until a server that is not yet up answers, so that
// processes may start in any order.
func (a *App) await(ctx context.Context, server string, try func() error) error {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.MaxInterval = 100*time.Millisecond, 2*time.Second
	var logged time.Time
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		err := try()
		if refused(err) {
			err = backoff.Permanent(fmt.Errorf("check the settings for %s: %w", server, err))
		}
		return struct{}{}, err
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0), backoff.WithNotify(func(err error, _ time.Duration) {
		if time.Since(logged) > 30*time.Second {
			logged = time.Now()
			a.Log.Warn("waiting for "+server, "error", err)
		}
	}))
	return err
}

// refused reports whether a server has answered no, which waiting will not change.
func refused(err error) bool {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		// The classes of a setting's bad value, a wrong password, an unknown database,
		// and an unknown setting, a missing privilege or bad SQL.
		return slices.Contains([]string{"22", "28", "3D", "42"}, pgErr.Code[:min(2, len(pgErr.Code))]) || pgErr.Code == pgerrcode.CantChangeRuntimeParam
	}
	return errors.As(err, new(x509.UnknownAuthorityError)) || errors.As(err, new(x509.HostnameError)) || errors.Is(err, kafka.ErrAccessDenied)
}
