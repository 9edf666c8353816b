package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/relay"
)

// tablesWithSecret names the tables in which the word "secret" is left, as text or as bytes.
func (b *books) tablesWithSecret() (tables []string) {
	for _, table := range b.texts(`SELECT tablename::text FROM pg_tables WHERE schemaname = '{schema}' ORDER BY 1`) {
		if len(b.texts(`SELECT '' FROM {schema}.`+table+` AS t WHERE t::text ~ ('secret|' || encode('secret', 'hex'))`)) > 0 {
			tables = append(tables, table)
		}
	}
	return tables
}

const enqueueSecretSQL = `SELECT {schema}.enqueue('shop', 'orders', 'placed', 'secret', 'a', 'a1', '{"who": "secret"}')`

func TestEraseLeavesNoPayloadHeaderOrErrorTextInAnyDatabase(t *testing.T) {
	t.Parallel()
	for name, o := range map[string]admin.EraseOptions{"key": {Key: "a"}, "biz ID": {BizID: "a1"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, other := newBooks(t), newBooks(t)
			a := b.admin(b.pool, admin.Config{Consumers: []admin.Database{{Pool: other.pool, Schema: other.schema}}})
			for _, db := range []*books{b, other} {
				db.enqueue("b1")
				db.exec(enqueueSecretSQL)
				db.publishAll()
				db.claim(`true`)
				_, err := db.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{Key: "a"}})
				require.NoError(t, err)
				db.setAsideInInbox("a1", true, false)
				db.exec(`UPDATE {schema}.inbox_aside SET reason = 'secret', payload = 'secret', headers = '{secret, secret}';
					INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at) VALUES (3, 'orders', 'a', 'secret', now());
					UPDATE {schema}.outbox_aside SET parked_at = NULL;
					INSERT INTO {schema}.outbox_archive SELECT * FROM {schema}.outbox WHERE position <= 2;
					INSERT INTO {schema}.inbox_mismatch VALUES (now(), 1, false, 'a1', 'stock', 'shop', 'placed', '', 'id', 'orders', 'a', 'secret');
					SELECT {schema}.enqueue('shop', 'orders', 'timeout', 'secret', 'a', 'a1', deliver_at => '2999-01-01Z')`)
			}
			before := b.tablesWithSecret()

			o.By, o.Reason = "ann", "request 7"
			report, err := a.Erase(t.Context(), o)
			require.ErrorIs(t, err, admin.ErrInvalid)
			require.EqualValues(t, 6, report.Undelivered())
			require.Equal(t, before, b.tablesWithSecret())

			o.Discard = true
			report, err = a.Erase(t.Context(), o)
			require.NoError(t, err)
			require.Contains(t, report.OutOfReach[0], "Kafka")
			report.OutOfReach = nil
			require.Equal(t, admin.EraseReport{Events: 4, Unpublished: 2, Scheduled: 2, Archived: 2, Aside: 2, Texts: 8}, report)
			for _, db := range []*books{b, other} {
				require.Empty(t, db.tablesWithSecret())
				require.Equal(t, []string{"b1", "b1"}, db.texts(`SELECT biz_id FROM {schema}.outbox WHERE topic <> '' UNION ALL SELECT biz_id FROM {schema}.outbox_archive`))
				require.Equal(t, []string{"false"}, db.texts(`SELECT {schema}.claim('stock', 'shop', 'placed', 'a1')::text`))
				require.Equal(t, []string{"ann request 7"}, db.texts(`SELECT erased_by || ' ' || reason FROM {schema}.erasure WHERE finished`))
			}
		})
	}
}

// broker records what it is sent, and refuses everything while it is down.
type broker struct {
	mu       sync.Mutex
	down     bool
	refusals int
	payloads []string
}

func (p *broker) Close() error { return nil }

func (p *broker) Publish(_ string, messages ...*message.Message) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.down {
		p.refusals++
		return errors.New("down")
	}
	for _, m := range messages {
		p.payloads = append(p.payloads, string(m.Payload))
	}
	return nil
}

func (p *broker) await(t *testing.T, done func() bool) {
	testenv.Eventually(t, "the broker", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return done()
	})
}

func (b *books) relayTo(p *broker) (stop func()) {
	logger, _ := testenv.Logger(b.t)
	r, err := relay.New(b.pool, p, relay.Config{Schema: b.schema, Logger: logger})
	require.NoError(b.t, err)
	ctx, cancel := context.WithCancel(b.t.Context())
	var running errgroup.Group
	running.Go(func() error { return r.Run(ctx) })
	stop = func() {
		cancel()
		require.NoError(b.t, running.Wait())
	}
	b.t.Cleanup(stop)
	return stop
}

func TestNothingDeliversAnErasedEventThatTheRelayHeldInMemory(t *testing.T) {
	t.Parallel()
	b, p := newBooks(t), &broker{down: true}
	b.relayTo(p)
	// Were the erased event the newest, the relay would notice by itself that its row is gone.
	b.exec(enqueueSecretSQL + `, {schema}.enqueue('shop', 'orders', 'placed', '', 'b')`)
	p.await(t, func() bool { return p.refusals > 0 })

	_, err := b.Erase(t.Context(), admin.EraseOptions{Key: "a", By: "ann", Reason: "asked", Discard: true})
	require.NoError(t, err)
	p.await(t, func() bool { p.down = false; return true })
	b.enqueue("a2")
	p.await(t, func() bool { return slices.Contains(p.payloads, "a2") })
	require.NotContains(t, p.payloads, "secret")
}

func TestPublishingGoesOnAfterTheNewestEventIsErasedAndNothingSendsItAgain(t *testing.T) {
	t.Parallel()
	b, p := newBooks(t), &broker{}
	stop := b.relayTo(p)
	b.exec(enqueueSecretSQL)
	p.await(t, func() bool { return len(p.payloads) == 1 })
	b.claim(`true`)
	testenv.Eventually(t, "the checkpoint", func() bool { return b.status().Pending == 0 })

	_, err := b.Erase(t.Context(), admin.EraseOptions{Key: "a", By: "ann", Reason: "asked"})
	require.NoError(t, err)
	require.Subset(t, b.story("a1"), []string{"enqueued", "applied", "erased by ann: asked"})
	require.Subset(t, b.story("a"), []string{"erasure by ann: asked", "erased by ann: asked"})
	report, _ := b.reconcile(admin.ReconcileOptions{Repair: true})
	require.Equal(t, admin.ReconcileReport{Erased: 1}, report)
	changes(t, 0)(b.Replay(t.Context(), admin.ReplayOptions{Selector: admin.Selector{All: true}}))
	again, err := b.reprocess(admin.ReprocessOptions{All: true})
	require.NoError(t, err)
	require.Zero(t, again)
	b.enqueue("a2")
	p.await(t, func() bool { return len(p.payloads) == 2 })

	// Even a cursor that is set back by hand finds nothing to send in the blank row.
	stop()
	b.exec(`UPDATE {schema}.outbox_cursor SET mark = 0, mark_id = ''`)
	b.relayTo(p)
	testenv.Eventually(t, "the log to be read again", func() bool { return b.status().Pending == 0 })
	require.Equal(t, []string{"secret", "a2", "a2"}, p.payloads)
}

func TestAReprocessDoesNotStoreWhatWasErasedAfterItHadReadIt(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(enqueueSecretSQL)
	b.publishAll()
	b.claim(`true`)
	// This transaction stands for the erasure, at the moment that it turns to the inbox.
	erasing, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = erasing.Rollback(t.Context()) }()
	_, err = erasing.Exec(t.Context(), b.sql(`LOCK TABLE {schema}.erasure`))
	require.NoError(t, err)
	var run errgroup.Group
	run.Go(func() error {
		_, err := b.reprocess(admin.ReprocessOptions{Key: "a"})
		return err
	})
	testenv.Eventually(t, "the run to wait", func() bool {
		return len(b.texts(`SELECT '' FROM pg_locks WHERE NOT granted AND relation = '{schema}.erasure'::regclass`)) > 0
	})
	_, err = erasing.Exec(t.Context(), b.sql(`INSERT INTO {schema}.erasure (key, erased_by, reason) VALUES ('a', 'ann', 'asked')`))
	require.NoError(t, err)
	require.NoError(t, erasing.Commit(t.Context()))
	require.ErrorContains(t, run.Wait(), "being erased")
	require.Empty(t, b.queued())
}

func TestEraseRefusesAnUnclearRequest(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	for _, o := range []admin.EraseOptions{{By: "ann", Reason: "r"}, {Key: "a", BizID: "a", By: "ann", Reason: "r"}, {Key: "a", By: "ann", Reason: " "}} {
		_, err := b.Erase(t.Context(), o)
		require.ErrorIs(t, err, admin.ErrInvalid)
	}
	_, err := b.Erase(t.Context(), admin.EraseOptions{Key: "\x00\xff'", By: "ann", Reason: "r"})
	require.NoError(t, err)
}

func TestEraseFindsALongNameByItselfAndByItsDigest(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("k", 300)
	for _, o := range []admin.EraseOptions{{Key: long}, {Key: identity.Stored(long)}, {BizID: identity.Stored(long)}} {
		b := newBooks(t)
		b.exec(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload) VALUES ('id', 'shop', 'orders', 'placed', $1, $1, 'secret')`, long)
		b.enqueue("b1")
		b.publishAll()
		b.exec(`INSERT INTO {schema}.outbox_aside (position, topic, key, reason, parked_at) SELECT position, topic, key, 'secret', now() FROM {schema}.outbox WHERE id = 'id';
			DELETE FROM {schema}.outbox_aside;
			INSERT INTO {schema}.outbox_archive SELECT * FROM {schema}.outbox`)
		o.By, o.Reason = "ann", "asked"
		report, err := b.Erase(t.Context(), o)
		require.NoError(t, err)
		require.Equal(t, []int64{1, 1, 1}, []int64{report.Events, report.Archived, report.Texts})
		require.Empty(t, b.tablesWithSecret())
	}
}
