package command

import (
	"bytes"
	"net/http"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

// unruly would clear a terminal, forge a line and reverse the text after it.
const unruly = "a\x1b[2J\nparked\tb\u009b\u202e'; --"

func requireOnlyText(t *testing.T, output string) {
	t.Helper()
	require.False(t, strings.ContainsFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }), "%q", output)
	require.NotContains(t, output, "\nparked  b")
}

func states(messages []admin.Message) (list []string) {
	for _, m := range messages {
		list = append(list, m.State+" "+m.BizID)
	}
	return list
}

func TestAnOperatorDiscardsAnEventThatTheBrokerRefuses(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	huge := bytes.Repeat([]byte(unruly), 100_000)
	ids := s.enqueue(
		outbox.Event{Key: unruly, BizID: "huge", Payload: huge, ContentType: "text/plain", Headers: map[string]string{"note": unruly}},
		outbox.Event{Key: unruly, BizID: "behind"},
		outbox.Event{Key: "other", BizID: "free"},
		outbox.Event{BizID: "later", Delay: time.Hour},
	)
	running := s.start("relay")
	c := s.consume(s.pool, nil)
	s.awaitDrained(1, 1)
	require.Equal(t, []string{"free"}, c.await(t, 1))
	running.await("/metrics", http.StatusOK, "pgonce_outbox_parked 1", "pgonce_outbox_held 1", "pgonce_outbox_scheduled 1",
		"pgonce_outbox_backlog 0", "pgonce_outbox_oldest_age_seconds 0", "pgonce_outbox_gaps 0", "pgonce_outbox_leased 1")

	listed := decoded[[]admin.Message](s, 0, "parked", "list", "--key", unruly)
	require.Equal(t, []string{"parked huge", "held behind"}, states(listed))
	require.NotEmpty(t, listed[0].Reason)
	require.Empty(t, listed[0].Payload)
	shown := decoded[admin.Message](s, 0, "parked", "show", ids[0])
	require.Equal(t, huge, shown.Payload)
	require.Equal(t, map[string]string{"note": unruly, "content-type": "text/plain"}, shown.Headers)
	for _, line := range []string{"parked list", "parked list --json", "parked show", "trace huge --json"} {
		requireOnlyText(t, s.expect(0, strings.Fields(line)...).stdout)
	}

	require.Contains(t, s.expect(0, "parked", "retry", "--topic", s.topic).stdout, "retried: 1")
	s.awaitDrained(1, 1)
	s.expect(exitNo, "parked", "discard", "--all", "--topic", "another", "--reason", "wrong topic")
	discarded := s.expect(0, "parked", "discard", "--key", unruly, "--reason", "sent by post", "--by", "on-call", "--json")
	require.JSONEq(t, `{"discarded": 1}`, discarded.stdout)
	require.Contains(t, discarded.stderr, `promise "Complete"`)
	require.Equal(t, []string{"free", "behind"}, c.await(t, 2))
	s.awaitDrained(0, 0)
	require.Regexp(t, `Z  discarded .* by on-call: sent by post\n$`, s.expect(0, "trace", "huge").stdout)
	s.expect(exitNo, "replay", "--id", ids[0])
	s.expect(exitNo, "parked", "show")
}

func TestAnEventParkedByHandHoldsItsKeyUntilRetried(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ids := s.enqueue(outbox.Event{Key: "k", BizID: "first"}, outbox.Event{Key: "k", BizID: "second"}, outbox.Event{BizID: "free"})
	s.expect(exitNo, "parked", "park", ids[1])
	s.expect(0, "parked", "park", ids[0], "--reason", "looks wrong")
	require.Contains(t, s.expect(exitFailed, "parked", "discard", "--all", "--reason", "too early").stderr, "let a relay run")

	s.start("relay")
	c := s.consume(s.pool, nil)
	s.awaitDrained(1, 1)
	require.Equal(t, []string{"free"}, c.await(t, 1))
	s.expect(0, "parked", "retry", "--all")
	require.Equal(t, []string{"free", "first", "second"}, c.await(t, 3))
}

func TestEventsOfATopicThatWillNeverExistCanBeParkedAndDiscarded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.topic = testenv.TopicName(t)
	s.enqueue(outbox.Event{Key: "k", BizID: "first"}, outbox.Event{Key: "k", BizID: "second"})
	s.start("relay")
	testenv.Eventually(t, "the events to be set aside", func() bool { return len(decoded[[]admin.Message](s, 0, "parked", "list")) == 2 })
	require.Equal(t, int64(2), s.status().Pending)
	require.Regexp(t, `error +topic +topic `+s.topic+` is missing`, s.expect(exitNo, "doctor", s.kafkaFlag()).stdout)

	require.Contains(t, s.expect(0, "parked", "park", "--topic", s.topic).stdout, "parked: 1")
	s.awaitDrained(1, 1)
	require.Contains(t, s.expect(0, "parked", "discard", "--topic", s.topic, "--waiting", "--reason", "a typo").stdout, "discarded: 2")
	s.awaitDrained(0, 0)
}

func TestAnOperatorRetriesAndDiscardsInAnInbox(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	longKey := strings.Repeat("k", 300)
	s.enqueue(
		outbox.Event{Key: "a", BizID: "a1", Payload: []byte(unruly)}, outbox.Event{Key: "a", BizID: "a2"},
		outbox.Event{Key: longKey, BizID: "b1"}, outbox.Event{Key: longKey, BizID: "b2"},
	)
	c := s.consume(s.pool, map[string]string{"a1": unruly, "b1": "no such product"})
	running := s.start("relay")
	running.await("/metrics", http.StatusOK,
		`pgonce_inbox_parked{consumer="stock"} 2`, `pgonce_inbox_held{consumer="stock"} 2`, `pgonce_inbox_lag{consumer="stock"} 0`)
	require.Regexp(t, `stock +\S+ +`+s.topic+` +2 +0 +2 +\S+Z +0\n`, s.expect(0, "status", s.kafkaFlag()).stdout)
	require.Empty(t, decoded[[]admin.Message](s, 0, "parked", "list"), "the outbox has nothing parked")

	inbox := func(args ...string) []string { return append([]string{"parked", "--consumer", "stock"}, args...) }
	require.Equal(t, []string{"parked b1", "held b2"}, states(decoded[[]admin.Message](s, 0, inbox("list", "--key", longKey)...)))
	shown := decoded[admin.Message](s, 0, inbox("show", "--key", "a")...)
	require.Equal(t, unruly, string(shown.Payload))
	require.Equal(t, "shop", shown.Headers["ce_source"])
	requireOnlyText(t, s.expect(0, inbox("show", "--key", "a")...).stdout)

	c.accept("a1")
	require.Contains(t, s.expect(0, inbox("retry", "--key", "a")...).stdout, "retried: 1")
	require.Equal(t, []string{"a1", "a2"}, c.await(t, 2))
	require.Contains(t, s.expect(0, inbox("discard", "--all", "--reason", "test order")...).stderr, "never applied")
	require.Equal(t, []string{"a1", "a2", "b2"}, c.await(t, 3))
	require.Regexp(t, `discarded +consumer stock .* by \S+@\S*: test order \(.*no such product`, s.expect(0, "trace", "b1").stdout)
}

func TestAMessageThatCrashesItsConsumerIsParkedOnArrival(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.consume(s.pool, nil).stop()
	park := []string{"parked", "park", "--consumer", "stock", "--biz-id", "crasher"}
	require.Contains(t, s.expect(exitNo, park...).stderr, "needs --source, --type and --biz-id")
	park = append(park, "--source", "shop", "--type", "order.placed")
	s.expect(0, park...)
	list := func() []string {
		return states(decoded[[]admin.Message](s, 0, "parked", "list", "--consumer", "stock"))
	}
	require.Equal(t, []string{"intercepted crasher"}, list())

	s.enqueue(outbox.Event{Key: "k", BizID: "crasher"}, outbox.Event{Key: "k", BizID: "behind"})
	s.start("relay")
	c := s.consume(s.pool, nil)
	testenv.Eventually(t, "the message to be parked", func() bool { return strings.Join(list(), ", ") == "parked crasher, held behind" })
	all := s.expect(0, "parked", "retry", "--consumer", "stock", "--all")
	require.Equal(t, "retried: 0\n", all.stdout)
	require.Contains(t, all.stderr, "intercepted messages were not retried")
	s.expect(0, "parked", "retry", "--consumer", "stock", "--biz-id", "crasher")
	require.Equal(t, []string{"crasher", "behind"}, c.await(t, 2))
	testenv.Eventually(t, "the handlers to commit", func() bool { return len(list()) == 0 })
	s.expect(exitNo, park...)
}

func TestAnOperatorChoosesAmongPayloadsOfOneOperation(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`
		INSERT INTO {schema}.inbox_consumer (consumer) VALUES ('stock');
		INSERT INTO {schema}.inbox_aside (consumer, topic, key, source, type, biz_id, occurrence, message_id, parked_at, unprovable, payload)
		SELECT 'stock', 'orders', 'k', 'shop', 'placed', 'order-1', '', 'm', now(), true, unnest(ARRAY['one', NULL]::bytea[])`)
	parked := func(code int, args ...string) result {
		return s.expect(code, append([]string{"parked", "--consumer", "stock"}, args...)...)
	}
	require.Regexp(t, `(?s)SEQ.*Z +1 .*Z +2\b.*choose among them with --seq`, parked(0, "list").stdout)
	require.Contains(t, parked(0, "show", "m").stderr, "choose with --seq")
	require.Contains(t, parked(0, "show", "--seq", "2").stdout, "this is a tombstone")
	require.Contains(t, parked(exitNo, "retry", "--seq", "1").stderr, "need --force")
	parked(exitMistake, "discard", "--seq", "0", "--all", "--reason", "an unset variable")
	require.Equal(t, "discarded: 1\n", parked(0, "discard", "--seq", "2", "--reason", "a repeat").stdout)
	require.Equal(t, "retried: 1\n", parked(0, "retry", "--seq", "1", "--force").stdout)
}

func TestAMessageWhoseClaimIsDeletedWhileItIsParkedIsAppliedAtMostOnce(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.enqueue(outbox.Event{Key: "a", BizID: "retried"}, outbox.Event{Key: "b", BizID: "discarded"})
	s.start("relay")
	c := s.consume(s.pool, map[string]string{"retried": "not yet", "discarded": "not yet"})
	aside := func() int { return len(decoded[[]admin.Message](s, 0, "parked", "list", "--consumer", "stock")) }
	testenv.Eventually(t, "both to be parked", func() bool { return aside() == 2 })
	s.awaitDrained(0, 0)
	c.accept("retried")
	c.accept("discarded")

	s.exec(`DELETE FROM {schema}.inbox`)
	s.expect(0, "parked", "discard", "--consumer", "stock", "--biz-id", "discarded", "--reason", "refunded")
	s.expect(0, "replay", "--all")
	// Each of these comes after the replay of its key.
	s.enqueue(outbox.Event{Key: "a", BizID: "after-a"}, outbox.Event{Key: "b", BizID: "after-b"})
	testenv.Eventually(t, "the replay to be read", func() bool {
		return strings.Contains(s.expect(0, "parked", "list", "--consumer", "stock").stdout, "after-a")
	})
	s.expect(0, "parked", "retry", "--consumer", "stock", "--all")
	testenv.Eventually(t, "nothing to be aside", func() bool { return aside() == 0 })
	require.ElementsMatch(t, []string{"retried", "after-a", "after-b"}, c.await(t, 3))
}
