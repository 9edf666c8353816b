package testenv

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/migrations"
)

// Migrated returns the name of a new, migrated schema in pool's database. In
// the shared database it is dropped when the test ends.
func Migrated(t testing.TB, pool *pgxpool.Pool) string {
	t.Helper()
	name := Schema(t)
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	require.NoError(t, migrations.Apply(ctx, pool, migrations.Config{Schema: name}))
	return name
}
