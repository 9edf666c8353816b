package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
)

const (
	oneDay                 = 24 * time.Hour
	defaultOutboxRetention = 7 * oneDay
)

// forecastSizes says how large the outbox and each inbox become if their latest rate holds.
func (a *Admin) forecastSizes(ctx context.Context, outboxRetention time.Duration) ([]Finding, error) {
	events, err := a.own.outbox().Growth(ctx)
	if err != nil {
		return nil, err
	}
	inboxes, err := gather(ctx, a, func(ctx context.Context, db store, consumers []consumer) (findings []Finding, err error) {
		for _, c := range consumers {
			claims, err := db.inboxes().Growth(ctx, c.Name)
			if err != nil {
				return nil, err
			}
			findings = append(findings, forecast("the inbox of "+c.Name, "claims", claims, c.Retention))
		}
		return findings, nil
	})
	outbox := forecast("the outbox", "events", events, cmp.Or(outboxRetention, defaultOutboxRetention))
	return append([]Finding{outbox}, slices.Concat(inboxes...)...), err
}

// forecast takes a negative retention for rows that stay for good.
func forecast(table, rows string, g operatordb.Growth, retention time.Duration) Finding {
	result := Finding{Level: levelOK, Check: "forecast"}
	if g.Rows == 0 {
		result.Detail = fmt.Sprintf("%s got no %s in the last day", table, rows)
		return result
	}
	// A few rows that were written a moment ago are no high rate.
	period := max(g.Since, time.Minute)
	if g.Rows == operatordb.MostCounted {
		period = max(g.Since, time.Second)
	}
	bytesPerSecond := float64(g.Rows) * g.RowBytes / period.Seconds()
	outlook := fmt.Sprintf("grows by about %s a day, and is never cleaned up", diskSize(bytesPerSecond*oneDay.Seconds()))
	if retention >= 0 {
		kept := retention.String()
		if retention%oneDay == 0 {
			kept = fmt.Sprintf("%dd", retention/oneDay)
		}
		outlook = fmt.Sprintf("levels off at about %s with a retention of %s", diskSize(bytesPerSecond*retention.Seconds()), kept)
	}
	result.Detail = fmt.Sprintf("%s %s, going by %d %s of %.0f bytes in the last %s", table, outlook, g.Rows, rows, g.RowBytes, period.Round(time.Second))
	return result
}

func diskSize(bytes float64) string {
	units := []string{"kB", "MB", "GB", "TB"}
	for bytes /= 1000; bytes >= 1000 && len(units) > 1; bytes /= 1000 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f %s", bytes, units[0])
}
