// Relay publishes the events of a PostgreSQL outbox to RocketMQ, and holds the
// operator's commands. See `relay --help`.
package main

import (
	"log/slog"

	"github.com/apache/rocketmq-client-go/v2/rlog"

	"github.com/pgonce/pgonce/internal/command"
	"github.com/pgonce/pgonce/rocketmq"
)

func main() {
	rlog.SetLogLevel("fatal") // The client's log quotes whole messages. The relay logs each failure itself.
	command.Main(command.Broker{
		Name: "RocketMQ", Example: "NAMESRV_ADDR=localhost:9876",
		Bind: command.FromSettings(open,
			command.Setting{Variable: "NAMESRV_ADDR", Field: "Config.NameServers", Usage: "RocketMQ's name servers, as host:port separated by commas"},
			command.Setting{Variable: "ROCKETMQ_ACCESS_KEY", Field: "Config.AccessKey", Usage: "the access key, whose secret is $ROCKETMQ_SECRET_KEY"},
			command.Setting{Variable: "ROCKETMQ_SECRET_KEY", Field: "Config.SecretKey"}),
	})
}

func open(setting func(string) string, _ *slog.Logger) (command.Publisher, error) {
	return rocketmq.NewPublisher(rocketmq.Config{
		NameServers: []string{setting("NAMESRV_ADDR")}, AccessKey: setting("ROCKETMQ_ACCESS_KEY"), SecretKey: setting("ROCKETMQ_SECRET_KEY"),
	})
}
