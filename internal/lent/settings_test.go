package lent

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestChangesOfSettingsAreSeenInAStatementsText(t *testing.T) {
	type seen struct{ changes, forGood bool }
	for statement, want := range map[string]seen{
		"UPDATE stock SET n = 1": {},
		"INSERT INTO settings VALUES (1) ON CONFLICT (n) DO UPDATE\nSET n = 2": {},
		"SET LOCAL ROLE tenant":                                                        {true, false},
		"/* a\ncomment */ set\tlocal search_path = a":                                  {true, false},
		"SET CONSTRAINTS ALL DEFERRED":                                                 {true, false},
		"SELECT set_config('a.b', lower($1), TRUE )":                                   {true, false},
		"-- name: Choose\nSET ROLE tenant":                                             {true, true},
		`SELECT 1; SET "app.tenant" = 1`:                                               {true, true},
		"SELECT set_config('a.b', $1, false) WHERE current_setting('a.b', true) <> $1": {true, true},
		"SELECT set_config('a.b', current_setting('a.c', true), false)":                {true, true},
		"RESET ALL": {true, true},
		"SELECT pg_catalog.set_config('a.b', $1, $2)":                        {true, true},
		"SELECT set_config('a.b', '1', true), SET_CONFIG('a.c', '1', false)": {true, true},
	} {
		changes, forGood := changesSettings(statement)
		require.Equal(t, want, seen{changes, forGood}, statement)
	}
}
