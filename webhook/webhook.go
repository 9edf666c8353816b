// Package webhook posts an inbox's messages to an HTTP endpoint, so that a service
// in any language can receive them. `relay forward` is this package as a command.
//
// Each message is one POST: a binary-mode CloudEvent with an Idempotency-Key,
// signed by the Standard Webhooks specification. The call is an effect of the inbox,
// so a key's order, retries, limits, the breaker, parking and pauses all apply.
// A call can repeat, as when its answer is lost. The receiver tells a repeat by
// its Idempotency-Key, which is also its signed webhook-id.
//
// No error names more of the endpoint than its host, so none shows a secret.
package webhook

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"

	"github.com/pgonce/pgonce/inbox"
)

// Config is what an endpoint may need besides its URL. The zero value posts unsigned.
type Config struct {
	// Secrets sign each request, one signature for each. A secret is "whsec_" and
	// 32 random bytes in base64. Give two while the receiver changes from one to the other.
	Secrets []string `json:"-"`
	// Authorization is sent as the header of that name, as in "Bearer TOKEN".
	Authorization string `json:"-"`
	// Transport makes the connections. Set it for TLS settings, to share connections
	// among endpoints, or to restrict where a customer's URL may lead. The default
	// is like http.DefaultTransport.
	Transport http.RoundTripper `json:"-"`
}

// Format prints no secret, whatever the verb.
func (c Config) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "webhook.Config with %d secrets", len(c.Secrets))
}

// Endpoint is one receiver of webhooks. It is safe for concurrent use.
type Endpoint struct {
	name      string
	host      string
	transport http.RoundTripper
	// private stays behind a pointer, which fmt does not follow inside a struct.
	*private
}

type private struct {
	url           string
	authorization string
	keys          [][]byte
	// hasCredentials says that requests carry a secret, which an answer might repeat.
	hasCredentials bool
	// censor takes out of an answer what else may be secret.
	censor *strings.Replacer
}

// New checks its arguments, and does not connect.
//
// name goes into each Idempotency-Key, so that two endpoints of one receiver get
// different keys for one message. Keep it for good, even if the URL changes.
// A user and a password in address are sent as basic authentication.
func New(name, address string, cfg Config) (*Endpoint, error) {
	if name = strings.TrimSpace(name); name == "" {
		return nil, errors.New(`webhook: the name is empty: give the endpoint a stable one, such as "billing"`)
	}
	// The parser's own error would quote the URL.
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || strings.Contains(u.RawQuery, " ") {
		return nil, errors.New("webhook: the URL is not of the form https://HOST/PATH")
	}
	// In https://user:12/34@host, the user and half of the password pass for a host and a port.
	if u.User == nil && u.Port() != "" && strings.Contains(u.EscapedPath(), "@") {
		return nil, errors.New("webhook: the URL has an @ after its host: write it as %40, or percent-encode the password")
	}
	p := &private{authorization: strings.TrimSpace(cfg.Authorization)}
	switch {
	case !printable(p.authorization):
		return nil, errors.New("webhook: Config.Authorization must be one line of ASCII text")
	case u.User != nil && p.authorization != "":
		return nil, errors.New("webhook: the URL has a user, and Config.Authorization is set too: keep one")
	case u.User != nil:
		password, _ := u.User.Password()
		p.authorization, u.User = "Basic "+base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password)), nil
	}
	if p.keys, err = parseSecrets(cfg.Secrets); err != nil {
		return nil, err
	}
	p.url, p.hasCredentials, p.censor = u.String(), p.authorization != "" || u.RawQuery != "", newCensor(u, p.keys)

	if cfg.Transport == nil {
		cfg.Transport = newTransport()
	}
	return &Endpoint{name: name, host: u.Host, transport: cfg.Transport, private: p}, nil
}

func newTransport() *http.Transport {
	return &http.Transport{
		Proxy:             http.ProxyFromEnvironment,
		DialContext:       (&net.Dialer{Timeout: 30 * time.Second}).DialContext,
		ForceAttemptHTTP2: true,
		// With Go's default of 2, nearly every concurrent call would open a connection.
		MaxIdleConnsPerHost:    1024,
		IdleConnTimeout:        90 * time.Second,
		TLSHandshakeTimeout:    10 * time.Second,
		MaxResponseHeaderBytes: maxAnswerBytes,
		DisableCompression:     true,
	}
}

// Format prints the endpoint's name and host, whatever the verb.
func (e Endpoint) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, e.name, " at ", e.host) }

// Handle has an inbox post its messages of a type, which may be inbox.AnyType.
// Give the type a Policy for a timeout, limits and a breaker.
func (e *Endpoint) Handle(in *inbox.Inbox, typ string) {
	inbox.HandleEffect(in, typ, inbox.Raw, func(ctx context.Context, m inbox.Message, _ []byte) (struct{}, error) {
		return struct{}{}, e.Post(ctx, m)
	}, nil)
}

// Post sends one message, and waits for the answer until ctx is done. Call it from
// an effect of your own to choose the endpoint by message, and return its error,
// which tells the inbox whether to retry, to wait or to park.
func (e *Endpoint) Post(ctx context.Context, m inbox.Message) error {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, e.url, bytes.NewReader(m.Payload))
	if err != nil {
		return e.failed(err)
	}
	id := m.IdempotencyKey("webhook/" + e.name)
	request.Header = cloudEventHeaders(m, id)
	request.Header.Set("User-Agent", "pgonce")
	request.Header.Set("Idempotency-Key", id)
	if e.authorization != "" {
		request.Header.Set("Authorization", e.authorization)
	}
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(request.Header))
	sign(request.Header, e.keys, id, time.Now(), m.Payload)

	// Unlike an http.Client, a transport follows no redirect and puts no URL in its errors.
	response, err := e.transport.RoundTrip(request)
	if err != nil {
		return e.failed(err)
	}
	defer response.Body.Close()
	// The status has decided. The body is read to quote it and to keep the connection.
	defer time.AfterFunc(bodyTimeout, hangUp).Stop()
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes))
	return e.judge(response, body)
}
