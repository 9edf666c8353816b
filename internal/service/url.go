package service

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const urlForm = "use postgres://USER:PASSWORD@HOST:5432/DATABASE, and percent-encode any of @ / ? % in the password"

var (
	// plainScheme is a scheme that is safe to show: it cannot be a user and a password.
	plainScheme = regexp.MustCompile(`^(jdbc:|r2dbc:)?[a-z][a-z0-9+_]{0,30}$`)
	// semicolonForm is how the connection strings of .NET, ODBC and PHP begin.
	semicolonForm = regexp.MustCompile(`(?i)^(pgsql:)?(host|server|data source|driver|port|database|dbname|user|username|user id|uid)\s*=[^;=]*;`)
	// strayParameter is a parameter that has ended up inside another part.
	strayParameter = regexp.MustCompile(`[;&][\w ]+=`)
	settingName    = regexp.MustCompile(`^[\pL\d_.$-]+$`)
	hostName       = regexp.MustCompile(`^[\pL\d_.-]+$`)
)

// parseURL parses a PostgreSQL URL or keyword string. pgx takes almost any text
// with an = in it, and would then try for ever to reach a host that the user never
// meant, so the forms of other clients are refused here. No error quotes a value.
func parseURL(url string) (*pgxpool.Config, error) {
	invalid := func(problem string) (*pgxpool.Config, error) {
		return nil, fmt.Errorf("the database URL %s: %s", problem, urlForm)
	}
	url = strings.TrimSpace(url)
	scheme, rest, isURL := strings.Cut(url, "://")
	isURL = isURL && !strings.Contains(scheme, "=")
	switch {
	case url == "":
		return nil, errors.New("no database is given: set DATABASE_URL or --database-url to postgres://USER:PASSWORD@HOST:5432/DATABASE")
	case url[0] == '"' || url[0] == '\'':
		return invalid("is in quotes, which became part of it")
	case semicolonForm.MatchString(url):
		return invalid("has semicolons between its parts, as for .NET, ODBC or PHP")
	case isURL:
		if problem := schemeProblem(strings.ToLower(scheme)); problem != "" {
			return invalid(problem)
		}
		if misplacedAt(rest) {
			return invalid("has an @ out of place")
		}
		url = "postgres://" + rest
	}
	cfg, err := pgxpool.ParseConfig(url)
	if err != nil {
		if problem := queryProblem(rest); isURL && problem != "" {
			return invalid(problem)
		}
		return invalid("is invalid (" + parseProblem(url, err) + ")")
	}
	if problem := partsProblem(&cfg.ConnConfig.Config); problem != "" {
		return invalid(problem)
	}
	return cfg, nil
}

func schemeProblem(scheme string) string {
	switch {
	case scheme == "postgres" || scheme == "postgresql":
		return ""
	case plainScheme.MatchString(scheme):
		return fmt.Sprintf("has the scheme %q, which is another client's", scheme)
	case strings.HasSuffix(scheme, "postgres") || strings.HasSuffix(scheme, "postgresql"):
		return "has other text before its scheme"
	}
	return "has an unknown scheme"
}

// afterPassword drops the user and password, as pgx finds them.
func afterPassword(afterScheme string) string {
	if i := strings.IndexAny(afterScheme, "@/"); i >= 0 && afterScheme[i] == '@' {
		return afterScheme[i+1:]
	}
	return afterScheme
}

// misplacedAt spots a password with a bare @, / or ?. Its tail would pass for a
// host or a database, and connection errors print those.
func misplacedAt(afterScheme string) bool {
	place, query, _ := strings.Cut(afterPassword(afterScheme), "?")
	for parameter := range strings.SplitSeq(query, "&") {
		name, _, _ := strings.Cut(parameter, "=")
		place += name
	}
	return strings.Contains(place, "@")
}

// queryProblem finds a malformed parameter. It goes by number, because what looks
// like a name may be the tail of a password.
func queryProblem(afterScheme string) string {
	_, query, _ := strings.Cut(afterPassword(afterScheme), "?")
	for i, parameter := range strings.Split(query, "&") {
		_, value, hasValue := strings.Cut(parameter, "=")
		switch {
		case !hasValue && parameter != "":
			return fmt.Sprintf("has no = in parameter %d after the ?", i+1)
		case strings.ContainsAny(strings.TrimSpace(value), "= "):
			return fmt.Sprintf("has a space or a second = in parameter %d after the ? (write %%20 and %%3D, and put & between parameters)", i+1)
		}
	}
	return ""
}

// parseProblem keeps those parts of pgx's error that cannot quote a password.
func parseProblem(url string, err error) string {
	var parseErr *pgconn.ParseConfigError
	if !errors.As(err, &parseErr) {
		return "a setting has a bad value"
	}
	// The cause of a syntax error quotes the input, while other causes are about one
	// named setting. Both have the same type, so parse again with no setting allowed:
	// sound syntax then fails at its first setting, with an error that has no cause.
	_, strictErr := pgconn.ParseConfigWithOptions(url, pgconn.ParseConfigOptions{ConnStringAllowedKeys: []string{}})
	if errors.Unwrap(strictErr) != nil {
		return "it cannot be read as a URL or as keyword=value pairs"
	}
	bare := *parseErr
	bare.ConnString = ""
	return strings.TrimPrefix(bare.Error(), "cannot parse ``: ")
}

// partsProblem looks for text that was parsed, but as the wrong part.
func partsProblem(conn *pgconn.Config) string {
	for _, part := range [][2]string{{"host", conn.Host}, {"user", conn.User}, {"database's name", conn.Database}} {
		if strayParameter.MatchString(part[1]) {
			return "has a parameter inside the " + part[0] + " (parameters follow a ?, with & between them)"
		}
	}
	for _, name := range settingsOf(conn) {
		value := conn.RuntimeParams[name]
		switch {
		case !settingName.MatchString(name):
			return "lacks postgres:// at its start, or has a stray character in a parameter's name"
		case strings.Contains(strings.ToUpper(name), "URL") && !strings.Contains(name, ".") && strings.Contains(value, "://"):
			return fmt.Sprintf("holds another URL, after %.40q", name+"=")
		case slices.Contains([]string{"host", "hostname", "hostaddr", "server", "port", "socket", "unix_socket", "unix_sock"}, strings.ToLower(name)):
			return fmt.Sprintf("has the parameter %q, but only host and port, in lower case, say where the server is", name)
		}
	}
	if !slices.ContainsFunc(hostsOf(conn), func(h *pgconn.FallbackConfig) bool { return isHost(h.Host) }) {
		return "has a host that is no name, address or directory, such as a placeholder that was not filled in"
	}
	return ""
}

func isHost(host string) bool {
	network, _ := pgconn.NetworkAddress(host, 0)
	_, notAddress := netip.ParseAddr(host)
	return network == "unix" || notAddress == nil || hostName.MatchString(host)
}
