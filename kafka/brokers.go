package kafka

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// ParseBrokers turns a comma-separated list into host:port addresses. It drops
// spaces, empty items and repeats, and supplies port 9092.
func ParseBrokers(list string) ([]string, error) {
	var brokers []string
	for i, item := range strings.Split(list, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		addr, err := parseBroker(item)
		if err != nil {
			// The item is not shown: a mistaken one may hold a password.
			return nil, fmt.Errorf("item %d of Config.Brokers %w", i+1, err)
		}
		if !slices.Contains(brokers, addr) {
			brokers = append(brokers, addr)
		}
	}
	if len(brokers) == 0 {
		return nil, errors.New("Config.Brokers is empty: give one or more host:port addresses, separated by commas")
	}
	return brokers, nil
}

func parseBroker(item string) (string, error) {
	if scheme, rest, ok := strings.Cut(item, "://"); ok {
		if !strings.EqualFold(scheme, "plaintext") {
			return "", errors.New("has a scheme: give host:port alone, and set TLS and SASL separately")
		}
		item = rest
	}
	if strings.Contains(item, "@") {
		return "", errors.New("has credentials: give host:port alone, and set SASL separately")
	}
	host, port, err := net.SplitHostPort(item)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(item, "["), "]"), "9092"
	}
	if ip, err := netip.ParseAddr(host); !isName(host) && (err != nil || ip.Zone() != "" && !isName(ip.Zone())) {
		return "", errors.New("is not a host or host:port; separate addresses with commas")
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return "", errors.New("needs a port from 1 to 65535")
	}
	return net.JoinHostPort(host, strconv.FormatUint(number, 10)), nil
}
