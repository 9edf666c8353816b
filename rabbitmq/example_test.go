package rabbitmq_test

import (
	"context"
	"log"
	"os"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/rabbitmq"
)

func ExampleNewSource() {
	var in *inbox.Inbox // from inbox.New, with its handlers

	source, err := rabbitmq.NewSource(rabbitmq.Config{URL: os.Getenv("RABBITMQ_URL")},
		rabbitmq.SourceConfig{Topics: []string{"orders"}, Quorum: true})
	if err != nil {
		log.Fatal(err)
	}
	if err := in.Run(context.Background(), source); err != nil {
		log.Fatal(err)
	}
}
