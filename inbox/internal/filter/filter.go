// Package filter keeps committed claims in a user's cache, so that duplicates can
// be turned away without a transaction. The cache may be slow, out of date or
// down, and none of that may hold up or lose a message.
//
// Each entry has the database's epoch as its transaction read it. An entry counts
// only if the epoch, read again after the lookup, is still the same: a restore
// at any earlier moment may have taken its claim away.
package filter

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// BatchSize is the most keys for one call of the cache.
	BatchSize = 4096

	// A lookup that takes longer than lookupTimeout is given up, and so is any
	// other call that takes longer than restTime. The cache is then left alone for restTime.
	lookupTimeout = 100 * time.Millisecond
	restTime      = time.Second

	// maxUnsaved entries may wait for the cache; more are dropped.
	maxUnsaved = 16 * BatchSize
	// saveSpacing lets the entries of many commits share a call.
	saveSpacing = 10 * time.Millisecond
)

// Cache is inbox.Filter.
type Cache interface {
	Get(ctx context.Context, keys []string) (values []string, err error)
	Set(ctx context.Context, keys, values []string) error
}

// Filter stands between an inbox and its cache.
type Filter struct {
	cache     Cache
	readEpoch func(context.Context) (int64, error)
	complain  func(context.Context, error)

	unsaved        *Mailbox[[2]string]
	lookups, saves caller
}

// New returns a filter that tells complain of each failure.
func New(cache Cache, readEpoch func(context.Context) (int64, error), complain func(context.Context, error)) *Filter {
	return &Filter{cache: cache, readEpoch: readEpoch, complain: complain, unsaved: NewMailbox[[2]string]()}
}

// Key digests a stored identity, whose parts hold no NUL. The digest is
// cryptographic, since a collision would lose a message.
func Key(schema, consumer string, id identity.Parts) string {
	text := make([]byte, 0, 256)
	for _, part := range [...]string{schema, consumer, id.Source, id.Type, id.BizID, id.Occurrence} {
		text = append(append(text, part...), 0)
	}
	sum := sha256.Sum256(text)
	return base64.RawURLEncoding.EncodeToString(sum[:24])
}

// Entry is what a claim would say about a duplicate, and in which epoch.
type Entry struct {
	Epoch, FirstClaimed, FirstHash int64
	// LastHash is of the payload that was seen last. If that was a mismatch,
	// PostgreSQL has heard of it.
	LastHash int64
}

const entryBytes = 32

func (e Entry) encode() string {
	b := make([]byte, 0, entryBytes)
	for _, n := range [...]int64{e.Epoch, e.FirstClaimed, e.FirstHash, e.LastHash} {
		b = binary.BigEndian.AppendUint64(b, uint64(n))
	}
	return string(b)
}

func decode(value string) Entry {
	at := func(i int) int64 { return int64(binary.BigEndian.Uint64([]byte(value[i : i+8]))) }
	return Entry{at(0), at(8), at(16), at(24)}
}

// Available reports whether Lookup is worth calling now.
func (f *Filter) Available() bool { return f.lookups.free() }

// Lookup calls found with the index of each key that is proven to be claimed.
// It is for one goroutine.
func (f *Filter) Lookup(ctx context.Context, keys []string, found func(int, Entry)) {
	values, err := call(ctx, &f.lookups, lookupTimeout, func(ctx context.Context) ([]string, error) {
		values, err := f.cache.Get(ctx, keys)
		if err == nil && len(values) != len(keys) {
			err = fmt.Errorf("Filter.Get returned %d values for %d keys", len(values), len(keys))
		}
		return values, err
	})
	if err != nil {
		f.complain(ctx, err)
		return
	}
	if !slices.ContainsFunc(values, func(v string) bool { return v != "" }) {
		return
	}
	epoch, err := call(ctx, &f.lookups, restTime, f.readEpoch)
	if err != nil {
		f.complain(ctx, fmt.Errorf("confirm its answer with PostgreSQL: %w", err))
		return
	}
	for i, value := range values {
		if len(value) == entryBytes && decode(value).Epoch == epoch {
			found(i, decode(value))
		}
	}
}

// Remember has the entries of a committed transaction saved. It never waits.
func (f *Filter) Remember(keys []string, entries []Entry) {
	pairs := make([][2]string, len(keys))
	for i, key := range keys {
		pairs[i] = [2]string{key, entries[i].encode()}
	}
	f.unsaved.Put(maxUnsaved, pairs...)
}

// KeepSaving writes what Remember was given, until ctx is done.
func (f *Filter) KeepSaving(ctx context.Context) {
	for pace.Sleep(ctx, saveSpacing) {
		pairs, _ := f.unsaved.Take(ctx)
		for chunk := range slices.Chunk(pairs, BatchSize) {
			if ctx.Err() != nil || !f.saves.free() {
				break
			}
			keys, values := make([]string, len(chunk)), make([]string, len(chunk))
			for i, pair := range chunk {
				keys[i], values[i] = pair[0], pair[1]
			}
			if _, err := call(ctx, &f.saves, restTime, func(ctx context.Context) (any, error) { return nil, f.cache.Set(ctx, keys, values) }); err != nil {
				f.complain(ctx, err)
			}
		}
	}
}

// caller keeps calls that overrun from piling up: Redis clients ignore their
// context unless told otherwise.
type caller struct {
	busy      atomic.Bool
	restUntil time.Time
}

func (c *caller) free() bool { return !c.busy.Load() && time.Now().After(c.restUntil) }

func call[T any](ctx context.Context, c *caller, timeout time.Duration, fn func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c.busy.Store(true)
	value, err := detach.Call(ctx, 0, func() (T, error) {
		defer c.busy.Store(false)
		return fn(ctx)
	})
	if err != nil {
		c.restUntil = time.Now().Add(restTime)
	}
	return value, err
}
