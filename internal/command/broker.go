package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/kafkaflags"
	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/kafka"
)

// Broker is all that differs between the relay's binaries.
type Broker struct {
	// Name is for help texts and logs, as in "RabbitMQ".
	Name string
	// Example sets the broker's address in the examples of the help, as VARIABLE=value.
	Example string
	// Bind adds the broker's flags to a command.
	Bind func(*pflag.FlagSet) BrokerFlags
	// Denied, if set, reports whether an error of Ping means wrong credentials,
	// which waiting cannot mend.
	Denied func(error) bool
}

// BrokerFlags are the broker's flags of one command, after parsing.
type BrokerFlags interface {
	// Given reports whether the broker's address is set, for commands that can do without it.
	Given() bool
	// Publisher checks the settings, and does not connect. getenv gives the secrets,
	// which have no flags. An error names the variable that is wrong.
	Publisher(getenv func(string) string, log *slog.Logger) (Publisher, error)
}

// Publisher is what a relay publishes with.
type Publisher interface {
	message.Publisher
	// Ping returns nil if the broker answers.
	Ping(context.Context) error
}

// Kafka is the broker of cmd/relay.
func Kafka() Broker {
	return Broker{
		Name: "Kafka", Example: "KAFKA_BROKERS=localhost:9092",
		Bind:   func(flags *pflag.FlagSet) BrokerFlags { return kafkaFlags{kafkaflags.Bind(flags)} },
		Denied: func(err error) bool { return errors.Is(err, kafka.ErrAccessDenied) },
	}
}

// isKafka reports whether commands can ask the broker about consumer groups and topics.
func (b Broker) isKafka() bool { return b.Name == Kafka().Name }

type kafkaFlags struct{ *kafkaflags.Flags }

func (f kafkaFlags) Publisher(getenv func(string) string, log *slog.Logger) (Publisher, error) {
	config, err := f.Config(getenv)
	if err != nil {
		return nil, err
	}
	config.Logger = log
	return kafka.NewPublisher(config)
}

// bindBroker adds the broker's flags. Only Kafka has groups that a command asks about.
func (a *app) bindBroker(s *connectionFlags, flags *pflag.FlagSet) {
	s.broker = a.broker.Bind(flags)
	if a.broker.isKafka() {
		s.bindGroups(flags)
	}
}

// openPublisher returns a publisher that is closed when the command ends.
func (a *app) openPublisher(s *connectionFlags) (Publisher, error) {
	publisher, err := s.broker.Publisher(a.getenv, s.log)
	if err != nil {
		return nil, mistake("%w", err)
	}
	a.publishers = append(a.publishers, publisher)
	return publisher, nil
}

// awaitBroker keeps a relay that cannot publish from taking the lease.
func (a *app) awaitBroker(ctx context.Context, log *slog.Logger, publisher Publisher) error {
	var refused error
	err := service.Await(ctx, log, a.broker.Name, func(ctx context.Context) error {
		err := publisher.Ping(ctx)
		if err != nil && a.broker.Denied != nil && a.broker.Denied(err) {
			refused, err = mistake("%w", err), nil
		}
		return err
	})
	return cmp.Or(refused, err)
}

// otherBroker tells package admin about a broker that is not Kafka. It pings with a
// publisher of its own, so that a busy relay does not pass for a silent broker.
func (a *app) otherBroker(s *connectionFlags) (admin.OtherBroker, error) {
	if a.broker.isKafka() {
		return admin.OtherBroker{}, nil
	}
	if s.broker == nil || !s.broker.Given() {
		return admin.OtherBroker{Name: a.broker.Name}, nil
	}
	publisher, err := a.openPublisher(s)
	if err != nil {
		return admin.OtherBroker{}, err
	}
	return admin.OtherBroker{Name: a.broker.Name, Ping: publisher.Ping}, nil
}

// kafkaOr chooses the words of a help text. BROKER in other stands for the broker's name.
func (b Broker) kafkaOr(kafka, other string) string {
	if b.isKafka() {
		return kafka
	}
	return strings.ReplaceAll(other, "BROKER", b.Name)
}

// explainFlag says why a flag of Kafka's is unknown to another broker's relay.
func (b Broker) explainFlag(cmd *cobra.Command, err error) error {
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && !b.isKafka() {
		onKafka, _, _ := (&app{broker: Kafka()}).rootCommand().Find(strings.Fields(cmd.CommandPath())[1:])
		if name := unknown.GetSpecifiedName(); onKafka.Flags().Lookup(name) != nil {
			return fmt.Errorf("--%s is only for Kafka, and this relay is for %s", name, b.Name)
		}
	}
	return err
}
