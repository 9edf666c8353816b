package interop

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/webhook"
)

func signingSecret(name string) string {
	return "whsec_" + base64.StdEncoding.EncodeToString([]byte(name+" secret, which is only for tests"))
}

func TestStandardWebhooksAndTheCloudEventsSDKAcceptAWebhook(t *testing.T) {
	t.Parallel()
	requests := make(chan *http.Request, 1)
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		assert.NoError(t, err)
		kept := r.Clone(t.Context())
		kept.Body = io.NopCloser(bytes.NewReader(body))
		requests <- kept
	}))
	defer server.Close()
	endpoint, err := webhook.New("billing", server.URL, webhook.Config{Secrets: []string{signingSecret("old"), signingSecret("new")}})
	require.NoError(t, err)

	for _, payload := range [][]byte{[]byte(`{"total": "3 €"}`), {0, 0xff, '\n'}, {}} {
		m := inbox.Message{
			Identity: inbox.Identity{Source: "shop", Type: "order.placed", BizID: "order-1"}, ID: "event-1", Topic: "orders", Key: "customer-1",
			Time: time.Date(2030, 1, 31, 15, 4, 5, 6000, time.UTC), Payload: payload,
			Headers: map[string]string{"content-type": "application/json", "ce_subject": "basket", "webhook-signature": "v1,forged"},
		}
		require.NoError(t, endpoint.Post(t.Context(), m))
		request := <-requests

		for name, valid := range map[string]bool{"old": true, "new": true, "other": false} {
			verifier, err := standardwebhooks.NewWebhook(signingSecret(name))
			require.NoError(t, err)
			require.Equal(t, valid, verifier.Verify(payload, request.Header) == nil, name)
			require.Error(t, verifier.Verify(append(slices.Clone(payload), ' '), request.Header))
		}
		event, err := cehttp.NewEventFromHTTPRequest(request)
		require.NoError(t, err)
		require.NoError(t, event.Validate())
		require.Equal(t, []any{"event-1", "shop", "order.placed", "basket", "application/json", string(payload), "order-1", "customer-1"},
			[]any{event.ID(), event.Source(), event.Type(), event.Subject(), event.DataContentType(), string(event.Data()),
				event.Extensions()["bizid"], event.Extensions()["partitionkey"]})
		require.True(t, m.Time.Equal(event.Time()))
	}
}

// This follows docs/webhooks.md.
func TestAPythonServiceSendsBySQLAndReceivesByWebhook(t *testing.T) {
	t.Parallel()
	python, relay := testenv.Python(t, "psycopg"), testenv.Build(t, "github.com/pgonce/pgonce/cmd/relay")
	database, addr := testenv.Database(t), stack.FreeAddr()
	w := &world{t: t, pool: testenv.Connect(t, database)}
	env := []string{"DATABASE_URL=" + database, "WEBHOOK_SECRET=" + signingSecret("the"), "HTTP_ADDR=" + addr, "ADMIN_ADDR=127.0.0.1:0"}
	operate := func(args string) string {
		command := exec.CommandContext(t.Context(), relay, strings.Fields(args)...)
		command.Env = env
		output, err := command.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return string(output)
	}
	post := func(path, body string) (status int) {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+addr+path, strings.NewReader(body))
		require.NoError(t, err)
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			return 0
		}
		defer response.Body.Close()
		return response.StatusCode
	}
	awaitBalances := func(want ...string) {
		testenv.Eventually(t, fmt.Sprint("the balances ", want), func() bool {
			return slices.Equal(want, w.column(`SELECT account || '=' || cents FROM balances ORDER BY account`))
		})
	}

	operate("migrate")
	testenv.Start(t, stack.Command{Path: python, Args: []string{"../../examples/python-service/service.py"}, Env: env})
	testenv.Eventually(t, "the service to refuse an unsigned event", func() bool { return post("/events", "{}") == http.StatusUnauthorized })
	testenv.Start(t, stack.Command{Path: relay, Env: env, Args: strings.Fields("forward --consumer to-balances --topic payments --url http://" + addr + "/events")})
	pay := func(id, account string, cents int) int {
		return post("/payments", fmt.Sprintf(`{"id": %q, "account": %q, "cents": %d}`, id, account, cents))
	}
	require.Equal(t, http.StatusOK, pay("1", "a", 100))
	require.Equal(t, http.StatusOK, pay("2", "a", -500)) // the poison: it overdraws the account
	require.Equal(t, http.StatusOK, pay("3", "a", 1000))
	require.Equal(t, http.StatusOK, pay("4", "b", 7))
	require.Equal(t, http.StatusUnprocessableEntity, pay("4", "b", 7), "it rolls back, so it sends nothing")

	testenv.Eventually(t, "the poison to be parked, with the service's reason", func() bool {
		return strings.Contains(operate("parked list --consumer to-balances --json"), "not_overdrawn")
	})
	require.Equal(t, http.StatusOK, pay("5", "b", 30))
	awaitBalances("a=100", "b=37")

	w.exec(`UPDATE balances SET cents = 500 WHERE account = 'a'`)
	operate("parked retry --consumer to-balances --all")
	awaitBalances("a=1000", "b=37")

	// A call repeats if its answer is lost. The service's claim makes that harmless.
	endpoint, err := webhook.New("to-balances", "http://"+addr+"/events", webhook.Config{Secrets: []string{signingSecret("the")}})
	require.NoError(t, err)
	repeat := inbox.Message{
		Identity: inbox.Identity{Source: "payments", Type: "payment.made", BizID: "5"}, Payload: []byte(`{"id": "5", "account": "b", "cents": 30}`),
	}
	require.NoError(t, endpoint.Post(t.Context(), repeat))
	awaitBalances("a=1000", "b=37")

	forger, err := webhook.New("forger", "http://"+addr+"/events", webhook.Config{Secrets: []string{signingSecret("another")}})
	require.NoError(t, err)
	require.ErrorContains(t, forger.Post(t.Context(), repeat), "401")
}
