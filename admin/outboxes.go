package admin

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
)

// Outboxes yields a name and an Admin for the outbox of each database. First comes a
// itself. The others are those of Config.Consumers, since a consumer that also publishes
// has an outbox in its own database. The status of such an Admin is of its outbox alone,
// because a's has the consumers and the broker already.
//
// A name is the database's, with the schema unless that is the default, and with the
// server where two would otherwise be the same. Outboxes does not touch a database.
func (a *Admin) Outboxes() iter.Seq2[string, *Admin] {
	return func(yield func(string, *Admin) bool) {
		for i, s := range a.stores {
			others := slices.DeleteFunc(slices.Clone(a.stores), func(other store) bool { return other == s })
			name := s.outboxName()
			if slices.ContainsFunc(others, func(other store) bool { return other.outboxName() == name }) {
				server := s.Pool.Config().ConnConfig
				name += fmt.Sprintf(" at %s:%d", server.Host, server.Port)
			}
			view := a
			if i > 0 {
				view = new(*a)
				view.own, view.stores, view.outboxOnly = s, append([]store{s}, others...), true
			}
			if !yield(name, view) {
				return
			}
		}
	}
}

func (s store) outboxName() string {
	if s.Schema == schema.Default {
		return s.Database
	}
	return s.Database + "." + string(s.Schema)
}

// readOutboxOnly is readStatus without the consumers and the broker.
func (a *Admin) readOutboxOnly(ctx context.Context, most int64) (Status, error) {
	if most != operatordb.CountAll {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, countTimeout)
		defer cancel()
	}
	read := ask(ctx, a.own, func(ctx context.Context, db store, _ []consumer) (Status, error) {
		s, err := a.outboxStatus(ctx, most)
		if err != nil {
			return Status{}, err
		}
		rewinds, err := db.outbox().Rewinds().Groups(ctx, mismatchesCounted)
		s.Anomalies = convert(rewinds, func(g operatordb.AnomalyGroup) AnomalyGroup {
			g.NextStep = nextSteps[g.Kind]
			return AnomalyGroup(g)
		})
		return s, err
	})
	s := read.value
	s.Database, s.Schema = a.own.Database, string(a.own.Schema)
	if read.err != nil {
		s.Unreadable = []UnreadableDatabase{{Database: s.Database, Schema: s.Schema, Outbox: true, Error: safe.Text(read.err.Error(), maxErrorBytes)}}
	}
	s.Verdict = judge(s, time.Now())
	return s, read.err
}
