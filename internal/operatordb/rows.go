package operatordb

import (
	"context"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// Package admin documents the types of the same names, and converts these to its
// own. So the compiler sees to it that both have the same fields, in the same order.

// Selector chooses messages.
type Selector struct {
	Consumer, ID, BizID, Topic, Key, Source, Type, Occurrence, Tenant string
	Seq                                                               int64
	All                                                               bool
	Group, Error                                                      string
	Since, Until                                                      time.Time
	Intercepted                                                       bool
}

// OfTenant is true of the rows of @tenant, or of all if that is empty.
const OfTenant = `(@tenant::text = '' OR {schema}.tenant_of(source) = @tenant)`

// Args returns the fields as named arguments, with more added to them.
func (s Selector) Args(more pgx.NamedArgs) pgx.NamedArgs {
	args := pgx.NamedArgs{
		"consumer": s.Consumer, "id": s.ID, "biz_id": s.BizID, "topic": s.Topic, "key": s.Key,
		"source": s.Source, "type": s.Type, "occurrence": s.Occurrence, "tenant": s.Tenant, "seq": s.Seq,
		"error": s.Error, "since": orNull(s.Since), "until": orNull(s.Until), "intercepted": s.Intercepted,
	}
	maps.Copy(args, more)
	return args
}

func orNull(t time.Time) pgtype.Timestamptz {
	return pgtype.Timestamptz{Time: t.UTC(), Valid: !t.IsZero()}
}

// Message is an event in the outbox, or a message in an inbox.
type Message struct {
	State, Consumer, ID, Source, Type, BizID, Occurrence, Tenant, Topic, Key string

	Seq                     int64
	Time                    time.Time
	DueAt                   time.Time
	Reason, Group           string
	Attempts                int
	ParkedAt, RetryAt       time.Time
	Unprovable, Intercepted bool
	HeldByID, HeldByBizID   string
	HeldBySeq               int64
	Origin                  string
	Tombstone               bool
	Bytes                   int
	Headers                 map[string]string
	Payload                 []byte
}

// Messages runs a statement with a column for each field of a Message. They come
// in the order in which they are scanned here, which is not that of the fields.
func (s DB) Messages(ctx context.Context, sql string, args pgx.NamedArgs) ([]Message, error) {
	type row struct {
		Message
		headers [][]byte // Names and values alternate.
	}
	rows, err := Collect(ctx, s, sql, args, func(m *row) []any {
		return []any{&m.State, &m.Consumer, &m.ID, &m.Source, &m.Type, &m.BizID, &m.Occurrence, &m.Topic, &m.Key, Time(&m.Time),
			&m.Reason, &m.Attempts, Time(&m.ParkedAt), Time(&m.RetryAt), &m.Unprovable, &m.Origin,
			&m.Seq, &m.Tombstone, &m.Bytes, &m.headers, &m.Payload, &m.Intercepted, &m.HeldByID, &m.HeldByBizID, &m.HeldBySeq}
	})
	messages := make([]Message, len(rows))
	for i, m := range rows {
		if len(m.headers) > 0 {
			m.Headers = map[string]string{}
		}
		for h := m.headers; len(h) >= 2; h = h[2:] {
			m.Headers[string(h[0])] = string(h[1])
		}
		messages[i] = m.Message
	}
	return messages, err
}

// Step is one thing that happened to an event.
type Step struct {
	At time.Time

	What, Database, Consumer, ID, Source, Type, BizID, Occurrence, Tenant, Topic, Key, Correlation, Cause, Detail string
}

// Steps runs a statement whose columns are a Step's.
func (s DB) Steps(ctx context.Context, sql string, args pgx.NamedArgs) ([]Step, error) {
	return Collect(ctx, s, sql, args, func(p *Step) []any {
		p.Database = s.Database
		return []any{Time(&p.At), &p.What, &p.Consumer, &p.ID, &p.Source, &p.Type, &p.BizID, &p.Occurrence, &p.Topic, &p.Key, &p.Detail}
	})
}

// Anomaly is a time that something outside pgonce broke a promise.
type Anomaly struct {
	Kind                              string
	NoticedAt                         time.Time
	Database, Consumer, Topic, Detail string
	Records                           int64

	ID, Source, Type, BizID, Occurrence, Tenant, Key string
}

// AnomalyGroup sums up the anomalies of one kind, consumer and topic.
type AnomalyGroup struct {
	Kind, Database, Consumer, Topic string

	Count    int64
	More     bool
	Since    time.Time
	NextStep string
}

// Anomalies is the table for one kind of anomaly. The store that owns the table
// gives the statements. They choose by a Selector's Consumer, Topic, BizID and Tenant.
type Anomalies struct {
	DB                                DB
	Kind, GroupSQL, ListSQL, ClearSQL string
}

// Groups counts those that are not cleared. In a table that can be large,
// most limits the rows that are counted for one consumer.
func (t Anomalies) Groups(ctx context.Context, most int) ([]AnomalyGroup, error) {
	return Collect(ctx, t.DB.AlongIndexes(), t.GroupSQL, pgx.NamedArgs{"most": most}, func(g *AnomalyGroup) []any {
		g.Kind, g.Database = t.Kind, t.DB.Database
		return []any{&g.Consumer, &g.Topic, &g.Count, &g.More, Time(&g.Since)}
	})
}

// List returns the oldest of the chosen ones that are not cleared.
func (t Anomalies) List(ctx context.Context, sel Selector, limit int) ([]Anomaly, error) {
	return Collect(ctx, t.DB, t.ListSQL, sel.Args(pgx.NamedArgs{"limit": limit}), func(n *Anomaly) []any {
		n.Kind, n.Database = t.Kind, t.DB.Database
		return []any{Time(&n.NoticedAt), &n.Consumer, &n.Topic, &n.Detail, &n.Records, &n.ID, &n.Source, &n.Type, &n.BizID, &n.Occurrence, &n.Key}
	})
}

// Clear clears the chosen ones, and returns how many.
func (t Anomalies) Clear(ctx context.Context, sel Selector) (int64, error) {
	return t.DB.Change(ctx, t.ClearSQL, sel.Args(nil))
}

// ParkedByOperator starts the reason of a message that an operator has parked.
const ParkedByOperator = "parked by an operator"
