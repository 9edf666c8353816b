package inbox_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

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

	url, err := server.CreateDatabase(t.Context(), "restored")
	require.NoError(t, err)
	dump := filepath.Join(t.TempDir(), "dump")
	for _, command := range [][]string{{"pg_dump", "--format=custom", "--file", dump, server.URL()}, {"pg_restore", "--dbname", url, dump}} {
		output, err := exec.CommandContext(t.Context(), testenv.PostgresProgram(t, server, command[0]), command[1:]...).CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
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
