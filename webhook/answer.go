package webhook

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/safe"
)

const (
	// An answer's headers and its body are each read up to maxAnswerBytes, and the body for bodyTimeout.
	maxAnswerBytes = 64 << 10
	bodyTimeout    = time.Second
	maxQuotedBytes = 300

	// Retry-After costs no attempt, so without a minimum it could make a tight loop.
	minRetryAfter = time.Second
	maxRetryAfter = time.Hour
)

// judge turns an answer into what the inbox is to do.
func (e *Endpoint) judge(response *http.Response, body []byte) error {
	status := response.StatusCode
	if status/100 == 2 {
		return nil
	}
	text := strings.TrimSpace(fmt.Sprintf("%s answered %d %s", e.host, status, http.StatusText(status)))
	if status/100 == 3 {
		return errors.New(text + ": redirects are not followed, so give the final URL")
	}
	// Error pages often repeat the request, in any encoding. So where that has a secret, none is quoted.
	if quote := strings.Join(strings.Fields(e.censor.Replace(string(body))), " "); quote != "" && !e.hasCredentials {
		text += ": " + safe.Text(quote, maxQuotedBytes)
	}
	err := errors.New(text)
	switch status {
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		if delay, ok := retryAfter(response.Header, time.Now()); ok {
			return inbox.RetryAfter(delay, err)
		}
		return err
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusProxyAuthRequired,
		http.StatusGone, http.StatusMisdirectedRequest:
		return err // The set-up is at fault, and every other message would fail as well.
	case http.StatusRequestTimeout, http.StatusConflict, http.StatusLocked, http.StatusTooEarly:
		return err // The same request may succeed later.
	}
	if status/100 == 4 {
		return inbox.Permanent(err)
	}
	return err
}

// retryAfter reads that header as seconds or as a date. A date is measured against
// the answer's own Date, if it has one, since the receiver's clock may differ from ours.
func retryAfter(header http.Header, now time.Time) (delay time.Duration, ok bool) {
	value := header.Get("Retry-After")
	// For a number that is too large, ParseUint returns the largest.
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		delay = time.Duration(seconds) * time.Second //nolint:gosec // 32 bits of seconds fit.
	} else if at, err := http.ParseTime(value); err == nil {
		if theirs, err := http.ParseTime(header.Get("Date")); err == nil {
			now = theirs
		}
		delay = at.Sub(now)
	} else {
		return 0, false
	}
	return min(max(delay, minRetryAfter), maxRetryAfter), true
}

var quoted = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

// failed describes a call that got no answer. net/http quotes what a server has sent
// in place of one, which may be our own request, so all quotations are left out.
func (e *Endpoint) failed(err error) error {
	return callError{"post to " + e.host + ": " + safe.Text(quoted.ReplaceAllString(err.Error(), `"…"`), maxQuotedBytes), err}
}

type callError struct {
	text  string
	cause error
}

func (e callError) Error() string { return e.text }

// Is takes the place of Unwrap, which would hand out the cause with its quotations.
func (e callError) Is(target error) bool { return errors.Is(e.cause, target) }

// newCensor hides the signing keys, which the receiver knows too, and the URL's path,
// which is where some services put their token. It goes by the path's parts, since a proxy
// may strip the first and JSON may escape the slashes. A short part could be an ordinary
// word, so it is hidden only after a slash.
func newCensor(u *url.URL, keys [][]byte) *strings.Replacer {
	const shortestToken = 12
	var pairs []string
	for _, key := range keys {
		pairs = append(pairs, base64.RawStdEncoding.EncodeToString(key), "***")
	}
	parts := strings.FieldsFunc(u.Path+"/"+u.EscapedPath(), func(r rune) bool { return r == '/' })
	// The first match wins, and one part may begin with another.
	slices.SortFunc(parts, func(a, b string) int { return len(b) - len(a) })
	for _, part := range parts {
		for _, slash := range []string{"/", "%2F", "%2f", "&#x2F;", "&#47;"} {
			pairs = append(pairs, slash+part, "/***")
		}
		if len(part) >= shortestToken {
			pairs = append(pairs, part, "***")
		}
	}
	return strings.NewReplacer(pairs...)
}
