// Command withservers runs a command with TEST_DATABASE_URL and
// TEST_KAFKA_BROKERS set, so that every test package shares one PostgreSQL and
// one Kafka. It starts a server for each variable that is not set already, stops
// it afterwards, and exits with the command's status.
//
//	go run ./internal/testkit/stack/cmd/withservers go test ./...
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

func main() {
	err := run(os.Args[1:])
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() && errors.Is(err, errCommand) {
		os.Exit(exit.ExitCode())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "withservers:", err)
		os.Exit(1)
	}
}

var errCommand = errors.New("the command failed")

func run(args []string) (err error) {
	if len(args) == 0 {
		return errors.New("usage: withservers COMMAND [ARGUMENT...]")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	servers, err := stack.OpenServers(ctx, stack.PostgresOptions{NoFsync: true}, stack.KafkaOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, servers.Close()) }()

	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = append(os.Environ(), servers.Environment()...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w: %w", errCommand, err)
	}
	return nil
}
