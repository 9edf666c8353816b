package inbox_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/wire"
)

func TestOnceForEachConsumerSourceTypeAndOccurrence(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		records := []inbox.Record{
			record("k", 0), with(record("k", 0), wire.Source, "till"),
			with(record("k", 0), wire.Type, "paid"), with(record("k", 0), wire.Occurrence, "after:60s"),
			with(record("k", 0), wire.ID, "the same operation, enqueued again"),
		}
		for _, name := range []string{"stock", "billing"} {
			c := w.build(inbox.Config{Consumer: name})
			handle(c.Inbox, w.mode, w.schema, inbox.AnyType, nil)
			c.run(c.feed).warm().send(append(records, records...)...).await()
		}
		require.Len(t, w.applied("k"), 2*4)
	})
}

func TestOnceInEachSchemaWhateverTheSearchPath(t *testing.T) {
	t.Parallel()
	a, b := newWorld(t, single), newWorld(t, single)
	b.tune = func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["search_path"] = string(a.schema) }
	for _, w := range []*world{a, b} {
		w.start(inbox.Config{}, nil).send(series("k", 2)...).await()
		require.Equal(t, ids("k", 2), w.applied("k"))
		require.Equal(t, 2, w.count(claims))
	}
}

func TestRecordsWithoutIdentityAreParkedUntilTheyCanBeIdentified(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	bare := func(origin, payload string) inbox.Record {
		return inbox.Record{Topic: "orders", Origin: origin, Payload: []byte(payload)}
	}
	emptyID := with(with(record("k", 4), wire.ID, ""), wire.BizID, "")
	c := w.start(inbox.Config{}, nil)
	c.send(bare("orders/0@1", "1"), bare("orders/0@2", "1"), bare("", "2"), bare("", "2"), emptyID, record("k", 5)).await()
	c.send(bare("orders/0@1", "1")).await()
	require.Equal(t, 5, w.count(parkedRows), "never merged, and a redelivery is stored once")
	c.send(bare("orders/0@1", "3")).await()
	require.Equal(t, 6, w.count(parkedRows), "a recreated topic uses its offsets again")

	require.Equal(t, 6, w.retry(false))
	w.awaitCount(parkedRows+" AND reason LIKE '%no identity%'", 6)
	require.NoError(t, c.stop())
	require.Zero(t, w.count(effects))

	c = w.start(inbox.Config{Identify: func(r inbox.Record) (inbox.Identity, error) {
		switch {
		case string(r.Payload) == "9":
			panic("boom")
		case r.Headers[wire.BizID] != "":
			return inbox.Identity{}, nil
		}
		return inbox.Identity{Type: changed, BizID: "legacy-" + string(r.Payload)}, nil
	}}, nil)
	w.retry(false)
	w.awaitCount(aside, 0)
	c.send(bare("", "3"), record("k", 6), bare("", "9")).await()
	require.Equal(t, []string{"legacy-4", "k-5", "k-6"}, w.applied("k"))
	require.Equal(t, 4+2, w.count(effects))
	require.Equal(t, 4, w.count(claims+" WHERE source = 'orders'"))
	require.Equal(t, 1, w.count(parkedRows+" AND reason LIKE 'Config.Identify: panic: boom%'"))
}

func TestContainedNoiseInIDsKeysAndErrors(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		long := strings.Repeat("\x1b[2Jnoise", 1200)
		noises := []string{"a\x00", "a\x00\x00", "\xff", "\xfe", long + "1", long + "2"}
		var mended atomic.Bool
		c := w.start(inbox.Config{MaxAttempts: 1}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
			if !mended.Load() && string(m.Payload) == "1" && m.Key != "warm" {
				return errors.New(m.Key)
			}
			return nil
		}).warm()
		var records []inbox.Record
		for _, noise := range noises {
			for _, r := range series(noise, 3) {
				r.Origin = noise
				records = append(records, with(r, wire.Source, noise))
			}
		}
		c.send(append(records, records...)...).await()
		require.Equal(t, len(noises), w.count(parkedRows+" AND length(reason) BETWEEN 1 AND 2100"))
		mended.Store(true)
		w.retry(false)
		w.awaitCount(aside, 0)
		for _, noise := range noises {
			require.Equal(t, ids(noise, 3), w.applied(noise))
		}
		require.Zero(t, c.logs.Count("\x1b"))
	})
}

func TestOnceBelowTheHorizonNeedsForce(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		c := w.start(inbox.Config{}, nil).warm()
		old := func(key string) inbox.Record { return with(record(key, 0), wire.Time, "2020-01-01T00:00:00+09:00") }
		c.send(old("kept"), old("cleaned")).await()
		w.exec(`UPDATE {schema}.inbox_consumer SET horizon = '2021-01-01Z'`)
		w.exec(`DELETE FROM {schema}.inbox WHERE biz_id = 'cleaned-0'`)

		c.send(old("kept"), old("cleaned"), record("cleaned", 1), with(record("new", 0), wire.Time, "2021-01-01T00:00:00Z")).await()
		require.Equal(t, []string{"cleaned-0"}, column[string](w, "SELECT biz_id FROM "+parkedRows+" AND unprovable"))
		require.Equal(t, ids("cleaned", 1), w.applied("cleaned"))
		require.Equal(t, ids("new", 1), w.applied("new"))
		require.Zero(t, w.retry(false))
		require.Equal(t, 1, w.retry(true))
		w.awaitCount(aside, 0)
		require.Equal(t, []string{"cleaned-0", "cleaned-0", "cleaned-1"}, w.applied("cleaned"))
	})
}

func TestOnceWhenCleanupRacesARedelivery(t *testing.T) {
	inModes(t, func(t *testing.T, w *world) {
		for _, level := range isolationLevels {
			w.exec(`TRUNCATE {schema}.effects, {schema}.inbox, {schema}.inbox_aside, {schema}.inbox_consumer`)
			w.isolate(level)
			c := w.start(inbox.Config{}, nil).warm()
			old := with(record("k", 0), wire.Time, "2020-01-01T00:00:00Z")
			c.send(old).await()

			cleanup, err := w.db.Begin(t.Context())
			require.NoError(t, err)
			_, err = cleanup.Exec(t.Context(), w.schema.SQL(`UPDATE {schema}.inbox_consumer SET horizon = now(); DELETE FROM {schema}.inbox`))
			require.NoError(t, err)
			sent := c.send(old, record("k", 1))
			w.awaitBlocked()
			require.NoError(t, cleanup.Commit(t.Context()))
			sent.await()
			require.Equal(t, ids("k", 1), w.applied("k"), level)
			require.Equal(t, 1, w.count(parkedRows+" AND unprovable"), level)
			require.NoError(t, c.stop())
		}
	}, single, batch)
}

func TestOrderedWhateverTheClocksAndTimeZones(t *testing.T) {
	t.Parallel()
	w := newWorld(t, batch)
	w.tune = func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["timezone"] = "Pacific/Kiritimati" }
	c := w.start(inbox.Config{}, func(_ context.Context, _ handlerTx, m inbox.Message) error {
		if m.BizID == "k-0" && m.Attempt < 5 {
			return errBroken
		}
		return nil
	})
	ahead := time.Now().Add(time.Hour).Truncate(time.Microsecond)
	records := series("k", 5)
	for i, at := range []string{ahead.Format(time.RFC3339Nano), ahead.Add(-2 * time.Hour).Format(time.RFC3339), "9999-12-31T23:59:59Z", "0000-01-01T00:00:00Z", "noon"} {
		with(records[i], wire.Time, at)
	}
	c.send(records...).await()
	w.awaitCount(effects, 5)
	require.Equal(t, ids("k", 5), w.applied("k"))
	require.True(t, ahead.Equal(column[time.Time](w, `SELECT event_time FROM {schema}.inbox WHERE biz_id = 'k-0'`)[0]))
}

// Programs of the first release may list an Identity's fields without their names.
var _ = func(id struct{ Source, Type, BizID, Occurrence string }) inbox.Identity { return id }
