package filter

import (
	"context"
	"sync"

	"github.com/pgonce/pgonce/internal/pace"
)

// Mailbox is a queue for one reader, whose writers never wait.
type Mailbox[T any] struct {
	mu      sync.Mutex
	waiting []T
	closed  bool
	arrived chan struct{}
}

// NewMailbox returns an empty, open mailbox.
func NewMailbox[T any]() *Mailbox[T] { return &Mailbox[T]{arrived: make(chan struct{}, 1)} }

// Put reports false if the mailbox is closed, or already has limit values.
func (m *Mailbox[T]) Put(limit int, values ...T) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || len(m.waiting) >= limit {
		return false
	}
	m.waiting = append(m.waiting, values...)
	pace.Signal(m.arrived)
	return true
}

// Take waits for values. Once ctx is done, it closes the mailbox and returns the last.
func (m *Mailbox[T]) Take(ctx context.Context) (values []T, open bool) {
	select {
	case <-m.arrived:
	case <-ctx.Done():
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	values, m.waiting, m.closed = m.waiting, nil, ctx.Err() != nil
	return values, !m.closed
}
