package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
)

func TestLoudStatusShowsAnomaliesUntilAnOperatorClearsThem(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	require.Contains(t, s.expect(0, "status", "--json").stdout, `"anomalies": []`)
	s.exec(`
		INSERT INTO {schema}.inbox_skipped (consumer, topic, partition, first_offset, records, cause)
		VALUES ('stock', 'orders', 0, 3, 27, 'retention'), ('stock', 'refunds', 0, 3, NULL, 'recreated');
		INSERT INTO {schema}.inbox_mismatch (consumer, topic, key, source, type, biz_id, occurrence, message_id, payload_hash, parked, origin)
		VALUES ('stock', 'orders', 'k', 'shop', 'placed', 'order-1', '', e'\x1b[2J', 1, false, '');
		INSERT INTO {schema}.outbox_rewind (read_up_to, rewound_to) VALUES (90, 70)`)

	status := s.expect(0, "status").stdout
	for _, line := range []string{
		`skipped +27 +stock +\S+ +orders`, `skipped +unknown +stock +\S+ +refunds`, `mismatch +1 +stock +\S+ +orders`, `rewind +1 `,
		`skipped: .*relay reconcile`, `mismatch: .*relay anomalies clear`, `rewind: .*relay anomalies clear`,
	} {
		require.Regexp(t, "(?m)^"+line, status)
	}
	require.EqualValues(t, 27, s.status().Anomalies[0].Count)
	require.Regexp(t, `mismatch +consumer stock`, s.expect(0, "trace", "order-1").stdout)
	listed := s.expect(0, "anomalies", "list").stdout
	require.Contains(t, listed, "27 unread from offset 3")
	require.NotContains(t, listed, "\x1b")
	require.Equal(t, "order-1", decoded[[]admin.Anomaly](s, 0, "anomalies", "list", "mismatch")[0].BizID)

	require.Contains(t, s.expect(exitMistake, "anomalies", "clear").stderr, "nothing is chosen")
	require.Contains(t, s.expect(exitMistake, "anomalies", "clear", "", "--all").stderr, "give skipped, mismatch or rewind")
	require.Contains(t, s.expect(exitMistake, "anomalies", "clear", "lost").stderr, "give skipped, mismatch or rewind")
	require.Equal(t, "cleared: 1\n", s.expect(0, "anomalies", "clear", "skipped", "--consumer", "stock", "--topic", "orders").stdout)
	require.Len(t, s.status().Anomalies, 3)
	require.Equal(t, map[string]int{"cleared": 3}, decoded[map[string]int](s, 0, "anomalies", "clear", "--all"))
	s.expect(exitNo, "anomalies", "clear", "--all")
	require.NotContains(t, s.expect(0, "status").stdout, "ANOMALY")
	require.Equal(t, "[]\n", s.expect(0, "anomalies", "list", "--json").stdout)
}
