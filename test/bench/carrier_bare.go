package main

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/wire"
)

// bareLoop is the ceiling for a relay. It selects pgonce's rows and hands them to
// an asynchronous producer, with no cursor, gaps, lease, order or retries. It
// ends at the first empty page.
type bareLoop struct{ *relayCarrier }

func (b bareLoop) start(ctx context.Context, s *scope, _ goal) (func(), error) {
	p, err := s.newProducer()
	if err != nil {
		return nil, err
	}
	return s.background(ctx, func(ctx context.Context) error { return b.run(ctx, p) }), nil
}

func (b bareLoop) run(ctx context.Context, p *producer) error {
	const page = `SELECT ` + wire.Columns + ` FROM pgonce.outbox AS o WHERE position > $1 ORDER BY position LIMIT 4000`
	for e := new(wire.Event); ; {
		rows, _ := b.db.Query(ctx, page, e.Position)
		read, err := pgx.ForEachRow(rows, e.Fields(), func() error {
			p.send(ctx, e)
			return nil
		})
		if err != nil {
			return err
		}
		if read.RowsAffected() == 0 {
			return p.flush(ctx)
		}
	}
}
