package admin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/shell"
)

// Verdict says whether anything needs a person. Status, Doctor, the gauges and the
// dashboard all take it from one function.
type Verdict struct {
	// OK is true if there is no problem.
	OK bool `json:"ok"`
	// Summary is one line for people.
	Summary string `json:"summary"`
	// Problems has the critical ones first.
	Problems []Problem `json:"problems"`
	// Unchecked says what the verdict could not take into account, for want of a setting.
	Unchecked []string `json:"unchecked"`
}

// Problem is one thing that needs a person.
type Problem struct {
	// Kind is one of:
	//   - "database", "broker", "lag_unknown": it cannot be read;
	//   - "no_outbox": a pattern of a [Fleet] matches none;
	//   - "no_relay", "relay_frozen": no relay has the lease, or it has stopped renewing it;
	//   - "cannot_publish": the relay has been unable to reach a broker, topic or partition for 5 seconds;
	//   - "outbox_stalled": an event has been due for over a minute;
	//   - "ticks_overdue", "recurring_invalid": a tick has been due for over a minute, or a recurring event has no valid schedule;
	//   - "consumer_down": messages have waited a minute, in which the consumer has taken none, or a reader is away;
	//   - "consumer_stalled": the consumer is over five minutes behind, at the broker or with messages that are aside;
	//   - "topic_unread": the relay excludes a topic that no reader reads;
	//   - "parked": messages are parked, and others may be held behind them;
	//   - "retrying": a message has been failing for over five minutes;
	//   - "reprocess_unfinished": a reprocess has held its keys for over a minute without starting;
	//   - "paused", "limit", "breaker_open": see ConsumerStatus.Pauses, Limits and Breakers;
	//   - "saga_stuck": sagas have taken no step for longer than their saga.Options.StuckAfter;
	//   - "skipped", "mismatch", "rewind": see [Anomaly].
	Kind string `json:"kind"`
	// Severity is "critical" where messages are lost or none flow, and else "warning".
	Severity string `json:"severity"`
	// Database and Schema are set only in the verdict of a [Fleet].
	Database string `json:"database,omitempty"`
	Schema   string `json:"schema,omitempty"`
	// Consumer is empty for a problem of the outbox, a database or the broker.
	Consumer string `json:"consumer,omitempty"`
	Summary  string `json:"summary"`
	// Since is zero where nobody has noted when it began.
	Since time.Time `json:"since,omitzero"`
	// NextStep says what to do, and Command is where to start. It is quoted for a
	// shell, and needs the same databases and brokers in its environment.
	NextStep string `json:"next_step"`
	Command  string `json:"command"`
}

// The alerts in deploy/prometheus have the same thresholds, or read the verdict's own gauge.
const (
	frozenAfter        = 2 * time.Second
	cannotPublishAfter = 5 * time.Second
	outboxStalledAfter = time.Minute
	downAfter          = time.Minute
	behindAfter        = 5 * time.Minute
	retryingAfter      = 5 * time.Minute
	unfinishedAfter    = time.Minute
)

const (
	kindDatabase        = "database"
	kindBroker          = "broker"
	kindLagUnknown      = "lag_unknown"
	kindNoRelay         = "no_relay"
	kindRelayFrozen     = "relay_frozen"
	kindCannotPublish   = "cannot_publish"
	kindOutboxStalled   = "outbox_stalled"
	kindConsumerDown    = "consumer_down"
	kindConsumerStalled = "consumer_stalled"
	kindParked          = "parked"
	kindRetrying        = "retrying"
	kindUnfinished      = "reprocess_unfinished"
	kindPaused          = "paused"
	kindBreakerOpen     = "breaker_open"
	kindLimit           = "limit"
	kindTopicUnread     = "topic_unread"
	kindSagaStuck       = "saga_stuck"

	kindTicksOverdue     = "ticks_overdue"
	kindRecurringInvalid = "recurring_invalid"

	critical = "critical"
	warning  = "warning"
)

// severities has every kind of problem.
var severities = map[string]string{
	kindDatabase: critical, kindBroker: critical, kindNoRelay: critical, kindRelayFrozen: critical, kindCannotPublish: critical,
	kindOutboxStalled: critical, kindConsumerDown: critical, kindConsumerStalled: critical, kindLimit: critical,
	kindTicksOverdue: critical, kindRecurringInvalid: critical,
	kindSkipped: critical, kindRewind: critical,
	kindSagaStuck:  warning,
	kindLagUnknown: warning, kindParked: warning, kindRetrying: warning, kindUnfinished: warning, kindPaused: warning, kindBreakerOpen: warning, kindMismatch: warning,
	kindTopicUnread: warning,
}

// judge decides from a status alone. now serves only to turn ages into times.
func judge(s Status, now time.Time) Verdict {
	j := judgement{Status: s, now: now, problems: []Problem{}}
	j.reach()
	if !slices.ContainsFunc(s.Unreadable, func(u UnreadableDatabase) bool { return u.Outbox }) {
		j.outbox()
		j.readers()
		j.recurring()
	}
	v := Verdict{Unchecked: []string{}}
	for _, c := range s.Consumers {
		j.consumer(c)
		if c.LagUnknown == noBroker && len(c.Topics) > 0 {
			v.Unchecked = []string{"No broker is given, so a consumer that is behind or down may go unnoticed."}
		} else if c.LagUnknown == notKafka && len(c.Topics) > 0 {
			v.Unchecked = []string{"Lag is read only from Kafka, so watch " + s.OtherBroker + "'s queues for a consumer that is behind or down."}
		}
	}
	j.sagas()
	j.anomalies()
	return v.with(j.problems)
}

// judge is the function judge, with commands that choose this Admin's outbox.
func (a *Admin) judge(s Status) Verdict {
	v := judge(s, time.Now())
	for i := range v.Problems {
		v.Problems[i].Command += a.choice
	}
	return v
}

// with completes a verdict that has only Unchecked.
func (v Verdict) with(problems []Problem) Verdict {
	slices.SortStableFunc(problems, func(a, b Problem) int { return cmp.Compare(a.Severity, b.Severity) }) // "critical" sorts first
	switch v.Problems = append([]Problem{}, problems...); len(v.Problems) {
	case 0:
		v.OK, v.Summary = true, "Nothing needs a person."
	case 1:
		v.Summary = "1 problem needs a person."
	default:
		v.Summary = fmt.Sprintf("%d problems need a person.", len(v.Problems))
	}
	return v
}

// judgement collects the problems of one status.
type judgement struct {
	Status
	now      time.Time
	problems []Problem
}

// add completes p, whose Command is relay with the given arguments.
func (j *judgement) add(p Problem, args ...string) {
	if j.Schema != "" && j.Schema != schema.Default {
		args = append(args, "--schema", j.Schema)
	}
	// A command about the outbox may look at the consumers too.
	for _, c := range j.Consumers {
		if c.Schema != j.Schema && (c.Name == p.Consumer || p.Consumer == "") {
			args = append(args, "--consumer-schema", c.Schema)
			break
		}
	}
	p.Severity, p.Command = severities[p.Kind], "relay "+shell.Join(args...)
	j.problems = append(j.problems, p)
}

func (j *judgement) ago(seconds float64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	return j.now.Add(-duration(seconds)).UTC().Truncate(time.Second)
}

func duration(seconds float64) time.Duration {
	return time.Duration(min(seconds, 1e9) * float64(time.Second)).Round(time.Second)
}

func exceeds(seconds float64, limit time.Duration) bool { return seconds > limit.Seconds() }

// count writes a count, given its JSON name, and says if it is an estimate.
func count(n int64, name string, estimated []string) string {
	if slices.Contains(estimated, name) {
		return fmt.Sprintf("about %d", n)
	}
	return fmt.Sprint(n)
}

func (j *judgement) reach() {
	for _, u := range j.Unreadable {
		whose := "a consumer's"
		if u.Outbox {
			whose = "the outbox's"
		}
		j.add(Problem{Kind: kindDatabase, Summary: whose + " database cannot be read: " + u.Error,
			NextStep: "Check that PostgreSQL is up, and the URL and the grants. Nothing is known about what is in it."}, "doctor")
	}
	if j.BrokerError != "" {
		j.add(Problem{Kind: kindBroker, Summary: j.brokerName() + " cannot be reached: " + j.BrokerError,
			NextStep: "Check that " + j.brokerName() + " is up, and its addresses, TLS settings and credentials. Events wait in the outbox meanwhile."}, "doctor")
	}
}

func (j *judgement) outbox() {
	pending := count(j.Pending, "pending", j.Estimated)
	if j.ActiveRelay == "" && !j.WithoutRelay {
		nextStep := "Start `relay run`. If one is running, its /readyz says what it waits for."
		if len(j.Readers) > 0 {
			nextStep += " If the outbox is to have only readers from now on, run `relay readers drop --relay`."
		}
		j.add(Problem{Kind: kindNoRelay, Summary: fmt.Sprintf("no relay is active, and %s events are pending", pending), Since: j.ago(j.OldestPendingSeconds),
			NextStep: nextStep}, "doctor")
	} else if exceeds(j.RelayOverdueSeconds, frozenAfter) {
		j.add(Problem{Kind: kindRelayFrozen, Summary: "relay " + j.ActiveRelay + " has stopped renewing its lease", Since: j.ago(j.RelayOverdueSeconds),
			NextStep: "It is frozen, dead or cut off from PostgreSQL. A standby takes over when the lease ends. Without one, restart it."}, "doctor")
	}
	lasting := slices.DeleteFunc(slices.Clone(j.RelayTrouble), func(t RelayTrouble) bool { return !exceeds(t.Seconds, cannotPublishAfter) })
	if len(lasting) > 0 {
		t := lasting[0]
		// A broker comes first, and the partitions that it holds up should be named too.
		named := convert(lasting[:min(len(lasting), 5)], RelayTrouble.target)
		summary := "the relay cannot publish to " + strings.Join(named, ", ")
		if others := len(lasting) - len(named) + j.RelayTroubleOmitted; others > 0 {
			summary += fmt.Sprintf(" and %d more", others)
		}
		j.add(Problem{Kind: kindCannotPublish, Summary: summary + ": " + t.Error, Since: j.ago(t.Seconds),
			NextStep: "Bring the broker back, or create the topic. The events that wait then go out by themselves."}, "doctor")
	}
	if exceeds(j.OldestPendingSeconds, outboxStalledAfter) {
		j.add(Problem{Kind: kindOutboxStalled, Since: j.ago(j.OldestPendingSeconds),
			Summary:  fmt.Sprintf("the outbox has %s pending, the oldest for %s", pending, duration(j.OldestPendingSeconds)),
			NextStep: "Check the relay, " + j.brokerName() + " and the topics. A replay that is going out counts with its events' first age."}, "doctor")
	}
	if j.Parked > 0 {
		j.add(Problem{Kind: kindParked, Since: j.ParkedSince,
			Summary:  fmt.Sprintf("the outbox has %s parked and %s held", count(j.Parked, "parked", j.Estimated), count(j.Held, "held", j.Estimated)),
			NextStep: mendThenRetry}, "parked", "groups")
	}
}

const mendThenRetry = "See the causes, mend each, then retry or discard its group."

func (t RelayTrouble) target() string {
	switch {
	case t.Topic == "":
		return strings.TrimSpace("broker " + t.Broker)
	case t.Partition != nil:
		return fmt.Sprintf("partition %d of topic %s", *t.Partition, t.Topic)
	}
	return "topic " + t.Topic
}

func (j *judgement) consumer(c ConsumerStatus) {
	add := func(kind string, since time.Time, summary, nextStep string, args ...string) {
		j.add(Problem{Kind: kind, Consumer: c.Name, Summary: "consumer " + c.Name + " " + summary, Since: since, NextStep: nextStep}, args...)
	}
	groups := []string{"parked", "groups", "--consumer", c.Name}
	held := count(c.Held, "held", c.Estimated)

	if _, ok := slowest(j.Readers, c.Name); ok {
		c.LagSeconds = 0 // It is judged as a reader.
	}
	// A limit, or a pause of the whole consumer, is reason enough for taking nothing. That of
	// a type is not: a running consumer sets such messages aside, where they are not overdue.
	paused := slices.ContainsFunc(c.Pauses, func(p Pause) bool { return p.Type == "" })
	waited := max(c.LagSeconds, c.OverdueSeconds)
	down := c.Idle && exceeds(waited, downAfter) && !paused && len(c.Limits) == 0
	if down {
		add(kindConsumerDown, j.ago(waited), fmt.Sprintf("takes no messages, though some have waited for %s", duration(waited)),
			"Start it, or read its log and /readyz. If a message crashes it, stop that one with `relay parked park`.", "doctor")
	}
	if exceeds(c.LagSeconds, behindAfter) {
		add(kindConsumerStalled, j.ago(c.LagSeconds), fmt.Sprintf("is %d messages and %s behind", c.Lag, duration(c.LagSeconds)),
			"If it is neither down nor paused, it is too slow: read its log, or add instances. It must catch up within the topic's retention.", "doctor")
	} else if exceeds(c.OverdueSeconds, behindAfter) && !paused && !down {
		// A busy key's messages are acknowledged once they are aside, so they are no lag.
		add(kindConsumerStalled, j.ago(c.OverdueSeconds),
			fmt.Sprintf("is %s behind with the messages that are aside, of which %s are held", duration(c.OverdueSeconds), held),
			"A key's messages run one after another, so more instances do not help a busy key. Make its handler faster, raise the limits of its policy, or let the backlog drain.",
			"parked", "list", "--consumer", c.Name)
	}
	if c.LagUnknown != "" && c.LagUnknown != noBroker && c.LagUnknown != readsAnotherOutbox && c.LagUnknown != notKafka && len(c.Topics) > 0 && j.BrokerError == "" {
		add(kindLagUnknown, time.Time{}, "has a lag that cannot be read: "+c.LagUnknown, "Mend that, or a stall will go unnoticed.", "doctor")
	}
	if len(c.Limits) > 0 {
		l := c.Limits[0]
		add(kindLimit, l.Since, fmt.Sprintf("has reached %s at key %s of topic %s, so its partition waits", l.Setting, l.Key, l.Topic),
			"Retry or discard what is stuck, or raise the limit.", groups...)
	}
	if len(c.Breakers) > 0 {
		b := c.Breakers[0]
		summary := "has the breaker of type " + b.Type + " open"
		if b.Group != "" {
			summary += " for group " + b.Group
		}
		if c.OpenBreakers > 1 {
			summary += fmt.Sprintf(", and %d more", c.OpenBreakers-1)
		}
		add(kindBreakerOpen, b.Since, summary, "See the cause, and bring back what the handler calls. The messages then go on by themselves.", groups...)
	}
	if c.Parked > 0 {
		add(kindParked, c.ParkedSince, fmt.Sprintf("has %s parked and %s held", count(c.Parked, "parked", c.Estimated), held), mendThenRetry, groups...)
	}
	if exceeds(c.OldestRetryingSeconds, retryingAfter) {
		add(kindRetrying, j.ago(c.OldestRetryingSeconds),
			fmt.Sprintf("has %s retrying, the oldest for %s, and %s held", count(c.Retrying, "retrying", c.Estimated), duration(c.OldestRetryingSeconds), held),
			"See the cause and mend it. To give such a message up, discard it with --waiting.", groups...)
	}
	if exceeds(c.UnfinishedReprocessSeconds, unfinishedAfter) {
		add(kindUnfinished, j.ago(c.UnfinishedReprocessSeconds),
			fmt.Sprintf("has an unfinished reprocess, which has held its keys for %s", duration(c.UnfinishedReprocessSeconds)),
			"Unless that `relay reprocess` is still running, run it again with the same flags. Retry and discard leave its messages alone.",
			"parked", "list", "--consumer", c.Name)
	}
	for _, p := range c.Pauses {
		summary, resume := "is paused", []string{"resume", "--consumer", c.Name}
		if p.Type != "" {
			summary, resume = "has type "+p.Type+" paused", append(resume, "--type", p.Type)
		}
		if p.By != "" {
			summary += " by " + p.By
		}
		add(kindPaused, p.Since, strings.TrimSuffix(summary+": "+p.Reason, ": "), "Resume it once the reason is gone.", resume...)
	}
}

// anomalies makes one problem of each kind and consumer, however many topics it has.
func (j *judgement) anomalies() {
	var sums []AnomalyGroup
	for _, g := range j.Anomalies {
		i := slices.IndexFunc(sums, func(sum AnomalyGroup) bool { return sum.Kind == g.Kind && sum.Consumer == g.Consumer })
		if i < 0 {
			sums = append(sums, g)
			continue
		}
		sums[i].Count, sums[i].More = sums[i].Count+g.Count, sums[i].More || g.More
		if g.Since.Before(sums[i].Since) {
			sums[i].Since = g.Since
		}
	}
	for _, g := range sums {
		n := fmt.Sprint(max(g.Count, 1))
		if g.More {
			n += " or more"
		}
		summary, args := "the outbox's database has gone back to an earlier state", []string{"anomalies", "list", g.Kind}
		switch g.Kind {
		case kindSkipped:
			summary = fmt.Sprintf("consumer %s has missed %s records, which left the broker or the outbox unread", g.Consumer, n)
		case kindMismatch:
			summary = fmt.Sprintf("consumer %s got %s messages that reuse an identity for another payload", g.Consumer, n)
		}
		if g.Consumer != "" {
			args = append(args, "--consumer", g.Consumer)
		}
		nextStep := strings.ReplaceAll(g.NextStep, "NAME", shell.Join(g.Consumer))
		j.add(Problem{Kind: g.Kind, Consumer: g.Consumer, Summary: summary, Since: g.Since, NextStep: nextStep}, args...)
	}
}
