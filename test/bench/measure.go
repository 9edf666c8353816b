package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/test/bench/internal/report"
)

var (
	eventRate = report.Metric{Name: "rate", Unit: "events/s"}
	notWord   = regexp.MustCompile(`[^a-z0-9]+`)
)

// measure is a comparison that stands alone: its targets name only its own contestants.
type measure struct {
	name, title string
	// method tells the report's reader what was timed.
	method string
	// rounds is how many it makes if there is time.
	rounds int
	// budget is its share of a whole run's time. A measure that is late leaves out its
	// last rounds, but keeps enough for an interval. One that is very late fails.
	budget time.Duration
	// prepare does the set-up that all contestants share. List those that are
	// compared most closely next to each other, since they run in that order.
	prepare func(context.Context, *scope) ([]contestant, error)
	targets []report.Target
	// derive, if set, makes a table from the readings of a measure in which nothing failed.
	derive func(*report.Result) *report.Table
}

type contestant struct {
	name string
	ours bool
	// prepare, if set, does the set-up that this contestant's rounds share.
	prepare func(context.Context, *scope) error
	// warmUps is how many first runs are not counted.
	warmUps int
	// rounds, if set, keeps the contestant to that many of the first rounds.
	rounds int
	// run does one round, and fails unless every event arrived. It puts the timed
	// part inside scope.timed.
	run round
}

type round func(context.Context, *scope) ([]reading, error)

type reading struct {
	metric report.Metric
	value  float64
}

// answersTo reports whether name is the measure's own, or its part before a hyphen.
func (m measure) answersTo(name string) bool { return strings.HasPrefix(m.name+"-", name+"-") }

// run never gives up the result: what failed is recorded in it, beside what was measured.
// due is when the measure should have ended.
func (m measure) run(ctx context.Context, l *lab, due time.Time) report.Result {
	began := time.Now()
	progress("%s: preparing", m.name)
	limit := m.timeLimit(l.options)
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the measure was stopped after %s", limit))
	defer cancel()

	h := &heat{measure: m, lab: l, result: report.Result{Name: m.name, Title: m.title, Method: m.method}}
	err := l.within(ctx, func(ctx context.Context, s *scope) error {
		if err := h.prepareAll(ctx, s); err != nil {
			return err
		}
		h.runRounds(ctx, due)
		h.profileAll(ctx)
		return nil
	})
	if err != nil {
		h.result.Fail("", err)
	}
	h.result.Judge(slices.DeleteFunc(slices.Clone(m.targets), func(t report.Target) bool {
		return l.skips(t.Of.Contestant) || l.skips(t.Over.Contestant)
	})...)
	if m.derive != nil && len(h.result.Failures) == 0 && len(l.skip) == 0 {
		h.result.Derived = m.derive(&h.result)
	}
	h.result.Seconds = time.Since(began).Round(time.Second).Seconds()
	return h.result
}

// timeLimit is twice the budget and a minute, and more where the options ask for more work.
func (m measure) timeLimit(o options) time.Duration {
	more := max(o.scale, 1) * max(float64(o.rounds)/float64(m.rounds), 1)
	if o.profileDir != "" {
		more *= 2
	}
	return time.Duration(more*float64(2*m.budget)) + time.Minute
}

// heat is a measure under way.
type heat struct {
	measure measure
	lab     *lab
	// running holds the contestants that have not failed.
	running []contestant
	result  report.Result
}

func (h *heat) prepareAll(ctx context.Context, s *scope) error {
	var entered []contestant
	err := guarded(ctx, func() (err error) {
		entered, err = h.measure.prepare(ctx, s)
		return err
	})
	if err != nil {
		return fmt.Errorf("set-up: %w", err)
	}
	h.running = slices.DeleteFunc(entered, func(c contestant) bool { return h.lab.skips(c.name) })
	h.each(ctx, "set-up", func(c contestant) error {
		if c.prepare == nil {
			return nil
		}
		return guarded(ctx, func() error { return c.prepare(ctx, s) })
	})
	h.each(ctx, "warm-up", func(c contestant) (err error) {
		for left := float64(c.warmUps) * min(h.lab.scale, 1); left >= 0.1 && err == nil; left-- {
			_, err = h.runOne(ctx, c, "warm-up", "")
		}
		return err
	})
	return nil
}

// runRounds turns the order round after each round. So of any two contestants,
// each goes first in half the rounds, and a machine that drifts favours neither.
func (h *heat) runRounds(ctx context.Context, due time.Time) {
	rounds, asked := cmp.Or(h.lab.rounds, h.measure.rounds), h.lab.rounds > 0
	for n := 1; n <= rounds; n++ {
		label := fmt.Sprint("round ", n)
		mayStop := !asked && h.lab.scale <= 1 && n > h.measure.fewestRounds()
		if mayStop && time.Now().After(due) {
			progress("%s: no time is left for %s", h.measure.name, label)
			return
		}
		h.each(ctx, label, func(c contestant) error {
			if !asked && c.rounds > 0 && n > c.rounds {
				return nil
			}
			readings, err := h.runOne(ctx, c, label, "")
			for _, r := range readings {
				err = errors.Join(err, h.result.Add(r.metric.Of(c.name), c.ours, r.value))
			}
			return err
		})
		slices.Reverse(h.running)
	}
}

// fewestRounds is how many rounds the targets need, however late the measure is.
func (m measure) fewestRounds() int {
	if slices.ContainsFunc(m.targets, func(t report.Target) bool { return t.InTen > 0 && t.InTen < report.EveryRound }) {
		return 10
	}
	return report.MinRounds
}

func (h *heat) profileAll(ctx context.Context) {
	h.each(ctx, "profile", func(c contestant) error {
		if !c.ours || h.lab.profileDir == "" {
			return nil
		}
		name := strings.Trim(notWord.ReplaceAllString(strings.ToLower(h.measure.name+" "+c.name), "-"), "-")
		_, err := h.runOne(ctx, c, "profile", filepath.Join(h.lab.profileDir, name+".prof"))
		return err
	})
}

// each takes a step with every contestant in turn. One that fails is recorded and runs no more.
func (h *heat) each(ctx context.Context, label string, step func(contestant) error) {
	for _, c := range slices.Clone(h.running) {
		if ctx.Err() != nil {
			return
		}
		if err := step(c); err != nil {
			progress("%s, %s: %s FAILED: %v", h.measure.name, label, c.name, err)
			h.result.Fail(c.name, fmt.Errorf("%s, %s: %w", c.name, label, err))
			h.running = slices.DeleteFunc(h.running, func(other contestant) bool { return other.name == c.name })
		}
	}
}

func (h *heat) runOne(ctx context.Context, c contestant, label, profile string) ([]reading, error) {
	began := time.Now()
	var readings []reading
	err := h.lab.within(ctx, func(ctx context.Context, s *scope) error {
		s.profile = profile
		return guarded(ctx, func() (err error) {
			readings, err = c.run(ctx, s)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	var figures []string
	for _, r := range readings {
		figures = append(figures, r.metric.Name+" "+r.metric.Format(r.value))
	}
	progress("%s, %s: %s: %s (%.1f s)", h.measure.name, label, c.name, strings.Join(figures, ", "), time.Since(began).Seconds())
	return readings, nil
}
