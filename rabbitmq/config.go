// Package rabbitmq connects the relay and the inbox to RabbitMQ, in
// watermill-amqp's wire format. Its cmd/relay is the relay as a process.
//
// A topic is a durable fanout exchange. Each group has a durable queue on it,
// named "topic:group", which its Source or Subscriber declares. A group gets the
// events that are published after that.
//
// # Order
//
// The relay sends a key's next event only once the last is confirmed. A queue
// has a single active consumer, and the group's other members stand by. When that
// consumer's connection ends, the queue takes back all that it has not acknowledged,
// ahead of the rest and in order, and only then turns to the next. So whatever is
// redelivered comes before its successors.
package rabbitmq

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	dialTimeout  = 10 * time.Second
	closeTimeout = 2 * time.Second
	// drainTimeout is how long a Source that stops can still acknowledge.
	drainTimeout = 4 * time.Second
	// maxShortString is AMQP's limit on the name of a queue or a header.
	maxShortString = 255
)

// Config says how to reach a server. Only URL is required.
type Config struct {
	// URL is as in amqp://user:password@host:5672/vhost, or amqps:// for TLS.
	URL string `json:"-"`
	// TLS replaces the default settings of an amqps URL.
	TLS *tls.Config `json:"-"`
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Format prints the server's host and no secret, whatever the verb.
func (c Config) Format(f fmt.State, _ rune) {
	uri, _ := amqp.ParseURI(strings.TrimSpace(c.URL))
	_, _ = fmt.Fprint(f, "RabbitMQ at ", uri.Host)
}

func (c Config) checked() (Config, error) {
	c.URL, c.Logger = strings.TrimSpace(c.URL), cmp.Or(c.Logger, slog.Default())
	// The parser's own error would quote the password.
	uri, err := amqp.ParseURI(c.URL)
	if err != nil {
		return c, errors.New("rabbitmq: Config.URL is not of the form amqp://user:password@host:5672/vhost")
	}
	if c.TLS != nil && uri.Scheme != "amqps" {
		return c, errors.New("rabbitmq: Config.TLS is set, so Config.URL must begin with amqps://")
	}
	return c, nil
}

// settings are for connections that are opened while dialling lasts. Once life
// has ended they get closeTimeout, since the client's own waits take no context.
func (c Config) settings(dialling, life context.Context) amqp.Config {
	return amqp.Config{
		TLSClientConfig: c.TLS.Clone(),
		Heartbeat:       10 * time.Second,
		Dial: func(network, addr string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(dialling, network, addr)
			if err != nil {
				return nil, err
			}
			forget := context.AfterFunc(life, func() { time.AfterFunc(closeTimeout, func() { _ = conn.Close() }) })
			// The client lifts this deadline after its handshake.
			return boundConn{conn, forget}, conn.SetDeadline(time.Now().Add(dialTimeout))
		},
	}
}

type boundConn struct {
	net.Conn
	forget func() bool
}

func (c boundConn) Close() error {
	c.forget()
	return c.Conn.Close()
}
