package event_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
	"github.com/pgonce/pgonce/pgoncetest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type note struct {
	About string `json:"about"`
	Text  string `json:"text"`
}

func (n note) Validate() error {
	if n.Text == "" {
		return errors.New("text is empty")
	}
	return nil
}

func about(n note) string { return n.About }

var (
	// Any number of these may be about one thing.
	written = event.JSON("notes", "note.written", event.Options[note]{Key: about})
	copied  = event.JSON("copies", "note.copied", event.Options[note]{Key: about})
	// This happens once to each thing.
	opened = event.JSON("notes", "note.opened", event.Options[note]{Key: about, OncePer: about})
)

// world is a schema with an outbox, and a table in which handlers record what they applied.
type world struct {
	*pgoncetest.Harness
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
	box    *outbox.Outbox
}

func newWorld(t *testing.T) *world {
	t.Parallel()
	w := &world{t: t, pool: testenv.Pool(t), schema: testenv.Schema(t)}
	w.Harness = pgoncetest.New(t, w.pool, w.schema)
	w.exec(`CREATE TABLE {schema}.applied (n serial, text text)`)
	var err error
	w.box, err = outbox.New(outbox.Config{Source: "desk", Schema: w.schema})
	require.NoError(t, err)
	return w
}

func (w *world) sql(text string) string { return schema.Name(w.schema).SQL(text) }

func (w *world) exec(sql string) {
	w.t.Helper()
	_, err := w.pool.Exec(w.t.Context(), w.sql(sql))
	require.NoError(w.t, err)
}

func (w *world) column(sql string) []string {
	w.t.Helper()
	rows, err := w.pool.Query(w.t.Context(), w.sql(sql))
	require.NoError(w.t, err)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(w.t, err)
	return values
}

func (w *world) inbox(consumer string) *inbox.Inbox {
	log, _ := testenv.Logger(w.t)
	in, err := inbox.New(w.pool, inbox.Config{Consumer: consumer, Schema: w.schema, Logger: log})
	require.NoError(w.t, err)
	return in
}

const recordSQL = `INSERT INTO {schema}.applied (text) VALUES ($1)`

func (w *world) record(ctx context.Context, tx pgx.Tx, _ inbox.Message, n note) error {
	_, err := tx.Exec(ctx, w.sql(recordSQL), n.Text)
	return err
}

func (w *world) applied() []string { return w.column(`SELECT text FROM {schema}.applied ORDER BY n`) }

// transact commits what write does.
func (w *world) transact(write func(context.Context, pgx.Tx) error) {
	w.t.Helper()
	require.NoError(w.t, pgx.BeginFunc(w.t.Context(), w.pool, func(tx pgx.Tx) error { return write(w.t.Context(), tx) }))
}

func send[T any](w *world, kind event.Kind[T], value T, options ...event.SendOption) (bizID string) {
	w.t.Helper()
	w.transact(func(ctx context.Context, tx pgx.Tx) (err error) {
		bizID, err = kind.Enqueue(ctx, tx, w.box, value, options...)
		return err
	})
	return bizID
}

// sendRaw is a producer that does not use the declaration.
func (w *world) sendRaw(e outbox.Event) {
	w.t.Helper()
	w.transact(func(ctx context.Context, tx pgx.Tx) error {
		_, err := w.box.Enqueue(ctx, tx, e)
		return err
	})
}

// handlerForms registers a handler that records each note, in every way that there is.
var handlerForms = map[string]func(*world, *inbox.Inbox, event.Kind[note]){
	"pgx": func(w *world, in *inbox.Inbox, kind event.Kind[note]) { kind.Handle(in, w.record) },
	"sql": func(w *world, in *inbox.Inbox, kind event.Kind[note]) {
		kind.HandleSQL(in, func(ctx context.Context, tx *sql.Tx, _ inbox.Message, n note) error {
			_, err := tx.ExecContext(ctx, w.sql(recordSQL), n.Text)
			return err
		})
	},
	"batch": func(w *world, in *inbox.Inbox, kind event.Kind[note]) {
		kind.HandleBatch(in, func(ctx context.Context, tx pgx.Tx, messages []inbox.Message, notes []note) (err error) {
			for i := range notes {
				err = errors.Join(err, w.record(ctx, tx, messages[i], notes[i]))
			}
			return err
		})
	},
}
