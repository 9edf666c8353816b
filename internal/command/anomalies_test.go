package command

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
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

func TestLoudAnOperatorAppliesOneParkedMismatchAndDiscardsAnother(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	stock := s.consumeWith(s.pool, nil, inbox.Config{ParkMismatches: true})
	s.start("relay")
	update := func(bizID, payload string) outbox.Event {
		return outbox.Event{Key: "k", BizID: bizID, Payload: []byte(payload)}
	}
	ids := s.enqueue(update("order-1", "first"), update("order-1", "second"), update("order-1", "third"), update("order-2", "next"))
	list := func() []admin.Message { return decoded[[]admin.Message](s, 0, "parked", "list", "--consumer", "stock") }
	var aside []admin.Message
	testenv.Eventually(t, "all but the first payload to be aside", func() bool {
		aside = list()
		return len(aside) == 3
	})
	for i, state := range []string{"parked", "parked", "held"} {
		require.Equal(t, []any{state, ids[i+1], state == "parked"}, []any{aside[i].State, aside[i].ID, aside[i].Unprovable})
	}
	onOne := func(code, i int, args ...string) result {
		t.Helper()
		return s.expect(code, append([]string{"parked", "--consumer", "stock", "--seq", strconv.FormatInt(aside[i].Seq, 10)}, args...)...)
	}
	require.Contains(t, onOne(0, 1, "show").stdout, "third")

	onOne(exitNo, 0, "retry")
	onOne(0, 0, "retry", "--force")
	stock.await(t, 2)
	testenv.Eventually(t, "the retried one to leave the list", func() bool { return len(list()) == 2 })
	onOne(0, 1, "discard", "--by", "on-call", "--reason", "it repeats the second")
	testenv.Eventually(t, "the held one to go ahead", func() bool { return len(list()) == 0 })
	stock.stop()
	require.Equal(t, []string{"first", "second", "next"}, stock.payloads)
	require.Equal(t, admin.ReconcileReport{Checked: 4, Applied: 3, Discarded: 1}, decoded[admin.ReconcileReport](s, 0, "reconcile", "--consumer", "stock"))

	var reported []string
	for _, one := range decoded[[]admin.Anomaly](s, 0, "anomalies", "list", "mismatch") {
		require.Contains(t, one.Detail, "so it was parked")
		reported = append(reported, one.ID)
	}
	require.ElementsMatch(t, ids[1:3], reported)
	require.Equal(t, "cleared: 2\n", s.expect(0, "anomalies", "clear", "mismatch", "--consumer", "stock").stdout)
	require.Empty(t, s.status().Anomalies)
}
