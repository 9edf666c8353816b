package inbox_test

import (
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// failingWorld returns a world with an asynchronous standby. fallBehind stops
// replication, and failOver then promotes the standby.
func failingWorld(t *testing.T) (w *world, fallBehind, failOver func()) {
	primary := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true})
	standby := testenv.Standby(t, primary)
	w = newWorldAt(t, single, standby.FailoverURL(primary.URL()))
	fallBehind = func() {
		require.NoError(t, standby.CatchUp(t.Context()))
		standby.CutReplication()
	}
	return w, fallBehind, func() {
		require.NoError(t, primary.Crash())
		require.NoError(t, standby.Promote(t.Context()))
		w.db.Reset()
	}
}

func TestHealingFromOutboxAfterTheConsumersFailover(t *testing.T) {
	t.Parallel()
	producer := newWorld(t, single)
	w, fallBehind, failOver := failingWorld(t)
	w.read(reading{from: producer})
	producer.enqueue("a")
	producer.awaitRead("stock")
	fallBehind()
	producer.enqueue("b c")
	producer.awaitRead("stock")
	failOver()
	producer.enqueue("d")
	w.awaitWords("a b c d")
	require.Zero(t, w.count(skipped)+producer.count(rewinds))
}

// One server fails over under two consumers: one has its claims there too, and one elsewhere.
func TestCompleteFromOutboxAfterTheProducersFailover(t *testing.T) {
	t.Parallel()
	producer, fallBehind, failOver := failingWorld(t)
	running, stopped := newWorld(t, single), newWorld(t, single)
	producer.read(reading{})
	running.read(reading{consumer: "running", from: producer})
	c := stopped.read(reading{consumer: "stopped", from: producer})
	awaitAll := func() {
		for _, name := range []string{"stock", "running", "stopped"} {
			producer.awaitRead(name)
		}
	}
	producer.enqueue("a")
	awaitAll()
	fallBehind()
	producer.enqueue("lost gone")
	awaitAll()
	require.NoError(t, c.stop())
	failOver()
	// PostgreSQL logs a sequence some numbers ahead. With more lost events than that, it hands theirs out again.
	producer.exec(`SELECT setval('{schema}.outbox_position', 1)`)
	producer.enqueue("b c d")

	c = stopped.read(reading{consumer: "stopped", from: producer})
	producer.awaitWords("a b c d")
	running.awaitWords("a lost gone b c d")
	stopped.awaitWords("a lost gone b c d")
	require.Contains(t, c.logs.String(), "was rewound")
	require.Equal(t, []int{3, 1}, column[int](producer, `SELECT unnest(ARRAY[max(read_up_to), min(rewound_to)]) FROM `+rewinds))
}

func TestCompleteFromOutboxAfterTheSequenceIsReset(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.read(reading{})
	w.enqueue("a b")
	w.awaitRead("stock")
	require.NoError(t, c.stop())
	w.exec(`TRUNCATE {schema}.outbox RESTART IDENTITY`)
	w.enqueue("c")
	require.NoError(t, w.begin("never").Rollback(t.Context())) // at the mark
	w.enqueue("d")
	c = w.read(reading{})
	w.awaitWords("a b c d")
	require.Equal(t, 1, w.count(rewinds))
	require.NoError(t, c.stop())

	w.exec(`ALTER SEQUENCE {schema}.outbox_position CACHE 10`)
	c = w.read(reading{})
	testenv.Eventually(t, "the repair to be named", func() bool { return strings.Contains(fmt.Sprint(c.Ready()), "relay repair") })
}

// expireAll does what retention does once all is read: it leaves a blank row at the mark.
func (w *world) expireAll() {
	w.t.Helper()
	w.exec(`DELETE FROM {schema}.outbox WHERE position < (SELECT max(position) FROM {schema}.outbox)`)
	w.exec(`UPDATE {schema}.outbox SET topic = '', created_at = 'epoch'`)
}

func TestCompleteFromOutboxAfterAResetSequenceHasPassedTheMark(t *testing.T) {
	t.Parallel()
	for name, want := range map[string]string{"stopped": "a b c d", "running": "a b d c"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			c := w.read(reading{})
			w.enqueue("a b")
			w.awaitRead("stock")
			w.expireAll()
			if name == "stopped" {
				require.NoError(t, c.stop())
			}
			// The sequence was reset, gave out 1 and failed at 2, and no read saw it down there.
			w.exec(`INSERT INTO {schema}.outbox (position, id, source, topic, type, key, biz_id, payload) VALUES (1, 'c', 'shop', 'orders', 'changed', 'k', 'c', '0')`)
			w.enqueue("d")
			if name == "stopped" {
				w.read(reading{})
			}
			w.awaitWords(want)
			require.Equal(t, []int{1, 0}, []int{w.count(rewinds), w.count(skipped)})
		})
	}
}

// The only free positions are far from both ends of the log, among another topic's events.
func TestCompleteFromOutboxAfterAResetSequenceHasFilledAHole(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t) // where no other test's transaction keeps a gap open
	const eachSide = 200
	for name, tc := range map[string]struct {
		// A wide hole makes the history long, so that the search goes by time instead of by position.
		hole            int
		running, unseen bool
		topics          []string
	}{
		"stopped":                      {hole: 1},
		"stopped, with a long history": {hole: 50_000},
		"stopped, with a new topic":    {hole: 1, topics: []string{"orders", "refunds"}},
		"running":                      {hole: 1, running: true},
		"running, between two reads":   {hole: 50_000, running: true, unseen: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorldAt(t, single, server.URL())
			const (
				fillSQL = `INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload)
					SELECT gen_random_uuid(), 'shop', 'others', 'changed', 'other', n, '0' FROM generate_series(1, $1::int) AS n`
				setSequenceSQL = `SELECT setval('{schema}.outbox_position', $1)`
			)
			w.exec(fillSQL, eachSide)
			w.exec(setSequenceSQL, eachSide+tc.hole)
			w.exec(fillSQL, eachSide)
			w.enqueue("a")
			c := w.read(reading{})
			w.awaitRead("stock")
			require.NoError(t, c.stop())

			r := reading{topics: tc.topics}
			if tc.unseen {
				// A short retention makes the searches frequent. Once a relay has run, it deletes nothing.
				r.Retention = time.Second
				w.exec(`UPDATE {schema}.outbox_cursor SET revision = 1`)
			}
			if tc.running {
				c = w.read(r)
				c.awaitReady()
			}
			if tc.unseen {
				w.exec(`INSERT INTO {schema}.outbox (position, id, source, topic, type, key, biz_id, payload) VALUES ($1, 'b', 'shop', 'orders', 'changed', 'k', 'b', '0')`, eachSide+1)
			} else {
				w.exec(setSequenceSQL, eachSide)
				if tc.running {
					testenv.Eventually(t, "the repair to be named", func() bool { return strings.Contains(fmt.Sprint(c.Ready()), "relay repair") })
				}
				w.enqueue("b")
				w.exec(setSequenceSQL, 2*eachSide+tc.hole+1)
			}
			w.exec(enqueueSQL, "orders", "later", "c")
			if !tc.running {
				c = w.read(r)
			}

			w.awaitWords("a b")
			w.awaitRead("stock")
			require.Equal(t, []string{"c"}, w.applied("later"))
			require.Equal(t, []int{1, 0}, []int{w.count(rewinds), w.count(skipped)})
			require.Contains(t, c.logs.String(), "its sequence reset")
		})
	}
}

func TestRepairMovesOnlyWhatNoReaderHasRead(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t) // where no other test's transaction keeps a gap open
	for name, read := range map[string]string{"after some events": "a b", "before its first event": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorldAt(t, single, server.URL())
			w.exec(`SELECT setval('{schema}.outbox_position', 100)`)
			w.enqueue(cmp.Or(read, "unread"))
			c := w.read(reading{})
			w.awaitRead("stock")
			require.NoError(t, c.stop())
			w.exec(`DELETE FROM {schema}.inbox`) // so that a second delivery would show
			wantMoved := 3
			if read == "" {
				w.exec(`UPDATE {schema}.inbox_cursor SET mark = 0, mark_id = '', newest = 'epoch'`)
				w.exec(`UPDATE {schema}.outbox_reader SET position = 0, mark = 0, mark_id = '', newest = 'epoch'`)
				w.exec(`DELETE FROM {schema}.effects`)
				wantMoved = 4
			}
			w.enqueue("c")
			w.exec(`SELECT setval('{schema}.outbox_position', 1, false)`)
			w.enqueue("d")
			if read != "" {
				w.exec(`SELECT setval('{schema}.outbox_position', 200)`) // which hides the reset
			}
			w.enqueue("e")

			moved, err := outboxstore.New(w.db, w.schema).Repair(t.Context())
			require.NoError(t, err)
			require.EqualValues(t, wantMoved, moved)
			w.read(reading{})
			w.awaitWords(cmp.Or(read, "unread") + " c d e")
			w.awaitRead("stock")
			require.Zero(t, w.count(skipped)+w.count(rewinds))
		})
	}
}

// copyDatabase restores a dump of the server's database into another, and returns its URL.
func copyDatabase(t *testing.T, server *stack.Postgres) string {
	t.Helper()
	url, err := server.CreateDatabase(t.Context(), "restored")
	require.NoError(t, err)
	dump := filepath.Join(t.TempDir(), "dump")
	for _, command := range [][]string{{"pg_dump", "--format=custom", "--file", dump, server.URL()}, {"pg_restore", "--dbname", url, dump}} {
		output, err := exec.CommandContext(t.Context(), testenv.PostgresProgram(t, server, command[0]), command[1:]...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	return url
}

func TestLoudFromOutboxWhenAnOlderBackupIsRestoredElsewhere(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	w, producer := newWorld(t, single), newWorldAt(t, single, server.URL())
	c := w.read(reading{from: producer})
	producer.enqueue("a b")
	producer.awaitRead("stock")
	producer.expireAll()
	url := copyDatabase(t, server)
	producer.enqueue("lost gone")
	producer.awaitRead("stock")
	require.NoError(t, c.stop())

	producer.db, producer.url = testenv.Connect(t, url), url
	producer.enqueue("c")
	w.read(reading{from: producer})
	w.awaitWords("a b lost gone c")
	producer.awaitRead("stock")
	require.Equal(t, []int{4, 2}, column[int](producer, `SELECT unnest(ARRAY[read_up_to, rewound_to]) FROM `+rewinds))
	require.Zero(t, w.count(skipped))
}

func TestFromOutboxLeavesTheLeaseToAnInstanceThatCanRead(t *testing.T) {
	t.Parallel()
	w, producer := newWorld(t, single), newWorld(t, single)
	writable := producer.url
	separator := "?"
	if strings.Contains(writable, "?") {
		separator = "&"
	}
	producer.url += separator + "default_transaction_read_only=on"
	c := w.read(reading{from: producer})
	testenv.Eventually(t, "its failure", func() bool { return strings.Contains(c.logs.String(), "not reading the outbox") })
	producer.url = writable
	w.read(reading{from: producer})
	producer.enqueue("a")
	w.awaitWords("a")
}

func TestPortableFromOutboxIntoAnotherDatabase(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	w := newWorldAt(t, single, server.URL())
	c := w.read(reading{})
	w.enqueue("a")
	w.awaitRead("stock")
	require.NoError(t, c.stop())
	w.enqueue("b")
	w.exec(`DELETE FROM {schema}.inbox`) // so that a second delivery would show

	url := copyDatabase(t, server)
	w.db, w.url = testenv.Connect(t, url), url
	w.enqueue("c")
	w.read(reading{})
	w.awaitWords("a b c")
	require.Equal(t, 1, w.count("{schema}.outbox_reader"))
}

func TestFromOutboxWaitsOutAnOutageOfTheOutbox(t *testing.T) {
	t.Parallel()
	w, producer := newWorld(t, single), newWorld(t, single)
	var proxy *stack.Proxy
	producer.url, proxy = testenv.ProxiedDatabase(t, producer.url)
	proxy.Down()
	c := w.read(reading{from: producer})
	for _, step := range [][2]string{{"a", "a"}, {"b", "a b"}} {
		testenv.Eventually(t, "the outage to be logged", func() bool { return c.Ready() != nil && strings.Contains(c.logs.String(), "not reading the outbox") })
		producer.enqueue(step[0])
		proxy.Restore()
		w.awaitWords(step[1])
		c.awaitReady()
		proxy.Down()
	}
	proxy.Restore()
	require.Equal(t, 1, strings.Count(c.logs.String(), "not reading the outbox"))
	require.Zero(t, w.count(aside))
}
