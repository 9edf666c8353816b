package crashing

import (
	"os"
	"testing"
)

func TestLacksAProgram(t *testing.T) { t.Skip("needs kcat") }

func TestEndsTheProcess(t *testing.T) {
	t.Log("last words")
	os.Exit(3)
}
