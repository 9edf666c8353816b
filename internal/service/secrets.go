package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxPasswordBytes leaves room for the signed tokens that clouds use as passwords.
const maxPasswordBytes = 64 << 10

// beforeConnect adds a step to those that precede each new connection.
func beforeConnect(cfg *pgxpool.Config, step func(*pgx.ConnConfig) error) {
	earlier := cfg.BeforeConnect
	cfg.BeforeConnect = func(ctx context.Context, conn *pgx.ConnConfig) error {
		if earlier != nil {
			if err := earlier(ctx, conn); err != nil {
				return err
			}
		}
		return step(conn)
	}
}

// rereadFiles makes each new connection see today's PGPASSFILE, service file and
// certificates. pgx reads those while it parses, so the URL is parsed again.
//
// Where a file has gone since the start, what it held then is still used: some
// launchers delete their secrets once the process is up.
func rereadFiles(cfg *pgxpool.Config, parse func() (*pgxpool.Config, error)) {
	beforeConnect(cfg, func(conn *pgx.ConnConfig) error {
		if fresh, err := parse(); err == nil {
			fresh.ConnConfig.Password = cmp.Or(fresh.ConnConfig.Password, conn.Password)
			conn.Config = fresh.ConnConfig.Config
		}
		return nil
	})
}

// UsePasswordFile makes each new connection take its password from the file at
// path, whatever the URL says. It fails if the file holds none now.
func UsePasswordFile(cfg *pgxpool.Config, path string) error {
	read := func(conn *pgx.ConnConfig) (err error) {
		if conn.Password, err = ReadSecret(path); err != nil {
			return fmt.Errorf("DATABASE_PASSWORD_FILE (--database-password-file) must name a file that holds only the password: %w", err)
		}
		return nil
	}
	beforeConnect(cfg, read)
	return read(cfg.ConnConfig)
}

// ReadSecret returns the one line of a file. Its errors never show the path, which by
// a common slip is the secret itself.
func ReadSecret(path string) (string, error) {
	var content []byte
	info, err := os.Stat(path)
	if err == nil {
		if !info.Mode().IsRegular() || info.Size() > maxPasswordBytes {
			return "", errors.New("it is a directory, a pipe or over 64 KiB")
		}
		content, err = os.ReadFile(path)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return "", pathErr.Err
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(content))
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\r' || r == '\n' })
	lines = slices.DeleteFunc(lines, func(line string) bool { return strings.TrimSpace(line) == "" })
	switch {
	case err != nil || strings.Contains(text, "\x00"):
		return "", errors.New("it is not UTF-8 text")
	case len(lines) == 0:
		return "", errors.New("it is empty")
	case len(lines) > 1:
		return "", errors.New("it has several lines")
	}
	return lines[0], nil // Its spaces stay, since they may be part of the password.
}
