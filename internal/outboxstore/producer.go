package outboxstore

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Exec runs a statement in a caller's transaction, and returns how many rows it changed.
type Exec func(ctx context.Context, statement string, args ...any) (rows int64, err error)

// Producer writes events.
//
// Its statements run in the caller's transaction, whose settings are not ours to
// change. So text travels as bytes, which client_encoding cannot alter. Only
// insertASCII takes strings: ASCII is the same in every encoding.
type Producer struct {
	schema schema.Name

	insertASCII, insertOne, insertMany, cancel string
}

// NewProducer does not connect.
func NewProducer(name schema.Name) *Producer {
	return &Producer{
		schema:      name,
		insertASCII: name.SQL(insertASCIISQL), insertOne: name.SQL(insertOneSQL), insertMany: name.SQL(insertManySQL), cancel: name.SQL(cancelSQL),
	}
}

var asText = session.AsText

// NewEvent is an event to be stored. The tags match insertManySQL. DeliverAt and
// Delay are SQL literals.
type NewEvent struct {
	ID          string            `json:"id"`
	Source      string            `json:"source"`
	Topic       string            `json:"topic"`
	Type        string            `json:"type"`
	Key         string            `json:"key"`
	BizID       string            `json:"biz_id"`
	ContentType string            `json:"content_type"`
	Headers     map[string]string `json:"headers,omitempty"`
	Payload     []byte            `json:"payload"`
	DeliverAt   *string           `json:"deliver_at,omitempty"`
	Delay       *string           `json:"delay,omitempty"`
	Occurrence  string            `json:"occurrence,omitempty"`
}

const insertInto = `INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, content_type, headers, payload) `

const insertASCIISQL = insertInto + `VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)`

var insertOneSQL = insertInto + fmt.Sprintf(`VALUES ($1, %s, $3, %s, %s, %s, %s, %s::jsonb, $9)`,
	asText(2), asText(4), asText(5), asText(6), asText(7), asText(8))

var insertManySQL = `
	WITH event AS (
		SELECT * FROM ROWS FROM (json_to_recordset(` + asText(1) + `::json) AS (
			id text, source text, topic text, type text, key text, biz_id text, content_type text, headers jsonb,
			payload text, deliver_at timestamptz, delay interval, occurrence text)) WITH ORDINALITY
	), later AS (
		INSERT INTO {schema}.outbox_scheduled
			(due_at, id, source, topic, type, key, biz_id, occurrence, content_type, headers, payload)
		SELECT coalesce(deliver_at, statement_timestamp() + delay), id, source, topic, type, key, biz_id,
			coalesce(occurrence, {schema}.occurrence_of(deliver_at, delay)), content_type, headers, decode(payload, 'base64')
		FROM event WHERE deliver_at IS NOT NULL OR delay IS NOT NULL ORDER BY ordinality
	)
	` + insertInto + `
	SELECT id, source, topic, type, key, biz_id, content_type, headers, decode(payload, 'base64')
	FROM event WHERE deliver_at IS NULL AND delay IS NULL ORDER BY ordinality`

// Insert writes events, in order, with one statement.
func (p *Producer) Insert(ctx context.Context, exec Exec, events []NewEvent) error {
	if e := &events[0]; len(events) == 1 && e.DeliverAt == nil && e.Delay == nil {
		return p.schema.Explain(p.insertSingle(ctx, exec, e))
	}
	// Every driver and query mode can pass bytes, which is not so for arrays.
	encoded, err := json.Marshal(events)
	if err != nil {
		return err
	}
	_, err = exec(ctx, p.insertMany, encoded)
	return p.schema.Explain(err)
}

func (p *Producer) insertSingle(ctx context.Context, exec Exec, e *NewEvent) error {
	var headers string
	if len(e.Headers) > 0 {
		encoded, err := json.Marshal(e.Headers)
		if err != nil {
			return err
		}
		headers = string(encoded)
	}
	statement, param := p.insertASCII, func(s string) any { return s }
	if !session.IsASCII(e.Source, e.Type, e.Key, e.BizID, e.ContentType, headers) {
		statement, param = p.insertOne, func(s string) any { return []byte(s) }
	}
	var headersOrNull any
	if headers != "" {
		headersOrNull = param(headers)
	}
	_, err := exec(ctx, statement,
		e.ID, param(e.Source), e.Topic, param(e.Type), param(e.Key), param(e.BizID), param(e.ContentType), headersOrNull, e.Payload)
	return err
}

// It yields a row if it was in time.
var cancelSQL = `
	SELECT 1 WHERE {schema}.cancel(` + asText(1) + `, ` + asText(2) + `, ` + asText(3) + `,
		coalesce(nullif(` + asText(4) + `, ''), {schema}.occurrence_of($5::text::timestamptz, $6::text::interval)))`

// Cancel withdraws the scheduled events of a source, type and biz ID, and reports whether
// any was still waiting. An occurrence, a time or a delay narrows it to that one.
func (p *Producer) Cancel(ctx context.Context, exec Exec, source, eventType, bizID, occurrence string, deliverAt, delay *string) (inTime bool, err error) {
	rows, err := exec(ctx, p.cancel, []byte(source), []byte(eventType), []byte(bizID), []byte(occurrence), deliverAt, delay)
	return rows > 0, p.schema.Explain(err)
}
