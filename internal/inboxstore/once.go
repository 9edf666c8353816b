package inboxstore

import (
	"context"
	"strings"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/session"
)

// The transaction is the caller's, with settings that we may not change, so the text goes as bytes.
const (
	onceValues = `convert_from($1::bytea, ` + session.Encoding + `), convert_from($2::bytea, ` + session.Encoding + `),
		convert_from($3::bytea, ` + session.Encoding + `), convert_from($4::bytea, ` + session.Encoding + `), convert_from($5::bytea, ` + session.Encoding + `)`

	onceSQL        = `INSERT INTO {schema}.inbox (consumer, biz_id, source, type, occurrence) VALUES (` + onceValues + `) ON CONFLICT DO NOTHING`
	respellOnceSQL = `SELECT {schema}.inbox_respell(pg_client_encoding(), ` + onceValues + `)`

	awaitStandbySQL = `SELECT {schema}.await_standby()`
)

// Exec runs a statement in a caller's transaction, and returns how many rows it changed.
type Exec func(ctx context.Context, statement string, args ...any) (rows int64, err error)

// ClaimIn claims one identity in a caller's transaction, and reports whether it
// is new. If not, the caller's commit waits until the first claim is durable.
func (c *Consumer) ClaimIn(ctx context.Context, exec Exec, id identity.Parts) (isNew bool, err error) {
	var args []any
	ascii := true
	for _, part := range []string{c.name, id.BizID, id.Source, id.Type, id.Occurrence} {
		args = append(args, []byte(part))
		ascii = ascii && !strings.ContainsFunc(part, func(r rune) bool { return r >= utf8.RuneSelf })
	}
	if !ascii {
		if _, err := exec(ctx, c.schema.SQL(respellOnceSQL), args...); err != nil {
			return false, c.schema.Explain(err)
		}
	}
	rows, err := exec(ctx, c.once, args...)
	if err == nil && rows == 0 {
		_, err = exec(ctx, c.schema.SQL(awaitStandbySQL))
	}
	return rows > 0, c.schema.Explain(err)
}
