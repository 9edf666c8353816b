package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/internal/service"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/relay"
)

// relayCarrier is pgonce's outbox and its relay binary, with no setting changed.
type relayCarrier struct {
	site
	box *outbox.Outbox
	// ownProcess keeps the relay out of this process even in a run that is profiled.
	ownProcess bool
	// brokers, if set, are the relay's own addresses for the scope's cluster.
	brokers []string
	// pid and adminAddr are those of the relay that was started last.
	pid       int
	adminAddr string
}

func newRelay(_ context.Context, _ *scope, at site) (carrier, error) { return relayAt(at) }

func relayAt(at site) (*relayCarrier, error) {
	box, err := outbox.New(outbox.Config{Source: source})
	return &relayCarrier{site: at, box: box}, err
}

func (*relayCarrier) seedSQL() string {
	return fmt.Sprintf(`
		INSERT INTO pgonce.outbox (id, source, topic, type, key, biz_id, payload)
		SELECT %s, '%s', topic, '%s', key, %s, payload FROM event`, ulidSQL("n", 0), source, eventType, ulidSQL("n", 1))
}

func (c *relayCarrier) event(id int) outbox.Event {
	return outbox.Event{Topic: c.topic, Type: eventType, Key: keyOf(id), BizID: ulid.Make().String(), Payload: c.format.Payload(id)}
}

func (c *relayCarrier) enqueue(ctx context.Context, tx pgx.Tx, id int) error {
	_, err := c.box.Enqueue(ctx, tx, c.event(id))
	return err
}

func (c *relayCarrier) start(ctx context.Context, s *scope, _ goal) (func(), error) {
	err := c.db.execAll(ctx,
		`UPDATE pgonce.outbox_cursor SET mark = DEFAULT, mark_id = DEFAULT, newest = DEFAULT, lease_until = DEFAULT`,
		`TRUNCATE pgonce.outbox_gap, pgonce.outbox_published`)
	if err != nil {
		return nil, err
	}
	if s.profile != "" && !c.ownProcess {
		return c.startInProcess(ctx, s)
	}
	process, err := c.startProcess(s)
	if err != nil {
		return nil, err
	}
	c.pid = process.PID()
	return s.background(ctx, func(ctx context.Context) error {
		err := process.Wait(ctx)
		if ctx.Err() == nil {
			return errors.Join(fmt.Errorf("the relay ended:\n%s", process.Output().Tail(20)), err)
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		return process.Stop(ctx)
	}), nil
}

func (c *relayCarrier) startProcess(s *scope) (*stack.Process, error) {
	brokers := c.brokers
	if brokers == nil {
		brokers = s.brokers
	}
	c.adminAddr = stack.FreeAddr()
	return stack.StartProcess(stack.Command{Path: s.relay, Args: []string{"run"}, Env: []string{
		"DATABASE_URL=" + c.db.url, "KAFKA_BROKERS=" + strings.Join(brokers, ","), "ADMIN_ADDR=" + c.adminAddr,
	}})
}

// fetch reads a page from the relay's admin address, and returns its length.
func (c *relayCarrier) fetch(ctx context.Context, path string) (int64, error) {
	return c.fetchInto(ctx, io.Discard, path)
}

func (c *relayCarrier) fetchInto(ctx context.Context, page io.Writer, path string) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+c.adminAddr+path, nil)
	if err != nil {
		return 0, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("GET %s: %s", path, response.Status)
	}
	return io.Copy(page, response.Body)
}

// operate runs a command of the relay binary on a database, as an operator would.
func (s *scope) operate(ctx context.Context, db *database, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	command := exec.CommandContext(ctx, s.relay, args...)
	command.Env = []string{"DATABASE_URL=" + db.url, "KAFKA_BROKERS=" + strings.Join(s.brokers, ",")}
	if out, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("relay %s: %w\n%s", strings.Join(args, " "), err, out)
	}
	return nil
}

// startInProcess runs the relay, set up as in the binary, where the profiler sees it.
func (c *relayCarrier) startInProcess(ctx context.Context, s *scope) (func(), error) {
	c.pid = os.Getpid()
	return s.background(ctx, func(ctx context.Context) error {
		pool, err := service.OpenDatabase(ctx, c.db.url, "relay")
		if err != nil {
			return err
		}
		defer pool.Close()
		publisher, err := kafka.NewPublisher(s.kafkaConfig())
		if err != nil {
			return err
		}
		defer func() { _ = publisher.Close() }()
		telemetry, err := service.NewTelemetry(ctx, "relay")
		if err != nil {
			return err
		}
		defer telemetry.Close()
		r, err := relay.New(pool, publisher, relay.Config{Logger: s.log, TracerProvider: telemetry.TracerProvider, MeterProvider: telemetry.MeterProvider})
		if err != nil {
			return err
		}
		return r.Run(ctx)
	}), nil
}
