package inbox_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestNewNamesTheFieldThatIsWrong(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	for want, cfg := range map[string]inbox.Config{
		"Config.Consumer is empty":   {Consumer: " "},
		"Config.Consumer \"a\\x00\"": {Consumer: "a\x00"},
		"Config.Schema":              {Consumer: "c", Schema: "a-b"},
		"Config.Concurrency":         {Consumer: "c", Concurrency: -1},
		"Config.SharedTransaction":   {Consumer: "c", SharedTransaction: 10_001},
		"Config.BatchSize":           {Consumer: "c", BatchSize: 10_001},
		"Config.Timeout is 30ns":     {Consumer: "c", Timeout: 30},
		"Config.Retention is 90ns":   {Consumer: "c", Retention: 90},
		"Config.RetryDelay":          {Consumer: "c", RetryDelay: -time.Second},
	} {
		_, err := inbox.New(pool, cfg)
		require.ErrorContains(t, err, want)
	}
	_, err := inbox.New(nil, inbox.Config{Consumer: "c"})
	require.ErrorContains(t, err, "pool is nil")
}

func TestRunReportsMistakes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	add := func(in *inbox.Inbox, typ string) { handle(in, single, w.schema, typ, nil) }
	for want, register := range map[string]func(*inbox.Inbox){
		"no handler is registered": func(*inbox.Inbox) {},
		`"a" is registered twice`:  func(in *inbox.Inbox) { add(in, "a"); in.Ignore("a") },
		"a type is empty":          func(in *inbox.Inbox) { add(in, "") },
		`of type "a" is nil`:       func(in *inbox.Inbox) { inbox.Handle(in, "a", inbox.Raw, nil) },
	} {
		c := w.build(inbox.Config{})
		register(c.Inbox)
		require.ErrorContains(t, c.Run(t.Context(), c.feed), want)
	}

	c := w.build(inbox.Config{})
	add(c.Inbox, "a")
	require.ErrorContains(t, c.Ready(), "not running")
	require.ErrorIs(t, c.Run(t.Context(), brokenSource{}), errBroken)
	result := make(chan error, 1)
	go func() { result <- c.Run(t.Context(), c.feed) }()
	c.awaitReady()
	require.ErrorContains(t, c.Run(t.Context(), c.feed), "already running")
	add(c.Inbox, "late")
	require.ErrorContains(t, await(t, result), `"late" was registered while Run was running`)

	unmigrated, err := inbox.New(w.db, inbox.Config{Consumer: "c", Schema: testenv.Name()})
	require.NoError(t, err)
	add(unmigrated, "a")
	require.ErrorContains(t, unmigrated.Run(t.Context(), c.feed), "relay migrate")
}

type brokenSource struct{ *feed }

func (brokenSource) Consume(context.Context, string, func(context.Context, []inbox.Record)) error {
	return errBroken
}

type troubledSource struct{ *feed }

func (troubledSource) Ready() error { return errors.New("the broker is silent") }

func TestReadyAsksTheSource(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{})
	c.Ignore(inbox.AnyType)
	c.run(troubledSource{c.feed}).awaitUnready("the broker is silent")
}

func TestHandlersNeverTakeTheWholePool(t *testing.T) {
	t.Parallel()
	w := newWorld(t, single)
	c := w.build(inbox.Config{Concurrency: 100, MaxAttempts: 1})
	var entered atomic.Int64
	release := make(chan struct{})
	inbox.Handle(c.Inbox, changed, inbox.Raw, func(ctx context.Context, _ pgx.Tx, _ inbox.Message, _ []byte) error {
		entered.Add(1)
		<-release
		return c.pool.Ping(ctx)
	})
	sent := c.run(c.feed).send(interleaved(20, 1)...)
	testenv.Eventually(t, "the workers to be busy", func() bool { return entered.Load() >= int64(c.pool.Stat().MaxConns())-1 })
	close(release)
	sent.await()
	require.Zero(t, w.count(aside))
}
