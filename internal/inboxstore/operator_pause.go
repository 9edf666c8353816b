package inboxstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
)

// Pause is a row of inbox_pause. Its Type is empty for the whole consumer.
type Pause struct {
	Type       string
	Since      time.Time
	By, Reason string
}

// Limit says that a setting keeps a key's messages waiting.
type Limit struct {
	Setting, Topic, Key string
	Since               time.Time
}

// OpenBreaker is a breaker that is open, and has messages waiting.
type OpenBreaker struct {
	Gate  string
	Since time.Time
	// Among counts all such breakers of its consumer.
	Among int64
}

const (
	opPauseSQL = `WITH added AS (
			INSERT INTO {schema}.inbox_pause (consumer, type, paused_by, reason) VALUES (@consumer, @type, @by, @reason)
			ON CONFLICT DO NOTHING RETURNING 1
		) SELECT count(*) FROM added`

	opResumeSQL = `WITH ended AS (DELETE FROM {schema}.inbox_pause WHERE consumer = @consumer AND (@type::text = '' OR type = @type) RETURNING 1)
		SELECT count(*) FROM ended`

	opPausesSQL = `SELECT type, paused_at, paused_by, reason FROM {schema}.inbox_pause WHERE consumer = @consumer ORDER BY type`

	opLimitsSQL = `SELECT setting, topic, key, since FROM {schema}.inbox_limit WHERE consumer = @consumer AND expires_at > now()
		ORDER BY since, setting, topic, key LIMIT 10`

	opOpenBreakersSQL = `SELECT gate, open_since, count(*) OVER () FROM {schema}.inbox_gate AS g
		WHERE consumer = @consumer AND open_since IS NOT NULL AND ` + gateHasRows + ` ORDER BY open_since, gate LIMIT 10`
)

// Pause stores p, unless that is paused already. It returns how many pauses it added.
func (o Operator) Pause(ctx context.Context, consumer string, p Pause) (int64, error) {
	return o.DB.Change(ctx, opPauseSQL, pgx.NamedArgs{"consumer": consumer, "type": p.Type, "by": p.By, "reason": p.Reason})
}

// Resume ends the pause of one type or, if that is empty, all of a consumer's. It returns how many.
func (o Operator) Resume(ctx context.Context, consumer, typ string) (int64, error) {
	return o.DB.Change(ctx, opResumeSQL, pgx.NamedArgs{"consumer": consumer, "type": typ})
}

// Pauses lists a consumer's pauses, that of the whole consumer first.
func (o Operator) Pauses(ctx context.Context, consumer string) ([]Pause, error) {
	return operatordb.Collect(ctx, o.DB, opPausesSQL, pgx.NamedArgs{"consumer": consumer}, func(p *Pause) []any {
		return []any{&p.Type, operatordb.Time(&p.Since), &p.By, &p.Reason}
	})
}

// Limits lists the ten oldest of the limits that a consumer's running instances have reached.
func (o Operator) Limits(ctx context.Context, consumer string) ([]Limit, error) {
	return operatordb.Collect(ctx, o.DB, opLimitsSQL, pgx.NamedArgs{"consumer": consumer}, func(l *Limit) []any {
		return []any{&l.Setting, &l.Topic, &l.Key, operatordb.Time(&l.Since)}
	})
}

// OpenBreakers lists the ten of a consumer's that have been open longest.
func (o Operator) OpenBreakers(ctx context.Context, consumer string) ([]OpenBreaker, error) {
	return operatordb.Collect(ctx, o.DB.AlongIndexes(), opOpenBreakersSQL, pgx.NamedArgs{"consumer": consumer}, func(b *OpenBreaker) []any {
		return []any{&b.Gate, operatordb.Time(&b.Since), &b.Among}
	})
}
