package main

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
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
	// prepare does the set-up that all rounds share.
	prepare func(context.Context, *scope) ([]contestant, error)
	targets []report.Target
}

type contestant struct {
	name string
	ours bool
	// warmUps is how many first runs are not counted.
	warmUps int
	// run does one round, and fails unless every event arrived. It puts the timed
	// part inside scope.timed.
	run func(context.Context, *scope) ([]reading, error)
}

type reading struct {
	metric report.Metric
	value  float64
}

// run interleaves the contestants. Each round starts one further along, so that
// none always inherits the same predecessor's leftovers first.
func (m measure) run(ctx context.Context, l *lab) (report.Result, error) {
	began := time.Now()
	result := report.Result{Name: m.name, Title: m.title, Method: m.method, Began: began.UTC().Truncate(time.Second), Setting: l.setting}
	progress("%s: preparing", m.name)
	err := l.within(ctx, func(ctx context.Context, s *scope) error {
		contestants, err := m.prepare(ctx, s)
		if err != nil {
			return err
		}
		for _, c := range contestants {
			for range c.warmUps {
				if _, err := m.runOne(ctx, l, c, "warm-up", ""); err != nil {
					return err
				}
			}
		}
		for round := range l.rounds {
			for i := range contestants {
				c := contestants[(round+i)%len(contestants)]
				readings, err := m.runOne(ctx, l, c, fmt.Sprint("round ", round+1), "")
				if err != nil {
					return err
				}
				for _, r := range readings {
					if err := result.Add(r.metric.Of(c.name), c.ours, r.value); err != nil {
						return err
					}
				}
			}
		}
		for _, c := range contestants {
			if c.ours && l.profileDir != "" {
				name := strings.Trim(notWord.ReplaceAllString(strings.ToLower(m.name+" "+c.name), "-"), "-")
				if _, err := m.runOne(ctx, l, c, "profile", filepath.Join(l.profileDir, name+".prof")); err != nil {
					return err
				}
			}
		}
		return result.Judge(m.targets...)
	})
	result.Seconds = time.Since(began).Round(time.Second).Seconds()
	return result, err
}

func (m measure) runOne(ctx context.Context, l *lab, c contestant, label, profile string) (readings []reading, err error) {
	began := time.Now()
	err = l.within(ctx, func(ctx context.Context, s *scope) (err error) {
		s.profile = profile
		readings, err = c.run(ctx, s)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("%s, %s: %w", c.name, label, err)
	}
	var figures []string
	for _, r := range readings {
		figures = append(figures, r.metric.Name+" "+r.metric.Format(r.value))
	}
	progress("%s, %s: %s: %s (%.1f s)", m.name, label, c.name, strings.Join(figures, ", "), time.Since(began).Seconds())
	return readings, nil
}
