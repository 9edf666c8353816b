package compatibility

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/migrations"
)

// Blank lines, headings and psql's own commands differ between versions of pg_dump.
var dumpNoise = regexp.MustCompile(`(?m)^(--.*|\\.*|SET transaction_timeout.*)?\n`)

func dump(t *testing.T, server *stack.Postgres, url string, flags ...string) string {
	program := testenv.PostgresProgram(t, server, "pg_dump")
	flags = append(flags, "--no-owner", "--no-privileges", "--inserts", url)
	return dumpNoise.ReplaceAllString(run(t, "", []string{"PGTZ=UTC"}, program, flags...), "")
}

func restore(t *testing.T, url, text string) {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	_, err = conn.Exec(t.Context(), text)
	require.NoError(t, err)
	require.NoError(t, conn.Close(t.Context()))
}

func TestWhatAReleaseStoredOpensWhole(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	newSite(t, server.URL()).fill()
	dumps := map[string]string{"today": dump(t, server, server.URL())}
	fresh := dump(t, server, server.URL(), "--schema-only")

	// A dump is written once, and then never changes.
	current := fmt.Sprintf("testdata/dumps/schema-%d.sql", schema.Version)
	if *record && recorded(t, current) == "" {
		require.NoError(t, os.WriteFile(current, []byte(dumps["today"]), 0o644))
	}
	require.FileExists(t, current, "a new schema version needs a dump: run `make record`")
	files, err := filepath.Glob("testdata/dumps/*.sql")
	require.NoError(t, err)
	for _, file := range files {
		dumps[filepath.Base(file)] = recorded(t, file)
	}

	for name, text := range dumps {
		t.Run(name, func(t *testing.T) {
			url, err := server.CreateDatabase(t.Context(), testenv.Name())
			require.NoError(t, err)
			restore(t, url, text)
			s := newSite(t, url)
			require.NoError(t, migrations.Apply(t.Context(), s.pool, migrations.Config{}))
			require.Equal(t, dump(t, server, url, "--schema-only"), fresh, "a released migration was edited: add a new one instead")
			s.checkRecords(strings.Contains(text, "pgonce.message_history"))
			s.checkFlow()
			s.checkFunctions()
		})
	}
}

// checkRecords reads what fill left. The first release kept no history of failures.
func (s *site) checkRecords(withHistory bool) {
	t := s.t
	parked := ""
	if withHistory {
		parked = " parked"
	}
	require.Equal(t, "pending 3, scheduled 1, parked 1, held 1, gaps 1; parked 1, retrying 1, held 1", s.status())
	for bizID, want := range map[string]string{
		"applied":           "enqueued published applied",
		"discarded-event":   "enqueued discarded" + parked,
		"discarded-message": "enqueued published discarded" + parked,
		"intercepted":       "intercepted",
	} {
		steps, err := s.admin.Trace(t.Context(), bizID)
		require.NoError(t, err)
		var got []string
		for _, step := range steps {
			got = append(got, step.What)
		}
		require.ElementsMatch(t, strings.Fields(want), got, bizID)
	}

	require.Equal(t, "201 first", s.post("second"))
	form := httptest.NewRequest(http.MethodPost, "/checkout", strings.NewReader("once_token="+s.text(`SELECT token FROM orders`)))
	form.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	require.Equal(t, "201 bought", serve(s.guard.RequireToken, form, "bought"))
	require.Equal(t, "(orders,status,1,pending,paid)", s.text(`SELECT (table_name, column_name, row_id, from_status, to_status) FROM pgonce.machine_history`))
}

// checkFlow sees all that waited take effect, once and in order, in the released wire format.
func (s *site) checkFlow() {
	t := s.t
	stop := s.start()
	for _, chosen := range []admin.Selector{{All: true}, {Consumer: "stock", Topic: "orders"}} {
		_, err := s.admin.Retry(t.Context(), chosen, admin.RetryOptions{})
		require.NoError(t, err)
	}
	s.commit(event("applied", "a"), event("discarded-message", "e"), event("new", "a"), event("intercepted", "i"))
	s.awaitStatus("all but the intercepted message to pass", "pending 0, scheduled 1, parked 0, held 0, gaps 0; parked 1, retrying 0, held 0")
	testenv.Eventually(t, "the last claims", func() bool { return s.text(`SELECT count(*) FROM pgonce.inbox`) == "12" })
	stop()

	byKey := map[string][]string{}
	for _, m := range s.applied {
		byKey[m.Key] = append(byKey[m.Key], m.BizID)
		want := map[string]string{
			"ce_specversion": "1.0", "ce_id": m.ID, "ce_source": "shop", "ce_type": "order.placed", "ce_time": m.Time.UTC().Format(time.RFC3339Nano),
			"ce_bizid": m.BizID, "ce_partitionkey": m.Key, "content-type": "application/octet-stream", "tenant": "Zoë",
		}
		if m.BizID == "due" {
			want["ce_occurrence"] = "after:0.001s"
		}
		require.Equal(t, want, m.Headers)
		require.Equal(t, event(m.BizID, m.Key).Payload, m.Payload)
	}
	require.Equal(t, map[string][]string{
		"a": {"pending", "new"}, "late": {"late"}, "r": {"rejected", "behind-rejected"}, "p": {"poison", "behind-poison"}, "w": {"waiting"}, "s": {"due"},
	}, byKey)
}

// checkFunctions calls each documented SQL function with all its arguments by name.
func (s *site) checkFunctions() {
	const what = `source => 'shop', type => 'order.placed', `
	const rest = `topic => 'orders', payload => '', key => 'k', biz_id => 'sql', headers => '{"a": "b"}', `
	require.Len(s.t, s.text(`pgonce.enqueue(`+what+rest+`deliver_at => now())`), 26)
	require.Len(s.t, s.text(`pgonce.schedule(`+what+rest+`deliver_at => NULL, delay => '1 hour', occurrence => 'o')`), 26)
	require.Equal(s.t, "true", s.text(`pgonce.cancel(`+what+`biz_id => 'distant', occurrence => 'after:6307200000s')`))
	require.Equal(s.t, "false", s.text(`pgonce.claim(consumer => 'stock', `+what+`biz_id => 'applied', occurrence => '')`))
	s.exec(`CALL pgonce.clean_up(consumer => 'stock', retention => '200 years', archive => true)`)
}
