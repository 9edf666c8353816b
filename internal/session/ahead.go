package session

import (
	"cmp"
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// CanSendAhead reports whether conn suits [CommitAndSend], which needs prepared
// statements. A pool that is told to do without them may be behind a pooler.
func CanSendAhead(conn *pgx.Conn) bool {
	return configOf(conn).DefaultQueryExecMode == pgx.QueryExecModeCacheStatement
}

// Ahead is a batch that has been sent behind a commit, and whose answers are unread.
type Ahead struct {
	conn      *pgx.Conn
	batch     *pgx.Batch
	described []*pgconn.StatementDescription
}

// CommitAndSend runs commit, which ends with CommitSQL, and saves next a round
// trip by sending it in the same write. The server answers the commit before it
// starts on next, so this does not wait for next. The error is the commit's, as
// in [Commit].
//
// The server runs next whatever became of the commit, so next must open with
// BEGIN. Its statements are short, and yield one row at most. Unless the result
// is nil, nothing may use conn before [Ahead.Read].
func CommitAndSend(ctx context.Context, conn *pgx.Conn, commit string, next *pgx.Batch) (*Ahead, error) {
	if err := usable(conn); err != nil {
		return nil, err
	}
	a := &Ahead{conn: conn, batch: next, described: make([]*pgconn.StatementDescription, next.Len())}
	// All that can fail comes first, since nothing can be taken back out of the buffer.
	arguments := make([]pgx.ExtendedQueryBuilder, next.Len())
	for i, q := range next.QueuedQueries {
		var err error
		if a.described[i], err = conn.Prepare(ctx, q.SQL, q.SQL); err != nil {
			return nil, err
		}
		if err := arguments[i].Build(conn.TypeMap(), a.described[i], q.Arguments); err != nil {
			return nil, err
		}
	}
	buffer := conn.PgConn().Frontend()
	buffer.SendQuery(&pgproto3.Query{String: commit})
	for i, statement := range a.described {
		buffer.SendBind(&pgproto3.Bind{PreparedStatement: statement.Name, ParameterFormatCodes: arguments[i].ParamFormats, Parameters: arguments[i].ParamValues})
		buffer.SendExecute(&pgproto3.Execute{})
	}
	buffer.SendSync(&pgproto3.Sync{})
	_, err := awaitCommit(ctx, conn, commit)
	return a, err
}

// Read waits for the batch's answers, and gives each to its statement's callback.
func (a *Ahead) Read(ctx context.Context) (failure error) {
	tracer, _ := configOf(a.conn).Tracer.(pgx.BatchTracer)
	if tracer != nil {
		ctx = tracer.TraceBatchStart(ctx, a.conn, pgx.TraceBatchStartData{Batch: a.batch})
		defer func() { tracer.TraceBatchEnd(ctx, a.conn, pgx.TraceBatchEndData{Err: failure}) }()
	}
	done, current := 0, answer{conn: a.conn}
	err := exchange(ctx, a.conn.PgConn(), func(message pgproto3.BackendMessage) {
		switch m := message.(type) {
		case *pgproto3.DataRow:
			current.fields = a.described[done].Fields
			for _, value := range m.Values {
				current.row = append(current.row, slices.Clone(value))
			}
		case *pgproto3.CommandComplete:
			q := a.batch.QueuedQueries[done]
			if current.tag = pgconn.NewCommandTag(string(m.CommandTag)); q.Fn != nil {
				failure = cmp.Or(failure, q.Fn(&current))
			}
			if tracer != nil {
				tracer.TraceBatchQuery(ctx, a.conn, pgx.TraceBatchQueryData{SQL: q.SQL, Args: q.Arguments, CommandTag: current.tag})
			}
			done, current.row = done+1, current.row[:0]
		case *pgproto3.ErrorResponse:
			failure = pgconn.ErrorResponseToPgError(m)
		}
	})
	return cmp.Or(err, failure)
}

// answer shows one statement's result to a callback of Exec or QueryRow.
type answer struct {
	pgx.BatchResults // nil; those callbacks use no other method
	conn             *pgx.Conn
	tag              pgconn.CommandTag
	fields           []pgconn.FieldDescription
	row              [][]byte
}

func (a *answer) Exec() (pgconn.CommandTag, error) { return a.tag, nil }
func (a *answer) QueryRow() pgx.Row                { return a }

func (a *answer) Scan(values ...any) error {
	if len(a.row) == 0 {
		return pgx.ErrNoRows
	}
	return pgx.ScanRow(a.conn.TypeMap(), a.fields, a.row, values...)
}
