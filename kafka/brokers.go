package kafka

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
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

// brokerMistakes are how lists look in other tools' settings. The first match names the fault.
var brokerMistakes = []struct {
	pattern *regexp.Regexp
	problem string
}{
	{regexp.MustCompile(`^[\w. -]+=`), "begins with a setting's name and =: give only the addresses, as host:port"},
	{regexp.MustCompile(`["']`), "has quotes, as in JSON or YAML: give plain host:port addresses, separated by commas"},
	{regexp.MustCompile(`(?i)^(sasl_ssl|sasl_plaintext|ssl)://`), "has a scheme that stands for TLS or SASL: give host:port alone, and set TLS and SASL separately"},
	{regexp.MustCompile(`^[^\s;]*://`), "has a scheme: give host:port alone, and set any TLS and SASL separately"},
	{regexp.MustCompile(`@`), "has credentials: give host:port alone, and set SASL separately"},
	{regexp.MustCompile(`[$<>{}]`), "has a placeholder that was not filled in: give host:port"},
	{regexp.MustCompile(`[\s;|]`), "has a space, a semicolon or a bar in it: separate addresses with commas"},
	{regexp.MustCompile(`[/?#]`), "has a slash, a path or parameters after the address: give host:port alone"},
	{regexp.MustCompile(`[^!-~]`), "has a character that is invisible or not ASCII: type it again"},
	{regexp.MustCompile(`^\[[^\]]*$|^[^\[]*\]$|^\[[^:]*:\d+\]$`), "has the brackets of a list: give plain host:port addresses, separated by commas"},
	{regexp.MustCompile(`^:\d+$`), "has a port but no host: give host:port"},
}

func parseBroker(item string) (string, error) {
	if scheme, rest, ok := strings.Cut(item, "://"); ok && strings.EqualFold(scheme, "plaintext") {
		item = rest
	}
	addr, err := parseAddress(item)
	if err != nil {
		for _, mistake := range brokerMistakes {
			if mistake.pattern.MatchString(item) {
				return "", errors.New(mistake.problem)
			}
		}
	}
	return addr, err
}

func parseAddress(item string) (string, error) {
	host, port, err := net.SplitHostPort(item)
	if err != nil {
		host, port = strings.TrimSuffix(strings.TrimPrefix(item, "["), "]"), "9092"
	}
	if ip, err := netip.ParseAddr(host); !isName(host) && (err != nil || ip.Zone() != "" && !isName(ip.Zone())) {
		return "", errors.New("is not a host, host:port or [IPv6 address]:port")
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return "", errors.New("needs a port from 1 to 65535")
	}
	return net.JoinHostPort(host, strconv.FormatUint(number, 10)), nil
}
