package command

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

// This is the incident of docs/operations.md.
func TestAnOperatorHandlesABadDeployByCause(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	refused := map[string]string{}
	var events []outbox.Event
	for i := range 120 {
		bizID := fmt.Sprint("order-", i)
		events = append(events, outbox.Event{Key: bizID, BizID: bizID})
		refused[bizID] = []string{`no price for "sku-%d"`, `no price for "sku-%d"`, "warehouse %d is closed"}[i%3]
		refused[bizID] = fmt.Sprintf(refused[bizID], i)
	}
	s.start("relay")
	s.awaitActive("relay")
	c := s.consume(s.pool, refused)
	awaitCheck := func(code int) {
		testenv.Eventually(t, fmt.Sprint("status --check to exit ", code), func() bool { return command(t, s.env, "status", "--check").code == code })
	}
	awaitCheck(0)
	require.Regexp(t, "^Nothing needs a person", s.expect(0, "status").stdout)
	s.enqueue(append(events, outbox.Event{Key: "order-0", BizID: "behind"})...)
	testenv.Eventually(t, "all to be aside", func() bool { stock := s.status().Consumers[0]; return stock.Parked == 120 && stock.Held == 1 })

	// paste runs what the verdict suggests, with no setting but the database.
	paste := func(kind string) string {
		for _, p := range decoded[admin.Status](s, exitNo, "status", "--check").Verdict.Problems {
			if p.Kind == kind {
				require.NotZero(t, p.Since)
				r := command(t, map[string]string{"DATABASE_URL": s.env["DATABASE_URL"]}, strings.Fields(p.Command)[1:]...)
				require.Zero(t, r.code, r.stderr)
				return r.stdout
			}
		}
		return "no such problem"
	}
	require.Contains(t, s.expect(exitNo, "status", "--check").stdout, "consumer stock has 120 parked and 1 held")
	require.Regexp(t, `stock +80 +0 .* no price for <\*>\n.*stock +40 +0 .* warehouse <\*> is closed\n`, paste("parked"))
	require.Regexp(t, `held by +order-0,`, s.expect(0, "parked", "show", "--consumer", "stock", "--biz-id", "behind").stdout)
	group := decoded[[]admin.ParkedGroup](s, 0, "parked", "groups")[0].ID

	s.expect(0, "pause", "--consumer", "stock")
	for i := range 120 {
		c.accept(fmt.Sprint("order-", i))
	}
	require.Contains(t, s.expect(exitNo, "parked", "retry", "--group", group).stderr, "without --consumer")
	s.expect(exitNo, "parked", "retry", "--consumer", "stock", "--group", group, "--until", "1h")
	require.Contains(t, s.expect(0, "parked", "retry", "--consumer", "stock", "--group", group, "--since", "1h").stdout, "retried: 80")
	require.Contains(t, paste("paused"), "resumed: 1")
	c.await(t, 81)
	require.Contains(t, s.expect(0, "parked", "discard", "--consumer", "stock", "--error", "is closed", "--reason", "refunded").stdout, "discarded: 40")
	awaitCheck(0)
}

func TestAListGoesOnToItsEnd(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`SELECT {schema}.enqueue('shop', 'orders', 'remind', '', deliver_at => now() + i * interval '1 hour') FROM generate_series(1, 2100) AS i`)
	require.Len(t, decoded[[]admin.Message](s, 0, "scheduled", "list", "--all"), 2100)
	require.Equal(t, 2101, strings.Count(s.expect(0, "scheduled", "list", "--all").stdout, "\n"))
	require.Contains(t, s.expect(0, "scheduled", "list", "--json").stderr, "There are more")

	_, after, _ := strings.Cut(s.expect(0, "scheduled", "list", "--limit", "2050").stdout, "--after ")
	require.Len(t, decoded[[]admin.Message](s, 0, "scheduled", "list", "--after", strings.Fields(after)[0]), 50)

	require.Contains(t, s.expect(0, "scheduled", "cancel", "--until", "+2d").stdout, "cancelled: 48")
	s.expect(exitNo, "scheduled", "cancel", "--until", "+2d")
	require.Equal(t, "[]\n", s.expect(0, "scheduled", "list", "--until", "+2d", "--json").stdout)
}

func TestAnOutboxThatIsDownIsAProblemAndHasNoNumbers(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`SELECT {schema}.claim('billing', 'shop', 'placed', 'order-1')`)
	s.env["CONSUMER_DATABASE_URLS"], s.env["DATABASE_URL"] = s.env["DATABASE_URL"], "postgres://app:hunter2@"+stack.FreeAddr()+"/shop"

	text, json := s.expect(exitNo, "status", "--check").stdout, s.expect(exitFailed, "status", "--json").stdout
	require.Regexp(t, `(?s)critical: the outbox's database cannot be read.*\nbilling `, text)
	require.NotContains(t, text+json, "pending")
	require.NotContains(t, text+json, "hunter2")
}
