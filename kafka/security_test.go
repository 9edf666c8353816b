package kafka_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

const password, wrongPassword = "s3cret-right", "s3cret-wrong"

type identity struct {
	certificate     *x509.Certificate
	key             *ecdsa.PrivateKey
	certPEM, keyPEM string
}

// issue makes a certificate for 127.0.0.1, or an authority if there is no issuer.
func issue(t testing.TB, name string, issuer *identity) *identity {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	id := &identity{key: key, certificate: &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: issuer == nil, BasicConstraintsValid: true,
	}}
	if issuer == nil {
		issuer = id
	}
	der, err := x509.CreateCertificate(rand.Reader, id.certificate, issuer.certificate, key.Public(), issuer.key)
	require.NoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	id.certPEM = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	id.keyPEM = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
	return id
}

func file(t testing.TB, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	rewrite(t, path, content)
	return path
}

func rewrite(t testing.TB, path, content string) {
	t.Helper()
	require.NoError(t, os.WriteFile(path+".new", []byte(content), 0o600))
	require.NoError(t, os.Rename(path+".new", path))
}

// token is an unsigned JWT, which Kafka's built-in validator takes until it expires.
func token(lifetime time.Duration) string {
	encode := base64.RawURLEncoding.EncodeToString
	expiry := time.Now().Add(lifetime).Unix()
	return encode([]byte(`{"alg":"none"}`)) + "." + encode(fmt.Appendf(nil, `{"sub":"alice","iat":%d,"exp":%d}`, expiry-7200, expiry)) + "."
}

func startSecureKafka(t *testing.T, ca *identity) *stack.Kafka {
	const modules = "org.apache.kafka.common.security."
	server := issue(t, "broker", ca)
	return testenv.OwnKafka(t, stack.KafkaOptions{
		Listeners: map[string]string{"TLS": "SSL", "MTLS": "SSL", "PLAIN": "SASL_SSL", "SCRAM": "SASL_PLAINTEXT", "OAUTH": "SASL_SSL"},
		FormatArgs: []string{
			"--add-scram", "SCRAM-SHA-256=[name=alice,password=" + password + "]",
			"--add-scram", "SCRAM-SHA-512=[name=alice,password=" + password + "]",
		},
		Properties: map[string]string{
			"ssl.keystore.type":              "PEM",
			"ssl.keystore.key":               server.keyPEM,
			"ssl.keystore.certificate.chain": server.certPEM,
			"ssl.truststore.type":            "PEM",
			"ssl.truststore.certificates":    ca.certPEM,

			"listener.name.mtls.ssl.client.auth":                 "required",
			"listener.name.plain.sasl.enabled.mechanisms":        "PLAIN",
			"listener.name.plain.plain.sasl.jaas.config":         modules + `plain.PlainLoginModule required user_alice="` + password + `";`,
			"listener.name.scram.sasl.enabled.mechanisms":        "SCRAM-SHA-256,SCRAM-SHA-512",
			"listener.name.scram.scram-sha-256.sasl.jaas.config": modules + "scram.ScramLoginModule required;",
			"listener.name.scram.scram-sha-512.sasl.jaas.config": modules + "scram.ScramLoginModule required;",
			"listener.name.oauth.sasl.enabled.mechanisms":        "OAUTHBEARER",
			"listener.name.oauth.oauthbearer.sasl.jaas.config":   modules + `oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";`,
			// Every SASL session must authenticate again, on the same connection, this often.
			"connections.max.reauth.ms": "3000",

			"authorizer.class.name":          "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
			"allow.everyone.if.no.acl.found": "true",
			"super.users":                    "User:ANONYMOUS",
		},
	})
}

func TestSecurity(t *testing.T) {
	t.Parallel()
	ca, stranger := issue(t, "authority", nil), issue(t, "authority", nil)
	client, impostor := issue(t, "alice", ca), issue(t, "alice", stranger)
	broker := startSecureKafka(t, ca)
	trust := kafka.TLS{CAFile: file(t, ca.certPEM)}
	mutual := func(id *identity) kafka.TLS {
		return kafka.TLS{CAFile: trust.CAFile, CertFile: file(t, id.certPEM), KeyFile: file(t, id.keyPEM)}
	}
	alice := func(mechanism, password string) kafka.SASL {
		return kafka.SASL{Mechanism: mechanism, Username: "alice", Password: password}
	}
	on := func(listener string, tls kafka.TLS, sasl kafka.SASL) kafka.Config {
		config := at(t, broker.Listener(listener)...)
		config.TLS, config.SASL = tls, sasl
		return config
	}
	provider := func(context.Context) (string, error) { return token(time.Hour), nil }
	run := func(name string, test func(*testing.T)) {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t) })
	}

	for name, config := range map[string]kafka.Config{
		"TLS":           on("TLS", trust, kafka.SASL{}),
		"mutual TLS":    on("MTLS", mutual(client), kafka.SASL{}),
		"PLAIN":         on("PLAIN", trust, alice("plain", password)),
		"SCRAM-SHA-256": on("SCRAM", kafka.TLS{}, alice("scram-sha-256", password)),
		"SCRAM-SHA-512": on("SCRAM", kafka.TLS{}, alice("SCRAM-SHA-512", password)),
		"OAUTHBEARER":   on("OAUTH", trust, kafka.SASL{Mechanism: "OAuthBearer", TokenProvider: provider, Extensions: map[string]string{"pool": "a,b"}}),
	} {
		run("events flow over "+name, func(t *testing.T) {
			topic := testenv.Name()
			require.NoError(t, kafka.EnsureTopics(t.Context(), config, 1, topic))
			require.NoError(t, newPublisher(t, config).Publish(topic, events(0, 3, 1, 1)...))
			require.Equal(t, []int{0, 1, 2}, numbersOf(consume(t, config, reading(topic), nil).await(t, 3)))
		})
	}

	expired := token(-time.Hour)
	for name, config := range map[string]kafka.Config{
		"an unknown authority":     on("TLS", kafka.TLS{Enabled: true}, kafka.SASL{}),
		"another server name":      on("TLS", kafka.TLS{CAFile: trust.CAFile, ServerName: "other.test"}, kafka.SASL{}),
		"no client certificate":    on("MTLS", trust, kafka.SASL{}),
		"a stranger's certificate": on("MTLS", mutual(impostor), kafka.SASL{}),
		"a wrong PLAIN password":   on("PLAIN", trust, alice("PLAIN", wrongPassword)),
		"a wrong SCRAM password":   on("SCRAM", kafka.TLS{}, alice("SCRAM-SHA-512", wrongPassword)),
		"another mechanism":        on("SCRAM", kafka.TLS{}, alice("PLAIN", password)),
		"an expired token":         on("OAUTH", trust, kafka.SASL{Mechanism: "OAUTHBEARER", Token: expired}),
	} {
		run("access is denied with "+name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
			defer cancel()
			source, err := kafka.NewSource(config, reading("events"))
			require.NoError(t, err)
			for _, err := range []error{
				newPublisher(t, config).Ping(ctx), source.Consume(ctx, "", nil), kafka.EnsureTopics(ctx, config, 1, "events"),
			} {
				require.ErrorIs(t, err, kafka.ErrAccessDenied)
				require.NotContains(t, err.Error(), "s3cret")
				require.NotContains(t, err.Error(), expired)
			}
		})
	}

	for name, config := range map[string]kafka.Config{
		"no TLS":  on("TLS", kafka.TLS{}, kafka.SASL{}),
		"no SASL": on("SCRAM", kafka.TLS{}, kafka.SASL{}),
	} {
		run("the error suggests the settings with "+name, func(t *testing.T) {
			require.ErrorContains(t, newPublisher(t, config).Ping(t.Context()), "check the TLS and SASL settings")
		})
	}

	caFile, impostorTLS, tokenFile := file(t, stranger.certPEM), mutual(impostor), file(t, expired)
	plainFile, scramFile := file(t, wrongPassword), file(t, wrongPassword)
	for name, c := range map[string]struct {
		config kafka.Config
		files  map[string]string
	}{
		"authority":      {on("TLS", kafka.TLS{CAFile: caFile}, kafka.SASL{}), map[string]string{caFile: ca.certPEM}},
		"certificate":    {on("MTLS", impostorTLS, kafka.SASL{}), map[string]string{impostorTLS.CertFile: client.certPEM, impostorTLS.KeyFile: client.keyPEM}},
		"PLAIN password": {on("PLAIN", trust, kafka.SASL{Mechanism: "PLAIN", Username: "alice", PasswordFile: plainFile}), map[string]string{plainFile: password + "\n"}},
		"SCRAM password": {on("SCRAM", kafka.TLS{}, kafka.SASL{Mechanism: "SCRAM-SHA-256", Username: "alice", PasswordFile: scramFile}), map[string]string{scramFile: password + "\r\n"}},
		"token":          {on("OAUTH", trust, kafka.SASL{Mechanism: "OAUTHBEARER", TokenFile: tokenFile}), map[string]string{tokenFile: token(time.Hour) + "\n"}},
	} {
		run("a publisher picks up a new "+name, func(t *testing.T) {
			publisher := newPublisher(t, c.config)
			require.ErrorIs(t, publisher.Ping(t.Context()), kafka.ErrAccessDenied)
			for path, content := range c.files {
				rewrite(t, path, content)
			}
			require.NoError(t, publisher.Ping(t.Context()))
		})
	}

	run("a running source outlasts a spell of bad tokens", func(t *testing.T) {
		var bad atomic.Bool
		config, topic := on("OAUTH", trust, kafka.SASL{Mechanism: "OAUTHBEARER", TokenProvider: func(context.Context) (string, error) {
			if bad.Load() {
				return expired, nil
			}
			return token(time.Hour), nil
		}}), testenv.Name()
		require.NoError(t, kafka.EnsureTopics(t.Context(), config, 1, topic))
		source := consume(t, config, reading(topic), nil)
		source.awaitReady(t)
		bad.Store(true)
		testenv.Eventually(t, "the refusal to show", func() bool { return errors.Is(source.Ready(), kafka.ErrAccessDenied) })
		bad.Store(false)
		publish(t, newPublisher(t, config), topic, event(0, "a", 1))
		source.await(t, 1)
	})

	run("a forbidden topic is named and holds up no other", func(t *testing.T) {
		config, forbidden, open := on("PLAIN", trust, alice("PLAIN", password)), testenv.Name(), testenv.Name()
		require.NoError(t, kafka.EnsureTopics(t.Context(), config, 1, forbidden, open))
		admin, publisher := newAdmin(t, broker.DirectBrokers()), newPublisher(t, config)
		grant := func(user string, operation sarama.AclOperation) {
			require.NoError(t, admin.CreateACLs([]*sarama.ResourceAcls{{
				Resource: sarama.Resource{ResourceType: sarama.AclResourceTopic, ResourceName: forbidden, ResourcePatternType: sarama.AclPatternLiteral},
				Acls:     []*sarama.Acl{{Principal: "User:" + user, Host: "*", Operation: operation, PermissionType: sarama.AclPermissionAllow}},
			}}))
		}
		requireForbidden := func() {
			var err error
			testenv.Eventually(t, "the ACL to apply", func() bool {
				err = publisher.PublishBatch(t.Context(), forbidden, events(0, 1, 1, 1))[0]
				return errors.Is(err, relay.ErrTopicUnavailable)
			})
			require.ErrorContains(t, err, forbidden)
		}
		grant("bob", sarama.AclOperationAll)
		requireForbidden()
		publish(t, publisher, open, event(1, "a", 1))
		consume(t, config, reading(forbidden, open), nil).await(t, 1)

		// Now the metadata is readable, and only the write is refused.
		grant("alice", sarama.AclOperationDescribe)
		testenv.Eventually(t, "the topic to be visible", func() bool { return kafka.EnsureTopics(t.Context(), config, 1, forbidden) == nil })
		requireForbidden()
		grant("alice", sarama.AclOperationWrite)
		publish(t, publisher, forbidden, event(0, "a", 1))
	})
}
