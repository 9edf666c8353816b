package httponce

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"time"

	"github.com/pgonce/pgonce/internal/lent"
)

func (g *Guard) wrap(next http.Handler, m mode) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.Method {
		case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
			next.ServeHTTP(w, r)
			return
		}
		began, result := time.Now(), failed // as it stays if the handler panics
		defer func() { g.meters.count(r, result, began) }()
		answer, result, err := g.serve(w, r, next, m)
		if err != nil {
			result = resultOf(r, err)
			g.refuse(w, r, err)
			return
		}
		answer.send(w)
	})
}

// serve writes nothing to w, and has given its connection back when it returns.
func (g *Guard) serve(w http.ResponseWriter, r *http.Request, next http.Handler, m mode) (*response, result, error) {
	if recorderOf(r.Context()) != nil {
		return nil, failed, fmt.Errorf("%w: the route is guarded twice: wrap it once", errHandler)
	}
	body, err := g.readBody(w, r)
	if err != nil {
		return nil, failed, err
	}
	c, err := g.identify(r, body, m)
	if err != nil {
		return nil, failed, err
	}
	if c != nil {
		if _, running := g.running.Load(c.id); running {
			return nil, failed, errInFlight
		}
	}
	ctx, cancel := context.WithTimeout(r.Context(), g.cfg.Timeout)
	defer cancel()
	return g.transact(ctx, c, func(l *lent.Loan) *recorder {
		recorded := &recorder{outer: w.Header(), header: w.Header().Clone(), limit: g.cfg.MaxResponseBytes}
		if g.cfg.UseSQL {
			recorded.txSQL = l.SQL
		} else {
			recorded.tx = l.Tx
		}
		inner := withBody(context.WithValue(ctx, recorderKey{}, recorded), r, body)
		// net/http removes the temporary files only of the request that it made.
		defer func() {
			if form := inner.MultipartForm; form != nil && form != r.MultipartForm {
				_ = form.RemoveAll()
			}
		}()
		next.ServeHTTP(recorded, inner)
		recorded.finish()
		return recorded
	})
}

func withBody(ctx context.Context, r *http.Request, body []byte) *http.Request {
	r = r.WithContext(ctx)
	r.Body = io.NopCloser(bytes.NewReader(body))
	// Parsing a multipart body appends to these, if earlier middleware has made them.
	r.Form, r.PostForm = maps.Clone(r.Form), maps.Clone(r.PostForm)
	return r
}
