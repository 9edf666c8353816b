package inbox_test

import (
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
)

const mismatches = "{schema}.inbox_mismatch"

// reused is a record that repeats the identity of record("k", 0) with another payload.
func reused(payload int) inbox.Record {
	r := record("k", 0)
	r.Payload, r.Origin = []byte(strconv.Itoa(payload)), "orders/0@"+strconv.Itoa(payload)
	return r
}

func TestLoudWhenAMismatchIsSkipped(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.start(inbox.Config{Filter: memoryFilter(t)}, nil).warm()
		c.send(record("k", 0), reused(1), reused(1), record("k", 1)).await()
		c.awaitFiltered(record("k", 0))
		c.send(reused(2), reused(1)).await()
		require.Equal(t, ids("k", 2), w.applied("k"))
		require.Equal(t, []string{"orders/0@1", "orders/0@2"}, column[string](w, `SELECT origin FROM `+mismatches+` WHERE NOT parked ORDER BY 1`))

		require.NoError(t, c.stop())
		w.exec(`UPDATE ` + mismatches + ` SET noticed_at = '2001-01-01Z', cleared_at = CASE origin WHEN 'orders/0@1' THEN timestamptz '2001-01-01Z' END`)
		w.start(inbox.Config{}, nil)
		w.awaitCount(mismatches, 1)
		require.Equal(t, 1, w.count(mismatches+` WHERE cleared_at IS NULL`), "only what was cleared expires")
	})
}

func TestLoudWhenMismatchesAreParkedEachPayloadOnce(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		cfg := inbox.Config{ParkMismatches: true}
		first, second := w.start(cfg, nil).warm(), w.start(cfg, nil)
		records := []inbox.Record{record("k", 0), reused(1), reused(2), reused(1), record("k", 0), record("k", 1)}
		one, other := first.send(records...), second.send(records...)
		one.await()
		other.await()
		require.Equal(t, ids("k", 1), w.applied("k"))
		require.Equal(t, []string{"1", "2", "1"}, column[string](w, `SELECT convert_from(payload, 'UTF8') FROM `+aside+` ORDER BY seq`))
		require.Equal(t, 2, w.count(mismatches+` WHERE parked`))

		require.Zero(t, w.retry(false), "only a forced retry applies one")
		require.Equal(t, 2, w.retry(true))
		w.awaitCount(aside, 0)
		first.send(records...).await()
		require.Equal(t, []string{"k-0", "k-0", "k-0", "k-1"}, w.applied("k"))
		require.Zero(t, w.count(aside))
	})
}

func TestOnceWhenAClaimIsDeletedWhileItsMessageIsAside(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		var broken atomic.Bool
		c := w.start(inbox.Config{MaxAttempts: 1}, failing("k-0", &broken, errBroken))
		c.send(series("k", 2)...).await()
		broken.Store(false)
		moved := record("k", 0)
		moved.Key = "another"
		for _, replay := range [][]inbox.Record{series("k", 2), {moved}} {
			w.exec(`DELETE FROM {schema}.inbox`)
			c.send(replay...).await()
		}
		w.retry(false)
		w.awaitCount(aside, 0)
		require.Equal(t, ids("k", 2), w.applied("k"))
		require.Equal(t, 2, w.count(effects))
	})
}
