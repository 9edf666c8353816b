package outboxstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/wire"
)

// Link is an event's place among those that share its correlation.
type Link struct {
	ID, BizID, Correlation, Cause string
	// Age is the event's time, in seconds before now.
	Age float64
}

// The event that begins a chain has no header: its own ID is the correlation.
const opCorrelationSQL = `coalesce(nullif(headers ->> '` + wire.Correlation + `', ''), id)`

// Its arguments are the rows to read, their column of the time of enqueuing, and a condition.
const opLinksSQL = `
	SELECT id, biz_id, ` + opCorrelationSQL + `, coalesce(headers ->> '` + wire.Cause + `', ''), date_part('epoch', now() - %[2]s)
	FROM %[1]s AS o WHERE %[3]s AND ` + wire.NotBlank + ` AND ` + operatordb.OfTenant + ` ORDER BY %[2]s DESC LIMIT 2000`

const (
	opOfCorrelationsSQL = opCorrelationSQL + ` = ANY (@correlations::text[])`
	opBeforeNewestSQL   = `(SELECT max(position) FROM {schema}.outbox) - @window::int`
	opNewestSQL         = `(SELECT * FROM {schema}.outbox WHERE position > ` + opBeforeNewestSQL + `)`
	opSoonestSQL        = `(SELECT * FROM {schema}.outbox_scheduled ORDER BY due_at, seq LIMIT @window::int)`
)

func (o Operator) links(ctx context.Context, rows, timeColumn, condition string, args pgx.NamedArgs, found func([]Link)) error {
	links, err := operatordb.Collect(ctx, o.DB, fmt.Sprintf(opLinksSQL, rows, timeColumn, condition), args, func(l *Link) []any {
		return []any{&l.ID, &l.BizID, &l.Correlation, &l.Cause, &l.Age}
	})
	found(links)
	return err
}

// LinksOf passes to found the links of the events with some biz IDs, by their indexes.
func (o Operator) LinksOf(ctx context.Context, t operatordb.Traced, found func([]Link)) error {
	for table, timeColumn := range map[string]string{"outbox": "created_at", "outbox_scheduled": "scheduled_at"} {
		rows := `(SELECT * FROM {schema}.` + table + ` WHERE ` + operatordb.IsTraced + ` LIMIT 2000)`
		if err := o.links(ctx, rows, timeColumn, "true", t.Args(), found); err != nil {
			return err
		}
	}
	return nil
}

// FollowNewest passes to found the events of some correlations, from among the
// newest 10,000 events and the next 10,000 that are scheduled.
func (o Operator) FollowNewest(ctx context.Context, correlations []string, tenant string, found func([]Link)) error {
	args := pgx.NamedArgs{"correlations": correlations, "tenant": tenant, "window": opWindowRows}
	if err := o.links(ctx, opSoonestSQL, "scheduled_at", opOfCorrelationsSQL, args, found); err != nil {
		return err
	}
	return o.links(ctx, opNewestSQL, "created_at", opOfCorrelationsSQL, args, found)
}

// An outbox whose newest events follow from no other is taken to have no follow-ups.
const opMayHaveMoreSQL = `
	SELECT (coalesce((SELECT created_at >= coalesce(@since::timestamptz, '-infinity') FROM {schema}.outbox
			WHERE position <= ` + opBeforeNewestSQL + ` ORDER BY position DESC LIMIT 1), false)
		OR EXISTS (SELECT FROM {schema}.outbox_scheduled OFFSET @window::int))
	AND (@since IS NULL OR EXISTS (SELECT FROM ` + opNewestSQL + ` AS o WHERE ` + opCorrelationSQL + ` <> id))`

// MayHaveMore reports whether FollowNewest may have missed events of a chain that
// began at since. That is zero if the chain's first event was not found.
func (o Operator) MayHaveMore(ctx context.Context, since time.Time) (more bool, err error) {
	err = o.DB.Row(ctx, opMayHaveMoreSQL, pgx.NamedArgs{"since": zeronull.Timestamptz(since), "window": opWindowRows}, &more)
	return more, err
}

// Follow is FollowNewest for all events. It reads whole tables, in the order in
// which an event passes through them.
func (o Operator) Follow(ctx context.Context, correlations []string, tenant string, archive bool, found func([]Link)) error {
	tables := [][2]string{{"outbox_scheduled", "scheduled_at"}, {"outbox", "created_at"}}
	if archive {
		tables = append(tables, [2]string{"outbox_archive", "created_at"})
	}
	for _, t := range tables {
		err := o.DB.EachStretch(ctx, t[0], false, pgx.NamedArgs{"correlations": correlations, "tenant": tenant}, func(stretch pgx.NamedArgs) error {
			return o.links(ctx, "{schema}."+t[0], t[1], operatordb.InStretch+" AND "+opOfCorrelationsSQL, stretch, found)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
