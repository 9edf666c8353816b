package relay_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

func TestCarriesOnWhenPublishedEventsAreDeleted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	rl := r.start()
	r.commit("a1")
	r.awaitStored()
	r.exec("DELETE FROM {s}.outbox")
	r.awaitCount(1, "{s}.outbox_cursor WHERE mark_id = ''") // Now a relay of the first release can run too.
	r.commit("a2")
	r.awaitStored()
	rl.stop()
	require.Equal(t, 1, rl.logs.Count("was deleted from the outbox"))
	require.NotContains(t, rl.logs.String(), "level=ERROR")

	r.exec("TRUNCATE {s}.outbox")
	r.commit("a3")
	r.start()
	r.await("a1", "a2", "a3")
	require.Len(t, r.out.all(), 3)
	require.Zero(t, r.count("{s}.outbox_rewind"))
}

func TestCarriesOnWhenAnEventIsDeletedBeforeTheCursorIsStored(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.out.failWith(func(_, name string) error {
		_, err := r.pool.Exec(t.Context(), r.sql("DELETE FROM {s}.outbox WHERE payload = $1"), []byte(name))
		return err
	})
	r.start()
	r.commit("a1")
	r.await("a1")
	r.awaitCount(1, "{s}.outbox_cursor WHERE term > 1")
	r.commit("a2")
	r.await("a1", "a2")
	require.Zero(t, r.count("{s}.outbox_rewind"))
}

func TestCompleteWhenAnEmptiedOutboxPassesTheCursorBetweenTwoReads(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	rl := r.start()
	r.commit("a1", "a2")
	r.awaitStored()
	r.exec(`TRUNCATE {s}.outbox RESTART IDENTITY; SELECT {s}.enqueue('s', 't', 'x', 'a3', 'a');
		SELECT nextval('{s}.outbox_position'); SELECT {s}.enqueue('s', 't', 'x', 'a4', 'a')`)
	r.awaitUnready(rl, "run `relay repair`")
	r.await("a1", "a2")
	_, err := relay.Repair(t.Context(), r.pool, r.schema)
	require.NoError(t, err)
	r.await("a1", "a2", "a3", "a4")
}

func TestOrderedBehindAParkedEventAfterACopyWithoutSequences(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"no sequence was copied": "ALTER SEQUENCE {s}.outbox_position RESTART; ALTER SEQUENCE {s}.outbox_aside_seq_seq RESTART",
		"only the outbox's was":  "ALTER SEQUENCE {s}.outbox_aside_seq_seq RESTART",
		"the outbox's caches":    "ALTER SEQUENCE {s}.outbox_position CACHE 20",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.exec("SELECT setval('{s}.outbox_aside_seq_seq', 100)")
			r.out.failWith(rejecting("a1"))
			rl := r.start()
			r.commit("a1")
			r.awaitStored()
			rl.stop()

			r.exec(damage)
			rl = r.start()
			r.awaitUnready(rl, "run `relay repair`")
			_, err := relay.Repair(t.Context(), r.pool, r.schema)
			require.NoError(t, err)
			r.commit("a2", "b1")
			r.await("b1")
			r.awaitCount(2, anyAside)
			r.out.failWith(nil)
			r.exec(retryAll)
			r.await("a1", "a2", "b1")
		})
	}
}

func TestLoudWhenAFailoverLosesPublishedEvents(t *testing.T) {
	t.Parallel()
	for _, survivor := range []string{"active", "standing by"} {
		t.Run(survivor, func(t *testing.T) {
			t.Parallel()
			p := newPair(t, testenv.Standby)
			rl := p.start()
			p.commit("a1")
			p.awaitStored()
			require.NoError(t, p.standby.CatchUp(t.Context()))
			p.standby.CutReplication()
			p.commit("a2", "a3")
			p.awaitStored()
			if survivor != "active" {
				rl.stop()
				p.exec("UPDATE {s}.outbox_cursor SET holder = 'elsewhere', lease_until = now() + interval '5 minutes'")
				rl = p.start()
				p.awaitReady(rl)
			}

			p.failOver()
			p.commit("a4")
			p.await("a1", "a2", "a3", "a4")
			p.awaitStored()
			require.Equal(t, 1, p.count("{s}.outbox_rewind"))
			require.Equal(t, 1, p.count("{s}.outbox_rewind WHERE read_up_to = 3 AND rewound_to = 1"))
			require.Equal(t, 1, rl.logs.Count("the database was rewound, as by"))
		})
	}
}
