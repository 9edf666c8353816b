package debezium_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/test/bench/internal/debezium"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type order struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

// jsonConverter has Connect write a record's key and value as JSON. With headers,
// so are its headers, and a row without a payload becomes a tombstone.
func jsonConverter(schemas, expand, headers bool) map[string]string {
	settings := map[string]string{
		"transforms.outbox.table.expand.json.payload": fmt.Sprint(expand),

		"transforms.outbox.route.tombstone.on.empty.payload": fmt.Sprint(headers),
	}
	parts := []string{"key", "value"}
	if headers {
		parts = append(parts, "header")
	}
	for _, part := range parts {
		settings[part+".converter"] = "org.apache.kafka.connect.json.JsonConverter"
		settings[part+".converter.schemas.enable"] = fmt.Sprint(schemas)
	}
	return settings
}

// Each setting has a connector and a topic of its own, and all read the same three rows.
func TestHandlerGetsTheOrderWithEachSettingOfTheJSONConverter(t *testing.T) {
	testenv.NeedApacheKafka(t)
	testenv.Program(t, "mvn")
	ctx, brokers := t.Context(), testenv.Brokers(t)
	postgres := testenv.OwnPostgres(t, stack.PostgresOptions{NoFsync: true, Settings: map[string]string{"wal_level": "logical"}})
	db := testenv.Connect(t, postgres.AdminURL("postgres"))
	exec := func(statement string, args ...any) {
		_, err := db.Exec(ctx, statement, args...)
		require.NoError(t, err)
	}
	exec(`CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype text, aggregateid text NOT NULL, type text NOT NULL, payload jsonb);
		CREATE PUBLICATION outbox FOR TABLE outbox;
		CREATE TABLE effects (n bigserial, topic text, effect text)`)
	settings := map[string]map[string]string{}
	for _, s := range []map[string]string{
		jsonConverter(true, false, false), jsonConverter(true, true, false), jsonConverter(false, false, false), jsonConverter(false, true, false),
		jsonConverter(true, true, true), jsonConverter(false, false, true),
	} {
		topic := testenv.Topic(t, 1)
		settings[topic] = s
		exec(`SELECT pg_create_logical_replication_slot($1, 'pgoutput')`, topic)
	}
	exec(`INSERT INTO outbox VALUES
		('00000000-0000-0000-0000-000000000001', 'order', 'order-1', 'changed', '{"sku":"A","quantity":2}'),
		('00000000-0000-0000-0000-000000000002', 'order', 'order-1', 'changed', NULL),
		('00000000-0000-0000-0000-000000000003', 'order', 'order-1', 'changed', '{"sku":"B","quantity":3}')`)

	worker, err := debezium.Start(ctx, t.TempDir(), brokers)
	require.NoError(t, err)
	defer worker.Close()
	server := db.Config().ConnConfig
	var topics []string
	for topic, converters := range settings {
		config := map[string]string{
			"connector.class":             "io.debezium.connector.postgresql.PostgresConnector",
			"database.hostname":           server.Host,
			"database.port":               fmt.Sprint(server.Port),
			"database.user":               server.User,
			"database.password":           server.Password,
			"database.dbname":             server.Database,
			"database.sslmode":            "disable",
			"topic.prefix":                topic,
			"plugin.name":                 "pgoutput",
			"slot.name":                   topic,
			"publication.name":            "outbox",
			"publication.autocreate.mode": "disabled",
			"table.include.list":          "public.outbox",
			"snapshot.mode":               "no_data",

			"transforms":             "outbox",
			"transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
			"transforms.outbox.route.topic.replacement":           topic,
			"transforms.outbox.table.fields.additional.placement": "type:header",
		}
		maps.Copy(config, converters)
		require.NoError(t, worker.Add(ctx, topic, config))
		topics = append(topics, topic)
	}

	log, _ := testenv.Logger(t)
	in, err := inbox.New(db, inbox.Config{Consumer: "stock", Schema: testenv.Migrated(t, db), Logger: log})
	require.NoError(t, err)
	inbox.Handle(in, "changed", inbox.JSON[*order], func(ctx context.Context, tx pgx.Tx, m inbox.Message, o *order) error {
		_, err := tx.Exec(ctx, `INSERT INTO effects (topic, effect) VALUES ($1, $2)`, m.Topic, fmt.Sprint(m.BizID, " ", o))
		t.Logf("%v\nkey %s\nheaders %q\nvalue %q", settings[m.Topic], m.Key, m.Headers, m.Payload)
		// This is how a program that opens the envelope by itself reads a record.
		var want struct{ Schema, Payload json.RawMessage }
		if json.Unmarshal(m.Payload, &want) == nil {
			got, err := inbox.JSON[struct{ Schema, Payload json.RawMessage }](m.Payload)
			assert.NoError(t, err)
			assert.Equal(t, want, got)
		}
		return err
	})
	source, err := kafka.NewSource(kafka.Config{Brokers: brokers, Logger: log}, kafka.SourceConfig{Topics: topics, Group: testenv.Name()})
	require.NoError(t, err)
	running, stop := context.WithCancel(ctx)
	result := make(chan error, 1)
	go func() { result <- in.Run(running, source) }()
	defer func() {
		stop()
		require.NoError(t, <-result)
	}()

	for _, topic := range topics {
		var effects []string
		testenv.Eventually(t, fmt.Sprint("three effects with ", settings[topic]), func() bool {
			require.NoError(t, db.QueryRow(ctx, `SELECT array_agg(effect ORDER BY n) FROM effects WHERE topic = $1`, topic).Scan(&effects))
			return len(effects) >= 3
		})
		const id = "00000000-0000-0000-0000-00000000000"
		assert.Equal(t, []string{id + "1 &{A 2}", id + "2 <nil>", id + "3 &{B 3}"}, effects, settings[topic])
	}
}
