// Package machine moves a status column of your own table along declared
// transitions, and no others.
//
// A move is one statement in the caller's transaction. It locks the row, judges
// its latest status and updates it if that is allowed. So of two moves that
// race, the second waits for the first and is judged by what the first left.
// Above READ COMMITTED it fails with a serialization error instead.
//
// A machine knows where a row is, not which messages it has seen. Where a status
// can be reached twice, as "paid" can after a refund, a redelivered message
// moves the row again: make the move in an inbox handler.
package machine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/schema"
)

// Config declares a Machine. Table and Transitions are required. The names of
// the table and its columns are quoted, so give them as PostgreSQL stores them:
// in lower case, unless they were created in quotes.
type Config struct {
	// Table holds the rows.
	Table string
	// TableSchema holds Table. By default the search path finds it.
	TableSchema string
	// IDColumn is unique, and of any type. The default is "id".
	IDColumn string
	// StatusColumn is of a text or an enum type. The default is "status".
	StatusColumn string
	// Transitions lists, for each status, those that may follow it.
	Transitions map[string][]string

	// History records each applied move in pgonce's table machine_history.
	// Without it, a machine needs none of pgonce's tables.
	History bool
	// HistoryRetention, if positive, is how old a move must be for [Machine.CleanUp]
	// to remove it from the history.
	HistoryRetention time.Duration
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string
}

// Machine moves the rows of one table. It is safe for concurrent use.
type Machine struct {
	table   string // for people
	history bool
	cleanup cleanup
	moves   map[string]statement // by target
}

// New checks cfg. It does not touch the database.
func New(cfg Config) (*Machine, error) {
	cfg.IDColumn, cfg.StatusColumn = cmp.Or(cfg.IDColumn, "id"), cmp.Or(cfg.StatusColumn, "status")
	if cfg.Table == "" {
		return nil, errors.New("machine: Config.Table is empty: name the table that has the status column")
	}
	for _, name := range [][2]string{
		{"Table", cfg.Table}, {"TableSchema", cfg.TableSchema}, {"IDColumn", cfg.IDColumn}, {"StatusColumn", cfg.StatusColumn},
	} {
		if !isText(name[1]) {
			return nil, fmt.Errorf("machine: Config.%s %.80q is invalid: use UTF-8 without NUL", name[0], name[1])
		}
	}
	own, err := schema.Parse(cfg.Schema)
	if err != nil {
		return nil, fmt.Errorf("machine: Config.Schema: %w", err)
	}
	sources, err := invert(cfg.Transitions)
	if err != nil {
		return nil, fmt.Errorf("machine: Config.Transitions %w", err)
	}
	m := &Machine{table: strings.Join(cfg.table(), "."), history: cfg.History, moves: map[string]statement{}}
	m.cleanup = cleanup{schema: own, column: cfg.StatusColumn, retention: cfg.HistoryRetention}
	for to, from := range sources {
		m.moves[to] = newStatement(&cfg, own, from, to)
	}
	return m, nil
}

// invert returns, for each target, the statuses that lead to it.
func invert(transitions map[string][]string) (map[string][]string, error) {
	sources := map[string][]string{}
	for _, from := range slices.Sorted(maps.Keys(transitions)) {
		for _, to := range transitions[from] {
			switch {
			case from == "" || to == "" || !isText(from) || !isText(to):
				return nil, fmt.Errorf("has %.80q to %.80q: a status is UTF-8 without NUL, and not empty", from, to)
			case from == to:
				return nil, fmt.Errorf("has %.80q to itself: remove that, as such a move answers AlreadyThere", from)
			}
			sources[to] = append(sources[to], from)
		}
	}
	if len(sources) == 0 {
		return nil, errors.New(`is empty: declare some, such as {"pending": {"paid", "cancelled"}}`)
	}
	return sources, nil
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.ContainsRune(s, 0) }
