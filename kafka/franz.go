package kafka

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// franz returns a franz-go client that ends with life. extraSilence says how
// much longer than usual a broker may take to begin its answer.
func (c *Config) franz(life context.Context, extraSilence func() time.Duration, options ...kgo.Opt) (*kgo.Client, error) {
	sockets := &dialer{life: life, tls: c.TLS}
	options = append(options,
		kgo.WithContext(life), kgo.SeedBrokers(c.Brokers...), kgo.ClientID(c.ClientID), kgo.DisableClientMetrics(),
		kgo.RequestTimeoutOverhead(networkTimeout), kgo.MetadataMaxAge(metadataAge), kgo.MetadataMinAge(metadataAge/10),
		// A broker with too many connections hangs up on a new one, which is no reason to give up.
		kgo.AlwaysRetryEOF(),
		kgo.Dialer(func(_ context.Context, network, addr string) (net.Conn, error) {
			socket, err := sockets.Dial(network, addr)
			if err != nil {
				return nil, err
			}
			return &slidingDeadline{Conn: socket, extra: extraSilence}, nil
		}))
	if c.SASL.Mechanism != "" {
		options = append(options, kgo.SASL(c.SASL.franz(life)))
	}
	return kgo.NewClient(options...)
}

// franz returns a mechanism that reads its secret anew for each login.
func (s SASL) franz(life context.Context) sasl.Mechanism {
	password := func() (string, error) {
		password, err := s.password()
		if err != nil {
			err = fmt.Errorf("%w: %w", ErrAccessDenied, err)
		}
		return password, err
	}
	forSCRAM := func(context.Context) (scram.Auth, error) {
		password, err := password()
		return scram.Auth{User: s.Username, Pass: password}, err
	}
	switch s.Mechanism {
	case sarama.SASLTypeSCRAMSHA256:
		return scram.Sha256(forSCRAM)
	case sarama.SASLTypeSCRAMSHA512:
		return scram.Sha512(forSCRAM)
	case sarama.SASLTypeOAuth:
		return oauth.Oauth(func(context.Context) (oauth.Auth, error) {
			token, err := (&tokenSource{life: life, sasl: s}).Token()
			if err != nil {
				return oauth.Auth{}, err
			}
			return oauth.Auth{Token: token.Token, Extensions: token.Extensions}, nil
		})
	}
	return plain.Plain(func(context.Context) (plain.Auth, error) {
		password, err := password()
		return plain.Auth{User: s.Username, Pass: password}, err
	})
}

// explainFranz is explain for franz-go's errors. They keep their text, which has the broker's own words.
func explainFranz(err error) error {
	if refusal, ok := errors.AsType[*kerr.Error](err); ok {
		err = codedError{err, sarama.KError(refusal.Code)}
	}
	return explain(err)
}

// codedError makes an error match sarama's name for its code too.
type codedError struct {
	error
	code sarama.KError
}

func (e codedError) Unwrap() []error { return []error{e.error, e.code} }

// slidingDeadline turns a deadline for a whole response into one for silence.
// A large response on a narrow link would otherwise be cut off and asked for
// again for ever, however steadily it arrives.
type slidingDeadline struct {
	net.Conn
	extra func() time.Duration

	mu sync.Mutex
	// silence is 0 if there is no deadline, or a past one, which is how the client interrupts a read.
	silence time.Duration
}

func (c *slidingDeadline) SetDeadline(deadline time.Time) error {
	return errors.Join(c.SetReadDeadline(deadline), c.SetWriteDeadline(deadline))
}

func (c *slidingDeadline) SetReadDeadline(deadline time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.silence = max(time.Until(deadline), 0); c.silence > 0 {
		deadline = deadline.Add(c.extra())
	}
	return c.Conn.SetReadDeadline(deadline)
}

func (c *slidingDeadline) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if n > 0 && c.silence > 0 {
		_ = c.Conn.SetReadDeadline(time.Now().Add(c.silence + c.extra()))
	}
	return n, err
}
