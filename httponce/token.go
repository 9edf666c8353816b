package httponce

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/lent"
)

// TokenField names the form field that RequireToken reads.
const TokenField = "once_token"

// IssueToken returns a new token for r's caller, to put in a form's TokenField.
// It is valid for one submission within Config.TTL. In a guarded request, as when
// a form is shown again with its mistakes, it is part of that transaction.
func (g *Guard) IssueToken(r *http.Request) (string, error) {
	caller := g.cfg.Caller(r)
	if caller == "" {
		return "", errors.New("httponce: Config.Caller names nobody: authenticate the request, or start its session, before issuing a token")
	}
	token := rand.Text()
	if err := g.issue(r.Context(), newClaim(caller, token, true).id); err != nil {
		return "", fmt.Errorf("httponce: issue a token: %w", g.schema.Explain(err))
	}
	return token, nil
}

func (g *Guard) issue(ctx context.Context, id digest) error {
	if tx := Tx(ctx); tx != nil {
		_, err := tx.Exec(ctx, g.sql.issue, id[:], g.cfg.TTL.Microseconds())
		return err
	}
	if tx := TxSQL(ctx); tx != nil {
		_, err := tx.ExecContext(ctx, g.sql.issue, id[:], g.cfg.TTL.Microseconds())
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, g.cfg.Timeout)
	defer cancel()
	l, err := lent.Borrow(ctx, g.pool, lent.ForOurselves)
	if err != nil {
		return err
	}
	defer l.Release(ctx)
	var trip pgx.Batch
	trip.Queue(g.sql.issue, id[:], g.cfg.TTL.Microseconds())
	if err := l.Begin(ctx, pgx.ReadCommitted, endTimeout, &trip); err != nil {
		return err
	}
	if err := l.Commit(ctx); err != nil {
		return err
	}
	g.sweep(ctx, l)
	return nil
}

// tokenOf parses a copy of r, in memory, and leaves the body to the handler.
func tokenOf(r *http.Request, body []byte) (string, error) {
	form := withBody(r.Context(), r, body)
	_ = form.ParseMultipartForm(int64(len(body)) + 1) // It reads a URL-encoded form too, and then complains.
	token := strings.TrimSpace(form.PostForm.Get(TokenField))
	if token == "" {
		return "", errNoToken
	}
	return token, nil
}
