package inbox

import (
	"errors"
	"fmt"
)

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

// setUp makes a change that belongs before Run, and keeps its error for Run to
// return. A change that comes too late is not made, and ends the run: messages that
// it was meant for may have passed already. what describes it, for that error.
func (in *Inbox) setUp(what string, change func() error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.running != nil {
		in.mistakes = errors.Join(in.mistakes, fmt.Errorf("%s while Run was running: do that before Run", what))
		in.running.stop()
		return
	}
	in.mistakes = errors.Join(in.mistakes, change())
}
