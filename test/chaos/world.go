package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/examples/checkout/shop"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// relayLease is the relay's default.
const relayLease = 6 * time.Second

// world is the servers and processes of a run. Members reach the servers through
// proxies. The run itself, which also plays the operator, goes directly.
type world struct {
	logs      string
	relayPath string
	// The two sides have servers of their own, so that one can go back in time without the other.
	producerSite, consumerSite *site
	kafka                      *cluster // nil in directMode
	db                         workload.Databases
	tally                      *workload.Tally
	// scripted writes the transactions that faults need.
	scripted *workload.Producer
	// bank is set in a run of checkouts.
	bank *shop.Bank

	producers, relays, consumers []*member

	closers []func() error
}

// build starts the servers and prepares the members. Call close even if it fails.
func (w *world) build(ctx context.Context, opts options, fail func(error)) (err error) {
	if w.tally, err = workload.OpenTally(w.tallyPath()); err != nil {
		return err
	}
	w.producerSite = &site{name: "producer", count: workload.Committed}
	w.consumerSite = &site{name: "consumer", count: workload.Applied}
	w.closers = append(w.closers, w.tally.Close, w.producerSite.close, w.consumerSite.close)
	group, groupCtx := errgroup.WithContext(ctx)
	if opts.mode != directMode {
		w.kafka = new(cluster)
		w.closers = append(w.closers, w.kafka.close)
		group.Go(func() error { return w.kafka.start(groupCtx) })
	}
	group.Go(func() error { return w.producerSite.start(groupCtx, opts.pgBouncer) })
	group.Go(func() error { return w.consumerSite.start(groupCtx, opts.pgBouncer) })
	group.Go(func() (err error) {
		w.relayPath, err = stack.Build(groupCtx, "github.com/pgonce/pgonce/cmd/relay")
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	w.db = workload.Databases{Producer: w.producerSite.pool, Consumer: w.consumerSite.pool}
	if err := w.db.Create(ctx); err != nil {
		return err
	}
	if w.scripted, err = workload.NewProducer(w.db.Producer, w.tally); err != nil {
		return err
	}
	return w.hire(ctx, opts, fail)
}

func (w *world) tallyPath() string { return filepath.Join(w.logs, "tally") }

// urlOf returns the URL that pool was opened with, without its size.
func urlOf(pool *pgxpool.Pool) string {
	url, _, _ := strings.Cut(pool.Config().ConnString(), "&pool_max_conns")
	return url
}

func (w *world) hire(ctx context.Context, opts options, fail func(error)) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var brokers string
	if w.kafka != nil {
		brokers = strings.Join(w.kafka.Brokers(), ",")
	}
	teamSize := map[*[]*member]uint64{&w.producers: workload.Producers, &w.relays: uint64(len(relayListeners)), &w.consumers: uint64(len(opts.consumerModes()))}
	if opts.mode == checkoutMode {
		teamSize[&w.consumers] = shopConsumers
	}
	add := func(team *[]*member, name string, at *site, path string, args ...string) error {
		// The seed decides which member of each team is behind PgBouncer.
		pooled := uint64(len(*team)) == opts.seed%teamSize[team]
		url, proxies, err := at.admit(name, opts.pgBouncer && pooled)
		if err != nil {
			return err
		}
		log, err := os.Create(filepath.Join(w.logs, name+".log"))
		if err != nil {
			return err
		}
		env := []string{databaseVariable + "=" + url, brokersVariable + "=" + brokers, tallyVariable + "=" + w.tallyPath()}
		m := &member{name: name, database: proxies, fail: fail, command: stack.Command{Path: path, Args: args, Env: env, Log: log}}
		if team == &w.relays {
			listener := relayListeners[len(w.relays)]
			m.kafka, m.command.Env = w.kafka.routes[listener], relayEnv(url, strings.Join(w.kafka.Listener(listener), ","))
		} else if path == w.relayPath {
			m.command.Env = relayEnv(url, brokers)
		}
		*team = append(*team, m)
		w.closers = append(w.closers, log.Close, m.kill)
		if team == &w.consumers && opts.mode == directMode {
			return w.admitReader(m, opts.pgBouncer && pooled)
		}
		return nil
	}
	for i := 0; i < len(relayListeners) && w.kafka != nil; i++ {
		name := fmt.Sprintf("relay-%d", i)
		err = errors.Join(err, add(&w.relays, name, w.producerSite, w.relayPath, "run", "--name", name))
	}
	if opts.mode == checkoutMode {
		return errors.Join(err, w.openShop(ctx, self, add))
	}
	for i := range workload.Producers {
		err = errors.Join(err, add(&w.producers, fmt.Sprintf("producer-%d", i), w.producerSite,
			self, "produce", "--gated", "--process", strconv.Itoa(i), "--seed", strconv.FormatUint(opts.seed, 10)))
	}
	for i, mode := range opts.consumerModes() {
		err = errors.Join(err, add(&w.consumers, fmt.Sprintf("consumer-%d-%s", i, mode), w.consumerSite,
			self, "consume", "--mode", string(mode)))
	}
	return err
}

func relayEnv(databaseURL, brokers string) []string {
	return []string{"DATABASE_URL=" + databaseURL, "KAFKA_BROKERS=" + brokers, "ADMIN_ADDR=127.0.0.1:0"}
}

func (w *world) members() []*member { return slices.Concat(w.producers, w.relays, w.consumers) }

// operate runs a command of the relay binary on a database and returns its output.
func (w *world) operate(ctx context.Context, db *pgxpool.Pool, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, w.relayPath, args...)
	if command.Env = relayEnv(urlOf(db), ""); w.kafka != nil {
		command.Env = relayEnv(urlOf(db), strings.Join(w.kafka.DirectBrokers(), ","))
	}
	var complaint strings.Builder
	command.Stderr = &complaint
	out, err := command.Output()
	if err != nil {
		return out, fmt.Errorf("relay %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(complaint.String()))
	}
	return out, nil
}

// describe writes down the state of a run that has failed.
func (w *world) describe(ctx context.Context, out io.Writer) {
	show := func(db *pgxpool.Pool, args ...string) {
		text, err := w.operate(ctx, db, args...)
		_, _ = fmt.Fprintf(out, "== relay %s (error: %v)\n%s\n", strings.Join(args, " "), err, text)
	}
	show(w.db.Producer, "status")
	show(w.db.Producer, "parked", "list")
	show(w.db.Consumer, "parked", "list", "--consumer", workload.Consumer)
	for _, db := range []*pgxpool.Pool{w.db.Producer, w.db.Consumer} {
		var sessions string
		err := db.QueryRow(ctx, `
			SELECT coalesce(string_agg(concat_ws(' | ', pid, application_name, state, wait_event, now() - xact_start,
				pg_blocking_pids(pid), left(regexp_replace(query, '\s+', ' ', 'g'), 100)), E'\n'), '')
			FROM pg_stat_activity WHERE xact_start IS NOT NULL`).Scan(&sessions)
		_, _ = fmt.Fprintf(out, "== open transactions (error: %v)\n%s\n", err, sessions)
	}
	if w.kafka == nil {
		return
	}
	records, unread, err := w.kafka.offsets()
	_, _ = fmt.Fprintf(out, "== Kafka (error: %v)\n%d records, unread by partition: %v\n", err, records, unread)
}

func (w *world) close() (err error) {
	for _, closer := range slices.Backward(w.closers) {
		err = errors.Join(err, closer())
	}
	return err
}
