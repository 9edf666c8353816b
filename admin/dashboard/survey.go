package dashboard

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/pgonce/pgonce/admin"
)

// survey is the status of all the databases.
type survey struct {
	// Outboxes has the dashboard's own, whose status also has all the consumers, and then the others that are in use.
	Outboxes []outboxStatus
}

type outboxStatus struct {
	Name string
	admin.Status
}

// Readable reports whether the status has the outbox's numbers.
func (o outboxStatus) Readable() bool {
	return !slices.ContainsFunc(o.Unreadable, func(u admin.UnreadableDatabase) bool { return u.Outbox })
}

// inUse is false for an outbox that has never had an event, and has no relay.
func (o outboxStatus) inUse() bool {
	return !o.Readable() || o.ActiveRelay != "" || len(o.Readers)+len(o.Anomalies) > 0 || o.Mark+o.Pending+o.Scheduled+o.Parked+o.Held > 0
}

// takeSurvey returns no error, because each status's verdict names what could not be read.
func takeSurvey(ctx context.Context, outboxes []outbox, exact bool) survey {
	read := (*admin.Admin).Status
	if exact {
		read = (*admin.Admin).ExactStatus
	}
	statuses := make([]admin.Status, len(outboxes))
	var asking sync.WaitGroup
	for i, o := range outboxes {
		asking.Go(func() { statuses[i], _ = read(o.Admin, ctx) })
	}
	asking.Wait()

	own := statuses[0]
	s := survey{Outboxes: []outboxStatus{{outboxes[0].Name, own}}}
	for i := 1; i < len(outboxes); i++ {
		other := outboxStatus{outboxes[i].Name, statuses[i]}
		reported := slices.ContainsFunc(own.Unreadable, func(u admin.UnreadableDatabase) bool { return u.Database == other.Database && u.Schema == other.Schema })
		if other.inUse() && (other.Readable() || !reported) {
			s.Outboxes = append(s.Outboxes, other)
		}
	}
	return s
}

// Consumers are those of every database that could be read.
func (s survey) Consumers() []admin.ConsumerStatus { return s.Outboxes[0].Consumers }

// Complete reports whether every database could be read.
func (s survey) Complete() bool {
	return !slices.ContainsFunc(s.Outboxes, func(o outboxStatus) bool { return len(o.Unreadable) > 0 })
}

// Estimates reports whether any count is an estimate.
func (s survey) Estimates() bool {
	return slices.ContainsFunc(s.Outboxes, func(o outboxStatus) bool { return len(o.Estimated) > 0 }) ||
		slices.ContainsFunc(s.Consumers(), func(c admin.ConsumerStatus) bool { return len(c.Estimated) > 0 })
}

// verdict is the verdicts of all the outboxes as one list. It adds no judgement of its own.
type verdict struct {
	Summary   string
	Problems  []shownProblem
	Unchecked []string
}

type shownProblem struct {
	admin.Problem
	HTMLID string
	// Outbox names the outbox, if the problem is that of another than the dashboard's own.
	Outbox string
	// Link, if set, leads to the page for the next step.
	Link, LinkText string
}

func (s survey) verdict() verdict {
	own := s.Outboxes[0].Verdict
	v, seen := verdict{Summary: own.Summary, Unchecked: own.Unchecked}, map[string]int{}
	for i, o := range s.Outboxes {
		for _, p := range o.Verdict.Problems {
			id := htmlID(o.Name, p.Kind, p.Consumer)
			seen[id]++
			shown := shownProblem{Problem: p, HTMLID: fmt.Sprint(id, "-", seen[id])}
			if i > 0 {
				shown.Outbox, v.Summary = o.Name, o.Verdict.Summary
			}
			switch p.Kind {
			case "parked", "retrying", "limit":
				shown.Link, shown.LinkText = href("failures", "consumer", p.Consumer), "See the causes"
			case "saga_stuck":
				shown.Link, shown.LinkText = href("sagas"), "See the sagas"
			case "paused":
				shown.Link, shown.LinkText = href("consumer", "consumer", p.Consumer), "Resume…"
			}
			v.Problems = append(v.Problems, shown)
		}
	}
	if len(v.Problems) > max(1, len(own.Problems)) {
		v.Summary = fmt.Sprintf("%d problems need a person.", len(v.Problems))
	}
	slices.SortStableFunc(v.Problems, func(a, b shownProblem) int { return cmp.Compare(a.Severity, b.Severity) }) // "critical" sorts first
	return v
}
