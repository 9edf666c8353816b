package webhook

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/propagation"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var secret = "whsec_" + base64.StdEncoding.EncodeToString([]byte("a key that is for tests and nothing else"))

func order() inbox.Message {
	return inbox.Message{
		Identity: inbox.Identity{Source: "shop", Type: "order.placed", BizID: "order-1"},
		ID:       "event-1", Topic: "orders", Key: "customer-1", Payload: []byte(`{}`),
	}
}

func serve(t *testing.T, handler http.HandlerFunc) (address string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func endpoint(t *testing.T, address string, cfg Config) *Endpoint {
	e, err := New("billing", address, cfg)
	require.NoError(t, err)
	return e
}

// received posts a message, and returns the request as a server has read it.
func received(ctx context.Context, t *testing.T, m inbox.Message) *http.Request {
	requests := make(chan *http.Request, 1)
	address := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		assert.Equal(t, string(m.Payload), string(body))
		requests <- r
	})
	require.NoError(t, endpoint(t, address, Config{Secrets: []string{secret}}).Post(ctx, m))
	r := <-requests
	require.Equal(t, address, "http://"+r.Host)
	return r
}

func TestAMessageIsABinaryCloudEvent(t *testing.T) {
	t.Parallel()
	const traceParent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	m := order()
	m.Tenant, m.Occurrence, m.Correlation, m.Cause = "acme", "monday", "first", "previous"
	m.Identity = m.ForTenant(m.Tenant)
	m.BizID, m.Time = `Euro € 😀 "100%"`, time.Date(2030, 1, 31, 16, 0, 0, 0, time.FixedZone("", 3600))
	m.Headers = map[string]string{"content-type": "application/json; charset=utf-8", "ce_subject": "a/b?c", "ce_id": "event-1", "X-Region": "eu west"}
	header := received(propagation.TraceContext{}.Extract(t.Context(), propagation.MapCarrier{"traceparent": traceParent}), t, m).Header

	id := m.IdempotencyKey("webhook/billing")
	require.NotEmpty(t, header.Get("Webhook-Signature"))
	header.Del("Webhook-Signature")
	header.Del("Webhook-Timestamp")
	require.Equal(t, http.Header{
		"Ce-Specversion": {"1.0"}, "Ce-Id": {"event-1"}, "Ce-Source": {"pgonce-tenant:acme/shop"}, "Ce-Type": {"order.placed"},
		"Ce-Time": {"2030-01-31T15:00:00Z"}, "Ce-Bizid": {"Euro%20%E2%82%AC%20%F0%9F%98%80%20%22100%25%22"}, "Ce-Occurrence": {"monday"},
		"Ce-Partitionkey": {"pgonce-tenant:acme/customer-1"}, "Ce-Topic": {"orders"}, "Ce-Tenant": {"acme"}, "Ce-Subject": {"a/b?c"},
		"Ce-Correlationid": {"first"}, "Ce-Causationid": {"previous"}, "Ce-Headers": {"X-Region=eu+west"},
		"Content-Type": {"application/json; charset=utf-8"}, "Content-Length": {"2"}, "User-Agent": {"pgonce"},
		"Idempotency-Key": {id}, "Webhook-Id": {id}, "Traceparent": {traceParent},
	}, header)
}

func TestATombstoneDiffersFromAnEmptyPayload(t *testing.T) {
	t.Parallel()
	m := order()
	m.Payload = nil
	require.Equal(t, "true", received(t.Context(), t, m).Header.Get("Ce-Tombstone"))
	m.Payload = []byte{}
	require.Empty(t, received(t.Context(), t, m).Header.Get("Ce-Tombstone"))
}

func TestAMessagesHeadersStayText(t *testing.T) {
	t.Parallel()
	const awkward = "x\r\nX-Added: 1\r\n\r\n\x00\xff%0A "
	plain := received(t.Context(), t, order()).Header
	for _, contentType := range []string{"text/plain\r\nX-Added: 1", "application/cloudevents+json", "no type"} {
		m := order()
		m.Key, m.Headers = awkward, map[string]string{"content-type": contentType}
		for _, name := range []string{
			"Host", "Authorization", "Cookie", "Connection", "Content-Length", "Transfer-Encoding", "Upgrade", "Expect", "X-Forwarded-For",
			"Idempotency-Key", "webhook-id", "webhook-signature", "Webhook-Timestamp", "ce-id", "ce_tenant", "ce_tombstone", "ce_headers",
			"ce_datacontenttype", "ce_Region", "ce_a\n", "ce_", "", "a: b", awkward,
		} {
			m.Headers[name] = awkward
		}
		header := received(t.Context(), t, m).Header

		decoded := func(name string) string {
			text, err := url.PathUnescape(header.Get(name))
			require.NoError(t, err)
			header.Del(name)
			return text
		}
		require.Equal(t, awkward, decoded("Ce-Partitionkey"))
		others, err := url.ParseQuery(decoded("Ce-Headers"))
		require.NoError(t, err)
		require.Len(t, others, len(m.Headers))
		for name, value := range m.Headers {
			require.Equal(t, value, others.Get(name))
		}
		for name, values := range header {
			require.Len(t, plain[name], len(values), "%s was added", name)
			if name != "Webhook-Timestamp" && name != "Webhook-Signature" {
				require.Equal(t, plain[name], values, name)
			}
		}
		require.Regexp(t, `^v1,\S{44}$`, header.Get("Webhook-Signature"))
	}
}

// outcome says what the inbox would do about an error.
func outcome(err error) string {
	var later interface{ RetryAfter() time.Duration }
	switch {
	case err == nil:
		return "done"
	case errors.As(err, &later):
		return "wait " + later.RetryAfter().String()
	case reflect.TypeOf(err) == reflect.TypeOf(inbox.Permanent(err)):
		return "park"
	}
	return "retry"
}

func TestWhatEachAnswerMeans(t *testing.T) {
	t.Parallel()
	var redirected atomic.Bool
	elsewhere := serve(t, func(http.ResponseWriter, *http.Request) { redirected.Store(true) })
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		var answer struct {
			Status     int
			RetryAfter string
		}
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&answer))
		w.Header().Set("Date", "Thu, 31 Jan 2002 15:00:00 GMT") // a clock that is far off
		w.Header().Set("Retry-After", answer.RetryAfter)
		w.Header().Set("Location", elsewhere)
		w.WriteHeader(answer.Status)
	})
	e := endpoint(t, address, Config{})
	post := func(status int, retryAfter string) string {
		m := order()
		m.Payload = fmt.Appendf(nil, `{"Status": %d, "RetryAfter": %q}`, status, retryAfter)
		return outcome(e.Post(t.Context(), m))
	}
	for want, statuses := range map[string][]int{
		"done":  {200, 201, 202, 204, 299},
		"retry": {301, 302, 303, 304, 307, 308, 401, 403, 404, 405, 407, 408, 409, 410, 421, 423, 425, 429, 500, 502, 503, 504, 999},
		"park":  {400, 413, 415, 422, 431, 499},
	} {
		for _, status := range statuses {
			require.Equal(t, want, post(status, ""), status)
		}
	}
	require.False(t, redirected.Load())

	for value, want := range map[string]string{
		"120": "wait 2m0s", "0": "wait 1s", "86400": "wait 1h0m0s", "99999999999999999999999": "wait 1h0m0s",
		"Thu, 31 Jan 2002 15:00:30 GMT": "wait 30s", "Thursday, 31-Jan-02 15:01:00 GMT": "wait 1m0s",
		"Thu, 01 Jan 1970 00:00:00 GMT": "wait 1s", "Fri, 31 Dec 9999 23:59:59 GMT": "wait 1h0m0s",
		"-5": "retry", "soon": "retry",
	} {
		require.Equal(t, want, post(429, value), value)
		require.Equal(t, want, post(503, value), value)
	}
	require.Equal(t, "retry", post(500, "120"), "or a poison message would never be parked")
}

func TestAnAnswerWithoutEndIsCutOff(t *testing.T) {
	t.Parallel()
	flood := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusInternalServerError)
		for err := error(nil); err == nil; {
			_, err = io.WriteString(w, strings.Repeat("\x1b[2J\x00", 1000))
		}
	})
	err := endpoint(t, flood, Config{}).Post(t.Context(), order())
	require.ErrorContains(t, err, `500 Internal Server Error: \x1b[2J\x00`)
	require.Less(t, len(err.Error()), 500)

	stall := func(status int) string {
		return serve(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			if status != 0 {
				w.WriteHeader(status)
				assert.NoError(t, http.NewResponseController(w).Flush())
			}
			<-r.Context().Done()
		})
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	require.NoError(t, endpoint(t, stall(http.StatusOK), Config{}).Post(ctx, order()))
	require.NoError(t, ctx.Err())
	ctx, cancel = context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, endpoint(t, stall(0), Config{}).Post(ctx, order()), context.DeadlineExceeded)
}

func TestNoErrorShowsASecret(t *testing.T) {
	t.Parallel()
	const token = "hunter2hunter2"
	raw := func(answer func(*http.Request) string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			conn, _, err := http.NewResponseController(w).Hijack()
			if assert.NoError(t, err) {
				_, _ = io.WriteString(conn, answer(r))
				_ = conn.Close()
			}
		}
	}
	request := func(r *http.Request) string {
		user, password, _ := r.BasicAuth()
		return r.RequestURI + r.Header.Get("Authorization") + user + password
	}
	for name, handler := range map[string]http.HandlerFunc{
		"an error page": func(w http.ResponseWriter, r *http.Request) { http.Error(w, request(r)+secret, http.StatusBadRequest) },
		"a redirect": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "http://%"+request(r), http.StatusFound)
		},
		"a status text": raw(func(r *http.Request) string { return "HTTP/1.1 500 " + request(r) + "\r\n\r\n" }),
		"an echo":       raw(func(r *http.Request) string { return "POST " + request(r) + " HTTP/1.1\r\n\r\n" }),
		"a bad header":  raw(func(r *http.Request) string { return "HTTP/1.1 500 x\r\n\x01" + request(r) + ": x\r\n\r\n" }),
		"a hang-up":     raw(func(*http.Request) string { return "" }),
	} {
		host := strings.TrimPrefix(serve(t, handler), "http://")
		for address, authorization := range map[string]string{
			host + "/hook?token=" + token: "", host + "/hook/" + token: "", token + ":" + token + "@" + host: "", host: "Bearer " + token,
		} {
			cfg := Config{Secrets: []string{secret}, Authorization: authorization}
			e := endpoint(t, "http://"+address, cfg)
			err := e.Post(t.Context(), order())
			require.ErrorContains(t, err, host, name)
			shown := fmt.Sprintf("%v %+v %#v %v %#v %#v", err, err, cfg, e, e, *e)
			for _, hidden := range []string{token, secret[6:30], base64.StdEncoding.EncodeToString([]byte(token))[:12]} {
				require.NotContains(t, shown, hidden, name)
			}
		}
	}
}

func TestNoErrorShowsAShortTokenInThePath(t *testing.T) {
	t.Parallel()
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		path := r.URL.Path
		forms := []string{path, r.RequestURI, strings.TrimPrefix(path, "/hook"), strings.ReplaceAll(path, "/", `\/`), url.PathEscape(path)}
		http.Error(w, "no hook: Cannot POST "+strings.Join(forms, " "), http.StatusNotFound)
	})
	for _, path := range []string{"/hook/s3cr3t", "/hook/s3cr3t/", "/hook/hooks3cr3t", "/hook/a%20%20s3cr3t"} {
		err := endpoint(t, address+path, Config{}).Post(t.Context(), order())
		require.ErrorContains(t, err, "no hook: Cannot POST /***/***", path)
		require.NotContains(t, err.Error(), "s3cr3t", path)
	}
}

func TestCredentialsReachTheReceiver(t *testing.T) {
	t.Parallel()
	got := make(chan string, 1)
	address := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		got <- r.RequestURI + " " + r.Header.Get("Authorization")
	})
	require.NoError(t, endpoint(t, strings.Replace(address, "//", "//app:p%40ss@", 1)+"/hook?token=1", Config{}).Post(t.Context(), order()))
	require.Equal(t, "/hook?token=1 Basic YXBwOnBAc3M=", <-got)
	require.NoError(t, endpoint(t, address, Config{Authorization: "Bearer 1"}).Post(t.Context(), order()))
	require.Equal(t, "/ Bearer 1", <-got)
}

func TestBadSettingsAreNamedAndNotShown(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, address string
		cfg           Config
		want          string
	}{
		{" ", "http://127.0.0.1", Config{}, "the name is empty"},
		{"a", "", Config{}, "the URL is not"},
		{"a", "127.0.0.1/hunter2", Config{}, "the URL is not"},
		{"a", "ftp://127.0.0.1/hunter2", Config{}, "the URL is not"},
		{"a", "http://app:hunter2/x@127.0.0.1", Config{}, "the URL is not"},
		{"a", "http://127.0.0.1/?a=hunter2 b", Config{}, "the URL is not"},
		{"a", "http://hunter2:12/34@127.0.0.1", Config{}, "percent-encode the password"},
		{"a", "http://app:hunter2@127.0.0.1", Config{Authorization: "hunter2"}, "keep one"},
		{"a", "http://127.0.0.1", Config{Authorization: "hunter2\r\nHost: x"}, "Config.Authorization"},
		{"a", "http://127.0.0.1", Config{Secrets: []string{secret, "whsec_hunter2"}}, "secret 2 of Config.Secrets"},
		{"a", "http://127.0.0.1", Config{Secrets: []string{""}}, "secret 1 of Config.Secrets"},
		{"a", "http://127.0.0.1", Config{Secrets: []string{"hunter2, and a long passphrase after it"}}, "secret 1 of Config.Secrets"},
	} {
		_, err := New(c.name, c.address, c.cfg)
		require.ErrorContains(t, err, c.want, c.address)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
