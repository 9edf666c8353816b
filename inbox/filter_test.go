package inbox_test

import (
	"context"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/inbox/redisfilter"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const turnedAway = "turned duplicates away"

func memoryFilter(t testing.TB) inbox.Filter {
	filter, err := inbox.NewMemoryFilter(0, time.Hour)
	require.NoError(t, err)
	return filter
}

// awaitFiltered redelivers a record until the filter is what turns it away.
func (c *consumer) awaitFiltered(r inbox.Record) {
	c.t.Helper()
	before := c.logs.Count(turnedAway)
	testenv.Eventually(c.t, "the filter to know a duplicate", func() bool {
		c.send(r).await()
		return c.logs.Count(turnedAway) > before
	})
}

// spy lets a test step in around a filter's calls.
type spy struct {
	inbox.Filter
	answered atomic.Pointer[func()]
	lookups  atomic.Int64
	saved    atomic.Int64
}

func (s *spy) Get(ctx context.Context, keys []string) ([]string, error) {
	s.lookups.Add(1)
	values, err := s.Filter.Get(ctx, keys)
	if then := s.answered.Swap(nil); then != nil {
		(*then)()
	}
	return values, err
}

func (s *spy) Set(ctx context.Context, keys, values []string) error {
	defer s.saved.Add(int64(len(keys)))
	return s.Filter.Set(ctx, keys, values)
}

func TestFilterTurnsAwayDuplicatesAndNoticesAnotherPayload(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		filter := &spy{Filter: memoryFilter(t)}
		c := w.start(inbox.Config{Filter: filter}, nil).warm()
		require.EqualValues(t, 1, filter.lookups.Load(), "one delivery is one lookup")
		c.awaitFiltered(record("warm", 63))
		require.Zero(t, c.logs.Count("result=mismatch"))

		// This filter first hears of the identity from the copy that differs.
		for _, c := range []*consumer{c, w.start(inbox.Config{Filter: memoryFilter(t)}, nil)} {
			other, duplicates := record("warm", 63), c.logs.Count("result=duplicate")
			other.Payload = []byte("64")
			c.awaitFiltered(other)
			require.Equal(t, duplicates, c.logs.Count("result=duplicate"))
			require.Positive(t, c.logs.Count("result=mismatch"))
		}

		w.start(inbox.Config{Consumer: "billing", Filter: filter}, nil).send(record("warm", 63)).await()
		require.Equal(t, 65, w.count(effects), "consumers that share a filter stay apart")
	}, single, batch)
}

func TestFilterLearnsOnlyWhatHasCommitted(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	w.exec(`CREATE TABLE {schema}.pair (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	filter, g := &spy{Filter: memoryFilter(t)}, newGate("k-0")
	c := w.start(inbox.Config{Filter: filter}, func(ctx context.Context, tx handlerTx, m inbox.Message) error {
		if m.BizID == "k-0" && m.Attempt == 1 {
			return tx.exec("INSERT INTO {schema}.pair VALUES (1), (1)")
		}
		return g.hook(ctx, tx, m)
	})
	sent := c.send(record("k", 0))
	await(t, g.entered)
	c.send(record("later", 0)).await()
	testenv.Eventually(t, "a later commit to reach the filter", func() bool { return filter.saved.Load() > 0 })
	require.EqualValues(t, 1, filter.saved.Load())
	g.verdict <- nil
	sent.await()
}

func TestFilterDoesNotSuppressTheReplayAfterARestore(t *testing.T) {
	t.Parallel()
	for name, restore := range map[string]string{
		"truncated": `TRUNCATE {schema}.inbox`,
		"recreated": `ALTER TABLE {schema}.inbox RENAME TO lost; CREATE TABLE {schema}.inbox (LIKE {schema}.lost INCLUDING ALL)`,
		"rows reloaded": `DELETE FROM {schema}.inbox;
			WITH dump AS (DELETE FROM {schema}.schema_version RETURNING *) INSERT INTO {schema}.schema_version SELECT * FROM dump`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, single)
			filter := &spy{Filter: memoryFilter(t)}
			c := w.start(inbox.Config{Filter: filter}, nil)
			c.awaitFiltered(record("k", 0))

			// The restore is under way, and ends after the filter has answered.
			tx, err := w.db.Begin(t.Context())
			require.NoError(t, err)
			defer tx.Rollback(t.Context())
			_, err = tx.Exec(t.Context(), w.schema.SQL("LOCK {schema}.inbox; TRUNCATE {schema}.effects; "+restore))
			require.NoError(t, err)
			answered := make(chan struct{})
			filter.answered.Store(new(func() { close(answered) }))
			sent := c.send(record("k", 0))
			select {
			case <-answered:
			case <-time.After(time.Second): // a busy machine can make the inbox rest its filter
			}
			require.NoError(t, tx.Commit(t.Context()))
			sent.await()
			require.Equal(t, ids("k", 1), w.applied("k"))
			c.awaitFiltered(record("k", 0))
		})
	}
}

func TestFilterDoesNotOutliveADumpOrARewoundServer(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	w := &world{t: t, mode: single, db: testenv.Connect(t, server.URL()), url: server.URL()}
	w.schema = schema.Name(testenv.Migrated(t, w.db))
	w.exec(`CREATE TABLE {schema}.effects (n bigserial, key bytea, biz_id bytea)`)
	client := func(program, input string, args ...string) string {
		path := testenv.PostgresProgram(t, server, program)
		cmd := exec.CommandContext(t.Context(), path, append(args, server.URL())...)
		cmd.Stdin = strings.NewReader(input)
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, string(output))
		return string(output)
	}
	c := w.start(inbox.Config{Filter: memoryFilter(t)}, nil)
	c.awaitReady()
	dump := client("pg_dump", "", "--clean", "--schema", string(w.schema))
	c.awaitFiltered(record("k", 0))
	client("psql", dump, "--single-transaction", "--set", "ON_ERROR_STOP=1")
	require.Zero(t, w.count(effects))
	c.send(record("k", 0)).await()
	require.Equal(t, ids("k", 1), w.applied("k"))

	// A crash empties unlogged tables in place, which leaves what point-in-time
	// recovery does: the same cluster, tables and files, with fewer rows.
	w.exec(`ALTER TABLE {schema}.inbox SET UNLOGGED; ALTER TABLE {schema}.effects SET UNLOGGED`)
	c.awaitFiltered(record("k", 0))
	require.NoError(t, server.Crash())
	require.NoError(t, server.Start(t.Context()))
	w.db.Reset()
	c.pool.Reset()
	require.Zero(t, w.count(effects))
	c.send(record("k", 0)).await()
	require.Equal(t, ids("k", 1), w.applied("k"))
}

func TestFilterInRedisThatFailsChangesSpeedAlone(t *testing.T) {
	t.Parallel()
	w := newWorld(t, batch)
	server := testenv.Redis(t)
	proxy := testenv.Proxy(t, server.Addr())
	// Left to itself, this client would wait for good.
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr(), ReadTimeout: -1})
	defer client.Close()
	filter, err := redisfilter.New(client, redisfilter.Config{})
	require.NoError(t, err)
	c := w.start(inbox.Config{Filter: filter}, nil)

	faults := []func(){proxy.Blackhole, proxy.Down, func() { require.NoError(t, client.FlushAll(t.Context()).Err()) }}
	for i, fault := range faults {
		c.awaitFiltered(record("k0", 0))
		fault()
		c.send(interleaved(4, 10*(i+1))...).await()
		w.requireInterleaved(4, 10*(i+1))
		require.NoError(t, c.Ready())
		proxy.Cut()
		proxy.Restore()
	}
	require.Positive(t, c.logs.Count("the filter failed"))
	c.awaitFiltered(record("k0", 0))
	w.start(inbox.Config{Filter: filter}, nil).awaitFiltered(record("k0", 0))
}

func TestMemoryFilterIsBoundedInSizeAndTime(t *testing.T) {
	t.Parallel()
	keys := []string{"a", "b", "c"}
	known := func(ttl time.Duration) func() string {
		filter, err := inbox.NewMemoryFilter(2, ttl)
		require.NoError(t, err)
		require.NoError(t, filter.Set(t.Context(), keys, keys))
		return func() string {
			values, err := filter.Get(t.Context(), keys)
			require.NoError(t, err)
			return strings.Join(values, "")
		}
	}
	require.Equal(t, "bc", known(0)())
	brief := known(time.Millisecond)
	testenv.Eventually(t, "entries to expire", func() bool { return brief() == "" })
	_, err := inbox.NewMemoryFilter(-1, 0)
	require.ErrorContains(t, err, "zero for the defaults")
}
