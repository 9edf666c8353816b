package relay_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// fill appends n small events.
func (r *rig) fill(n int) {
	r.Helper()
	r.exec(`INSERT INTO {s}.outbox (id, source, topic, type, key, biz_id, payload)
		SELECT i, 's', 't', 'x', 'k', '', '' FROM generate_series(1, $1::int) AS i`, n)
}

// fillHistory appends n events, and moves the cursor past them.
func (r *rig) fillHistory(n int) {
	r.Helper()
	r.fill(n)
	r.exec(`UPDATE {s}.outbox_cursor SET (mark, mark_id, newest) = (SELECT position, id, created_at FROM {s}.outbox ORDER BY position DESC LIMIT 1);
		INSERT INTO {s}.outbox_published (position, late) SELECT mark, false FROM {s}.outbox_cursor`)
}

func TestContainedNoStatementCostsMoreAsTheBacklogGrows(t *testing.T) {
	t.Parallel()
	const n = 21_000
	url := testenv.MeteredPostgres(t).URL()
	for name, fill := range map[string]func(r *rig, n int){
		"a short history":      func(r *rig, n int) { r.fillHistory(n / 10); r.fill(n) },
		"a long history":       func(r *rig, n int) { r.fillHistory(n + n/10); r.fill(n) },
		"due scheduled events": fillScheduled,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			costliest := func(n int) (highest testenv.Cost) {
				r, out := newRigOn(t, url), &counter{}
				fill(r, n)
				pool, costs := testenv.MeteredPool(t, url)
				rl := r.startWith(pool, out, relay.Config{Retention: time.Millisecond})
				testenv.Eventually(t, "the backlog", func() bool { return out.events.Load() == int64(n) })
				testenv.Eventually(t, "the cleanup to begin", func() bool { return r.count("{s}.outbox WHERE position = 1") == 0 })
				rl.stop()
				audits := 0
				for _, cost := range costs.All() {
					// The audit is a cursor, each of whose rows takes a statement. It has a
					// bound of its own, because costlier statements would hide its growth.
					if strings.Contains(cost.SQL, "pgonce_audit") {
						audits++
						require.Less(t, cost.Buffers/(cost.Rows+1), 1000, "%d events", n)
						continue
					}
					if cost.Buffers > highest.Buffers {
						highest = cost
					}
				}
				require.Positive(t, audits)
				return highest
			}
			small, large := costliest(n), costliest(10*n)
			require.Less(t, large.Buffers, 2*small.Buffers, large.SQL)
		})
	}
}

func fillScheduled(r *rig, n int) {
	r.exec(`INSERT INTO {s}.outbox_scheduled (due_at, id, source, topic, type, key, biz_id, occurrence, payload)
		SELECT now(), i, 's', 't', 'x', 'k', '', '', '' FROM generate_series(1, $1::int) AS i`, n)
}

func TestContainedSequencesAreCheckedWithoutReadingWhatIsSetAside(t *testing.T) {
	t.Parallel()
	url := testenv.MeteredPostgres(t).URL()
	r := newRigOn(t, url)
	r.exec(`INSERT INTO {s}.outbox_aside (position, topic, key) SELECT i, i % 3, 'k' FROM generate_series(1, 100000) AS i`)
	r.exec(`SELECT setval('{s}.outbox_aside_seq_seq', 99999)`)
	pool, costs := testenv.MeteredPool(t, url)
	for range 2 { // The first call also reads the catalogs.
		faulty, err := outboxstore.New(pool, schema.Name(r.schema)).FaultySequences(t.Context())
		require.NoError(t, err)
		require.Equal(t, "outbox_aside_seq_seq", faulty)
	}
	all := costs.All()
	require.Less(t, all[len(all)-1].Buffers, 200)
}

// The sequence has passed the mark again, and one event has taken a position that a
// rollback had left free.
func TestCompleteWhenAResetHidesOneEventInALargeOutbox(t *testing.T) {
	t.Parallel()
	for name, backlog := range map[string]int{"the history is searched": 60_000, "the backlog is searched": 25_000} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, out := newRig(t), &counter{}
			r.fillHistory(50_000)
			r.exec(`DELETE FROM {s}.outbox WHERE position = 45000`)
			r.fill(backlog)
			r.exec(`INSERT INTO {s}.outbox (position, id, source, topic, type, key, biz_id, payload) VALUES (45000, 'hidden', 's', 't', 'x', 'k', '', '')`)

			r.awaitUnready(r.startWith(r.pool, out, relay.Config{}), "new events lie below the cursor")
			require.Zero(t, out.events.Load())
		})
	}
}
