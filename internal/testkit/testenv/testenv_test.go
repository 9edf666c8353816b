package testenv_test

import (
	"errors"
	"testing"

	"github.com/IBM/sarama"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestSchemasAndDatabasesGoWithTheirTest(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	var schema, database string
	left := func() (n int) {
		require.NoError(t, pool.QueryRow(t.Context(), `
			SELECT (SELECT count(*) FROM pg_namespace WHERE nspname = $1)
			     + (SELECT count(*) FROM pg_database WHERE datname = $2)`, schema, database).Scan(&n))
		return n
	}
	t.Run("owner", func(t *testing.T) {
		schema = testenv.Schema(t)
		_, err := pool.Exec(t.Context(), "CREATE SCHEMA "+schema+" CREATE TABLE orders ()")
		require.NoError(t, err)
		own := testenv.Connect(t, testenv.Database(t))
		require.NoError(t, own.QueryRow(t.Context(), "SELECT current_database()").Scan(&database))
		require.Equal(t, 2, left())
	})
	require.Zero(t, left())
}

func TestTopicIsReadyAtOnceAndGoesWithItsTest(t *testing.T) {
	t.Parallel()
	config := sarama.NewConfig()
	config.Metadata.AllowAutoTopicCreation = false
	client, err := sarama.NewClient(testenv.Brokers(t), config)
	require.NoError(t, err)
	defer func() { require.NoError(t, client.Close()) }()
	var topic string
	t.Run("owner", func(t *testing.T) {
		topic = testenv.Topic(t, 3)
		partitions, err := client.WritablePartitions(topic)
		require.NoError(t, err)
		require.Len(t, partitions, 3)
	})
	testenv.Eventually(t, "the topic is gone", func() bool {
		return errors.Is(client.RefreshMetadata(topic), sarama.ErrUnknownTopicOrPartition)
	})
}

func TestLostCommitReplyLeavesTheTransactionCommitted(t *testing.T) {
	t.Parallel()
	direct := testenv.Database(t)
	url, proxy := testenv.ProxiedDatabase(t, direct)
	tx, err := testenv.Connect(t, url).Begin(t.Context())
	require.NoError(t, err)
	dropped := proxy.DropReplyTo([]byte("commit\x00"))
	_, err = tx.Exec(t.Context(), "CREATE TABLE orders ()")
	require.NoError(t, err)
	require.Error(t, tx.Commit(t.Context()))
	<-dropped
	_, err = testenv.Connect(t, direct).Exec(t.Context(), "TABLE orders")
	require.NoError(t, err)
}

func TestPgBouncerSharesOneSessionBetweenClients(t *testing.T) {
	t.Parallel()
	url := testenv.PgBouncer(t, testenv.DatabaseURL(t))
	var first, second int
	require.NoError(t, testenv.Connect(t, url).QueryRow(t.Context(), "SELECT pg_backend_pid()", pgx.QueryExecModeExec).Scan(&first))
	require.NoError(t, testenv.Connect(t, url).QueryRow(t.Context(), "SELECT pg_backend_pid()", pgx.QueryExecModeExec).Scan(&second))
	require.Equal(t, first, second)
}
