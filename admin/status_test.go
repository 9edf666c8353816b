package admin_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

func TestStatusCountsNoEventTwice(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("published", "a-parked", "a-held", "b-waits", "gap-filled", "last-published")
	b.publishAll()
	b.enqueue("c-parked-above-the-mark", "c-held-above-the-mark", "d-waits-above-the-mark", "unread")
	for _, bizID := range []string{"a-parked", "c-parked-above-the-mark"} {
		b.setAside(bizID, true)
	}
	for _, bizID := range []string{"a-held", "b-waits", "c-held-above-the-mark", "d-waits-above-the-mark"} {
		b.setAside(bizID, false)
	}
	b.exec(`
		INSERT INTO {schema}.outbox_gap (first, last) VALUES (5, 5);
		UPDATE {schema}.outbox SET created_at = now() - interval '1 day' WHERE biz_id IN ('published', 'a-parked', 'a-held');
		UPDATE {schema}.outbox SET created_at = now() - interval '1 hour' WHERE biz_id = 'b-waits';
		SELECT {schema}.enqueue('shop', 'orders', 'placed', '', deliver_at => now() + days * interval '1 day') FROM unnest('{-9, 1, 2, 3}'::int[]) AS days`)

	s := b.status()
	require.Equal(t, []int64{5, 3, 2, 2, 1}, []int64{s.Pending, s.Scheduled, s.Parked, s.Held, s.Gaps})
	require.InDelta(t, 3600, s.OldestPendingSeconds, 600, "neither parked events nor a due time in the past age the backlog")
	require.Empty(t, s.ActiveRelay)
}

func TestStatusNamesTheTransactionThatHoldsAGap(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	slow, err := b.pool.Begin(t.Context())
	require.NoError(t, err)
	defer slow.Rollback(context.Background())
	_, err = slow.Exec(t.Context(), `SET LOCAL application_name = 'nightly-import'`)
	require.NoError(t, err)
	_, err = slow.Exec(t.Context(), b.sql(enqueueSQL), []string{"slow"})
	require.NoError(t, err)
	b.enqueue("quick")
	b.relay(b.pool, relay.Config{})

	testenv.Eventually(t, "a gap", func() bool { return b.status().Gaps == 1 })
	s := b.status()
	require.Zero(t, s.Pending)
	holder := s.GapHolders[0]
	require.Equal(t, []any{int(slow.Conn().PgConn().PID()), "nightly-import", true}, []any{holder.PID, holder.Application, holder.Enqueued})
	require.Positive(t, holder.Seconds)

	require.NoError(t, slow.Commit(t.Context()))
	testenv.Eventually(t, "the gap to fill", func() bool { return b.status().Gaps == 0 })
	require.Empty(t, b.status().GapHolders)
}

// silent returns an address that takes connections and never answers.
func silent(t *testing.T) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	context.AfterFunc(t.Context(), func() { _ = listener.Close() })
	return listener.Addr().String()
}

func TestStatusAnswersWhileKafkaIsSilent(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.setAsideInInbox("a1", false, false)
	b.setAsideInInbox("a2", false, false)
	a := b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: []string{silent(t)}}})

	s, err := a.Status(t.Context())
	require.NoError(t, err)
	c := s.Consumers[0]
	require.Equal(t, []int64{0, 1, 1}, []int64{c.Parked, c.Retrying, c.Held})
	require.Contains(t, c.LagUnknown, "no answer from Kafka")
	require.Equal(t, []string{"broker", "no_relay"}, kindsOf(s))
}

// statementCounter is a pgx tracer.
type statementCounter struct{ atomic.Int64 }

func (c *statementCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	c.Add(1)
	return ctx
}

func (*statementCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestGaugesShareAReadingAndAreAbsentRatherThanStale(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a", "b")
	cfg, statements := b.pool.Config(), &statementCounter{}
	cfg.ConnConfig.Tracer = statements
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	require.NoError(t, err)
	defer pool.Close()
	gauges, stop := observe(t, b.admin(pool, admin.Config{}))

	require.Equal(t, 2.0, gauges()["pgonce.outbox.backlog"])
	perReading, began := statements.Load(), time.Now()
	for range 50 {
		require.NotContains(t, gauges(), "pgonce.inbox.lag", "an unknown lag is not zero")
	}
	require.LessOrEqual(t, statements.Load(), perReading*int64(2+time.Since(began)/(2*time.Second)))

	b.exec(`DROP TABLE {schema}.outbox_gap`)
	testenv.Eventually(t, "the reading to fail", func() bool { return gauges()["pgonce.status.up"] == 0 })
	require.Equal(t, map[string]float64{"pgonce.status.up": 0}, gauges())
	require.NoError(t, stop())
	require.Empty(t, gauges())
}

// observe returns a function that collects the first value of each gauge.
func observe(t *testing.T, a *admin.Admin) (gauges func() map[string]float64, stop func() error) {
	t.Helper()
	reader := sdkmetric.NewManualReader()
	stop, err := a.Observe(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	require.NoError(t, err)
	return func() map[string]float64 {
		var data metricdata.ResourceMetrics
		require.NoError(t, reader.Collect(t.Context(), &data))
		values := map[string]float64{}
		for _, scope := range data.ScopeMetrics {
			for _, m := range scope.Metrics {
				values[m.Name] = m.Data.(metricdata.Gauge[float64]).DataPoints[0].Value
			}
		}
		return values
	}, stop
}

func TestAConsumersDatabaseThatIsDownHidesNothingElse(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a", "b")
	b.setAsideInInbox("a", true, false)
	a := b.admin(b.pool, admin.Config{Consumers: []admin.Database{{Pool: testenv.Connect(t, "postgres://"+stack.FreeAddr()+"/billing")}}})

	gauges, _ := observe(t, a)
	require.Subset(t, gauges(), map[string]float64{"pgonce.status.up": 0, "pgonce.outbox.backlog": 2, "pgonce.inbox.parked": 1})
	stock := admin.Selector{Consumer: "stock", All: true}
	parked, err := a.Parked(t.Context(), stock, 10)
	require.NoError(t, err)
	require.Len(t, parked, 1)

	changes(t, 1)(a.Retry(t.Context(), stock, admin.RetryOptions{}))
	_, err = a.Parked(t.Context(), admin.Selector{Consumer: "billing"}, 10)
	require.ErrorContains(t, err, "database billing")
	require.NotErrorIs(t, err, admin.ErrPartial)
}

func TestStatusAnswersWhileAConsumersDatabaseIsSilent(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("a")
	a := b.admin(b.pool, admin.Config{Consumers: []admin.Database{{Pool: testenv.Connect(t, "postgres://"+silent(t)+"/billing")}}})

	s, err := a.Status(t.Context())
	require.ErrorIs(t, err, admin.ErrPartial)
	require.ErrorContains(t, err, "database billing does not answer")
	require.Equal(t, []any{int64(1), "stock"}, []any{s.Pending, s.Consumers[0].Name})
}

func TestAMessageDatedInTheFutureDoesNotFreezeTheLastClaim(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.enqueue("from-the-future", "latest")
	b.claim(`true`)
	b.exec(`UPDATE {schema}.inbox SET event_time = '2999-01-01Z', applied_at = '2020-01-01Z' WHERE biz_id = 'from-the-future'`)
	require.WithinDuration(t, time.Now(), b.status().Consumers[0].LastClaim, time.Hour)
}

func TestLoudAMessageThatKeepsFailingAgesUntilAnOperatorRetriesIt(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`UPDATE {schema}.outbox_cursor SET holder = 'relay', lease_until = now() + interval '1 hour'`)
	b.setAsideInInbox("a", false, false)
	b.exec(`UPDATE {schema}.inbox_aside SET reason = 'busy', stored_at = now() - interval '1 hour', retry_at = now() + interval '1 hour'`)
	require.Equal(t, []string{"retrying"}, kindsOf(b.status()))
	require.Contains(t, faults(t, b.Admin, admin.DoctorOptions{})["warning consumer"], "relay parked groups --consumer stock")

	b.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() - interval '2 minutes'`)
	require.Equal(t, []string{"consumer_down", "retrying"}, kindsOf(b.status()))

	b.exec(`UPDATE {schema}.inbox_aside SET parked_at = '2020-01-01Z'`)
	require.Equal(t, 2020, b.status().Verdict.Problems[0].Since.Year())
	changes(t, 1)(b.Retry(t.Context(), admin.Selector{Consumer: "stock", All: true}, admin.RetryOptions{}))
	require.Empty(t, kindsOf(b.status()))
}

func TestLoudWhatAPauseHoldsIsMissedIfNobodyTakesItAfterwards(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`UPDATE {schema}.outbox_cursor SET holder = 'relay', lease_until = now() + interval '1 hour'`)
	_, err := b.Pause(t.Context(), "stock", admin.PauseOptions{Type: "placed"})
	require.NoError(t, err)
	b.setAsideInInbox("a", false, false)
	b.exec(`UPDATE {schema}.inbox_aside SET deferred = true, waits_for = 'pause:placed', retry_at = now() - interval '1 hour'`)
	require.Equal(t, []string{"paused"}, kindsOf(b.status()))

	changes(t, 1)(b.Resume(t.Context(), "stock", ""))
	require.Equal(t, []string{"consumer_down"}, kindsOf(b.status()))
}
