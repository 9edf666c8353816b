package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const urlForm = "postgres://USER:PASSWORD@HOST:5432/DATABASE"

var (
	// pgx takes almost any text with an = in it, and would try for ever to reach a
	// host that was never meant. So a string must begin as one of its two forms does.
	urlOrKeywords = regexp.MustCompile(`^(postgres(ql)?://|[a-z_]+\s*=)`)
	semicolonForm = regexp.MustCompile(`(?i)^(host|server|port|database|dbname|user|username|user id)\s*=[^;=]*;`)
)

// OpenPool returns a pool that connects on demand. Its errors name the variable
// that url came from. The password is the one in passwordFile, unless that is "".
func OpenPool(ctx context.Context, variable, url, passwordFile string) (*pgxpool.Pool, error) {
	cfg, err := parseURL(variable, url)
	if err != nil {
		return nil, err
	}
	// Secrets rotate, so each new connection reads them again.
	cfg.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) (err error) {
		// pgx reads PGPASSFILE and certificates while it parses. If they have gone, the first ones stay.
		if fresh, err := parseURL(variable, url); err == nil {
			fresh.ConnConfig.Password = cmp.Or(fresh.ConnConfig.Password, conn.Password)
			conn.Config = fresh.ConnConfig.Config
		}
		if passwordFile != "" {
			conn.Password, err = readPassword(passwordFile)
		}
		return err
	}
	if err := cfg.BeforeConnect(ctx, cfg.ConnConfig); err != nil {
		return nil, err
	}
	if !strings.Contains(url, "default_query_exec_mode") {
		// Unlike pgx's default, this works behind any PgBouncer in transaction mode.
		cfg.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	if !strings.Contains(url, "pool_max_conns") {
		cfg.MaxConns = 20 // Requests and the inbox share them.
	}
	return pgxpool.NewWithConfig(ctx, cfg)
}

func parseURL(variable, url string) (*pgxpool.Config, error) {
	switch url = strings.TrimSpace(url); {
	case url == "":
		return nil, errors.New("no database is given: set " + variable + " to " + urlForm)
	case semicolonForm.MatchString(url):
		return nil, errors.New(variable + " has semicolons between its parts, as for .NET: use " + urlForm)
	case !urlOrKeywords.MatchString(url):
		return nil, errors.New(variable + " has another client's scheme, or other text before it: use " + urlForm)
	}
	cfg, err := pgxpool.ParseConfig(url)
	// The parser's error may quote the password. So may later errors, where part
	// of it has passed for the host or the database.
	if err != nil || strings.ContainsAny(cfg.ConnConfig.Host+cfg.ConnConfig.Database, "@=") {
		return nil, errors.New(variable + " is invalid: use " + urlForm + ", and percent-encode any of @ / ? % in the password")
	}
	cfg.ConnConfig.ConnectTimeout = cmp.Or(cfg.ConnConfig.ConnectTimeout, 10*time.Second)
	return cfg, nil
}

func readPassword(path string) (string, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		// Only the cause is shown, since by a common slip the path is the password itself.
		return "", fmt.Errorf("DATABASE_PASSWORD_FILE cannot be read: %w", errors.Unwrap(err))
	}
	password := strings.Trim(string(content), "\r\n\ufeff")
	if password == "" || strings.ContainsAny(password, "\r\n\x00") {
		return "", errors.New("DATABASE_PASSWORD_FILE must hold only the password, as one line of UTF-8")
	}
	return password, nil
}
