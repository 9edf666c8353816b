package app

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/pgonce/pgonce/kafka"
)

// Settings come from flags, or from variables of the same names:
// --database-url overrules DATABASE_URL.
type Settings struct {
	OrdersTopic, StockTopic string
	// Group is the Kafka consumer group.
	Group string

	databaseURL, passwordFile, brokers, httpAddr string
	logLevel                                     slog.Level
}

func (s *Settings) parse(flags *flag.FlagSet, args []string, name, defaultAddr string) error {
	flags.StringVar(&s.databaseURL, "database-url", "", "this service's own database, as "+urlForm)
	flags.StringVar(&s.passwordFile, "database-password-file", "", "a file with that database's password, read for each new connection")
	flags.StringVar(&s.brokers, "kafka-brokers", "", "Kafka's addresses, as host:port separated by commas")
	flags.StringVar(&s.Group, "kafka-group", name, "consumer group")
	flags.StringVar(&s.OrdersTopic, "orders-topic", "orders", "topic that the stock service reads")
	flags.StringVar(&s.StockTopic, "stock-topic", "stock", "topic that the order service reads")
	flags.StringVar(&s.httpAddr, "http-addr", defaultAddr, "address to serve on")
	flags.TextVar(&s.logLevel, "log-level", slog.LevelInfo, "debug, info, warn or error")
	flags.VisitAll(func(f *flag.Flag) { f.Usage += " ($" + variableOf(f) + ")" })

	var err error
	flags.VisitAll(func(f *flag.Flag) {
		if value := env(variableOf(f)); value != "" {
			if problem := f.Value.Set(value); problem != nil {
				err = fmt.Errorf("%s is invalid: %w: see --help", variableOf(f), problem)
			}
		}
	})
	if err := cmp.Or(flags.Parse(args), err); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return errors.New("only flags are taken: see --help")
	}
	if valid := regexp.MustCompile(`^[\w.-]{1,249}$`).MatchString; !valid(s.OrdersTopic) || !valid(s.StockTopic) {
		return errors.New("ORDERS_TOPIC and STOCK_TOPIC must be 1 to 249 letters, digits, dots, underscores and hyphens")
	}
	return nil
}

func variableOf(f *flag.Flag) string { return strings.ToUpper(strings.ReplaceAll(f.Name, "-", "_")) }

func env(name string) string { return strings.TrimSpace(os.Getenv(name)) }

// kafkaConfig reads TLS and SASL from the variables that the relay reads.
func kafkaConfig(list, name string, log *slog.Logger) (kafka.Config, error) {
	if list == "" {
		return kafka.Config{}, errors.New("no Kafka is given: set KAFKA_BROKERS to HOST:9092")
	}
	brokers, err := kafka.ParseBrokers(list)
	if err != nil {
		return kafka.Config{}, fmt.Errorf("KAFKA_BROKERS is invalid: %w", err)
	}
	useTLS, err := strconv.ParseBool(cmp.Or(env("KAFKA_TLS"), "false"))
	if err != nil {
		return kafka.Config{}, errors.New("KAFKA_TLS must be true or false")
	}
	config := kafka.Config{
		Brokers: brokers, ClientID: name, Logger: log,
		TLS: kafka.TLS{
			Enabled: useTLS, CAFile: env("KAFKA_TLS_CA_FILE"),
			CertFile: env("KAFKA_TLS_CERT_FILE"), KeyFile: env("KAFKA_TLS_KEY_FILE"),
		},
		SASL: kafka.SASL{
			Mechanism: env("KAFKA_SASL_MECHANISM"),
			Username:  env("KAFKA_SASL_USERNAME"), Password: os.Getenv("KAFKA_SASL_PASSWORD"),
			PasswordFile: env("KAFKA_SASL_PASSWORD_FILE"),
		},
	}
	if _, err := config.Sarama(); err != nil {
		return kafka.Config{}, fmt.Errorf("check the KAFKA_ variables: %w", err)
	}
	return config, nil
}
