package admin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/kafka"
)

func TestDoctorNamesTopicSettingsThatLoseEvents(t *testing.T) {
	t.Parallel()
	b, brokers := newBooks(t), testenv.Brokers(t)
	b.exec(`DELETE FROM {schema}.inbox_consumer`)
	a := b.admin(b.pool, admin.Config{Kafka: &kafka.Config{Brokers: brokers}})
	for _, c := range []struct {
		settings map[string]string
		want     map[string]string
	}{
		{nil, nil},
		{map[string]string{"cleanup.policy": "compact", "retention.bytes": "5000"},
			map[string]string{"compaction": "cleanup.policy=compact", "retention": "for good"}},
		{map[string]string{"cleanup.policy": "delete, compact", "retention.bytes": "5000"},
			map[string]string{"compaction": "cleanup.policy=compact", "retention size": "retention.bytes=5000"}},
		{map[string]string{"retention.bytes": "0"}, map[string]string{"retention size": "retention.bytes=0"}},
		{map[string]string{"unclean.leader.election.enable": "TRUE"}, map[string]string{"elections": "unclean.leader.election.enable=true"}},
	} {
		topic := testenv.TopicName(t)
		require.NoError(t, stack.CreateTopic(t.Context(), brokers, topic, 1, c.settings))
		details := map[string]string{}
		for _, f := range a.Doctor(t.Context(), admin.DoctorOptions{Topics: []string{topic}}) {
			if f.Level == "warning" {
				details[f.Check] = f.Detail
			}
		}
		for _, check := range []string{"compaction", "retention", "retention size", "elections"} {
			if want, ok := c.want[check]; ok {
				require.Contains(t, details[check], want, c.settings)
				require.Contains(t, details[check], topic)
			} else {
				require.NotContains(t, details, check, c.settings)
			}
		}
	}
}
