package command

// Go collects garbage whenever the heap has doubled. A relay that drains a backlog
// keeps under 20 MB and allocates that much twenty times a second, so collecting would
// take a sixth of its CPU. A ballast counts as heap, and so halves the number of
// collections for at most its own size in memory. A higher GOGC would do the same,
// but would multiply a large heap too.
const ballastBytes = 20 << 20

// newBallast returns nothing if the operator has tuned the collector.
func newBallast(getenv func(string) string) []byte {
	if getenv("GOGC") != "" || getenv("GOMEMLIMIT") != "" {
		return nil
	}
	return make([]byte, ballastBytes)
}
