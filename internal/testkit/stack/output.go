package stack

import (
	"strings"
	"sync"
)

const outputLimit = 4 << 20

// Output keeps the last 4 MiB written to it. The zero value is ready, and it is
// safe for concurrent use.
type Output struct {
	mu   sync.Mutex
	text []byte
}

// Write never fails.
func (o *Output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text = append(o.text, p...)
	// Trimming at twice the limit keeps the copying linear.
	if len(o.text) > 2*outputLimit {
		o.text = o.text[:copy(o.text, o.text[len(o.text)-outputLimit:])]
	}
	return len(p), nil
}

// String returns what is kept.
func (o *Output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return string(o.text[max(0, len(o.text)-outputLimit):])
}

// Count returns how often substr occurs in what is kept.
func (o *Output) Count(substr string) int { return strings.Count(o.String(), substr) }

// Tail returns the last n lines.
func (o *Output) Tail(n int) string {
	lines := strings.Split(strings.TrimRight(o.String(), "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
