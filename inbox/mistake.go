package inbox

import "errors"

// ReportMistake makes Run fail with err, as it does after a wrong call of
// [Handle]. It is for packages that register handlers on a program's behalf,
// and find something wrong with what they were given. A nil err does nothing.
func (in *Inbox) ReportMistake(err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.mistakes = errors.Join(in.mistakes, err)
	if err != nil && in.running != nil {
		in.running.stop()
	}
}
