package admin

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// situation is a healthy status with one change, the problems in it, and the alerts that it fires.
type situation struct {
	change        func(s *Status, c *ConsumerStatus)
	kinds, alerts string
}

var situations = map[string]situation{
	"healthy": {func(*Status, *ConsumerStatus) {}, "", ""},
	"at every threshold": {func(s *Status, c *ConsumerStatus) {
		s.OldestPendingSeconds, s.RelayOverdueSeconds, s.RelayTrouble = 60, 2, []RelayTrouble{{Topic: "orders", Seconds: 5}}
		c.LagSeconds, c.Retrying, c.Held, c.OldestRetryingSeconds = 300, 1, 9, 300
		c.OverdueSeconds, c.UnfinishedReprocessSeconds = 300, 60
	}, "", ""},
	"idle, with nothing to do": {func(_ *Status, c *ConsumerStatus) { c.Idle, c.LagSeconds = true, 60 }, "", ""},
	"only calls Once":          {func(_ *Status, c *ConsumerStatus) { c.Topics, c.LagUnknown = nil, "not allowed" }, "", ""},

	"only readers": {func(s *Status, _ *ConsumerStatus) {
		s.ActiveRelay, s.WithoutRelay, s.Readers = "", true, []Reader{{Consumer: "stock", AwaySeconds: 3600}}
	}, "", ""},
	"reader away": {func(s *Status, _ *ConsumerStatus) {
		s.Readers = []Reader{{Consumer: "mail", AwaySeconds: 61, HoldsRetention: true}}
	}, "consumer_down", "ConsumerDown"},
	"slow reader": {func(s *Status, c *ConsumerStatus) {
		s.Readers, c.LagSeconds = []Reader{{Consumer: "stock", OldestUnreadSeconds: 301}}, 301
	}, "consumer_stalled", "ConsumerStalled"},
	"excluded topic": {func(s *Status, _ *ConsumerStatus) {
		s.ExcludedTopics, s.Readers = []string{"jobs", "mails"}, []Reader{{Topics: []string{"mails"}}}
	}, "topic_unread", "TopicUnread"},

	"overdue ticks":    {func(s *Status, _ *ConsumerStatus) { s.Recurring.OverdueSeconds = 61 }, "ticks_overdue", "RecurringStopped"},
	"invalid schedule": {func(s *Status, _ *ConsumerStatus) { s.Recurring.Invalid = 1 }, "recurring_invalid", "RecurringStopped"},

	"the outbox's database": {func(s *Status, _ *ConsumerStatus) { *s = Status{Unreadable: []UnreadableDatabase{{Outbox: true}}} }, "database", "StatusUnreadable"},
	"a consumer's database": {func(s *Status, _ *ConsumerStatus) { s.Unreadable = []UnreadableDatabase{{}} }, "database", "StatusUnreadable"},
	"broker":                {func(s *Status, c *ConsumerStatus) { s.BrokerError, c.LagUnknown = "down", "down" }, "broker", "CannotPublish LagUnreadable"},
	"lag":                   {func(_ *Status, c *ConsumerStatus) { c.LagUnknown = "not allowed" }, "lag_unknown", "LagUnreadable"},
	"no relay":              {func(s *Status, _ *ConsumerStatus) { s.ActiveRelay = "" }, "no_relay", "NoActiveRelay"},
	"frozen relay":          {func(s *Status, _ *ConsumerStatus) { s.RelayOverdueSeconds = 2.1 }, "relay_frozen", "CannotPublish"},
	"silent partition": {func(s *Status, _ *ConsumerStatus) {
		s.RelayTrouble = []RelayTrouble{{Topic: "orders", Partition: new(2), Seconds: 6}}
	}, "cannot_publish", "CannotPublish"},
	"backlog":              {func(s *Status, _ *ConsumerStatus) { s.OldestPendingSeconds = 61 }, "outbox_stalled", "OutboxStalled"},
	"parked in the outbox": {func(s *Status, _ *ConsumerStatus) { s.Parked = 1 }, "parked", "OutboxParked"},
	"parked in an inbox":   {func(_ *Status, c *ConsumerStatus) { c.Parked = 1 }, "parked", "InboxParked"},
	"retrying":             {func(_ *Status, c *ConsumerStatus) { c.OldestRetryingSeconds = 301 }, "retrying", "RetryingTooLong"},
	"slow":                 {func(_ *Status, c *ConsumerStatus) { c.LagSeconds = 301 }, "consumer_stalled", "ConsumerStalled"},
	"busy key":             {func(_ *Status, c *ConsumerStatus) { c.Held, c.OverdueSeconds = 5000, 301 }, "consumer_stalled", "ConsumerStalled"},
	"paused type":          {func(_ *Status, c *ConsumerStatus) { c.Idle, c.Held, c.Pauses = true, 5000, []Pause{{Type: "placed"}} }, "paused", "ConsumerPaused"},
	"dead, with a paused type": {func(_ *Status, c *ConsumerStatus) {
		c.Idle, c.LagSeconds, c.Pauses = true, 61, []Pause{{Type: "placed"}}
	}, "consumer_down paused", "ConsumerDown ConsumerPaused"},
	"reprocess":          {func(_ *Status, c *ConsumerStatus) { c.UnfinishedReprocessSeconds = 61 }, "reprocess_unfinished", "ReprocessUnfinished"},
	"dead, with a lag":   {func(_ *Status, c *ConsumerStatus) { c.Idle, c.LagSeconds = true, 61 }, "consumer_down", "ConsumerDown"},
	"dead, with a retry": {func(_ *Status, c *ConsumerStatus) { c.Idle, c.OverdueSeconds = true, 61 }, "consumer_down", "ConsumerDown"},
	"paused":             {func(_ *Status, c *ConsumerStatus) { c.Idle, c.LagSeconds, c.Pauses = true, 61, []Pause{{}} }, "paused", "ConsumerPaused"},
	"open breaker":       {func(_ *Status, c *ConsumerStatus) { c.OpenBreakers, c.Breakers = 1, []OpenBreaker{{Type: "placed"}} }, "breaker_open", "BreakerOpen"},
	"limit":              {func(_ *Status, c *ConsumerStatus) { c.Parked, c.Limits = 1, []ReachedLimit{{}} }, "limit parked", "InboxParked LimitReached"},
	"stuck saga": {func(s *Status, _ *ConsumerStatus) {
		s.Sagas = []SagaCount{{Consumer: "stock", Name: "checkout", Step: "stock", Count: 9}, {Consumer: "stock", Name: "checkout", Step: "payment", Count: 4, Stuck: 1}}
	}, "saga_stuck", "SagaStuck"},
	"anomalies": {func(s *Status, _ *ConsumerStatus) {
		s.Anomalies = []AnomalyGroup{
			{Kind: "mismatch", Consumer: "stock", Topic: "a", Count: 1}, {Kind: "mismatch", Consumer: "stock", Topic: "b", Count: 1},
			{Kind: "skipped", Consumer: "stock", More: true}, {Kind: "rewind", Count: 1},
		}
	}, "skipped rewind mismatch", "BizIDReused OutboxRewound RecordsSkipped"},
}

func (c situation) status() Status {
	s := Status{ActiveRelay: "relay", Consumers: []ConsumerStatus{{Name: "stock", Topics: []string{"orders"}}}}
	c.change(&s, &s.Consumers[0])
	s.Verdict = judge(s, time.Now())
	return s
}

func TestLoudTheVerdictAndDoctorNameEveryKindOfProblem(t *testing.T) {
	t.Parallel()
	untested := maps.Clone(severities)
	for name, c := range situations {
		s := c.status()
		var kinds, summaries, found []string
		for _, p := range s.Verdict.Problems {
			kinds, summaries = append(kinds, p.Kind), append(summaries, p.Summary)
			delete(untested, p.Kind)
		}
		require.Equal(t, c.kinds, strings.Join(kinds, " "), name)
		require.Equal(t, c.kinds == "", s.Verdict.OK, name)
		for _, f := range verdictFindings(s) {
			if f.Level != levelOK {
				found = append(found, f.Detail)
			}
		}
		require.Equal(t, summaries, found, name)
	}
	require.Empty(t, untested)
}

// The gauges of each situation go to promtool, as if they had stayed the same for twenty minutes.
func TestLoudTheAlertsAgreeWithTheVerdict(t *testing.T) {
	t.Parallel()
	type object = map[string]any
	var tests []object
	for name, c := range situations {
		s := c.status()
		require.Equal(t, s.Verdict.OK, c.alerts == "", name)
		var series []object
		for metric, value := range scrape(t, s) {
			series = append(series, object{"series": metric, "values": fmt.Sprintf("%gx20", value)})
		}
		firing := []object{}
		for alert := range strings.FieldsSeq(c.alerts) {
			firing = append(firing, object{"labels": fmt.Sprintf(`{alertname="Pgonce%s"}`, alert), "value": 1})
		}
		tests = append(tests, object{"name": name, "interval": "1m", "input_series": series, "promql_expr_test": []object{
			{"expr": `group by (alertname) (ALERTS{alertstate="firing"})`, "eval_time": "20m", "exp_samples": firing},
		}})
	}
	rules, err := filepath.Abs("../deploy/prometheus/alerts.yml")
	require.NoError(t, err)
	encoded, err := json.Marshal(object{"rule_files": []string{rules}, "tests": tests})
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "tests.yml")
	require.NoError(t, os.WriteFile(file, encoded, 0o600))
	out, err := exec.CommandContext(t.Context(), testenv.Program(t, "promtool"), "test", "rules", file).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

// scrape returns the gauges of a status, under the names that Prometheus gives them.
func scrape(t *testing.T, s Status) map[string]float64 {
	t.Helper()
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	require.NoError(t, err)
	_, err = observe(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)), true, func(context.Context) (Status, error) {
		switch {
		case len(s.Unreadable) == 0:
			return s, nil
		case s.Unreadable[0].Outbox:
			return s, os.ErrClosed
		}
		return s, ErrPartial
	})
	require.NoError(t, err)
	families, err := registry.Gather()
	require.NoError(t, err)
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			labels := []string{`job="orders"`}
			for _, l := range m.GetLabel() {
				labels = append(labels, fmt.Sprintf("%s=%q", l.GetName(), l.GetValue()))
			}
			values[family.GetName()+"{"+strings.Join(labels, ",")+"}"] = m.GetGauge().GetValue()
		}
	}
	return values
}

func TestAProblemSaysSinceWhenAndWhatToRun(t *testing.T) {
	t.Parallel()
	now := time.Date(2030, 1, 31, 12, 0, 0, 0, time.UTC)
	v := judge(Status{Schema: "shop", ActiveRelay: "relay", Consumers: []ConsumerStatus{{
		Name: "it's; $x", Schema: "stock", Topics: []string{"orders"}, LagUnknown: noBroker,
		Retrying: 20_000, Estimated: []string{"retrying"}, OldestRetryingSeconds: 3600,
	}}}, now)
	require.Equal(t, now.Add(-time.Hour), v.Problems[0].Since)
	require.Contains(t, v.Problems[0].Summary, "about 20000 retrying")
	require.Equal(t, `relay parked groups --consumer 'it'\''s; $x' --schema shop --consumer-schema stock`, v.Problems[0].Command)
	require.True(t, slices.ContainsFunc(v.Unchecked, func(text string) bool { return strings.Contains(text, "No broker") }))
}
