package place

import (
	"context"
	"errors"
)

// ErrRewound is why the inbox gives up a record whose epoch is no longer the
// database's. The database may have lost claims that earlier records made, so
// the source must read its place again before it delivers anything newer.
var ErrRewound = errors.New("the consumer's database may have gone back, as in a failover or a restore")

type epochKey struct{}

// WithEpoch marks the context under which a source delivers a partition's
// records. epoch is what the SQL function inbox_epoch returned when the source
// read its place in that partition.
func WithEpoch(ctx context.Context, epoch int64) context.Context {
	return context.WithValue(ctx, epochKey{}, epoch)
}

// Epoch returns what WithEpoch was given. ok is false for a source that keeps no place.
func Epoch(ctx context.Context) (epoch int64, ok bool) {
	epoch, ok = ctx.Value(epochKey{}).(int64)
	return epoch, ok
}
