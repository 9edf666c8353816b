package service_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/webhook"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var secret, anotherSecret = "whsec_" + strings.Repeat("a", 32), "whsec_" + strings.Repeat("b", 32)

// This follows docs/webhooks.md.
func TestAPythonServiceSendsBySQLAndReceivesByWebhook(t *testing.T) {
	t.Parallel()
	python, relay := testenv.Python(t, "psycopg"), testenv.Build(t, "github.com/pgonce/pgonce/cmd/relay")
	database, addr := testenv.Database(t), stack.FreeAddr()
	pool := testenv.Connect(t, database)
	env := []string{"DATABASE_URL=" + database, "WEBHOOK_SECRET=" + secret, "HTTP_ADDR=" + addr, "ADMIN_ADDR=127.0.0.1:0"}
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
			rows, _ := pool.Query(t.Context(), `SELECT account || '=' || cents FROM balances ORDER BY account`)
			balances, err := pgx.CollectRows(rows, pgx.RowTo[string])
			require.NoError(t, err)
			return slices.Equal(want, balances)
		})
	}

	operate("migrate")
	testenv.Start(t, stack.Command{Path: python, Args: []string{"service.py"}, Env: env})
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

	awaitBalances("a=100", "b=7") // Until the forwarder has started, the commands do not know its consumer.
	testenv.Eventually(t, "the poison to be parked, with the service's reason", func() bool {
		return strings.Contains(operate("parked list --consumer to-balances --json"), "not_overdrawn")
	})
	require.Equal(t, http.StatusOK, pay("5", "b", 30))
	awaitBalances("a=100", "b=37")

	_, err := pool.Exec(t.Context(), `UPDATE balances SET cents = 500 WHERE account = 'a'`)
	require.NoError(t, err)
	operate("parked retry --consumer to-balances --all")
	awaitBalances("a=1000", "b=37")

	// A call repeats if its answer is lost. The service's claim makes that harmless.
	endpoint, err := webhook.New("to-balances", "http://"+addr+"/events", webhook.Config{Secrets: []string{secret}})
	require.NoError(t, err)
	repeat := inbox.Message{
		Identity: inbox.Identity{Source: "payments", Type: "payment.made", BizID: "5"}, Payload: []byte(`{"id": "5", "account": "b", "cents": 30}`),
	}
	require.NoError(t, endpoint.Post(t.Context(), repeat))
	awaitBalances("a=1000", "b=37")

	forger, err := webhook.New("forger", "http://"+addr+"/events", webhook.Config{Secrets: []string{anotherSecret}})
	require.NoError(t, err)
	require.ErrorContains(t, forger.Post(t.Context(), repeat), "401")
}

func TestThePythonInTheManualIsTheServices(t *testing.T) {
	t.Parallel()
	squeezed := func(name string) string {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		return strings.Join(strings.Fields(string(text)), " ")
	}
	blocks := regexp.MustCompile("```python (.*?) ```").FindAllStringSubmatch(squeezed("../../docs/webhooks.md"), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		require.Contains(t, squeezed("service.py"), block[1])
	}
}
