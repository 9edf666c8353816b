package pgoncetest

// SetLimits lets a test reach the end of an endless chain sooner.
func (h *Harness) SetLimits(rounds, stops int) { h.mostRounds, h.mostStops = rounds, stops }
