package kafka_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func TestLoudWhenATopicIsMadeAgain(t *testing.T) {
	t.Parallel()
	for name, stopped := range map[string]bool{"under a running consumer": false, "while it is stopped": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := sharedSpeller(t, 1)
			s.send("a b c")
			stop := s.run()
			s.awaitSaved("3")
			if stopped {
				stop()
			}
			require.NoError(t, stack.DeleteTopic(s.config.Brokers, s.topic()))
			testenv.Eventually(t, "the topic to be made again", func() bool {
				return stack.CreateTopic(t.Context(), s.config.Brokers, s.topic(), 1, nil) == nil
			})
			s.send("d e f g h i j k l m")
			if stopped {
				s.run()
			}
			s.awaitWords("a b c d e f g h i j k l m")
			s.awaitSaved("10")
			require.Equal(t, "recreated 3", s.skipped())
			s.requireWarning("made again")
		})
	}
}

func TestLoudWhenRetentionPassesAStoppedConsumer(t *testing.T) {
	t.Parallel()
	s := sharedSpeller(t, 1)
	s.send("a b c")
	stop := s.run()
	s.awaitSaved("3")
	stop()

	// Deleting what has been applied loses nothing.
	admin := newAdmin(t, s.config.Brokers)
	require.NoError(t, admin.DeleteRecords(s.topic(), map[int32]int64{0: 3}))
	s.send("d")
	stop = s.run()
	s.awaitSaved("4")
	stop()
	require.Empty(t, s.skipped())

	s.send(strings.Repeat("lost ", 27) + "e")
	require.NoError(t, admin.DeleteRecords(s.topic(), map[int32]int64{0: 31}))
	s.run()
	s.awaitWords("a b c d e")
	require.Equal(t, "retention 4 27", s.skipped())
	s.requireWarning("records were deleted")
}

func TestLoudWhenRetentionPassesARunningConsumer(t *testing.T) {
	t.Parallel()
	config, topic := shared(t), testenv.Topic(t, 1)
	logger, logs := testenv.Logger(t)
	config.Logger = logger
	publish(t, newPublisher(t, config), topic, events(0, 100, 1, 100<<10)...)
	options := reading(topic)
	options.BufferBytes = 1
	gate, open := context.WithCancel(t.Context())
	defer open()
	s := consume(t, config, options, func(_ context.Context, record inbox.Record) {
		context.AfterFunc(gate, func() { record.Done(nil) })
	})
	s.await(t, 1)
	require.NoError(t, newAdmin(t, config.Brokers).DeleteRecords(topic, map[int32]int64{0: 99}))
	open()
	awaitCommitted(t, config, options, 100)

	// What it had fetched is delivered, and the warning accounts for exactly the rest.
	early := len(s.all()) - 1
	require.Greater(t, early, 1)
	require.Contains(t, logs.Tail(100), fmt.Sprintf("topic=%s partition=0 resuming_at=99 first_offset=%d records=%d", topic, early, 99-early))
}

func TestLoudWhenAnUncleanElectionTruncatesTheLog(t *testing.T) {
	t.Parallel()
	cluster := testenv.OwnKafka(t, stack.KafkaOptions{Brokers: 3, Properties: map[string]string{"min.insync.replicas": "1"}})
	const topic = "events"
	require.NoError(t, newAdmin(t, cluster.Brokers()).CreateTopic(topic, &sarama.TopicDetail{
		NumPartitions: -1, ReplicationFactor: -1, ReplicaAssignment: map[int32][]int32{0: {0, 1}},
		ConfigEntries: map[string]*string{"unclean.leader.election.enable": new("true")},
	}, false))
	running := newSpeller(t, testenv.Pool(t), cluster.Brokers(), topic)
	stopped := newSpeller(t, testenv.Pool(t), cluster.Brokers(), topic)
	running.run()
	stop := stopped.run()
	// While brokers come and go the publisher may send a record twice, so offsets are not known beforehand.
	applied := func(s *speller, words string) (end string) {
		s.awaitWords(words)
		last, _ := lag(t, s.config, s.options)
		end = fmt.Sprint(last.End)
		s.awaitSaved(end)
		return end
	}
	running.send("a b")
	replicated := applied(stopped, "a b")

	require.NoError(t, cluster.Kill(1))
	running.send("c d e")
	applied(running, "a b c d e")
	applied(stopped, "a b c d e")
	stop()

	// Broker 1 leads without c, d and e. New records take their offsets, and more.
	require.NoError(t, cluster.Kill(0))
	require.NoError(t, cluster.Start(t.Context(), 1))
	running.send("f g h i j")
	stopped.run()
	for _, s := range []*speller{running, stopped} {
		s.awaitWords("a b c d e f g h i j")
		require.Equal(t, "truncated "+replicated, s.skipped())
		s.requireWarning("truncated")
	}
}

func TestLoudWhenTheRoleMayNotStorePlaces(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true})
	s := newSpeller(t, testenv.Connect(t, server.URL()), testenv.Brokers(t), testenv.Topic(t, 1))
	s.exec(`REVOKE ALL ON {schema}.inbox_place FROM CURRENT_USER`)
	source, err := kafka.NewSource(s.config, s.options)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	require.ErrorContains(t, s.inbox().Run(ctx, source), s.sql(`GRANT SELECT, INSERT, UPDATE ON "{schema}".inbox_place`))
}

func TestPlaceGetsALeaderEpochBeforeAnyRecordIsRead(t *testing.T) {
	t.Parallel()
	s := sharedSpeller(t, 1)
	s.send("a b c")
	s.reset(3)
	s.run()
	s.awaitSaved("3")
	require.Equal(t, "true", s.text(`SELECT (leader_epoch >= 0)::text FROM {schema}.inbox_place`))
}
