package check_test

import (
	"go/build"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/test/chaos/check"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// faultless holds 3 keys of 10 versions, each applied once and in order. Turns
// are spaced so that a test can put one between two others.
const faultless = `
	CREATE TABLE entry AS
		SELECT key::bigint, version::bigint, (key * 100 + version)::bigint AS token
		FROM generate_series(0, 2) AS key, generate_series(1, 10) AS version;
	CREATE TABLE effect AS SELECT *, version * 10 AS turn FROM entry ORDER BY random();`

func tables(t *testing.T, damage string) *pgxpool.Pool {
	t.Helper()
	schema := testenv.Schema(t)
	config := testenv.Pool(t).Config()
	config.ConnConfig.RuntimeParams["search_path"] = schema
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	_, err = pool.Exec(t.Context(), "CREATE SCHEMA "+schema+";"+faultless+damage)
	require.NoError(t, err)
	return pool
}

func TestCheckerFindsEachDefect(t *testing.T) {
	t.Parallel()
	// at names operations by their tokens, whose last two digits are the version.
	at := func(tokens ...int64) (d check.Defect) {
		for _, token := range tokens {
			d.Count++
			d.Examples = append(d.Examples, check.Operation{Key: token / 100 % 10, Version: token % 100, Token: token})
		}
		return d
	}
	for name, c := range map[string]struct {
		damage string
		want   check.Result
	}{
		"none": {"", check.Result{Applied: 30}},
		"lost first, middle and last": {
			`DELETE FROM effect WHERE token IN (1, 105, 210)`,
			check.Result{Applied: 27, Lost: at(1, 105, 210)},
		},
		"everything lost": {
			`DELETE FROM effect`,
			check.Result{Lost: check.Defect{Count: 30, Examples: at(1, 2, 3, 4, 5).Examples}},
		},
		"applied twice, at once and much later": {
			`INSERT INTO effect VALUES (0, 3, 3, 31), (1, 2, 102, 500), (2, 10, 210, 101), (2, 10, 210, 102)`,
			check.Result{Applied: 34, AppliedTwice: at(3, 102, 210, 210)},
		},
		"one overtakes": {
			`UPDATE effect SET turn = 35 WHERE token = 107`,
			check.Result{Applied: 30, OutOfOrder: at(107)},
		},
		"one is overtaken": {
			`UPDATE effect SET turn = 65 WHERE token = 4`,
			check.Result{Applied: 30, OutOfOrder: at(5, 6)},
		},
		"never committed, with a used version and past the end": {
			`INSERT INTO effect VALUES (1, 5, 1105, 45), (2, 11, 211, 110)`,
			check.Result{Applied: 32, NeverCommitted: at(1105, 211)},
		},
		"a rolled back operation in place of the committed one": {
			`UPDATE effect SET token = 1105 WHERE token = 105`,
			check.Result{Applied: 30, Lost: at(105), NeverCommitted: at(1105)},
		},
		"a loss and a double that cancel out": {
			`UPDATE effect SET version = 4, token = 104 WHERE token = 105`,
			check.Result{Applied: 30, Lost: at(105), AppliedTwice: at(104)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := tables(t, c.damage)
			got, err := check.Compare(t.Context(), pool, pool, nil)
			require.NoError(t, err)
			c.want.Committed = 30
			require.Equal(t, c.want, got)
			require.Equal(t, c.damage != "", got.Defects() > 0)
		})
	}
}

func TestRepairExcusesOnlyTheLatenessOfWhatWasRepaired(t *testing.T) {
	t.Parallel()
	repaired := map[check.Operation]bool{{Key: 1, Version: 4, Token: 104}: true, {Key: 1, Version: 5, Token: 105}: true}
	const late = `UPDATE effect SET turn = turn + 100 WHERE token IN (104, 105);`
	for name, c := range map[string]struct {
		damage                  string
		lost, twice, outOfOrder int64
	}{
		"they come last, in their order":      {damage: late},
		"they change places":                  {damage: late + `UPDATE effect SET turn = 135 WHERE token = 105`, outOfOrder: 1},
		"one comes before an earlier version": {damage: `UPDATE effect SET turn = 25 WHERE token = 104`, outOfOrder: 1},
		"the others change places":            {damage: late + `UPDATE effect SET turn = 55 WHERE token = 107`, outOfOrder: 1},
		"a later one passes an earlier one":   {damage: late + `UPDATE effect SET turn = 25 WHERE token = 106`, outOfOrder: 1},
		"another key's versions come late":    {damage: `UPDATE effect SET turn = turn + 100 WHERE token IN (204, 205)`, outOfOrder: 5},
		"one never comes":                     {damage: late + `DELETE FROM effect WHERE token = 104`, lost: 1},
		"one comes twice":                     {damage: `INSERT INTO effect VALUES (1, 4, 104, 140)`, twice: 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := tables(t, c.damage)
			got, err := check.Compare(t.Context(), pool, pool, repaired)
			require.NoError(t, err)
			require.Equal(t, []int64{c.lost, c.twice, c.outOfOrder}, []int64{got.Lost.Count, got.AppliedTwice.Count, got.OutOfOrder.Count})
		})
	}
}

func TestUnreadableRowsAreAnErrorAndNotAPass(t *testing.T) {
	t.Parallel()
	pool := tables(t, `INSERT INTO effect VALUES (9, 1, 901, NULL)`)
	_, err := check.Compare(t.Context(), pool, pool, nil)
	require.ErrorContains(t, err, "NULL")
}

func TestCheckerSharesNoCodeWithTheProduct(t *testing.T) {
	t.Parallel()
	pkg, err := build.ImportDir(".", 0)
	require.NoError(t, err)
	require.NotEmpty(t, pkg.Imports)
	for _, path := range pkg.Imports {
		require.NotContains(t, path, "pgonce")
	}
}
