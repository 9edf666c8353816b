// Relay publishes the events of a PostgreSQL outbox to Kafka, and holds the
// operator's commands. See `relay --help`.
package main

import "github.com/pgonce/pgonce/internal/command"

func main() { command.Main(command.Kafka()) }
