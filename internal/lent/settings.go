package lent

import (
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// comments matches the comments and white space before a statement.
const comments = `(?:\s|--[^\n]*\n|/\*.*?\*/)*`

var (
	// setStatement matches SET or RESET, after any comments, and captures the next word.
	setStatement = regexp.MustCompile(`(?is)^` + comments + `(?:re)?set\s+(\w*)`)
	// localSetConfig matches a call of set_config for one transaction, if its arguments
	// are no more than quoted text, parameters and calls that hold no further call.
	localSetConfig = regexp.MustCompile(`(?i)set_config\s*\((?:'[^']*'|\((?:'[^']*'|[^'()])*\)|[^'()])*,\s*true\s*\)`)
)

// changesSettings reports whether sql seems to change a setting, and whether
// beyond the transaction. It is no parser, and a false alarm costs only speed.
func changesSettings(sql string) (changes, forGood bool) {
	if calls := strings.Count(sql, "set_config") + strings.Count(sql, "SET_CONFIG"); calls > 0 {
		changes, forGood = true, len(localSetConfig.FindAllStringIndex(sql, calls)) < calls
	}
	for statement := range strings.SplitSeq(sql, ";") {
		if !mayBeSet(statement) {
			continue
		}
		if match := setStatement.FindStringSubmatch(statement); match != nil {
			word := strings.ToLower(match[1])
			changes, forGood = true, forGood || word != "local" && word != "constraints" && word != "transaction"
		}
	}
	return changes, forGood
}

// mayBeSet spares most statements the regular expression.
func mayBeSet(statement string) bool {
	statement = strings.TrimSpace(statement)
	return len(statement) > 3 && (strings.IndexByte("-/rR", statement[0]) >= 0 || strings.EqualFold(statement[:3], "set"))
}

// settings holds the values of the settings whose change is noticed by its effect.
type settings struct {
	searchPath, role string
	reported         [len(reportedNames)]string
}

// reportedNames are the settings whose changes the server reports unasked.
var reportedNames = [...]string{
	"session_authorization", "client_encoding", "DateStyle", "IntervalStyle", "TimeZone",
	"standard_conforming_strings", "default_transaction_read_only", "application_name",
}

// showSettings yields the two values that currentSettings needs.
const showSettings = `SHOW search_path; SHOW role`

func currentSettings(conn *pgconn.PgConn, searchPath, role string) settings {
	s := settings{searchPath: searchPath, role: role}
	for i, name := range reportedNames {
		s.reported[i] = conn.ParameterStatus(name)
	}
	return s
}

func (s *settings) sessionUser() string { return s.reported[0] }
