package admin_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// stock is a running consumer, to which a test hands the outbox's events.
type stock struct {
	b       *books
	records chan inbox.Record
	// before, if set, runs at the start of each handler.
	before  func(inbox.Message)
	mu      sync.Mutex
	applied []string
}

func (s *stock) Topics() []string { return []string{"orders"} }

func (s *stock) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case r := <-s.records:
			deliver(ctx, []inbox.Record{r})
		}
	}
}

func (b *books) runStock(before func(inbox.Message)) *stock {
	b.t.Helper()
	return b.runStockWith(func(in *inbox.Inbox, s *stock) {
		s.before = before
		inbox.Handle(in, "placed", inbox.Raw, func(_ context.Context, _ pgx.Tx, m inbox.Message, _ []byte) error {
			if s.before != nil {
				s.before(m)
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			s.applied = append(s.applied, m.BizID)
			return nil
		})
	})
}

func (b *books) runStockWith(register func(*inbox.Inbox, *stock)) *stock {
	b.t.Helper()
	logger, _ := testenv.Logger(b.t)
	in, err := inbox.New(b.pool, inbox.Config{Consumer: "stock", Schema: b.schema, Logger: logger, Concurrency: 2, Timeout: time.Minute})
	require.NoError(b.t, err)
	s := &stock{b: b, records: make(chan inbox.Record)}
	register(in, s)
	ctx, cancel := context.WithCancel(b.t.Context())
	done := make(chan error, 1)
	go func() { done <- in.Run(ctx, s) }()
	b.t.Cleanup(func() {
		cancel()
		require.NoError(b.t, <-done)
	})
	testenv.Eventually(b.t, "the consumer to start", func() bool { return in.Ready() == nil })
	return s
}

// send enqueues an event and hands it to the consumer. The result is its acknowledgement.
func (s *stock) send(bizID string) <-chan error {
	id := s.b.texts(fmt.Sprintf(`SELECT {schema}.enqueue('shop', 'orders', 'placed', '%s', '%.1[1]s', '%[1]s')`, bizID))[0]
	done := make(chan error, 1)
	s.records <- inbox.Record{
		Topic: "orders", Key: bizID[:1], Payload: []byte(bizID), Done: func(err error) { done <- err },
		Headers: map[string]string{"ce_id": id, "ce_source": "shop", "ce_type": "placed", "ce_bizid": bizID},
	}
	return done
}

func (s *stock) apply(bizIDs ...string) {
	for _, bizID := range bizIDs {
		require.NoError(s.b.t, <-s.send(bizID))
	}
}

// drained returns all that was applied, once nothing is aside.
func (s *stock) drained() []string {
	testenv.Eventually(s.b.t, "inbox_aside to be empty", func() bool { return len(s.b.queued()) == 0 })
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.applied)
}

func (b *books) queued() []string {
	return b.texts(`SELECT biz_id FROM {schema}.inbox_aside ORDER BY key, seq`)
}

func (b *books) reprocess(o admin.ReprocessOptions) (admin.ReprocessReport, error) {
	o.Consumer = "stock"
	return b.Reprocess(b.t.Context(), o)
}

func TestReprocessMakesTheOperatorChooseWhetherLaterEventsFollow(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	s := b.runStock(nil)
	s.apply("a1", "a2", "b1", "a3")
	b.publishAll()
	_, err := b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{All: true}})
	require.NoError(t, err)

	found := admin.ReprocessReport{Events: 1, Keys: 1, Later: 1, KeysWithLater: 1}
	report, err := b.reprocess(admin.ReprocessOptions{BizID: "a2", DryRun: true})
	require.NoError(t, err)
	require.Equal(t, found, report)
	report, err = b.reprocess(admin.ReprocessOptions{BizID: "a2"})
	require.ErrorIs(t, err, admin.ErrInvalid)
	require.Equal(t, found, report)
	require.Len(t, s.drained(), 4)

	_, err = b.reprocess(admin.ReprocessOptions{BizID: "a2", Later: "skip", By: "ann"})
	require.NoError(t, err)
	require.Equal(t, []string{"a2"}, s.drained()[4:])
	require.Contains(t, b.story("a2"), "reprocessed by ann")

	report, err = b.reprocess(admin.ReprocessOptions{BizID: "a1", Later: "follow"})
	require.NoError(t, err)
	require.EqualValues(t, 3, report.Queued)
	require.Equal(t, []string{"a1", "a2", "a3"}, s.drained()[5:])
}

func TestOrderedAMessageThatIsBeingAppliedEndsAfterTheReprocessedOnes(t *testing.T) {
	t.Parallel()
	for _, later := range []string{"follow", ""} {
		t.Run("later="+later, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			entered, leave := make(chan struct{}, 9), make(chan struct{})
			s := b.runStock(func(m inbox.Message) {
				if m.BizID == "a2" {
					entered <- struct{}{}
					<-leave
				}
			})
			s.apply("a1")

			// The lock stops the run just before it stores its head, with a2 still unseen.
			stop, err := b.pool.Begin(t.Context())
			require.NoError(t, err)
			defer func() { _ = stop.Rollback(t.Context()) }()
			_, err = stop.Exec(t.Context(), b.sql(`LOCK TABLE {schema}.erasure`))
			require.NoError(t, err)
			var run errgroup.Group
			run.Go(func() error {
				_, err := b.reprocess(admin.ReprocessOptions{BizID: "a1", Later: later})
				return err
			})
			testenv.Eventually(t, "the run to wait", func() bool {
				return len(b.texts(`SELECT '' FROM pg_locks WHERE NOT granted AND relation = '{schema}.erasure'::regclass`)) > 0
			})
			second := s.send("a2")
			<-entered
			require.NoError(t, stop.Rollback(t.Context()))
			testenv.Eventually(t, "the head to be stored", func() bool { return len(b.queued()) > 0 })
			third := s.send("a3")
			require.Never(t, func() bool { return len(b.texts(`SELECT '' FROM {schema}.inbox_reprocess`)) == 0 }, time.Second, 100*time.Millisecond)
			close(leave)
			require.NoError(t, <-second)
			require.NoError(t, <-third)

			if later == "" {
				require.ErrorIs(t, run.Wait(), admin.ErrInvalid)
				require.Equal(t, []string{"a1", "a2", "a3"}, s.drained())
				return
			}
			require.NoError(t, run.Wait())
			require.Equal(t, []string{"a1", "a2", "a1", "a2", "a3"}, s.drained())
		})
	}
}

func TestReprocessLeavesOutWhatTheConsumerNeverApplied(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("gone", "a1", "a2", "a3")
	b.exec(`UPDATE {schema}.outbox SET created_at = now() - interval '8 days' WHERE biz_id = 'gone'`)
	b.publishAll()
	b.claim(`true`)
	_, err := b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{BizID: "gone"}})
	require.NoError(t, err)
	b.enqueue("a1", "a4") // a duplicate, and one that is on its way
	b.exec(`DELETE FROM {schema}.outbox WHERE position = 1; UPDATE {schema}.inbox_consumer SET ignored = '{noise}';
		SELECT {schema}.enqueue('shop', 'orders', 'noise', '', 'a'), {schema}.enqueue('shop', 'other', 'placed', '', 'a')`)
	b.setAsideInInbox("a2", true, false)
	b.exec(`UPDATE {schema}.inbox_aside SET message_id = (SELECT id FROM {schema}.outbox WHERE biz_id = 'a2')`)

	report, err := b.reprocess(admin.ReprocessOptions{All: true})
	require.ErrorIs(t, err, admin.ErrInvalid)
	require.Equal(t, []string{"a"}, report.SomeKeysAside)

	changes(t, 1)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", BizID: "a2"}, givenUp))
	report, err = b.reprocess(admin.ReprocessOptions{All: true})
	require.NoError(t, err)
	require.Equal(t, admin.ReprocessReport{Events: 2, Keys: 1, NotReceived: 1, Discarded: 1, Duplicates: 1, OutOfOrder: 1, Queued: 2}, report)
	require.Equal(t, []string{"a1", "a3"}, b.queued())

	b.exec(`DELETE FROM {schema}.inbox_aside`)
	_, err = b.reprocess(admin.ReprocessOptions{Key: "a", Discarded: true})
	require.NoError(t, err)
	require.Equal(t, []string{"a1", "a2", "a3"}, b.queued())
}

func TestAnInterruptedReprocessIsRepeatedWithoutApplyingAnEventAnExtraTime(t *testing.T) {
	t.Parallel()
	for name, failing := range map[string]string{
		"before it is complete": `UPDATE ON {schema}.inbox_reprocess`, "while it starts": `INSERT ON {schema}.message_history`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			s := b.runStock(nil)
			s.apply("a1", "a2")
			b.exec(`CREATE FUNCTION {schema}.fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''cut off''; END';
				CREATE TRIGGER fail BEFORE ` + failing + ` EXECUTE FUNCTION {schema}.fail()`)
			_, err := b.reprocess(admin.ReprocessOptions{Key: "a"})
			require.ErrorContains(t, err, "run again")
			require.Equal(t, []string{"a1", "a2"}, b.queued())

			b.exec(`DROP FUNCTION {schema}.fail CASCADE`)
			report, err := b.reprocess(admin.ReprocessOptions{Key: "a"})
			require.NoError(t, err)
			require.Equal(t, name == "while it starts", report.Resumed)
			require.Equal(t, []string{"a1", "a2", "a1", "a2"}, s.drained())
		})
	}
}

func TestReprocessRefusesAnUnclearRequest(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	for _, o := range []admin.ReprocessOptions{{}, {All: true, Later: "maybe"}, {Key: "\x00"}, {Since: time.Now(), Until: time.Now().Add(-time.Hour)}} {
		_, err := b.reprocess(o)
		require.ErrorIs(t, err, admin.ErrInvalid)
	}
}

func TestOrderedOnlyReprocessAndEraseTouchAnUnfinishedReprocess(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a1", "a2", "b1")
	b.publishAll()
	b.claim(`true`)
	b.exec(`CREATE FUNCTION {schema}.fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''cut off''; END';
		CREATE TRIGGER fail BEFORE UPDATE ON {schema}.inbox_reprocess EXECUTE FUNCTION {schema}.fail()`)
	_, err := b.reprocess(admin.ReprocessOptions{All: true})
	require.ErrorContains(t, err, "run again")

	all := admin.Selector{Consumer: "stock", All: true}
	changes(t, 0)(b.Retry(t.Context(), all, admin.RetryOptions{}))
	changes(t, 0)(b.Park(t.Context(), all, "stop"))
	changes(t, 0)(b.Discard(t.Context(), all, admin.DiscardOptions{By: "ann", Reason: "stop", Waiting: true}))

	b.exec(`UPDATE {schema}.inbox_aside SET stored_at = now() - interval '1 hour'`)
	require.Contains(t, kindsOf(b.status()), "reprocess_unfinished")
	require.NotContains(t, kindsOf(b.status()), "retrying")

	_, err = b.Erase(t.Context(), admin.EraseOptions{Key: "a", By: "ann", Reason: "asked", Discard: true})
	require.NoError(t, err)
	require.Equal(t, []string{"b1"}, b.queued())
}

func TestDiscardingAReprocessLeavesItsEventsApplied(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a1", "a2", "a3")
	b.publishAll()
	b.claim(`true`)
	_, err := b.reprocess(admin.ReprocessOptions{Key: "a"})
	require.NoError(t, err)
	changes(t, 3)(b.Discard(t.Context(), admin.Selector{Consumer: "stock", All: true}, admin.DiscardOptions{By: "ann", Reason: "stop", Waiting: true}))

	reconciled, _ := b.reconcile(admin.ReconcileOptions{})
	require.Equal(t, admin.ReconcileReport{Checked: 3, Applied: 3}, reconciled)
	require.Subset(t, b.story("a1"), []string{"applied", "reprocess discarded by ann: stop"})
	report, err := b.reprocess(admin.ReprocessOptions{BizID: "a1", Discarded: true, DryRun: true})
	require.NoError(t, err)
	require.EqualValues(t, 2, report.Later)
}

func TestOrderedReprocessLeavesOutTheCopyOfAnExpiredEvent(t *testing.T) {
	t.Parallel()
	for name, firstRow := range map[string]string{
		"published late": `INSERT INTO {schema}.outbox_published (position, late) VALUES (2, true)`, "a copy": `SELECT`,
	} {
		t.Run("the first row is "+name, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			b.enqueue("a1", "old", "a3")
			b.exec(`UPDATE {schema}.outbox SET created_at = now() - interval '1 day' * (7 + position) WHERE position < 3`)
			b.publishAll()
			b.claim(`true`)
			_, err := b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{BizID: "a1"}})
			require.NoError(t, err)
			b.exec(`DELETE FROM {schema}.outbox WHERE position = 1;` + firstRow)

			for want, o := range map[[2]int64]admin.ReprocessOptions{{1, 1}: {Key: "a"}, {0, 1}: {BizID: "a1"}, {1, 0}: {Key: "o"}} {
				o.DryRun = true
				report, err := b.reprocess(o)
				require.NoError(t, err)
				require.Equal(t, want, [2]int64{report.Events, report.OutOfOrder}, "%+v", o)
			}
			_, err = b.reprocess(admin.ReprocessOptions{Key: "a", Later: "follow"})
			require.NoError(t, err)
			require.Equal(t, []string{"a3"}, b.queued())
		})
	}
}

// The copy becomes visible while the consumer is working through the key's rows.
func TestOrderedRowsThatAreAsideDoNotOvertakeAReprocess(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	const store = `INSERT INTO {schema}.inbox_aside (seq, consumer, topic, key, source, type, biz_id, occurrence, message_id, exact, headers, payload, origin)
		OVERRIDING SYSTEM VALUE SELECT n, 'stock', 'orders', 'a', 'shop', 'placed', 'a' || n, '', n,
			ARRAY['orders', 'a', 'shop', 'placed', 'a' || n, '', n::text]::bytea[], '{}', '', $2 FROM unnest($1::int[]) AS n`
	b.exec(store, []int{3, 4}, "")
	entered, leave := make(chan struct{}, 9), make(chan struct{})
	s := b.runStock(func(m inbox.Message) {
		if m.BizID == "a3" {
			entered <- struct{}{}
			<-leave
		}
	})
	<-entered
	b.exec(strings.NewReplacer("origin)", "origin, retry_at)", "$2", "$2, now() + interval '10 years'").Replace(store), []int{1}, "reprocessed from the outbox")
	close(leave)
	testenv.Eventually(t, "a3 to be applied", func() bool { return !slices.Contains(b.queued(), "a3") })
	require.Never(t, func() bool { return !slices.Contains(b.queued(), "a4") }, time.Second, 100*time.Millisecond)
	b.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() WHERE seq = 1`)
	require.Equal(t, []string{"a3", "a1", "a4"}, s.drained())
}
