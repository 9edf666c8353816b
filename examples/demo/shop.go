package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/cenkalti/backoff/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/kafka"
)

// shop is both services, each with its own database and relay.
type shop struct {
	servers   *stack.Servers
	mode      string
	payWithin string // empty for the default

	orders, stock, orderRelay, stockRelay *program
	ordersDB, stockDB                     *pgxpool.Pool
	// Each name is that of a service's database, of the topic that it writes
	// and of the group that reads this topic. They are new, so that the user's
	// own servers lose nothing when the shop removes them.
	ordersName, stockName string
}

func newShop(servers *stack.Servers, mode string) *shop {
	prefix := "demo_" + strings.ToLower(ulid.Make().String())
	return &shop{servers: servers, mode: mode, ordersName: prefix + "_orders", stockName: prefix + "_stock"}
}

// prepare creates the databases and describes the programs, but starts none.
func (s *shop) prepare(ctx context.Context) error {
	var ordersURL, stockURL string
	var err error
	if ordersURL, s.ordersDB, err = s.createDatabase(ctx, s.ordersName); err != nil {
		return err
	}
	if stockURL, s.stockDB, err = s.createDatabase(ctx, s.stockName); err != nil {
		return err
	}
	describe := func(name, pkg, databaseURL string, env ...string) *program {
		return &program{name: name, pkg: pkg, addr: stack.FreeAddr(), env: append(env,
			"DATABASE_URL="+databaseURL, "KAFKA_BROKERS="+strings.Join(s.servers.Brokers, ","),
			"ORDERS_TOPIC="+s.ordersName, "STOCK_TOPIC="+s.stockName)}
	}
	s.orders = describe("order-service", orderService, ordersURL, "KAFKA_GROUP="+s.stockName, "PAY_WITHIN="+s.payWithin)
	s.stock = describe("stock-service", stockService, stockURL, "KAFKA_GROUP="+s.ordersName, "INBOX_MODE="+s.mode)
	// With these, each relay's dashboard shows both consumers.
	groups := "PGONCE_GROUPS=order-service=" + s.stockName + ",stock-service=" + s.ordersName
	metrics := "CONSUMER_METRICS_URLS=" + s.orders.url() + "/metrics," + s.stock.url() + "/metrics"
	s.orderRelay = describe("the order relay", relayProgram, ordersURL, "PGONCE_RELAY_NAME=order-relay", "CONSUMER_DATABASE_URLS="+stockURL, groups, metrics)
	s.stockRelay = describe("the stock relay", relayProgram, stockURL, "PGONCE_RELAY_NAME=stock-relay", "CONSUMER_DATABASE_URLS="+ordersURL, groups, metrics)
	s.orderRelay.args, s.stockRelay.args = []string{"run"}, []string{"run"}
	return nil
}

func (s *shop) createDatabase(ctx context.Context, name string) (string, *pgxpool.Pool, error) {
	// An interrupted CREATE DATABASE could finish after the drop that is meant to undo it.
	creating, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	url, err := stack.CreateDatabase(creating, s.servers.DatabaseURL, name)
	if err != nil {
		return "", nil, err
	}
	pool, err := pgxpool.New(ctx, url)
	return url, pool, err
}

// open starts everything. The relays come second, because the services migrate.
func (s *shop) open(ctx context.Context) error {
	if err := s.prepare(ctx); err != nil {
		return err
	}
	for _, p := range s.programs() {
		if err := p.start(ctx); err != nil {
			return err
		}
	}
	_, err := s.stockDB.Exec(ctx, countDeliveries)
	return err
}

func (s *shop) programs() []*program {
	if s.orders == nil {
		return nil
	}
	return []*program{s.orders, s.stock, s.orderRelay, s.stockRelay}
}

// close ends the programs, and removes what they made on servers that stay.
func (s *shop) close() (err error) {
	for _, p := range s.programs() {
		if p.process != nil {
			p.process.Kill()
		}
	}
	for _, pool := range []*pgxpool.Pool{s.ordersDB, s.stockDB} {
		if pool != nil {
			pool.Close()
		}
	}
	client.CloseIdleConnections()
	for _, name := range []string{s.ordersName, s.stockName} {
		if s.servers.Postgres == nil {
			err = errors.Join(err, stack.DropDatabase(context.Background(), s.servers.DatabaseURL, name))
		}
		if s.servers.Kafka == nil {
			// The group's offsets go with the topic, and Kafka then expires the group.
			err = errors.Join(err, stack.DeleteTopic(s.servers.Brokers, name))
		}
	}
	return err
}

func (s *shop) setStock(ctx context.Context, sku string, available int64) error {
	return s.stock.call(ctx, http.MethodPut, "/stock/"+sku, map[string]any{"available": available}, nil)
}

func (s *shop) order(ctx context.Context, sku string, quantity int64) (id string, err error) {
	var answer struct{ ID string }
	err = s.orders.call(ctx, http.MethodPost, "/orders", map[string]any{"sku": sku, "quantity": quantity}, &answer)
	return answer.ID, err
}

// rewind makes the stock service, which must be stopped, read its topic from the start.
func (s *shop) rewind(ctx context.Context) error {
	admin, err := sarama.NewClusterAdmin(s.servers.Brokers, sarama.NewConfig())
	if err != nil {
		return err
	}
	defer admin.Close()
	partitions, err := kafka.GroupLag(ctx, kafka.Config{Brokers: s.servers.Brokers}, s.ordersName, s.ordersName)
	if err != nil {
		return err
	}
	// Deleting the group would not do: the service would resume from the place in its database.
	starts := map[int32]sarama.OffsetAndMetadata{}
	for _, p := range partitions {
		starts[int32(p.Partition)] = sarama.OffsetAndMetadata{LeaderEpoch: -1}
	}
	// Kafka refuses until it has seen the group's last member leave.
	_, err = backoff.Retry(ctx, func() (any, error) {
		answer, err := admin.AlterConsumerGroupOffsets(s.ordersName, map[string]map[int32]sarama.OffsetAndMetadata{s.ordersName: starts}, nil)
		if err != nil {
			return nil, err
		}
		for _, refusal := range answer.Errors[s.ordersName] {
			if !errors.Is(refusal, sarama.ErrNoError) {
				return nil, refusal
			}
		}
		return nil, nil
	}, backoff.WithBackOff(backoff.NewConstantBackOff(200*time.Millisecond)), backoff.WithMaxElapsedTime(patience))
	if err != nil {
		return fmt.Errorf("reset the stock service's offsets: %w", err)
	}
	return nil
}

// unread returns how many records the two services have yet to acknowledge.
func (s *shop) unread(ctx context.Context) (total int64, err error) {
	for _, name := range []string{s.ordersName, s.stockName} {
		partitions, err := kafka.GroupLag(ctx, kafka.Config{Brokers: s.servers.Brokers}, name, name)
		if err != nil {
			return 0, err
		}
		for _, partition := range partitions {
			total += partition.Lag
		}
	}
	return total, nil
}
