package dashboard

import (
	"crypto/sha256"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	maxRemembered = 256
	// After rememberFor the same form is meant anew, as when one goes back to it to pause again.
	rememberFor = 10 * time.Second
)

// repeats lets a form that is sent twice, by a double click or a reload, act once.
// Every form that the dashboard draws has a random field, "once". A request that
// equals an earlier one, that field included, gets the earlier one's answer.
type repeats struct {
	mu      sync.Mutex
	answers *simplelru.LRU[[sha256.Size]byte, func() (answer, error)]
}

func newRepeats() *repeats {
	answers, _ := simplelru.NewLRU[[sha256.Size]byte, func() (answer, error)](maxRemembered, nil) // It fails only for a size below 1.
	return &repeats{answers: answers}
}

// do calls act, unless the request repeats one that is running or has just succeeded.
func (s *repeats) do(r *http.Request, act func() (answer, error)) (answer, error) {
	if r.PostForm.Get("once") == "" {
		return act()
	}
	key := sha256.Sum256([]byte(r.URL.Path + "?" + r.Form.Encode()))
	s.mu.Lock()
	first, ok := s.answers.Get(key)
	if !ok {
		first = sync.OnceValues(func() (answer, error) {
			a, err := act()
			forget := func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.answers.Remove(key)
			}
			if err != nil {
				forget() // It may be sent again, once the cause is mended.
			} else {
				time.AfterFunc(rememberFor, forget)
			}
			return a, err
		})
		s.answers.Add(key, first)
	}
	s.mu.Unlock()
	return first()
}
