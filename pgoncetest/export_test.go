package pgoncetest

// SetLimits lets a test reach the end of an endless chain sooner.
func (h *Harness) SetLimits(chain, stops int) { h.longestChain, h.mostStops = chain, stops }
