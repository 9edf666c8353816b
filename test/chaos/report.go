package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/pgonce/pgonce/test/chaos/check"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

const concludeTimeout = 10 * time.Minute

// report is what a run did and found.
type report struct {
	options
	check.Result
	// counts has the faults by name, and the duplicates absorbed.
	counts map[string]int64
	// records is how many the topic holds, repeats included.
	records int64
	// repaired is how many a truncated log lost and reconcile sent again.
	repaired int64
	work     map[workload.Mode]workload.Work
	elapsed  time.Duration
}

// conclude checks and reports, also after a failure, and returns the verdict.
func (r *run) conclude(ctx context.Context, failure error, journal io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, concludeTimeout)
	defer cancel()
	if failure != nil {
		r.say("cut short: messages still on their way count as lost")
		r.describe(ctx, journal)
		for _, m := range r.members() {
			m.dump()
		}
	}
	judge := r.concludeEntries
	if r.mode == checkoutMode {
		judge = r.concludeShop
	}
	if err := errors.Join(failure, judge(ctx)); err != nil {
		return err
	}
	_, err := fmt.Fprintln(r.out, "PASS")
	return err
}

func (r *run) concludeEntries(ctx context.Context) error {
	rep := report{options: r.options, repaired: int64(len(r.repaired)), work: map[workload.Mode]workload.Work{}}
	var err error
	if rep.Result, err = check.Compare(ctx, r.db.Producer, r.db.Consumer, r.repaired); err != nil {
		return err
	}
	if rep.counts, err = r.tally.Sums(); err != nil {
		return err
	}
	for _, mode := range rep.modes() {
		if rep.work[mode], err = r.db.WorkOf(ctx, mode); err != nil {
			return err
		}
	}
	if r.kafka != nil {
		rep.records, _, err = r.kafka.offsets()
	}
	rep.elapsed = time.Since(r.began)
	rep.print(r.out)
	return errors.Join(err, rep.verdict())
}

func (r report) modes() []workload.Mode {
	return append(slices.Compact(r.consumerModes()), workload.Called, workload.Limited)
}

// requiredFaults lists the scheduled faults, then those that the producers count.
func (r report) requiredFaults() []string {
	names := append(r.faultNames(), workload.Rollback, workload.SavepointRollback)
	if r.faults == "" {
		// It follows from scheduled faults, which may not be among the chosen ones.
		names = append(names, workload.UnknownCommit)
	}
	return names
}

// verdict fails a run with a defect, and one that did not test what it claims to.
func (r report) verdict() error {
	var d demands
	demand := d.demand
	demand(r.Defects() == 0, "the checker found %d defects", r.Defects())
	demand(r.Committed == r.messages, "%d messages were committed, not %d", r.Committed, r.messages)
	demand(r.counts[acknowledgedEarly] == 0, "%d messages were acknowledged that the synchronous standby lacked", r.counts[acknowledgedEarly])
	demand(r.counts[workload.Duplicate] > 0 || r.faults != "", "the inbox absorbed no duplicate")
	for _, name := range r.requiredFaults() {
		demand(r.counts[name] > 0, "a fault never happened: %s", name)
	}
	for _, mode := range r.modes() {
		// Only one consumer reads an outbox at a time, and chance decides which.
		demand(r.work[mode].Effects > 0 || r.mode == directMode, "no message was applied in mode %s", mode)
	}
	return d.unmet
}

// demands collects what a run has failed to do.
type demands struct{ unmet error }

func (d *demands) demand(ok bool, format string, args ...any) {
	if !ok {
		d.unmet = errors.Join(d.unmet, fmt.Errorf(format, args...))
	}
}

// printer writes a report.
type printer struct{ out io.Writer }

func (p printer) heading(text string) { _, _ = fmt.Fprintf(p.out, "\n%s\n", text) }

func (p printer) line(name string, n int64, remark string) {
	_, _ = fmt.Fprintf(p.out, "  %-42s %9d%s\n", name, n, remark)
}

func (r report) print(out io.Writer) {
	heading, line := printer{out}.heading, printer{out}.line
	defect := func(name string, d check.Defect) {
		remark := ""
		if d.Count > 0 {
			remark = fmt.Sprintf("  such as %+v", d.Examples)
		}
		line(name, d.Count, remark)
	}

	heading("Faults injected")
	for _, name := range r.requiredFaults() {
		line(name, r.counts[name], "")
	}
	heading("Messages")
	line("committed", r.Committed, "")
	if r.mode != directMode {
		line("records in Kafka", r.records, "")
	}
	line("duplicates absorbed", r.counts[workload.Duplicate], "")
	line("lost by a database, and applied again", r.counts[healed], "")
	line("lost by the log, and repaired", r.repaired, "")
	line("calls repeated", r.counts[workload.CallRepeated], "")
	line("applied", r.Applied, "")
	for _, mode := range r.modes() {
		line("  in mode "+string(mode), r.work[mode].Effects, fmt.Sprintf("  in %d transactions", r.work[mode].Transactions))
	}
	heading("Defects")
	defect("lost", r.Lost)
	defect("applied twice", r.AppliedTwice)
	defect("out of order", r.OutOfOrder)
	defect("never committed", r.NeverCommitted)
	line(acknowledgedEarly, r.counts[acknowledgedEarly], "")
	heading(fmt.Sprintf("Seed %d, mode %s, %s elapsed", r.seed, r.mode, r.elapsed.Round(time.Second)))
}
