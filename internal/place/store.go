package place

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/session"
)

// Store holds one consumer's places.
type Store struct {
	pool     *pgxpool.Pool
	schema   schema.Name
	consumer string
}

type storeKey struct{}

// WithStore offers a source the consumer's database. It travels in the context
// given to Consume, so that it also reaches a source that its user has wrapped.
func WithStore(ctx context.Context, pool *pgxpool.Pool, name schema.Name, consumer string) context.Context {
	return context.WithValue(ctx, storeKey{}, &Store{pool, name, consumer})
}

// StoreOf returns nil where a source runs without an inbox.
func StoreOf(ctx context.Context) *Store {
	store, _ := ctx.Value(storeKey{}).(*Store)
	return store
}

// Consumer returns the name of the consumer whose places these are.
func (s *Store) Consumer() string { return s.consumer }

// Epoch returns the database's epoch.
func (s *Store) Epoch(ctx context.Context) (epoch int64, err error) {
	err = s.pool.QueryRow(ctx, s.schema.SQL(readEpoch)).Scan(&epoch)
	return epoch, s.explain("read the database's epoch", err)
}

// Read returns the group's places in all partitions of topics, and the epoch in which they hold.
func (s *Store) Read(ctx context.Context, group Group, topics []string) (places map[Partition]Place, epoch int64, err error) {
	places = map[Partition]Place{}
	err = session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		// The epoch comes first. If a restore follows, the epoch is out of date,
		// and Take refuses it. The other way round, old places would pass as new.
		if err := tx.QueryRow(ctx, s.schema.SQL(readEpoch)).Scan(&epoch); err != nil {
			return err
		}
		var p Place
		rows, _ := tx.Query(ctx, s.schema.SQL(readPlaces), s.consumer, group.ClusterID, group.Name, topics)
		_, err := pgx.ForEachRow(rows, []any{&p.Topic, &p.Number, &p.Offset, &p.LeaderEpoch, &p.TopicID, &p.First, &p.StartAt}, func() error {
			places[p.Partition] = p
			return nil
		})
		return err
	})
	return places, epoch, s.explain("read the consumer's places", err)
}

// Take stores where the caller starts to read, together with what was lost on
// the way there, and ends every earlier lease on those places. It fails with
// [ErrRewound] unless epoch is still the database's.
func (s *Store) Take(ctx context.Context, group Group, epoch int64, places []Place, losses []Loss) (Lease, error) {
	lease := Lease{Epoch: epoch, holder: rand.Int64()}
	err := session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		var current int64
		if err := tx.QueryRow(ctx, s.schema.SQL(readEpoch)).Scan(&current); err != nil {
			return err
		} else if current != epoch {
			return ErrRewound
		}
		var batch pgx.Batch
		batch.Queue(s.schema.SQL(takePlaces), s.consumer, group.ClusterID, group.Name, lease.holder,
			column(places, func(p Place) string { return p.Topic }),
			column(places, func(p Place) int32 { return p.Number }),
			column(places, func(p Place) int64 { return p.Offset }),
			column(places, func(p Place) int32 { return p.LeaderEpoch }),
			column(places, func(p Place) string { return p.TopicID }),
			column(places, func(p Place) int64 { return p.First }),
			column(places, func(p Place) *time.Time { return p.StartAt }))
		for _, l := range losses {
			batch.Queue(s.schema.SQL(noteLoss), s.consumer, l.Topic, l.Number, l.TopicID, l.First, string(l.Cause), l.Records)
		}
		return tx.SendBatch(ctx, &batch).Close()
	})
	return lease, s.explain("store the consumer's places", err)
}

// Move makes those moves whose lease still holds, and returns their partitions.
// A lease ends with the database's epoch, and when someone else takes the place.
func (s *Store) Move(ctx context.Context, group Group, moves []Move) (moved map[Partition]bool, err error) {
	moved = map[Partition]bool{}
	err = session.Transact(ctx, s.pool, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, s.schema.SQL(movePlaces), s.consumer, group.ClusterID, group.Name,
			column(moves, func(m Move) string { return m.Topic }),
			column(moves, func(m Move) int32 { return m.Number }),
			column(moves, func(m Move) int64 { return m.Offset }),
			column(moves, func(m Move) int32 { return m.LeaderEpoch }),
			column(moves, func(m Move) int64 { return m.holder }),
			column(moves, func(m Move) int64 { return m.Epoch }))
		var p Partition
		_, err := pgx.ForEachRow(rows, []any{&p.Topic, &p.Number}, func() error {
			moved[p] = true
			return nil
		})
		return err
	})
	return moved, s.explain("store the consumer's places", err)
}

func (s *Store) explain(operation string, err error) error {
	if err == nil {
		return nil
	}
	if session.Code(err) == pgerrcode.InsufficientPrivilege {
		return fmt.Errorf("%s: %w (%s)", operation, s.schema.Explain(err), s.schema.SQL(grants))
	}
	return fmt.Errorf("%s: %w", operation, s.schema.Explain(err))
}

func column[Row, Value any](rows []Row, field func(Row) Value) []Value {
	values := make([]Value, len(rows))
	for i, row := range rows {
		values[i] = field(row)
	}
	return values
}
