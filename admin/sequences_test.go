package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/relay"
)

// The sequences come from the catalog, so one that a later migration adds fails
// here until faulty_sequences knows it.
func TestDoctorFindsAndRepairMendsEverySequence(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a", "b")
	b.setAside("a", true)
	b.setAsideInInbox("a", true, false)
	b.exec(`SELECT {schema}.schedule('shop', 'orders', 'placed', '', delay => '1 hour');
		INSERT INTO {schema}.machine_history (table_name, column_name, row_id, from_status, to_status) VALUES ('t', 'c', '1', 'a', 'b')`)
	require.NotContains(t, faults(t, b.Admin, admin.DoctorOptions{}), "error sequence")

	sequences := b.texts(`SELECT sequencename::text FROM pg_sequences WHERE schemaname = '{schema}' AND sequencename <> 'standby_probe'`)
	require.GreaterOrEqual(t, len(sequences), 6)
	for _, name := range sequences {
		for _, damage := range []string{"RESTART", "CACHE 20"} {
			highest := b.texts(`SELECT last_value::text FROM {schema}.` + name)[0]
			b.exec(`ALTER SEQUENCE {schema}.` + name + ` ` + damage)
			var found string
			for _, f := range b.Doctor(t.Context(), admin.DoctorOptions{}) {
				if f.Level == "error" {
					found += f.Detail
				}
			}
			require.Contains(t, found, name, damage)

			_, err := relay.Repair(t.Context(), b.pool, b.schema)
			require.NoError(t, err)
			require.Empty(t, b.texts(`SELECT name FROM {schema}.faulty_sequences()`))
			require.Equal(t, []string{"true"}, b.texts(`SELECT (is_called AND last_value >= `+highest+`)::text FROM {schema}.`+name))
		}
	}
	require.NotContains(t, faults(t, b.Admin, admin.DoctorOptions{}), "error sequence")
	require.Equal(t, []string{"a"}, b.texts(`SELECT biz_id FROM {schema}.outbox JOIN {schema}.outbox_aside USING (position)`), "it is still parked")
}

func TestDoctorChecksTheSequencesOfAConsumersDatabase(t *testing.T) {
	t.Parallel()
	b, consumer := newBooks(t), newBooks(t)
	consumer.setAsideInInbox("a", true, false)
	consumer.exec(`ALTER SEQUENCE {schema}.inbox_aside_seq_seq RESTART`)
	a := b.admin(b.pool, admin.Config{Consumers: []admin.Database{{Pool: consumer.pool, Schema: consumer.schema}}})
	require.Contains(t, faults(t, a, admin.DoctorOptions{})["error sequence"], "relay repair")
}

func TestDoctorNamesARowLevelPolicy(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`ALTER TABLE {schema}.outbox_gap ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
	require.Contains(t, faults(t, b.Admin, admin.DoctorOptions{})["error privileges"], "BYPASSRLS")
}

func TestABlankOrDeletedRowAtTheCursorIsNoEventAndNoFault(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	b.publishAll()
	b.exec(`UPDATE {schema}.outbox SET topic = ''`)
	changes(t, 0)(b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{All: true}}))

	b.exec(`DELETE FROM {schema}.outbox`)
	b.enqueue("b")
	require.NotContains(t, faults(t, b.Admin, admin.DoctorOptions{}), "error sequence")
	moved, err := relay.Repair(t.Context(), b.pool, b.schema)
	require.NoError(t, err)
	require.Zero(t, moved)
	require.Equal(t, []string{""}, b.texts(`SELECT mark_id FROM {schema}.outbox_cursor`), "a relay of the first release can run again")
}
