package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/migrations"
	"github.com/pgonce/pgonce/test/chaos/check"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

var (
	storedFlag = flag.Int("stored", 20_000, "events, and claims, that the upgrade finds stored")
	asideFlag  = flag.Int("aside", 20_000, "rows that the upgrade finds in each of outbox_aside and inbox_aside, at most -stored")
	// A busy machine prolongs any wait, so only a run that is given a limit has one.
	maxWaitFlag = flag.Duration("max-wait", 0, "fail if the migrations keep a producer or a consumer waiting for longer")
)

const (
	// operatedKeys is how many of the history's keys the operator's commands need.
	operatedKeys = 4

	tableFiles = `SELECT relname || ' ' || relfilenode FROM pg_class WHERE relnamespace = 'pgonce'::regnamespace`
	tableWaits = `SELECT application_name, clock_timestamp() - waitstart FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE datname = current_database() AND locktype = 'relation' AND waitstart IS NOT NULL`
)

// Errors of these classes mean a missing grant, column or function, or a cached plan that no longer fits.
var schemaError = regexp.MustCompile(`.*SQLSTATE (42|0A).*`)

// upgrade is a run whose members begin as the last release.
type upgrade struct {
	*run
	t          *testing.T
	ctx        context.Context
	old, today version
}

func TestUpgradeFromTheLastReleaseUnderTraffic(t *testing.T) {
	t.Parallel()
	require.True(t, operatedKeys*1000 <= *asideFlag && *asideFlag <= *storedFlag, "give -aside from 4000 up to -stored")
	u := startRelease(t)
	producerSide, consumerSide := u.asOperator(u.producerSite), u.asOperator(u.consumerSite)

	// These keys are busy, so the release goes on setting their events aside while the schema changes.
	oversized, failing, refused := entriesOf(0), entriesOf(1), entriesOf(2)
	oversized.Padding = (sizeLimit(0) + sizeLimit(1)) / 2 * 3 / 4
	failing.Flaw, refused.Flaw = workload.Flaw{ID: 1}, workload.Flaw{ID: 2, Permanent: true}
	inInbox := func(t workload.Transaction) poison {
		return poison{t, consumerSide, "inbox_aside", []string{"--consumer", workload.Consumer}, func(ctx context.Context) error { return u.db.Mend(ctx, t.Flaw) }}
	}
	poisons := []poison{
		inInbox(refused), inInbox(failing),
		{oversized, producerSide, "outbox_aside", nil, func(context.Context) error { return u.kafka.configure(sizeSetting, sizeLimit(1)) }},
	}
	for i, p := range poisons {
		u.must(u.write(u.ctx, i, p.transaction))
	}
	// poison finds its transaction written already, and so retries what the release has parked.
	retry := func(i int, with version) {
		u.relayPath = with.relay
		u.must(u.poison(u.ctx, step{id: i}, poisons[i]))
	}
	u.awaitEveryConsumer()
	u.migrate()

	// The release's status counts every row that is aside, and gives up if that is slow.
	u.keepStoredAside(operatedKeys)
	for i, v := range []version{u.old, u.today} {
		u.operateWith(v, producerSide.pool, consumerSide.pool, i)
	}
	u.keepStoredAside(0)

	u.replace(u.producers[0], u.today)
	u.replace(u.consumers[0], u.today)
	u.replace(u.relays[0], u.today)
	u.awaitEveryConsumer()
	retry(0, u.old)
	// The lease goes from the release to today's relay, back, and forth again.
	u.passLease(u.relays[1], u.relays[0])
	u.passLease(u.relays[0], u.relays[1])
	u.replace(u.relays[1], u.today)
	retry(2, u.today)

	// One consumer goes back as the next goes forward. Each version must know the other's claims.
	u.replace(u.consumers[1], u.today)
	u.replace(u.consumers[0], u.old)
	u.awaitEveryConsumer()
	retry(1, u.today)
	u.command(producerSide.pool, "replay", "--topic", workload.Topic, "--since", "1h")

	u.replace(u.consumers[2], u.today)
	u.replace(u.consumers[0], u.today)
	u.replace(u.producers[1], u.today)
	u.awaitEveryConsumer()
	u.must(u.drain(u.ctx))
	u.judge()
}

// must also says why the run was cut short, if it was.
func (u *upgrade) must(err error) {
	u.t.Helper()
	require.NoError(u.t, errors.Join(context.Cause(u.ctx), err))
}

func (u *upgrade) await(what string, try func(context.Context) error) {
	u.t.Helper()
	u.must(u.until(u.ctx, what, try))
}

// replace stops the member, if it runs, and starts it as v.
func (u *upgrade) replace(m *member, v version) {
	u.say("%s starts, as the release: %t", m.name, v == u.old)
	u.must(m.stop())
	m.command.Path = v.workload
	if slices.Contains(u.relays, m) {
		m.command.Path = v.relay
	}
	u.must(m.start())
}

// awaitEveryConsumer waits until each has applied more, so all have partitions in the one group.
func (u *upgrade) awaitEveryConsumer() {
	u.t.Helper()
	before := map[workload.Mode]workload.Work{}
	for _, mode := range u.consumerModes() {
		var err error
		before[mode], err = u.db.WorkOf(u.ctx, mode)
		u.must(err)
	}
	for mode := range before {
		u.await("the consumer in mode "+string(mode)+" applies messages", func(ctx context.Context) error {
			work, err := u.db.WorkOf(ctx, mode)
			if err == nil && work == before[mode] {
				return errors.New("it has applied none")
			}
			return err
		})
	}
}

// passLease stops one relay until the other is active, and sees traffic flow through that.
func (u *upgrade) passLease(from, to *member) {
	u.must(from.stop())
	u.await(to.name+" is active", func(ctx context.Context) error {
		active, err := u.activeRelay(ctx)
		if err == nil && active != to {
			return fmt.Errorf("%s is", active.name)
		}
		return err
	})
	u.must(from.start())
	u.awaitEveryConsumer()
}

// migrate upgrades both databases. One transaction that has enqueued or claimed stays
// open throughout, and another keeps the migrations from the table of what is aside for a while.
func (u *upgrade) migrate() {
	t := u.t
	u.say("migrating")
	var waits lockWaits
	watching, stopWatching := context.WithCancel(u.ctx)
	var watchers, migrators errgroup.Group
	defer func() { stopWatching(); _ = migrators.Wait() }()

	files := map[*site][]string{}
	var blockers []pgx.Tx
	for at, held := range map[*site][2]string{
		u.producerSite: {`SELECT pgonce.enqueue(source => 'chaos', topic => 'entries', type => 'never', payload => '')`, `DELETE FROM pgonce.outbox_aside WHERE false`},
		u.consumerSite: {`INSERT INTO pgonce.inbox (biz_id, consumer, source, type) VALUES ('never', 'dormant', '', '')`, `SELECT FROM pgonce.inbox_aside LIMIT 1`},
	} {
		files[at] = u.files(at.pool)
		for i, sql := range held {
			tx, err := at.pool.Begin(u.ctx)
			u.must(err)
			defer tx.Rollback(context.WithoutCancel(u.ctx))
			_, err = tx.Exec(u.ctx, sql)
			u.must(err)
			if i == 1 {
				blockers = append(blockers, tx)
			}
		}
		watchers.Go(func() error { return waits.watch(watching, at) })
		migrators.Go(func() error { return migrations.Apply(watching, at.pool, migrations.Config{}) })
	}
	for at := range files {
		u.await("the "+at.name+"'s migration waits for a table", func(context.Context) error {
			if waits.of(at.name+"'s "+operatorName) == 0 {
				return errors.New("it has not")
			}
			return nil
		})
	}
	// The second time, no message that was on its way before the wait can count.
	u.awaitEveryConsumer()
	u.awaitEveryConsumer()
	for _, tx := range blockers {
		u.must(tx.Rollback(u.ctx))
	}
	u.say("the long transactions have ended")
	u.must(migrators.Wait())
	stopWatching()
	u.must(watchers.Wait())

	u.say("migrated; the longest waits for a table: %v", waits.longest)
	for at, before := range files {
		require.Subset(t, u.files(at.pool), before, "a table or an index was rewritten")
	}
	if *maxWaitFlag > 0 {
		require.LessOrEqual(t, max(waits.of("producer's producer"), waits.of("consumer's consumer")), *maxWaitFlag)
	}
	u.awaitEveryConsumer()
}

func (u *upgrade) files(db *pgxpool.Pool) []string {
	rows, _ := db.Query(u.ctx, tableFiles)
	files, err := pgx.CollectRows(rows, pgx.RowTo[string])
	u.must(err)
	return files
}

// lockWaits has the longest wait for a table by site and kind of client, as in "producer's relay".
type lockWaits struct {
	mu      sync.Mutex
	longest map[string]time.Duration
}

func (w *lockWaits) of(who string) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.longest[who]
}

func (w *lockWaits) watch(ctx context.Context, at *site) error {
	for pace.Sleep(ctx, 20*time.Millisecond) {
		var client string
		var wait time.Duration
		rows, _ := at.pool.Query(context.WithoutCancel(ctx), tableWaits)
		if _, err := pgx.ForEachRow(rows, []any{&client, &wait}, func() error {
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.longest == nil {
				w.longest = map[string]time.Duration{}
			}
			who := at.name + "'s " + client
			w.longest[who] = max(w.longest[who], wait)
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}

// keepStoredAside removes the history's rows aside, except those of its first keys.
func (u *upgrade) keepStoredAside(keys int) {
	const remove = `DELETE FROM pgonce.%s WHERE CASE WHEN topic = 'history' THEN key::int >= %d END`
	u.exec(u.db.Producer, fmt.Sprintf(remove, "outbox_aside", keys))
	u.exec(u.db.Consumer, fmt.Sprintf(remove, "inbox_aside", keys))
}

// operateWith runs the commands that the release's grants allow, on stored keys that no other round uses.
func (u *upgrade) operateWith(v version, producer, consumer *pgxpool.Pool, round int) {
	u.relayPath = v.relay
	bizID := func(key int) string { return fmt.Sprintf("%026d", key*1000) }
	discarded, both := bizID(1+round), "--consumer-database-url="+urlOf(consumer)
	u.command(producer, "status", both)
	u.command(producer, "reconcile", both, "--consumer", workload.Consumer, "--since", "1h")
	for db, side := range map[*pgxpool.Pool][]string{producer: nil, consumer: {"--consumer", "dormant"}} {
		u.command(db, append([]string{"parked", "list"}, side...)...)
		u.command(db, append([]string{"parked", "show", "--biz-id", bizID(3)}, side...)...)
	}
	u.command(consumer, "parked", "discard", "--consumer", "dormant", "--biz-id", discarded, "--reason", "test")
	// With the key's other events gone, the relay has nothing to send to a topic that does not exist.
	u.exec(u.db.Producer, fmt.Sprintf(`DELETE FROM pgonce.outbox_aside WHERE (topic, key) = ('history', '%d') AND parked_at IS NULL`, 1+round))
	u.command(producer, "parked", "discard", "--biz-id", discarded, "--reason", "test")
	u.command(consumer, "parked", "park", "--consumer", "dormant", "--source", "chaos", "--type", "crashing", "--biz-id", discarded, "--reason", "test")
	u.command(producer, "trace", both, discarded)
}

// judge compares the two sides, and reads the logs for failures that retries have hidden.
func (u *upgrade) judge() {
	t := u.t
	result, err := check.Compare(u.ctx, u.db.Producer, u.db.Consumer, nil)
	u.must(err)
	counts, err := u.tally.Sums()
	u.must(err)
	u.say("%d committed, %d applied, %d duplicates absorbed", result.Committed, result.Applied, counts[workload.Duplicate])
	require.Zero(t, result.Defects(), "%+v", result)
	require.Positive(t, counts[workload.Duplicate])
	for _, m := range u.members() {
		logged, err := os.ReadFile(filepath.Join(u.logs, m.name+".log"))
		require.NoError(t, err)
		require.Empty(t, schemaError.FindAllString(string(logged), 3), m.name)
	}
}
