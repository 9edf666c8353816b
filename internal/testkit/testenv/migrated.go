package testenv

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/migrations"
)

const placeholder = "schema_of_a_test"

// Nearly every test needs a schema, and migrations.Apply parses the files for each. One
// text for all those in the shared database saves minutes.
var migrationText = sync.OnceValues(func() (string, error) { return migrations.SQL(migrations.Config{Schema: placeholder}, 0) })

// Migrated returns the name of a new, migrated schema in pool's database. In
// the shared database it is dropped when the test ends.
func Migrated(t testing.TB, pool *pgxpool.Pool) string {
	t.Helper()
	name := Schema(t)
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	url := DatabaseURL(t)
	if pool.Config().ConnString() != url {
		require.NoError(t, migrations.Apply(ctx, pool, migrations.Config{Schema: name}))
		return name
	}
	text, err := migrationText()
	require.NoError(t, err)
	// The connection is not the pool's, whose statements and settings may be what the test looks at.
	conn, err := pgx.Connect(ctx, url)
	require.NoError(t, err)
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, strings.ReplaceAll(text, placeholder, name))
	require.NoError(t, err)
	return name
}
