// Package kafkaflags builds a kafka.Config from flags and KAFKA_* variables.
package kafkaflags

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/kafka"
)

// setting is one variable and, if it has usage, the flag of the same name.
// Secrets have no flag: a command line is visible to every user of the machine.
type setting struct {
	variable, field, usage string
}

func flagOf(variable string) string { return strings.ToLower(strings.ReplaceAll(variable, "_", "-")) }

// reword takes the first field whose name matches, so SASL.PasswordFile must come
// before SASL.Password, and SASL.TokenFile before SASL.Token.
func settings() []setting {
	return []setting{
		{"KAFKA_BROKERS", "Brokers", "Kafka's addresses, as host:port separated by commas"},
		{"KAFKA_CLIENT_ID", "ClientID", "name in the broker's logs and quotas; pgonce if unset"},
		{"KAFKA_PARTITIONER", "Partitioner", "key hash: murmur2 (if unset), sarama or librdkafka"},
		{"KAFKA_COMPRESSION", "Compression", "codec for publishing: none (if unset), gzip, snappy, lz4 or zstd"},
		{"KAFKA_MAX_REQUEST_BYTES", "MaxRequestBytes", "the broker's limit on a request, if it hangs up on larger ones; an event over it is parked"},
		{"KAFKA_TLS", "TLS.Enabled", "use TLS; implied by the other TLS settings"},
		{"KAFKA_TLS_CA_FILE", "TLS.CAFile", "PEM file of authorities to trust instead of the system's"},
		{"KAFKA_TLS_CERT_FILE", "TLS.CertFile", "PEM file of the client's certificate"},
		{"KAFKA_TLS_KEY_FILE", "TLS.KeyFile", "PEM file of the client's key"},
		{"KAFKA_TLS_SERVER_NAME", "TLS.ServerName", "name to expect in brokers' certificates"},
		{"KAFKA_SASL_MECHANISM", "SASL.Mechanism", "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER"},
		{"KAFKA_SASL_USERNAME", "SASL.Username", "user for PLAIN and SCRAM"},
		{"KAFKA_SASL_PASSWORD_FILE", "SASL.PasswordFile", "file that holds the password, in place of $KAFKA_SASL_PASSWORD"},
		{"KAFKA_SASL_PASSWORD", "SASL.Password", ""},
		{"KAFKA_SASL_TOKEN_FILE", "SASL.TokenFile", "file that holds the OAUTHBEARER token, in place of $KAFKA_SASL_TOKEN"},
		{"KAFKA_SASL_TOKEN", "SASL.Token", ""},
		{"KAFKA_SASL_EXTENSIONS", "SASL.Extensions", "name=value pairs to send with the OAUTHBEARER token, separated by commas"},
	}
}

// Flags are the Kafka flags of one command.
type Flags struct{ set *pflag.FlagSet }

// Bind adds --kafka-brokers and the other flags to set, each with its variable.
// Parse set and call flagenv.Read on it before using the result.
func Bind(set *pflag.FlagSet) *Flags {
	for _, s := range settings() {
		if s.usage != "" {
			set.String(flagOf(s.variable), "", s.usage)
			flagenv.Bind(set, flagOf(s.variable), s.variable)
		}
	}
	set.Lookup("kafka-tls").NoOptDefVal = "true"
	return &Flags{set}
}

func (f *Flags) get(variable string) string {
	return strings.TrimSpace(f.set.Lookup(flagOf(variable)).Value.String())
}

// Given reports whether any broker is named, for commands that can do without Kafka.
func (f *Flags) Given() bool { return f.get("KAFKA_BROKERS") != "" }

// Config returns a checked configuration. getenv gives the secrets, which have no
// flags. Brokers are host:port, and the Logger is left unset.
func (f *Flags) Config(getenv func(string) string) (kafka.Config, error) {
	config := kafka.Config{
		ClientID:    f.get("KAFKA_CLIENT_ID"),
		Partitioner: f.get("KAFKA_PARTITIONER"),
		Compression: f.get("KAFKA_COMPRESSION"),
		TLS: kafka.TLS{
			CAFile:     f.get("KAFKA_TLS_CA_FILE"),
			CertFile:   f.get("KAFKA_TLS_CERT_FILE"),
			KeyFile:    f.get("KAFKA_TLS_KEY_FILE"),
			ServerName: f.get("KAFKA_TLS_SERVER_NAME"),
		},
		SASL: kafka.SASL{
			Mechanism:    f.get("KAFKA_SASL_MECHANISM"),
			Username:     f.get("KAFKA_SASL_USERNAME"),
			Password:     getenv("KAFKA_SASL_PASSWORD"), // spaces may be part of it
			PasswordFile: f.get("KAFKA_SASL_PASSWORD_FILE"),
			Token:        strings.TrimSpace(getenv("KAFKA_SASL_TOKEN")),
			TokenFile:    f.get("KAFKA_SASL_TOKEN_FILE"),
		},
	}
	switch tls := strings.ToLower(f.get("KAFKA_TLS")); {
	case tls == "":
	case slices.Contains([]string{"true", "t", "yes", "y", "on", "1"}, tls):
		config.TLS.Enabled = true
	case !slices.Contains([]string{"false", "f", "no", "n", "off", "0"}, tls):
		return kafka.Config{}, errors.New("KAFKA_TLS (--kafka-tls) must be true or false")
	case config.TLS != kafka.TLS{}:
		return kafka.Config{}, errors.New("KAFKA_TLS (--kafka-tls) is false, but other TLS settings are given: remove it or them")
	}
	var err error
	if config.MaxRequestBytes, err = strconv.Atoi(cmp.Or(f.get("KAFKA_MAX_REQUEST_BYTES"), "0")); err != nil {
		return kafka.Config{}, reword(errors.New("Config.MaxRequestBytes must be a number of bytes, such as 1046528"))
	}
	if config.SASL.Extensions, err = parseExtensions(f.get("KAFKA_SASL_EXTENSIONS")); err != nil {
		return kafka.Config{}, reword(err)
	}
	if len(config.SASL.Extensions) > 0 && !strings.EqualFold(config.SASL.Mechanism, "OAUTHBEARER") {
		return kafka.Config{}, reword(errors.New("Config.SASL.Extensions go with a token: remove them, or set Config.SASL.Mechanism to OAUTHBEARER"))
	}
	if config.Brokers, err = kafka.ParseBrokers(f.get("KAFKA_BROKERS")); err == nil {
		_, err = config.Sarama()
	}
	if err != nil {
		return kafka.Config{}, reword(err)
	}
	return config, nil
}

// extension is a name and a value as RFC 7628 allows them, and so Kafka.
var extension = regexp.MustCompile(`^([A-Za-z]+)\s*=\s*([ -~]+)$`)

// parseExtensions reads "a=1,b=2". As in librdkafka, `\,` is a comma within a value.
func parseExtensions(list string) (map[string]string, error) {
	const escapedComma = "\x00" // No variable or argument can hold this byte.
	var pairs map[string]string
	for i, item := range strings.Split(strings.ReplaceAll(list, `\,`, escapedComma), ",") {
		if item = strings.TrimSpace(strings.ReplaceAll(item, escapedComma, ",")); item == "" {
			continue
		}
		// Errors do not show the item, which may be a secret.
		pair := extension.FindStringSubmatch(item)
		if pair == nil {
			return nil, fmt.Errorf(`item %d of Config.SASL.Extensions is not name=value: a name has only letters, and a comma in a value is written \,`, i+1)
		}
		if _, repeated := pairs[pair[1]]; repeated || pair[1] == "auth" {
			return nil, fmt.Errorf("item %d of Config.SASL.Extensions has a name that is taken: give each once, and leave auth to the token", i+1)
		}
		if pairs == nil {
			pairs = map[string]string{}
		}
		pairs[pair[1]] = pair[2]
	}
	return pairs, nil
}

// reword names the variables and flags where err names Config's fields.
func reword(err error) error {
	pairs := []string{", Config.SASL.TokenFile and a TokenProvider", " and KAFKA_SASL_TOKEN_FILE (--kafka-sasl-token-file)"}
	for _, s := range settings() {
		name := s.variable
		if s.usage != "" {
			name += " (--" + flagOf(s.variable) + ")"
		}
		pairs = append(pairs, "Config."+s.field, name)
	}
	return errors.New(strings.NewReplacer(pairs...).Replace(err.Error()))
}
