package kafka_test

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// speller is a real inbox on a Source, whose handler appends each event's word to a table.
type speller struct {
	t       *testing.T
	config  kafka.Config
	logs    *testenv.Logs
	options kafka.SourceConfig
	pool    *pgxpool.Pool
	schema  string
	name    string
}

func newSpeller(t *testing.T, pool *pgxpool.Pool, brokers []string, topic string) *speller {
	t.Helper()
	logger, logs := testenv.Logger(t)
	s := &speller{
		t: t, config: kafka.Config{Brokers: brokers, Logger: logger}, logs: logs, options: reading(topic),
		pool: pool, schema: testenv.Migrated(t, pool), name: "speller",
	}
	s.exec(`CREATE TABLE {schema}.words (n bigserial, word text)`)
	return s
}

func sharedSpeller(t *testing.T, partitions int) *speller {
	return newSpeller(t, testenv.Pool(t), testenv.Brokers(t), testenv.Topic(t, partitions))
}

func (s *speller) topic() string { return s.options.Topics[0] }

func (s *speller) sql(statement string) string {
	return strings.ReplaceAll(statement, "{schema}", s.schema)
}

func (s *speller) exec(statement string) {
	s.t.Helper()
	_, err := s.pool.Exec(s.t.Context(), s.sql(statement))
	require.NoError(s.t, err)
}

func (s *speller) inbox() *inbox.Inbox {
	in, err := inbox.New(s.pool, inbox.Config{Consumer: s.name, Schema: s.schema, Logger: s.config.Logger})
	require.NoError(s.t, err)
	inbox.Handle(in, "word", inbox.JSON[string], func(ctx context.Context, tx pgx.Tx, _ inbox.Message, word string) error {
		_, err := tx.Exec(ctx, s.sql(`INSERT INTO {schema}.words (word) VALUES ($1)`), word)
		return err
	})
	return in
}

// run starts an instance, which lasts until stop is called or the test ends.
func (s *speller) run() (stop func()) {
	s.t.Helper()
	source, err := kafka.NewSource(s.config, s.options)
	require.NoError(s.t, err)
	in := s.inbox()
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- in.Run(ctx, source) }()
	stop = sync.OnceFunc(func() { cancel(); require.NoError(s.t, <-result) })
	s.t.Cleanup(stop)
	return stop
}

// send publishes an event for each word, all with one key.
func (s *speller) send(words string) { s.t.Helper(); s.sendUnder("key", words) }

func (s *speller) sendUnder(key, words string) {
	s.t.Helper()
	var messages []*message.Message
	for word := range strings.FieldsSeq(words) {
		messages = append(messages, &message.Message{UUID: word, Payload: []byte(`"` + word + `"`), Metadata: message.Metadata{
			"ce_specversion": "1.0", "ce_id": word, "ce_source": "test", "ce_type": "word", "ce_partitionkey": key,
		}})
	}
	publish(s.t, newPublisher(s.t, s.config), s.topic(), messages...)
}

// text runs a query for one text. An outage gives none.
func (s *speller) text(query string) (text string) {
	_ = s.pool.QueryRow(s.t.Context(), s.sql(query)).Scan(&text)
	return text
}

// awaitWords fails as soon as the last of want is there, unless all is as wanted.
func (s *speller) awaitWords(want string) {
	s.t.Helper()
	var got string
	testenv.Eventually(s.t, "the words "+want, func() bool {
		got = s.text(`SELECT string_agg(word, ' ' ORDER BY n) FROM {schema}.words`)
		return strings.Contains(got+" ", want[strings.LastIndex(want, " ")+1:]+" ")
	})
	require.Equal(s.t, want, got)
}

// awaitSaved waits until the database and Kafka both have offset, summed over the partitions.
func (s *speller) awaitSaved(offset string) {
	s.t.Helper()
	testenv.Eventually(s.t, "offset "+offset+" to be stored and committed", func() bool {
		lags, err := kafka.GroupLag(s.t.Context(), s.config, s.options.Group, s.topic())
		for _, partition := range lags {
			if partition.Committed != partition.End {
				return false
			}
		}
		return err == nil && s.text(`SELECT sum(next_offset)::text FROM {schema}.inbox_place`) == offset
	})
}

// skipped lists inbox_skipped, each row as its cause, first offset and number of records.
func (s *speller) skipped() string {
	s.t.Helper()
	var rows string
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), s.sql(`
		SELECT coalesce(string_agg(concat_ws(' ', cause, first_offset, records), ', ' ORDER BY noticed_at), '')
		FROM {schema}.inbox_skipped WHERE consumer = $1 AND topic = $2`), s.name, s.topic()).Scan(&rows))
	return rows
}

func (s *speller) requireWarning(about string) {
	s.t.Helper()
	require.Regexp(s.t, `level=WARN msg="[^"]*`+about+`.* topic=`+s.topic(), s.logs.Tail(1000))
}

// reset sets the group's offset in partition 0, as an operator's tool does.
func (s *speller) reset(offset int64) {
	s.t.Helper()
	settings, err := s.config.Sarama()
	require.NoError(s.t, err)
	client, err := sarama.NewClient(s.config.Brokers, settings)
	require.NoError(s.t, err)
	defer func() { require.NoError(s.t, client.Close()) }()
	request := &sarama.OffsetCommitRequest{Version: 4, ConsumerGroup: s.options.Group, ConsumerGroupGeneration: -1, RetentionTime: -1}
	request.AddBlock(s.topic(), 0, offset, 0, "")
	testenv.Eventually(s.t, "the reset to be taken", func() bool {
		coordinator, err := client.Coordinator(s.options.Group)
		if err != nil {
			return false
		}
		response, err := coordinator.CommitOffset(request)
		return err == nil && response.Errors[s.topic()][0] == sarama.ErrNoError
	})
}
