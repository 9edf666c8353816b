// Relay publishes the events of a PostgreSQL outbox to RabbitMQ, and holds the
// operator's commands. See `relay --help`.
package main

import (
	"errors"
	"log/slog"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgonce/pgonce/internal/command"
	"github.com/pgonce/pgonce/rabbitmq"
)

func main() {
	command.Main(command.Broker{
		Name: "RabbitMQ", Example: "RABBITMQ_URL=amqp://localhost",
		Bind: command.FromSettings(open,
			command.Setting{Variable: "RABBITMQ_URL", Field: "Config.URL", Usage: "RabbitMQ's address, as amqp://USER:PASSWORD@HOST:5672/VHOST, or amqps:// for TLS"}),
		Denied: func(err error) bool { return errors.Is(err, amqp.ErrCredentials) || errors.Is(err, amqp.ErrVhost) },
	})
}

func open(setting func(string) string, log *slog.Logger) (command.Publisher, error) {
	return rabbitmq.NewPublisher(rabbitmq.Config{URL: setting("RABBITMQ_URL"), Logger: log})
}
