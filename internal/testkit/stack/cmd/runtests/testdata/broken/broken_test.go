package broken

import "testing"

func TestFailsAndThenLacksAProgram(t *testing.T) {
	t.Error("a real failure")
	t.Skip("needs kcat")
}
