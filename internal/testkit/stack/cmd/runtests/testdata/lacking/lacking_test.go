package lacking

import "testing"

func TestPasses(*testing.T) {}

func TestAsks(t *testing.T) {
	t.Log("an earlier message")
	t.Skip("needs kcat")
}

func TestAsksInASubtest(t *testing.T) {
	t.Run("passes", func(*testing.T) {})
	t.Run("runs (it)", func(t *testing.T) { t.Skip("needs redis-server") })
}
