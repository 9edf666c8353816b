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

const preparedKey = "pgonce.prepared"

// commitStatements is CommitSQL after setting, one statement at a time.
func commitStatements(setting string) []string { return []string{setting, showWarnings, "commit"} }

// Unprepared lists what must be given to [Prepare] before CommitAndSend can be
// called with these arguments.
func Unprepared(conn *pgx.Conn, setting string, next *pgx.Batch) []string {
	prepared, _ := conn.PgConn().CustomData()[preparedKey].([]string)
	statements := commitStatements(setting)
	for _, q := range next.QueuedQueries {
		statements = append(statements, q.SQL)
	}
	return slices.DeleteFunc(statements, func(sql string) bool { return slices.Contains(prepared, sql) })
}

// Prepare must be called between transactions. In one that a handler has had, our
// statements would be prepared under its role, and a failure would undo its work.
func Prepare(ctx context.Context, conn *pgx.Conn, statements []string) error {
	kept := conn.PgConn().CustomData()
	for _, sql := range statements {
		if _, err := conn.Prepare(ctx, sql, sql); err != nil {
			return err
		}
		prepared, _ := kept[preparedKey].([]string)
		kept[preparedKey] = append(prepared, sql)
	}
	return nil
}

// Ahead is a batch that has been sent behind a commit, and whose answers are unread.
type Ahead struct {
	conn      *pgx.Conn
	batch     *pgx.Batch
	described []*pgconn.StatementDescription
}

// CommitAndSend runs setting, a SET LOCAL, and commits. It saves next a round
// trip by sending it in the same write. The server answers the commit before it
// starts on next, so this does not wait for next. The error is the commit's, as
// in [Commit].
//
// The server runs next whatever became of the commit, so next must open with
// BEGIN. Its statements and their answers must be short. Unless the result
// is nil, nothing may use conn before [Ahead.Read].
func CommitAndSend(ctx context.Context, conn *pgx.Conn, setting string, next *pgx.Batch) (*Ahead, error) {
	if err := usable(conn); err != nil {
		return nil, err
	}
	a := &Ahead{conn: conn, batch: next, described: make([]*pgconn.StatementDescription, next.Len())}
	// All that can fail comes first, since nothing can be taken back out of the buffer.
	commit := commitStatements(setting)
	for i, sql := range commit {
		statement, err := conn.Prepare(ctx, sql, sql)
		if err != nil {
			return nil, err
		}
		commit[i] = statement.Name
	}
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
	for _, name := range commit {
		buffer.SendBind(&pgproto3.Bind{PreparedStatement: name})
		buffer.SendExecute(&pgproto3.Execute{})
	}
	buffer.SendSync(&pgproto3.Sync{})
	for i, statement := range a.described {
		buffer.SendBind(&pgproto3.Bind{PreparedStatement: statement.Name, ParameterFormatCodes: arguments[i].ParamFormats, Parameters: arguments[i].ParamValues})
		buffer.SendExecute(&pgproto3.Execute{})
	}
	buffer.SendSync(&pgproto3.Sync{})
	_, err := awaitCommit(ctx, conn, CommitSQL)
	return a, err
}

// Read waits for the batch's answers, and gives each to its statement's callback.
func (a *Ahead) Read(ctx context.Context) (failure error) {
	if err := usable(a.conn); err != nil {
		return err
	}
	tracer, _ := configOf(a.conn).Tracer.(pgx.BatchTracer)
	if tracer != nil {
		ctx = tracer.TraceBatchStart(ctx, a.conn, pgx.TraceBatchStartData{Batch: a.batch})
		defer func() { tracer.TraceBatchEnd(ctx, a.conn, pgx.TraceBatchEndData{Err: failure}) }()
	}
	done, current := 0, result{rows: rows{conn: a.conn}}
	err := exchange(ctx, a.conn.PgConn(), func(message pgproto3.BackendMessage) {
		switch m := message.(type) {
		case *pgproto3.DataRow:
			current.rows.fields = a.described[done].Fields
			for _, value := range m.Values {
				current.rows.values = append(current.rows.values, slices.Clone(value))
			}
		case *pgproto3.CommandComplete:
			q := a.batch.QueuedQueries[done]
			if current.rows.tag = pgconn.NewCommandTag(string(m.CommandTag)); q.Fn != nil {
				failure = cmp.Or(failure, q.Fn(&current))
			}
			if tracer != nil {
				tracer.TraceBatchQuery(ctx, a.conn, pgx.TraceBatchQueryData{SQL: q.SQL, Args: q.Arguments, CommandTag: current.rows.tag})
			}
			done, current.rows.values = done+1, nil
		case *pgproto3.ErrorResponse:
			failure = pgconn.ErrorResponseToPgError(m)
		}
	})
	return cmp.Or(err, failure)
}

// result shows one statement's answer to the callback that was queued with it.
type result struct {
	pgx.BatchResults // nil; callbacks use no other method
	rows             rows
}

func (r *result) Exec() (pgconn.CommandTag, error) { return r.rows.tag, nil }
func (r *result) Query() (pgx.Rows, error)         { return &r.rows, nil }
func (r *result) QueryRow() pgx.Row                { return &r.rows }

// rows has what pgx.ForEachRow needs. Scan moves on to the next row, so it serves as a pgx.Row too.
type rows struct {
	pgx.Rows // nil
	conn     *pgx.Conn
	tag      pgconn.CommandTag
	fields   []pgconn.FieldDescription
	values   [][]byte // of all rows that are left
}

func (r *rows) Next() bool                    { return len(r.values) > 0 }
func (r *rows) CommandTag() pgconn.CommandTag { return r.tag }
func (r *rows) Err() error                    { return nil }
func (r *rows) Close()                        {}

func (r *rows) Scan(targets ...any) error {
	if !r.Next() {
		return pgx.ErrNoRows
	}
	row := r.values[:len(r.fields)]
	r.values = r.values[len(row):]
	return pgx.ScanRow(r.conn.TypeMap(), r.fields, row, targets...)
}
