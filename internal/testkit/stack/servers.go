package stack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/IBM/sarama"
	"golang.org/x/sync/errgroup"
)

// LeaveOutVariable is "true" under `make test`, where a test that lacks a program
// is left out instead of failing.
const LeaveOutVariable = "TEST_LEAVE_OUT"

// Servers is a PostgreSQL and a Kafka, each either the user's own or a throwaway.
type Servers struct {
	DatabaseURL string
	Brokers     []string
	// Postgres and Kafka are nil where the server is the user's own.
	Postgres *Postgres
	Kafka    *Kafka
}

// OpenServers does what OpenPostgres and OpenKafka do, side by side.
func OpenServers(ctx context.Context, postgres PostgresOptions, kafka KafkaOptions) (*Servers, error) {
	s := &Servers{}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return s.OpenPostgres(ctx, postgres) })
	group.Go(func() error { return s.OpenKafka(ctx, kafka) })
	if err := group.Wait(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// OpenPostgres uses the server in TEST_DATABASE_URL, or starts one if that is not set.
func (s *Servers) OpenPostgres(ctx context.Context, opts PostgresOptions) (err error) {
	if err := checkChosenPostgres(); err != nil {
		return err
	}
	if s.DatabaseURL = strings.TrimSpace(os.Getenv("TEST_DATABASE_URL")); s.DatabaseURL != "" {
		if _, err = parseDatabaseURL(s.DatabaseURL); err == nil {
			ctx, cancel := context.WithTimeout(ctx, stopTimeout)
			defer cancel()
			err = execSQL(ctx, s.DatabaseURL)
		}
		if err != nil {
			return fmt.Errorf("correct TEST_DATABASE_URL, or unset it to get a throwaway server: %w", err)
		}
		return nil
	}
	if s.Postgres, err = StartPostgres(ctx, opts); err == nil {
		s.DatabaseURL = s.Postgres.URL()
	}
	return err
}

// OpenKafka uses the brokers in TEST_KAFKA_BROKERS, or starts a cluster if that is not set.
func (s *Servers) OpenKafka(ctx context.Context, opts KafkaOptions) (err error) {
	if s.Brokers = strings.Fields(strings.ReplaceAll(os.Getenv("TEST_KAFKA_BROKERS"), ",", " ")); len(s.Brokers) > 0 {
		if err := withAdmin(s.Brokers, func(sarama.Client, sarama.ClusterAdmin) error { return nil }); err != nil {
			return fmt.Errorf("correct TEST_KAFKA_BROKERS, or unset it to get a throwaway cluster: %w", err)
		}
		return nil
	}
	if s.Kafka, err = StartKafka(ctx, opts); err == nil {
		s.Brokers = s.Kafka.Brokers()
	}
	return err
}

// Environment returns the variables with which a child process shares these servers.
func (s *Servers) Environment() []string {
	return []string{"TEST_DATABASE_URL=" + s.DatabaseURL, "TEST_KAFKA_BROKERS=" + strings.Join(s.Brokers, ",")}
}

// Close stops the servers that were started, and leaves the user's alone.
func (s *Servers) Close() (err error) {
	if s.Kafka != nil {
		err = s.Kafka.Close()
	}
	if s.Postgres != nil {
		err = errors.Join(err, s.Postgres.Close())
	}
	return err
}
