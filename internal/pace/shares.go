package pace

import (
	"context"
	"sync"
)

// Shares bounds how much of a common resource each name holds at a time, so that
// one topic that is stuck cannot take all connections. It keeps only the names in use.
type Shares struct {
	each int

	mu     sync.Mutex
	byName map[string]*share
}

type share struct {
	places chan struct{}
	// users counts those who have a place or wait for one. Shares.mu guards it.
	users int
}

// NewShares gives each name that many places.
func NewShares(each int) *Shares { return &Shares{each: each, byName: map[string]*share{}} }

// Take waits for one of a name's places, first come first served, or until ctx is done.
func (s *Shares) Take(ctx context.Context, name string) (release func(), err error) {
	s.mu.Lock()
	one := s.byName[name]
	if one == nil {
		one = &share{places: make(chan struct{}, s.each)}
		s.byName[name] = one
	}
	one.users++
	s.mu.Unlock()

	leave := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if one.users--; one.users == 0 {
			delete(s.byName, name)
		}
	}
	select {
	case one.places <- struct{}{}:
		return func() { <-one.places; leave() }, nil
	case <-ctx.Done():
		leave()
		return nil, context.Cause(ctx)
	}
}

// Enter takes a place in each of the semaphores, in order.
func Enter(ctx context.Context, semaphores ...chan struct{}) (leave func(), err error) {
	entered := 0
	leave = func() {
		for _, semaphore := range semaphores[:entered] {
			<-semaphore
		}
	}
	for _, semaphore := range semaphores {
		select {
		case semaphore <- struct{}{}:
			entered++
		case <-ctx.Done():
			leave()
			return nil, ctx.Err()
		}
	}
	return leave, nil
}
