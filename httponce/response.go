package httponce

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"database/sql"
	"encoding/gob"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
)

// notStored are the headers that only the first response has: credentials, and
// what describes one transmission.
var notStored = []string{"Set-Cookie", "Authentication-Info", "Proxy-Authentication-Info", "Date", "Connection"}

// response is stored by its fields' names, so those never change.
type response struct {
	Status int
	// Header has only what the handler changed, with no values for what it
	// deleted. So outer middleware gives each repeat its own request ID.
	Header http.Header
	Body   []byte
}

func (r *response) send(w http.ResponseWriter) {
	maps.Copy(w.Header(), r.Header)
	w.WriteHeader(r.Status)
	_, _ = w.Write(r.Body) // A client that has gone can ask again.
}

// final reports whether a status is the request's outcome, and not a call to retry.
func (r *response) final() bool {
	return r.Status < 500 && r.Status != http.StatusRequestTimeout && r.Status != http.StatusTooEarly && r.Status != http.StatusTooManyRequests &&
		!r.failsInGRPC()
}

// seal encrypts the response under its claim's secret. A response may hold a new
// token or a credential, which the table and its backups must not give away.
func (r response) seal(secret digest) ([]byte, error) {
	r.Header = r.Header.Clone()
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool { return slices.Contains(notStored, http.CanonicalHeaderKey(name)) })
	var plain bytes.Buffer
	if err := gob.NewEncoder(&plain).Encode(r); err != nil {
		return nil, err
	}
	aead, err := newAEAD(secret)
	if err != nil {
		return nil, err
	}
	return aead.Seal(nil, nil, plain.Bytes(), nil), nil
}

func unseal(sealed []byte, secret digest) (*response, error) {
	aead, err := newAEAD(secret)
	if err != nil {
		return nil, err
	}
	plain, err := aead.Open(nil, nil, sealed, nil)
	if err != nil {
		return nil, err
	}
	r := &response{Header: http.Header{}}
	return r, gob.NewDecoder(bytes.NewReader(plain)).Decode(r)
}

func newAEAD(secret digest) (cipher.AEAD, error) {
	block, err := aes.NewCipher(secret[:])
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

var errResponseTooLarge = errors.New("the response is over Config.MaxResponseBytes: raise it, or answer with a link")

// recorder keeps a response back until the commit. It cannot be flushed or
// hijacked.
type recorder struct {
	response
	outer, header http.Header
	limit         int64
	overflowed    bool

	// One of these is the handler's transaction.
	tx    pgx.Tx
	txSQL *sql.Tx

	rollback atomic.Bool // the handler has called Rollback
}

func (r *recorder) Header() http.Header { return r.header }

func (r *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic("httponce: invalid status code") // As net/http would, but before the commit.
	}
	if r.Status != 0 || status < 200 {
		return
	}
	changed := r.header.Clone()
	for name, before := range r.outer {
		if now, kept := changed[name]; !kept {
			changed[name] = nil
		} else if slices.Equal(before, now) {
			delete(changed, name)
		}
	}
	r.Status, r.response.Header = status, changed
}

// finish follows the handler. It adds the trailers to the response's Header, in
// the form that has net/http send them after the body.
func (r *recorder) finish() {
	r.WriteHeader(http.StatusOK)
	for name, values := range r.header {
		if trailer, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			delete(r.response.Header, name)
			r.response.Header[http.TrailerPrefix+http.CanonicalHeaderKey(trailer)] = values
		}
	}
	for declared := range strings.SplitSeq(strings.Join(r.header["Trailer"], ","), ",") {
		if name := http.CanonicalHeaderKey(strings.TrimSpace(declared)); r.header[name] != nil {
			delete(r.response.Header, name)
			r.response.Header[http.TrailerPrefix+name] = r.header[name]
		}
	}
}

func (r *recorder) Write(p []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	if r.overflowed = r.overflowed || int64(len(r.Body)+len(p)) > r.limit; r.overflowed {
		return 0, errResponseTooLarge
	}
	r.Body = append(r.Body, p...)
	return len(p), nil
}
