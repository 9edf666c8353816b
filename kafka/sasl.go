package kafka

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/pgonce/pgonce/internal/detach"
)

// SASL authenticates connections if Mechanism is set. Its files are read again
// for each connection, less a final line break. Printing it shows no secret.
type SASL struct {
	// Mechanism is PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER, in any letter case.
	Mechanism string

	// PLAIN and SCRAM take a Username, and one of Password and PasswordFile.
	Username     string
	Password     string `json:"-"`
	PasswordFile string

	// OAUTHBEARER takes one of Token, TokenFile and TokenProvider.
	Token     string `json:"-"`
	TokenFile string
	// TokenProvider is called for each connection and re-authentication, perhaps
	// concurrently. It should cache its token, and has 10 seconds.
	TokenProvider func(context.Context) (string, error) `json:"-"`
	// Extensions go with the token, such as a managed service's cluster ID.
	Extensions map[string]string `json:"-"`
}

// Format prints the mechanism and the user, whatever the verb.
func (s SASL) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "{Mechanism:%q Username:%q}", s.Mechanism, s.Username)
}

func (s SASL) check() (SASL, error) {
	s.Mechanism = strings.ReplaceAll(strings.ToUpper(strings.TrimSpace(s.Mechanism)), "_", "-")
	passwords := count(s.Password != "", s.PasswordFile != "")
	tokens := count(s.Token != "", s.TokenFile != "", s.TokenProvider != nil)
	var err error
	switch s.Mechanism {
	case "":
		if s.Username != "" || passwords+tokens > 0 {
			err = errors.New("there are credentials but no Config.SASL.Mechanism: set it to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")
		}
	case sarama.SASLTypePlaintext, sarama.SASLTypeSCRAMSHA256, sarama.SASLTypeSCRAMSHA512:
		if s.Username == "" || passwords != 1 || tokens > 0 {
			return s, fmt.Errorf("%s takes Config.SASL.Username, one of Config.SASL.Password and Config.SASL.PasswordFile, and no token", s.Mechanism)
		}
		_, err = s.password()
	case sarama.SASLTypeOAuth:
		if tokens != 1 || passwords > 0 {
			return s, errors.New("OAUTHBEARER takes one of Config.SASL.Token, Config.SASL.TokenFile and a TokenProvider, and no password")
		}
		if s.TokenFile != "" {
			_, err = readSecret("Config.SASL.TokenFile", s.TokenFile)
		}
	default:
		err = errors.New("Config.SASL.Mechanism is unknown: use PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")
	}
	return s, err
}

func count(conditions ...bool) (n int) {
	for _, met := range conditions {
		if met {
			n++
		}
	}
	return n
}

func (s SASL) password() (string, error) {
	if s.PasswordFile == "" {
		return s.Password, nil
	}
	return readSecret("Config.SASL.PasswordFile", s.PasswordFile)
}

func readSecret(field, path string) (string, error) {
	content, err := readFile(field, path)
	secret := strings.TrimRight(string(content), "\r\n")
	if err == nil && secret == "" {
		err = fmt.Errorf("%s names an empty file", field)
	}
	return secret, err
}

func (s SASL) apply(life context.Context, config *sarama.Config) (err error) {
	if s.Mechanism == "" {
		return nil
	}
	to := &config.Net.SASL
	to.Enable, to.Mechanism = true, sarama.SASLMechanism(s.Mechanism)
	if s.Mechanism == sarama.SASLTypeOAuth {
		to.TokenProvider = &tokenSource{life: life, sasl: s}
		return nil
	}
	to.User = s.Username
	to.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &scramExchange{sasl: s} }
	if to.Password, err = s.password(); err != nil {
		return fmt.Errorf("%w: %w", ErrAccessDenied, err)
	}
	return nil
}

// scramExchange lets sarama use franz-go's SCRAM, since it has none of its own.
type scramExchange struct {
	sasl    SASL
	session sasl.Session
	first   []byte // our opening message, until it is sent
	done    bool
}

// Begin ignores the password that sarama kept, which may have been replaced since.
func (e *scramExchange) Begin(user, _, authzID string) error {
	password, err := e.sasl.password()
	if err == nil {
		auth := scram.Auth{User: user, Pass: password, Zid: authzID}
		mechanism := auth.AsSha256Mechanism()
		if e.sasl.Mechanism == sarama.SASLTypeSCRAMSHA512 {
			mechanism = auth.AsSha512Mechanism()
		}
		e.session, e.first, err = mechanism.Authenticate(context.Background(), "")
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrAccessDenied, err)
	}
	return nil
}

func (e *scramExchange) Step(challenge string) (_ string, err error) {
	answer := e.first
	if e.first = nil; answer == nil {
		e.done, answer, err = e.session.Challenge([]byte(challenge))
	}
	return string(answer), err
}

func (e *scramExchange) Done() bool { return e.done }

type tokenSource struct {
	life context.Context
	sasl SASL
}

func (t *tokenSource) Token() (_ *sarama.AccessToken, err error) {
	token := t.sasl.Token
	switch {
	case t.sasl.TokenFile != "":
		if token, err = readSecret("Config.SASL.TokenFile", t.sasl.TokenFile); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrAccessDenied, err)
		}
	case t.sasl.TokenProvider != nil:
		ctx, cancel := context.WithTimeout(t.life, networkTimeout)
		defer cancel()
		if token, err = detach.Call(ctx, 0, func() (string, error) { return t.sasl.TokenProvider(ctx) }); err != nil {
			return nil, fmt.Errorf("get an OAUTHBEARER token: %w", err)
		}
	}
	return &sarama.AccessToken{Token: strings.TrimSpace(token), Extensions: t.sasl.Extensions}, nil
}
