package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/IBM/sarama"
)

const (
	// networkTimeout bounds a connection attempt, and the silence after a small request.
	networkTimeout = 10 * time.Second
	// metadataAge is how long a topic's partitions and leaders are believed.
	metadataAge = 5 * time.Second

	defaultSessionTimeout = 10 * time.Second
)

// Config says how to reach a cluster. Only Brokers is required.
type Config struct {
	// Brokers are bootstrap addresses, each as [ParseBrokers] takes them.
	Brokers []string
	TLS     TLS
	SASL    SASL
	// Partitioner is the hash from a key to its partition: "murmur2" as in Java
	// clients (the default), "sarama" (FNV-1a) or "librdkafka" (CRC-32). Use the
	// one that the topic's other producers use.
	Partitioner string
	// Compression is the codec for what is published: "none" (the default),
	// "gzip", "snappy", "lz4" or "zstd". Consumers read them all without a setting.
	Compression string
	// MaxRequestBytes is the broker's limit on a request, such as 1046528 for Azure
	// Event Hubs. The Publisher rejects an event that is over it before compression.
	// Left at zero, the Publisher finds a size that works, and such an event waits.
	MaxRequestBytes int
	// ClientID names the client in the broker's logs and quotas. The default is "pgonce".
	ClientID string
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// Sarama returns settings for watermill-kafka's Publisher and Subscriber: this
// Config's security, partitioner and compression, acknowledgement by all in-sync
// replicas, committed records only, and the earliest offset for a new group.
//
// The result holds the SASL password. A PasswordFile for PLAIN is read now and
// not again; all other files are read for each connection.
func (c Config) Sarama() (*sarama.Config, error) {
	checked, err := c.check()
	if err != nil {
		return nil, err
	}
	return checked.sarama(context.Background())
}

// isName reports whether s has only the characters of a host or topic name.
func isName(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '.' && r != '_' && r != '-'
	})
}

// check returns a copy with its defaults filled in, once every file has been read.
func (c Config) check() (_ *Config, err error) {
	if c.Brokers, err = ParseBrokers(strings.Join(c.Brokers, ",")); err != nil {
		return nil, err
	}
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.ClientID = cmp.Or(strings.TrimSpace(c.ClientID), "pgonce"); !isName(c.ClientID) || len(c.ClientID) > 249 {
		return nil, errors.New("Config.ClientID is invalid: use up to 249 letters, digits, dots, underscores and hyphens")
	}
	if c.Partitioner = cmp.Or(strings.ToLower(strings.TrimSpace(c.Partitioner)), "murmur2"); c.partitioner() == nil {
		return nil, errors.New("Config.Partitioner is unknown: use murmur2, sarama or librdkafka")
	}
	c.Compression = cmp.Or(strings.ToLower(strings.TrimSpace(c.Compression)), "none")
	if new(sarama.CompressionCodec).UnmarshalText([]byte(c.Compression)) != nil {
		return nil, errors.New("Config.Compression is unknown: use none, gzip, snappy, lz4 or zstd")
	}
	if c.MaxRequestBytes != 0 && c.MaxRequestBytes < smallestRequestBytes {
		return nil, fmt.Errorf("Config.MaxRequestBytes is too low: give the broker's limit in bytes, %d or more", smallestRequestBytes)
	}
	if _, err := c.TLS.load(); err != nil {
		return nil, err
	}
	if c.SASL, err = c.SASL.check(); err != nil {
		return nil, err
	}
	return &c, nil
}

func (c *Config) partitioner() sarama.PartitionerConstructor {
	switch c.Partitioner {
	case "murmur2":
		return sarama.NewMurmur2Partitioner
	case "sarama":
		return sarama.NewHashPartitioner
	case "librdkafka":
		return sarama.NewConsistentCRCHashPartitioner
	}
	return nil
}

func (c *Config) codec() (codec sarama.CompressionCodec) {
	_ = codec.UnmarshalText([]byte(c.Compression)) // check has refused any other name.
	return codec
}

// sarama returns settings whose connections all close when life ends. That is
// the only way to interrupt sarama, which takes no contexts.
func (c *Config) sarama(life context.Context) (*sarama.Config, error) {
	s := sarama.NewConfig()
	s.ClientID = c.ClientID
	s.Version = sarama.V2_8_0_0 // an upper limit: each request is lowered to what the broker offers
	s.Net.Proxy.Enable = true
	s.Net.Proxy.Dialer = &dialer{life: life, tls: c.TLS}
	s.Net.WriteTimeout = networkTimeout
	s.Net.MaxOpenRequests = 1
	s.Admin.Timeout = networkTimeout
	s.Metadata.Full = false
	s.Metadata.RefreshFrequency = metadataAge

	s.Producer.RequiredAcks = sarama.WaitForAll
	s.Producer.Return.Successes = true
	s.Producer.Partitioner = c.partitioner()
	s.Producer.Compression = c.codec()

	s.Consumer.Return.Errors = true
	s.Consumer.IsolationLevel = sarama.ReadCommitted
	s.Consumer.Offsets.Initial = sarama.OffsetOldest
	s.Consumer.Retry.Backoff = time.Second
	s.Consumer.Group.Rebalance.Retry.Backoff = 500 * time.Millisecond
	// A group needs a strategy that every member offers, also members that are not pgonce.
	s.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{
		sarama.NewBalanceStrategyRange(), sarama.NewBalanceStrategyRoundRobin(), sarama.NewBalanceStrategySticky(),
	}
	group := &s.Consumer.Group
	group.Session.Timeout = defaultSessionTimeout
	group.Heartbeat.Interval = time.Second
	// The broker answers a join only when every member has drained or expired.
	group.Rebalance.Timeout = defaultSessionTimeout + 5*time.Second
	s.Net.ReadTimeout = group.Rebalance.Timeout + 5*time.Second
	return s, c.SASL.apply(life, s)
}
