package place

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/schema"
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
