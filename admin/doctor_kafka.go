package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/kafka"
	"github.com/pgonce/pgonce/relay"
)

const (
	day = 24 * time.Hour
	// recordOverhead covers a record's key, pgonce's headers and the batch around it.
	recordOverhead = 4096
)

func (a *Admin) topicsInUse(ctx context.Context) ([]string, []consumer, error) {
	topics, err := a.own.outbox().RecentTopics(ctx)
	if err != nil {
		return nil, nil, err
	}
	consumers, err := a.consumers(ctx)
	for _, c := range consumers {
		topics = append(topics, c.Topics...)
	}
	return topics, consumers, err
}

func (a *Admin) checkKafka(ctx context.Context, d DoctorOptions, topics []string, consumers []consumer) []Finding {
	if a.kafka == nil && a.other.Name != "" {
		return []Finding{a.checkOtherBroker(ctx)}
	} else if a.kafka == nil {
		return []Finding{finding(levelWarning, "kafka", "no broker is given, so no topic is checked", "set KAFKA_BROKERS")}
	}
	for _, name := range d.Topics {
		topics = append(topics, strings.TrimSpace(name))
	}
	slices.Sort(topics)
	described, err := kafka.DescribeTopics(ctx, *a.kafka, slices.Compact(topics)...)
	if err != nil {
		return []Finding{finding(levelError, "kafka", err.Error(), "check that Kafka is up, and its addresses, TLS and SASL settings")}
	}
	findings := []Finding{finding(levelOK, "kafka", "a broker answers", "")}
	for _, t := range described {
		findings = append(findings, judgeTopic(t, d, consumers)...)
	}
	return findings
}

// shortestRetention is that of the topic's consumers, or else unknown.
func shortestRetention(topic string, consumers []consumer, unknown time.Duration) time.Duration {
	var shortest time.Duration
	for _, c := range consumers {
		if slices.Contains(c.Topics, topic) && (shortest <= 0 || 0 < c.Retention && c.Retention < shortest) {
			shortest = c.Retention
		}
	}
	return cmp.Or(shortest, unknown)
}

func judgeTopic(t kafka.TopicInfo, d DoctorOptions, consumers []consumer) []Finding {
	if errors.Is(t.Err, relay.ErrTopicUnavailable) {
		return []Finding{finding(levelError, "topic", "topic "+t.Name+" is missing or forbidden, so its events wait",
			"create it, or grant this user Describe and Write on it")}
	} else if t.Err != nil {
		return []Finding{finding(levelWarning, "topic", t.Err.Error(), "grant this user DescribeConfigs on the topic, and run doctor again")}
	}

	replication := finding(levelOK, "replication",
		fmt.Sprintf("topic %s has %d replicas, of which a write needs %d", t.Name, t.Replicas, t.MinInSyncReplicas), "")
	if t.Replicas < 3 || t.MinInSyncReplicas < 2 || t.MinInSyncReplicas >= t.Replicas {
		replication.Level = levelWarning
		replication.Detail += ": the loss of one broker loses events or stops writes"
		replication.Fix = "use replication factor 3 and min.insync.replicas=2"
	}

	needed := cmp.Or(d.MaxEventBytes, 1_000_000) + recordOverhead
	size := finding(levelOK, "size", fmt.Sprintf("topic %s takes %d bytes", t.Name, t.MaxMessageBytes), "")
	if t.MaxMessageBytes < needed {
		size.Level = levelWarning
		size.Detail += ", less than a producer may enqueue: a larger event is parked"
		size.Fix = fmt.Sprintf("set max.message.bytes to %d or more, or lower the outbox's MaxEventBytes", needed)
	}

	claims := shortestRetention(t.Name, consumers, cmp.Or(d.InboxRetention, 90*day))
	retention := finding(levelOK, "retention",
		fmt.Sprintf("topic %s keeps records %s, and inboxes keep claims %s", t.Name, period(t.Retention), period(claims)), "")
	if claims > 0 && (t.Retention < 0 || t.Retention > claims) {
		retention.Level = levelWarning
		retention.Detail += ": a consumer that reads older records parks them as unprovable"
		retention.Fix = "lower the topic's retention.ms, or raise the inbox's retention"
	}
	exists := finding(levelOK, "topic", fmt.Sprintf("topic %s has %d partitions", t.Name, t.Partitions), "")
	return append([]Finding{exists, replication, size, retention}, lossySettings(t)...)
}

// lossySettings names the settings under which Kafka drops records that it has acknowledged.
func lossySettings(t kafka.TopicInfo) (findings []Finding) {
	if t.Compacted {
		findings = append(findings, finding(levelWarning, "compaction",
			"topic "+t.Name+" has cleanup.policy=compact: a consumer that is behind gets only the latest event of each key, "+
				"and nothing reports the earlier ones as lost",
			"set cleanup.policy=delete, unless each event holds its key's whole state; then keep min.compaction.lag.ms above the longest outage of a consumer"))
	}
	if t.RetentionBytes != nil {
		findings = append(findings, finding(levelWarning, "retention size",
			fmt.Sprintf("topic %s has retention.bytes=%d: a partition over that size loses its oldest events, "+
				"however young they are and whether or not they were read", t.Name, *t.RetentionBytes),
			"set retention.bytes=-1, or to more than a partition receives during the longest outage of a consumer"))
	}
	if t.UncleanElections {
		findings = append(findings, finding(levelWarning, "elections",
			"topic "+t.Name+" has unclean.leader.election.enable=true: a replica that is behind can become the leader, "+
				"and the acknowledged events that it lacks are lost",
			"set unclean.leader.election.enable=false; after such an election, run `relay reconcile --repair`"))
	}
	return findings
}

func period(d time.Duration) string {
	switch {
	case d < 0:
		return "for good"
	case d >= 2*day:
		return fmt.Sprintf("for %.4g days", d.Hours()/24)
	}
	return "for " + d.String()
}
