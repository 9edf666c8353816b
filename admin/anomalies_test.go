package admin_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

// noteAnomalies writes some of each kind. The consumer api only calls Once, so
// inbox_consumer does not know it.
func (b *books) noteAnomalies() {
	b.t.Helper()
	b.exec(`
		INSERT INTO {schema}.inbox_skipped (noticed_at, consumer, topic, partition, first_offset, records, cause) VALUES
			('2030-01-01Z', 'stock', 'orders', 0, 3, 20, 'retention'), ('2030-01-02Z', 'stock', 'orders', 1, 5, 7, 'truncated'),
			('2030-01-03Z', 'stock', 'refunds', 0, 9, NULL, 'recreated');
		INSERT INTO {schema}.inbox_mismatch (noticed_at, consumer, topic, biz_id, payload_hash, parked, source, type, occurrence, message_id, key, origin) VALUES
			('2030-01-04Z', 'stock', 'orders', 'café', 1, false, 'shop', 'placed', '', 'm1', 'k', 'orders/0@4'),
			('2030-01-05Z', 'stock', 'orders', 'other', 2, false, 'shop', 'placed', '', 'm2', 'k', ''),
			('2030-01-06Z', 'api', '', 'café', 3, false, 'shop', 'placed', '', '', '', '');
		INSERT INTO {schema}.outbox_rewind (noticed_at, read_up_to, rewound_to) VALUES ('2029-12-31Z', 90, 70)`)
}

func (b *books) anomalyGroups() (groups []string) {
	b.t.Helper()
	for _, g := range b.status().Anomalies {
		require.Contains(b.t, g.NextStep, "relay anomalies clear "+g.Kind)
		groups = append(groups, fmt.Sprintf("%s %s/%s %d more=%t since %s", g.Kind, g.Consumer, g.Topic, g.Count, g.More, g.Since.Format("Jan 2")))
	}
	return groups
}

func TestLoudAnomaliesStayInTheStatusUntilTheyAreCleared(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	require.Empty(t, b.anomalyGroups())
	b.noteAnomalies()
	require.Equal(t, []string{
		"skipped stock/orders 27 more=false since Jan 1",
		"skipped stock/refunds 0 more=true since Jan 3",
		"mismatch api/ 1 more=false since Jan 6",
		"mismatch stock/orders 2 more=false since Jan 4",
		"rewind / 1 more=false since Dec 31",
	}, b.anomalyGroups())

	oldest, err := b.Anomalies(t.Context(), admin.AnomalySelector{}, 5)
	require.NoError(t, err)
	var details []string
	for _, one := range oldest {
		details = append(details, one.Detail)
	}
	require.Equal(t, []string{
		"events had been read up to position 90, and the outbox went back to 70",
		"partition 0, 20 unread from offset 3: retention removed them",
		"partition 1, 7 unread from offset 5: the log was truncated",
		"partition 0, an unknown number unread from offset 9: the topic was deleted and made again",
		"another payload under an identity that was claimed already, so it was skipped (orders/0@4)",
	}, details)

	for _, vague := range []admin.AnomalySelector{{}, {Kind: " "}, {Consumer: " "}, {Kind: "lost", All: true}} {
		_, err := b.ClearAnomalies(t.Context(), vague)
		require.ErrorIs(t, err, admin.ErrInvalid, "%+v", vague)
	}
	for _, step := range []struct {
		sel  admin.AnomalySelector
		want int
	}{
		{admin.AnomalySelector{Topic: "\x00\xff'"}, 0},
		{admin.AnomalySelector{Kind: "rewind", Consumer: "stock"}, 0},
		{admin.AnomalySelector{Consumer: " stock ", BizID: "café"}, 1},
		{admin.AnomalySelector{Kind: "Skipped", Topic: "orders"}, 2},
		{admin.AnomalySelector{Consumer: "stock"}, 2},
		{admin.AnomalySelector{All: true}, 2},
		{admin.AnomalySelector{All: true}, 0},
	} {
		listed, err := b.Anomalies(t.Context(), step.sel, 100)
		require.NoError(t, err)
		require.Len(t, listed, step.want, "%+v", step.sel)
		changes(t, int64(step.want))(b.ClearAnomalies(t.Context(), step.sel))
	}
	require.Empty(t, b.anomalyGroups())
	require.Equal(t, []string{"mismatch another payload under an identity that was claimed already, so it was skipped; cleared"}, b.story("other"))
}

func TestLoudAnomaliesComeFromEveryConsumersDatabase(t *testing.T) {
	t.Parallel()
	b, other := newBooks(t), newBooks(t)
	other.noteAnomalies()
	databases := []admin.Database{{Pool: other.pool, Schema: other.schema}, {Pool: testenv.Connect(t, "postgres://"+stack.FreeAddr()+"/billing")}}
	all := admin.AnomalySelector{All: true}

	oneDown := b.admin(b.pool, admin.Config{Consumers: databases})
	listed, err := oneDown.Anomalies(t.Context(), all, 100)
	require.ErrorIs(t, err, admin.ErrPartial)
	require.Len(t, listed, 6)
	_, err = oneDown.ClearAnomalies(t.Context(), all)
	require.ErrorContains(t, err, "database billing")
	require.NotErrorIs(t, err, admin.ErrPartial)

	b.Admin = b.admin(b.pool, admin.Config{Consumers: databases[:1]})
	require.Len(t, b.anomalyGroups(), 4)
	changes(t, 6)(b.ClearAnomalies(t.Context(), all))
	require.Equal(t, []string{"rewind / 1 more=false since Dec 31"}, other.anomalyGroups(), "that outbox has an operator of its own")
}

// fillMismatches notes n mismatches of the consumer stock. bizID is an expression of i.
func (b *books) fillMismatches(n int, bizID string) {
	b.t.Helper()
	b.exec(`INSERT INTO {schema}.inbox_mismatch (noticed_at, consumer, topic, biz_id, payload_hash, parked, source, type, occurrence, message_id, key, origin)
		SELECT '2029-06-01Z'::timestamptz + i * interval '1 millisecond', 'stock', 'orders', `+bizID+`, -i, false, 'shop', 'placed', '', i::text, 'k', ''
		FROM generate_series(1, $1::int) AS i`, n)
}

func TestLoudAFloodOfMismatchesHidesNoOtherConsumers(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.fillMismatches(10_000, `'order-1'`)
	require.Equal(t, []string{"mismatch stock/orders 10000 more=false since Jun 1"}, b.anomalyGroups())
	b.noteAnomalies()
	require.Subset(t, b.anomalyGroups(), []string{"mismatch api/ 1 more=false since Jan 6", "mismatch stock/orders 10000 more=true since Jun 1"})
	changes(t, 10_003)(b.ClearAnomalies(t.Context(), admin.AnomalySelector{Kind: "mismatch"}))
}

// series collects every gauge once, by its name and labels.
func series(t *testing.T, a *admin.Admin) map[string]float64 {
	t.Helper()
	reader := sdkmetric.NewManualReader()
	_, err := a.Observe(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
	require.NoError(t, err)
	var data metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &data))
	values := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		for _, point := range m.Data.(metricdata.Gauge[float64]).DataPoints {
			values[m.Name+"{"+point.Attributes.Encoded(attribute.DefaultEncoder())+"}"] = point.Value
		}
	}
	return values
}

func TestLoudGaugesRiseWithAnomaliesAndFallWhenTheyAreCleared(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.noteAnomalies()
	require.Subset(t, series(t, b.Admin), map[string]float64{
		"pgonce.inbox.skipped{consumer=stock,topic=orders}":    27,
		"pgonce.inbox.skipped{consumer=stock,topic=refunds}":   1,
		"pgonce.inbox.mismatches{consumer=stock,topic=orders}": 2,
		"pgonce.inbox.mismatches{consumer=api,topic=}":         1,
		"pgonce.outbox.rewinds{}":                              1,
	})
	changes(t, 7)(b.ClearAnomalies(t.Context(), admin.AnomalySelector{All: true}))
	require.Subset(t, series(t, b.Admin), map[string]float64{
		"pgonce.inbox.skipped{consumer=stock,topic=orders}":    0,
		"pgonce.inbox.mismatches{consumer=stock,topic=orders}": 0,
		"pgonce.outbox.rewinds{}":                              0,
	})
}

func TestLoudAGaugeSaysThatTheLagCannotBeRead(t *testing.T) {
	t.Parallel()
	b := newBooks(t)
	b.exec(`UPDATE {schema}.inbox_consumer SET topics = ARRAY[$1::text]`, testenv.Topic(t, 1))
	const lagUp = "pgonce.inbox.lag_up{consumer=stock}"
	asking := func(brokers ...string) *admin.Admin {
		return b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: brokers}})
	}
	require.NotContains(t, series(t, b.Admin), lagUp, "nobody asked for a lag")
	require.Subset(t, series(t, asking(stack.FreeAddr())), map[string]float64{lagUp: 0, "pgonce.status.up{}": 1})
	testenv.Eventually(t, "the lag to be read", func() bool { return series(t, asking(testenv.Brokers(t)...))[lagUp] == 1 })
}

// parkMismatch does what a consumer with ParkMismatches does with another payload of a biz ID.
func (b *books) parkMismatch(bizID, id string) {
	b.t.Helper()
	b.exec(`
		WITH noted AS (
			INSERT INTO {schema}.inbox_mismatch (consumer, topic, key, source, type, biz_id, occurrence, message_id, payload_hash, parked, origin)
			VALUES ('stock', 'orders', 'k', 'shop', 'placed', $1, '', $2, (SELECT count(*) FROM {schema}.inbox_mismatch), true, '') RETURNING *)
		INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, unprovable)
		SELECT consumer, topic, key, source, type, biz_id, occurrence, message_id, now(), true FROM noted`, bizID, id)
}

func TestLoudAMismatchDoesNotChangeWhatBecameOfTheFirstPayload(t *testing.T) {
	t.Parallel()
	// In a case with one event, a stream processor has copied its ID onto the other payload.
	for name, c := range map[string]struct {
		events            []string
		firstIsUnprovable bool
		parked, discarded admin.ReconcileReport
	}{
		"two events": {[]string{"a", "a"}, false,
			admin.ReconcileReport{Checked: 2, Applied: 1, Aside: 1}, admin.ReconcileReport{Checked: 2, Applied: 1, Discarded: 1}},
		"one event": {[]string{"a"}, false,
			admin.ReconcileReport{Checked: 1, Applied: 1}, admin.ReconcileReport{Checked: 1, Applied: 1}},
		"one event that is parked itself": {[]string{"a"}, true,
			admin.ReconcileReport{Checked: 1, Aside: 1}, admin.ReconcileReport{Checked: 1, Discarded: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBooks(t)
			b.enqueue(c.events...)
			b.publishAll()
			b.claim(`position = 1`)
			id := b.texts(`SELECT id FROM {schema}.outbox ORDER BY position DESC`)[0]
			if c.firstIsUnprovable {
				b.setAsideInInbox("a", true, true)
				b.exec(`UPDATE {schema}.inbox_aside SET message_id = $1`, id)
			}
			b.parkMismatch("a", id)
			check := func(want admin.ReconcileReport) {
				t.Helper()
				report, _ := b.reconcile(admin.ReconcileOptions{})
				require.Equal(t, want, report)
				steps, err := b.Trace(t.Context(), "a")
				require.NoError(t, err)
				counts := map[string]int64{}
				for _, s := range steps {
					counts[s.What]++
				}
				require.Equal(t, []int64{want.Applied, 1}, []int64{counts["applied"], counts["mismatch"]})
			}

			check(c.parked)
			_, err := b.Discard(t.Context(), admin.Selector{Consumer: "stock", ID: id}, admin.DiscardOptions{By: "test", Reason: "test"})
			require.NoError(t, err)
			check(c.discarded)
			changes(t, 1)(b.ClearAnomalies(t.Context(), admin.AnomalySelector{All: true}))
			check(c.discarded)
		})
	}
}
