package command

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

func (s *site) awaitLag(messages int64) {
	s.t.Helper()
	s.awaitDrained(0, 0)
	testenv.Eventually(s.t, "the consumer's lag to settle", func() bool {
		c := s.status(s.kafkaFlag()).Consumers[0]
		return c.LagUnknown == "" && c.Lag == messages && (c.LagSeconds > 0) == (messages > 0)
	})
}

func (s *site) story(bizID string) (what []string) {
	s.t.Helper()
	for _, step := range decoded[[]admin.Step](s, 0, "trace", bizID) {
		what = append(what, step.What)
	}
	return what
}

func TestReconcileTellsLostFromLateAndRepairsIt(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.env["CONSUMER_DATABASE_URLS"] = testenv.Database(t)
	stock := testenv.Connect(t, s.env["CONSUMER_DATABASE_URLS"])
	require.NoError(t, migrations.Apply(t.Context(), stock, migrations.Config{Schema: s.schema}))
	reconcile := []string{"reconcile", "--consumer", "stock", s.kafkaFlag()}

	s.start("relay")
	c := s.consume(stock, map[string]string{"order-19": "out of paper"})
	s.enqueueNumbered(20)
	s.awaitLag(0)
	c.stop()
	require.Equal(t, admin.ReconcileReport{Checked: 20, Applied: 19, Aside: 1}, decoded[reconcileResult](s, 0, reconcile...).ReconcileReport)
	require.Equal(t, []string{"enqueued", "published", "applied"}, s.story("order-3"))
	require.Equal(t, []string{"enqueued", "published", "parked"}, s.story("order-19"))
	s.expect(exitNo, "trace", "order-404")

	// The consumer's database goes back in time, while its offsets stay.
	_, err := stock.Exec(t.Context(), `DELETE FROM `+s.schema+`.inbox WHERE biz_id IN ('order-3', 'order-7')`)
	require.NoError(t, err)
	lost := decoded[reconcileResult](s, exitNo, reconcile...)
	require.Equal(t, []string{"missing order-3", "missing order-7"}, states(lost.Events))
	require.Equal(t, []string{"enqueued", "published", "not applied"}, s.story("order-3"))
	s.expect(0, append(reconcile, "--until", "1h")...)

	// The stopped consumer falls behind by more than the grace, which is no loss.
	s.enqueueNumbered(3)
	s.awaitLag(3)
	s.exec(`UPDATE {schema}.outbox_published SET published_at = published_at - interval '1 hour' WHERE position <= 20`)
	repaired := s.expect(exitNo, append(reconcile, "--repair", "--grace", "1ms", "--limit", "1")...)
	require.Regexp(t, `(?s)order-3\nand 1 more.*in flight +3\n.*missing +2\nrepaired +2\n`, repaired.stdout)
	require.Contains(t, repaired.stderr, "after newer events")
	s.awaitLag(5)
	require.Equal(t, admin.ReconcileReport{Checked: 23, Applied: 17, Aside: 1, InFlight: 5}, decoded[reconcileResult](s, 0, reconcile...).ReconcileReport)

	c = s.consume(stock, nil)
	require.ElementsMatch(t, []string{"order-3", "order-7", "order-20", "order-21", "order-22"}, c.await(t, 5))
	s.awaitLag(0)
	require.Equal(t, admin.ReconcileReport{Checked: 23, Applied: 22, Aside: 1}, decoded[reconcileResult](s, 0, reconcile...).ReconcileReport)
	require.ElementsMatch(t, []string{"enqueued", "published", "replayed", "applied"}, s.story("order-3"))
}

func TestConsumersSkipAReplayOfWhatTheyHave(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.start("relay")
	c := s.consume(s.pool, nil)
	s.enqueueNumbered(20)
	s.awaitLag(0)
	c.stop()

	require.JSONEq(t, `{"events": 4, "dry_run": true}`, s.expect(0, "replay", "--key", "1", "--dry-run", "--json").stdout)
	require.Contains(t, s.expect(0, "replay", "--topic", s.topic, "--since", "1h").stderr, `"Ordered"`)
	s.awaitLag(20)
	require.Contains(t, s.expect(0, "replay", "--biz-id", "order-2").stdout, "relay: 1")
	s.awaitLag(21)

	c = s.consume(s.pool, nil)
	s.enqueueNumbered(1)
	s.awaitLag(0)
	require.Equal(t, []string{"order-20"}, c.await(t, 1))
}
