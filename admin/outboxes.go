package admin

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/internal/schema"
)

// Outbox is the outbox in one of the databases given. A consumer's database has one
// too, which is in use if that service also publishes.
type Outbox struct {
	// Name is the database's, with the schema unless that is the default, and with
	// the server where two would otherwise be the same.
	Name string
	// Admin operates this outbox, and the inboxes of all the databases.
	Admin *Admin
}

// Outboxes returns a's own outbox, then those of Config.Consumers. It does not touch a database.
func (a *Admin) Outboxes() []Outbox {
	return convert(a.stores, func(s store) Outbox {
		name := s.outboxName()
		if slices.ContainsFunc(a.stores, func(other store) bool { return other != s && other.outboxName() == name }) {
			server := s.Pool.Config().ConnConfig
			name += fmt.Sprintf(" at %s:%d", server.Host, server.Port)
		}
		view := *a
		view.own = s
		view.stores = append([]store{s}, slices.DeleteFunc(slices.Clone(a.stores), func(other store) bool { return other == s })...)
		return Outbox{Name: name, Admin: &view}
	})
}

func (s store) outboxName() string {
	if s.Schema == schema.Default {
		return s.Database
	}
	return s.Database + "." + string(s.Schema)
}

// Status is [Admin.Status], or with exact [Admin.ExactStatus], for the outbox alone:
// it has no consumers, and asks no broker. If the database cannot be read, its
// Unreadable and Verdict say so.
//
// inUse is false for an outbox that has never had an event, and has no relay.
func (o Outbox) Status(ctx context.Context, exact bool) (s Status, inUse bool) {
	a, most := o.Admin, operatordb.CountAll
	if !exact {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, countTimeout)
		defer cancel()
		most = operatordb.MostCounted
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
	s = read.value
	s.Database, s.Schema = a.own.Database, string(a.own.Schema)
	if read.err != nil {
		s.Unreadable = []Unreadable{{Database: s.Database, Schema: s.Schema, Outbox: true, Error: safe.Text(read.err.Error(), maxErrorBytes)}}
	}
	s.Verdict = judge(s, time.Now())
	return s, read.err != nil || s.ActiveRelay != "" || len(s.Readers) > 0 || s.Mark+s.Pending+s.Scheduled+s.Parked+s.Held+int64(len(s.Anomalies)) > 0
}
