package relay

// Active counts the outboxes that this fleet publishes.
func (f *Fleet) Active() (n int) {
	for _, m := range f.members() {
		if m.Active() {
			n++
		}
	}
	return n
}
