package inbox_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// childVariable turns the test binary into a consumer that one message crashes.
// It holds a schema, a mode and a database URL, a line each.
const childVariable = "INBOX_TEST_CHILD"

const deadly = "k2-20"

func runChild() int {
	args := strings.SplitN(os.Getenv(childVariable), "\n", 3)
	pool, err := pgxpool.New(context.Background(), args[2])
	if err != nil {
		fmt.Println(err)
		return 1
	}
	cfg := inbox.Config{Consumer: "stock", Schema: args[0], Logger: slog.New(slog.NewTextHandler(os.Stderr, nil))}
	if mode(args[1]) == shared {
		cfg.SharedTransaction = 100
	}
	in, err := inbox.New(pool, cfg)
	if err == nil {
		handle(in, mode(args[1]), schema.Name(args[0]), changed, func(_ context.Context, _ handlerTx, m inbox.Message) error {
			if m.BizID == deadly {
				os.Exit(3)
			}
			return nil
		})
		err = in.Run(context.Background(), replay(interleaved(4, 25)))
	}
	fmt.Println("finished:", err)
	return 0
}

// replay is a topic whose offsets are never stored.
type replay []inbox.Record

func (replay) Topics() []string { return []string{"orders"} }

func (r replay) Consume(ctx context.Context, _ string, deliver func(context.Context, []inbox.Record)) error {
	done := make(chan error, len(r))
	for i := range r {
		r[i].Done = func(err error) { done <- err }
	}
	deliver(ctx, r)
	for range r {
		if err := <-done; err != nil {
			return err
		}
	}
	return nil
}

func TestContainedCrashingMessageIsNamedAndCanBeParkedByIdentity(t *testing.T) {
	starting := regexp.MustCompile(`INFO msg="handler starting" .* biz_id=(\S+) source=shop type=changed .* messages=(\d+)`)
	inModes(t, func(t *testing.T, w *world) {
		restart := func() string {
			self, err := os.Executable()
			require.NoError(t, err)
			p := testenv.Start(t, stack.Command{Path: self, Env: []string{fmt.Sprintf("%s=%s\n%s\n%s", childVariable, w.schema, w.mode, w.url)}})
			await(t, p.Done())
			return p.Output().String()
		}
		testenv.Eventually(t, "the log to end with the deadly message", func() bool {
			lines := starting.FindAllStringSubmatch(restart(), -1)
			require.NotEmpty(t, lines)
			last := lines[len(lines)-1]
			return last[1] == deadly && last[2] == "1"
		})

		w.exec(`INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id, reason) VALUES ('stock', 'shop', 'changed', $1, 'crashes')`, deadly)
		require.Contains(t, restart(), "finished: <nil>")
		require.Equal(t, []string{"crashes"}, column[string](w, "SELECT reason FROM "+parkedRows))
		require.Zero(t, w.count("{schema}.inbox_intercept"))
		require.Equal(t, ids("k2", 20), w.applied("k2"))

		w.start(inbox.Config{}, nil)
		w.retry(false)
		w.awaitCount(aside, 0)
		w.requireInterleaved(4, 25)
	})
}

func TestInterceptParksAMessageThatIsAlreadyAside(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.start(inbox.Config{}, func(context.Context, handlerTx, inbox.Message) error { return inbox.RetryAfter(time.Hour, nil) })
	c.send(record("k", 0)).await()
	w.exec(`INSERT INTO {schema}.inbox_intercept (consumer, source, type, biz_id) VALUES ('stock', 'shop', 'changed', 'k-0')`)
	w.awaitCount(parkedRows, 1)
	require.Zero(t, w.count("{schema}.inbox_intercept"))
}
