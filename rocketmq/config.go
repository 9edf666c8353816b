// Package rocketmq connects the relay and the inbox to Apache RocketMQ, as a
// Watermill publisher and subscriber on rocketmq-client-go. Its cmd/relay is the
// relay as a process.
//
// A message's key, by which RocketMQ's tools find it, is its biz ID. Its
// metadata are its properties. RocketMQ's msgId changes each time an event is
// sent, so it is never passed on and is no part of the identity.
//
// # Order
//
// The hash of an event's own key picks one of the topic's queues, and an
// orderly consumer takes each queue's messages one at a time. A message that
// is not acknowledged comes again in place, never through a retry topic.
//
// Order lasts while the number of queues does. The queues of a broker that is
// down leave the topic's route, which would move keys, so the Publisher refuses
// a topic that is spread over several brokers.
//
// The client logs through its own package rlog, for the whole process.
package rocketmq

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

var (
	errClosed = errors.New("rocketmq: closed")
	validName = regexp.MustCompile(`^[%a-zA-Z0-9_-]{1,127}$`)
)

// Config says how to reach a cluster. Only NameServers is required.
type Config struct {
	// NameServers are host:port addresses, or lists of them with commas or
	// semicolons. The port defaults to 9876.
	NameServers []string
	// AccessKey and SecretKey are for a cluster with access control.
	AccessKey string
	SecretKey string `json:"-"`
}

// Format prints the name servers and no secret, whatever the verb.
func (c Config) Format(f fmt.State, _ rune) { _, _ = fmt.Fprint(f, "RocketMQ at ", c.NameServers) }

func (c Config) resolver() (primitive.NsResolver, error) {
	if (c.AccessKey == "") != (c.SecretKey == "") {
		return nil, errors.New("rocketmq: set both Config.AccessKey and Config.SecretKey, or neither")
	}
	var addrs []string
	for addr := range strings.FieldsSeq(strings.NewReplacer(",", " ", ";", " ").Replace(strings.Join(c.NameServers, " "))) {
		addr = strings.TrimPrefix(addr, "http://")
		if !strings.Contains(addr, ":") {
			addr += ":9876"
		}
		if _, _, err := net.SplitHostPort(addr); err != nil || strings.ContainsAny(addr, "/@") {
			return nil, fmt.Errorf("rocketmq: address %d of Config.NameServers is not of the form host:port", len(addrs)+1)
		}
		// The client takes a host's name only behind this prefix, which it then drops.
		addrs = append(addrs, "http://"+addr)
	}
	if len(addrs) == 0 {
		return nil, errors.New("rocketmq: Config.NameServers is empty: name one, as in localhost:9876")
	}
	return primitive.NewPassthroughResolver(addrs), nil
}

func (c Config) credentials() primitive.Credentials {
	return primitive.Credentials{AccessKey: c.AccessKey, SecretKey: c.SecretKey}
}

func checkName(kind, name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("RocketMQ allows no %s %q: use up to 127 letters, digits, underscores and hyphens", kind, name)
	}
	return nil
}

// newInstance names a client. Those of one name would share connections and queue locks.
func newInstance() string { return "pgonce-" + rand.Text() }
