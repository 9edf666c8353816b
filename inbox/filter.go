package inbox

import (
	"cmp"
	"context"
	"fmt"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

// Filter is a cache of committed claims, which lets Run turn duplicates away
// without a transaction. It may forget, fail or be slow at any time, at a cost in
// speed alone, but must return no value other than one that was set for that key.
// Keys are short ASCII, values are a few opaque bytes, and entries should expire
// within minutes. It must be safe for concurrent use.
type Filter interface {
	// Get returns the value of each key, or "" where it has none.
	Get(ctx context.Context, keys []string) (values []string, err error)
	// Set stores values[i] under keys[i].
	Set(ctx context.Context, keys, values []string) error
}

// NewMemoryFilter returns a Filter within this process, which keeps the most
// recently used entries for ttl. Zero means 100,000 entries, about 25 MB, and 5 minutes.
func NewMemoryFilter(entries int, ttl time.Duration) (Filter, error) {
	cache, err := lru.New[string, expiring](cmp.Or(entries, 100_000))
	if err != nil || ttl < 0 {
		return nil, fmt.Errorf("inbox: a filter cannot keep %d entries for %s: give positive values, or zero for the defaults", entries, ttl)
	}
	return &memoryFilter{cache, cmp.Or(ttl, 5*time.Minute)}, nil
}

// memoryFilter checks expiry as it reads. The library's own expiring cache
// starts a goroutine that cannot be stopped.
type memoryFilter struct {
	cache *lru.Cache[string, expiring]
	ttl   time.Duration
}

type expiring struct {
	value string
	until time.Time
}

func (f *memoryFilter) Get(_ context.Context, keys []string) ([]string, error) {
	values, now := make([]string, len(keys)), time.Now()
	for i, key := range keys {
		if e, ok := f.cache.Get(key); ok && now.Before(e.until) {
			values[i] = e.value
		}
	}
	return values, nil
}

func (f *memoryFilter) Set(_ context.Context, keys, values []string) error {
	until := time.Now().Add(f.ttl)
	for i, key := range keys {
		f.cache.Add(key, expiring{values[i], until})
	}
	return nil
}
