package kafka_test

import (
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func TestHealingAfterAFailoverToAStandbyThatLagged(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ replicated, lost, during, want string }{
		"with a newer event waiting":    {replicated: "a", lost: "b c", during: "d", want: "a b c d"},
		"with no further traffic":       {replicated: "a", lost: "b c", want: "a b c"},
		"before any place was received": {lost: "a b c", during: "d", want: "a b c d"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true})
			standby := testenv.Standby(t, primary)
			s := newSpeller(t, testenv.Connect(t, standby.FailoverURL(primary.URL())), testenv.Brokers(t), testenv.Topic(t, 1))
			if c.replicated != "" {
				s.run()
				s.send(c.replicated)
				s.awaitSaved("1")
			}
			require.NoError(t, standby.CatchUp(t.Context()))
			standby.CutReplication()
			if c.replicated == "" {
				s.run()
			}
			s.send(c.lost)
			s.awaitSaved("3")

			require.NoError(t, primary.Crash())
			s.send(c.during)
			require.NoError(t, standby.Promote(t.Context()))
			s.awaitWords(c.want)
			require.Empty(t, s.skipped())
		})
	}
}

// backUp dumps the database, and returns a function that restores it in place.
func backUp(t *testing.T, server *stack.Postgres) (restore func()) {
	path := filepath.Join(t.TempDir(), "dump")
	run := func(name string, args ...string) error {
		binary := testenv.PostgresProgram(t, server, name)
		output, err := exec.CommandContext(t.Context(), binary, append(args, "--dbname", server.URL())...).CombinedOutput()
		t.Logf("%s: %s", name, output)
		return err
	}
	require.NoError(t, run("pg_dump", "--format=custom", "--file", path))
	return func() {
		// It can lose a deadlock to a running consumer.
		testenv.Eventually(t, "the restore", func() bool { return run("pg_restore", path, "--clean", "--single-transaction") == nil })
	}
}

func TestHealingAfterARestoreFromADump(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true})
	s := newSpeller(t, testenv.Connect(t, server.URL()), testenv.Brokers(t), testenv.Topic(t, 1))
	s.send("old")
	s.options.StartAt = time.Now().Add(time.Hour)
	restoreEmpty := backUp(t, server)
	stop := s.run()
	s.awaitSaved("1")
	s.send("a")
	s.awaitSaved("2")
	restore := backUp(t, server)
	s.send("b c")
	s.awaitSaved("4")

	restore() // under the running consumer, whose connections stay open
	s.send("d")
	s.awaitWords("a b c d")
	s.awaitSaved("5")

	stop()
	restore()
	s.send("e")
	stop = s.run()
	s.awaitWords("a b c d e")
	s.awaitSaved("6")

	// With no place left, it goes back to where it first started, and no further.
	stop()
	restoreEmpty()
	s.send("f")
	s.run()
	s.awaitWords("a b c d e f")
}

func TestHealingReachesEveryInstanceOfAGroup(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true})
	s := newSpeller(t, testenv.Connect(t, server.URL()), testenv.Brokers(t), testenv.Topic(t, 4))
	keys := []string{"p", "q", "r", "s", "t", "u", "v", "w"}
	round := func(n string) {
		for _, key := range keys {
			s.sendUnder(key, key+n)
		}
	}
	stop := s.run()
	round("1")
	s.awaitSaved("8")
	restore := backUp(t, server)
	s.run()
	round("2")
	s.awaitSaved("16")

	restore()
	s.run()
	round("3")
	stop()
	s.awaitSaved("24")
	require.Equal(t, "p1p2p3q1q2q3r1r2r3s1s2s3t1t2t3u1u2u3v1v2v3w1w2w3",
		s.text(`SELECT string_agg(word, '' ORDER BY left(word, 1), n) FROM {schema}.words`))
}

// A server process that is killed makes PostgreSQL recover without a restart.
func TestHealingHonoursAnOperatorsReset(t *testing.T) {
	t.Parallel()
	s := sharedSpeller(t, 1)
	s.send("a b")
	s.reset(1) // An existing group keeps its offsets.
	stop := s.run()
	s.awaitSaved("2")
	stop()

	s.send("c d e")
	s.reset(4)
	stop = s.run()
	s.awaitWords("b e")
	s.awaitSaved("5")
	stop()

	s.send("f")
	s.reset(0)
	s.run()
	s.awaitWords("b e a c d f")
	require.Empty(t, s.skipped())
}

func TestHealingTakesAnotherConsumersCommitForNoRewind(t *testing.T) {
	t.Parallel()
	s := sharedSpeller(t, 1)
	s.send("a")
	stop := s.run()
	s.awaitSaved("1")
	stop()

	s.name = "renamed"
	s.send("b")
	s.run()
	s.awaitWords("a b")
}

func TestHealingResumesAfterTheGroupsOffsetsHaveExpired(t *testing.T) {
	t.Parallel()
	s := sharedSpeller(t, 1)
	s.options.StartAt = time.Now()
	stop := s.run()
	s.send("a")
	s.awaitSaved("1")
	stop()

	s.send("b c")
	admin := newAdmin(t, s.config.Brokers)
	testenv.Eventually(t, "the group to be deleted", func() bool { return admin.DeleteConsumerGroup(s.options.Group) == nil })
	s.options.StartAt = time.Now().Add(time.Hour)
	stop = s.run()
	s.awaitWords("a b c")
	stop()

	// A partition that was added meanwhile has neither an offset nor a place.
	require.NoError(t, admin.CreatePartitions(s.topic(), 2, nil, false))
	testenv.Eventually(t, "the new partition", func() bool {
		lags, _ := kafka.GroupLag(t.Context(), s.config, s.options.Group, s.topic())
		return len(lags) == 2
	})
	s.sendUnder("d", "d") // Partition 1 has this key.
	s.run()
	s.awaitWords("a b c d")
	testenv.Eventually(t, "its place to be stored", func() bool {
		return s.text(`SELECT next_offset::text FROM {schema}.inbox_place WHERE partition = 1`) == "1"
	})
}

func TestHealingWorksBehindPgBouncer(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"exec", "cache_describe", "simple_protocol"} {
		s := sharedSpeller(t, 1)
		s.options.StartAt = time.Now()
		s.pool = testenv.Connect(t, testenv.PgBouncer(t, testenv.DatabaseURL(t))+"&default_query_exec_mode="+mode)
		s.run()
		s.send("a b")
		s.awaitSaved("2")
	}
}
