package command

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPauseAndResumeShowInTheStatus(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`INSERT INTO {schema}.inbox_consumer (consumer, handled, ignored) VALUES ('stock', '{placed,paid}', '{viewed}'), ('till', '{}', '{}')`)
	for want, args := range map[string][]string{
		"--consumer":           {"pause"},
		"has never run":        {"pause", "--consumer", "stok"},
		`it handles ["placed"`: {"pause", "--consumer", "stock", "--type", "plcaed"},
		"no handler for type":  {"resume", "--consumer", "stock", "--type", "plcaed"},
		"ignores type":         {"pause", "--consumer", "stock", "--type", "viewed"},
		"leave the type out":   {"pause", "--consumer", "stock", "--type", "*"},
		"give a value":         {"pause", "--consumer", "stock", "--type", ""},
		"only calls Once":      {"pause", "--consumer", "till"},
	} {
		require.Contains(t, s.expect(exitMistake, args...).stderr, want)
	}
	s.expect(exitNo, "resume", "--consumer", "stock")

	s.expect(0, "pause", "--consumer", "stock", "--type", "paid", "--by", "on-call", "--reason", "bad deploy")
	require.Equal(t, false, decoded[map[string]any](s, 0, "pause", "--consumer", "stock", "--type", "paid")["changed"])
	s.expect(0, "pause", "--consumer", "stock")
	pauses := s.status().Consumers[0].Pauses
	require.Len(t, pauses, 2)
	require.Equal(t, []string{"", "paid", "on-call", "bad deploy"}, []string{pauses[0].Type, pauses[1].Type, pauses[1].By, pauses[1].Reason})

	require.Contains(t, s.expect(exitMistake, "resume", "--consumer", "stock", "--type", "placed").stderr, "all of consumer")
	require.Equal(t, "resumed: 2\n", s.expect(0, "resume", "--consumer", "stock").stdout)
	require.Empty(t, s.status().Consumers[0].Pauses)
}

func TestStatusLeavesOutTheLimitsOfADeadInstance(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`INSERT INTO {schema}.inbox_consumer (consumer) VALUES ('stock');
		INSERT INTO {schema}.inbox_limit (consumer, setting, topic, key, expires_at)
		VALUES ('stock', 'MaxHeldPerKey', 'orders', 'live', now() + interval '1 hour'), ('stock', 'MaxHeldPerKey', 'orders', 'dead', now())`)
	limits := s.status().Consumers[0].Limits
	require.Len(t, limits, 1)
	require.Equal(t, "live", limits[0].Key)
}
