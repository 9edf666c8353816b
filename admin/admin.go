// Package admin answers an operator's questions and carries out their
// decisions: is anything stuck ([Admin.Status], [Admin.Parked]), what happened
// to one operation ([Admin.Trace]), was anything lost ([Admin.Reconcile],
// [Admin.Anomalies]), is the set-up sound ([Admin.Doctor]). The relay's commands
// and the dashboard call these methods, so a program can do what they do.
// A [Fleet] watches many outboxes at once.
//
// It only reads and changes rows. The active relay does all sending and a running
// consumer all applying, so every operation is safe beside them, and its effect
// waits for them when they are down.
//
// Results carry text that producers and handlers wrote. Escape it before
// showing it.
//
// # Adding an operation
//
// This package checks the request, chooses the databases and judges the result. It
// holds no SQL. A new operation has up to three parts:
//
//  1. Its statements, as a method of Operator in internal/outboxstore or
//     internal/inboxstore, whichever owns the table. Parked messages are in both,
//     so an operation on them is a method of both and of the interface asideTable in
//     aside.go. A row type that both return goes in internal/operatordb.
//  2. A method of [Admin], in a file named after it. parked.go is an example of one
//     that changes rows, and trace.go of one that reads every database.
//  3. A command in internal/command or a handler in admin/dashboard, which only call that method.
//
// Then `make record` adds the method to the recorded API.
package admin

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/kafka"
)

// ErrInvalid matches the errors that say a request cannot be carried out as it
// was made, such as one for an unknown consumer. Nothing has changed.
var ErrInvalid = errors.New("invalid request")

// ErrPartial matches the error of Status, Trace or Anomalies where one of
// Config.Consumers could not be read. The result beside it holds what the other databases gave.
var ErrPartial = errors.New("a consumer's database is left out")

type partialError struct{ causes error }

func (e partialError) Error() string   { return ErrPartial.Error() + ": " + e.causes.Error() }
func (e partialError) Unwrap() []error { return []error{ErrPartial, e.causes} }

// failed reports whether err leaves no result.
func failed(err error) bool { return err != nil && !errors.Is(err, ErrPartial) }

type invalidError string

func (e invalidError) Error() string { return string(e) }
func (invalidError) Unwrap() error   { return ErrInvalid }

func invalid(format string, args ...any) error { return invalidError(fmt.Sprintf(format, args...)) }

// Config configures an Admin. Its zero value works on one database and asks no broker.
type Config struct {
	// Schema holds pgonce's tables. The default is "pgonce".
	Schema string
	// Consumers are the other databases in which consumers keep their inboxes.
	Consumers []Database
	// Kafka, if set, gives Status the consumers' lag, tells Reconcile what is
	// still in flight, and lets Doctor check the topics.
	Kafka *kafka.Config
	// OtherBroker is set instead of Kafka where the relay publishes elsewhere.
	OtherBroker OtherBroker
	// Groups maps a consumer's name to its Kafka group, where they differ.
	Groups map[string]string
	// Logger receives the failures of background work. The default is slog.Default().
	Logger *slog.Logger
}

// Database is a consumer's database.
type Database struct {
	Pool *pgxpool.Pool
	// Schema defaults to Config.Schema.
	Schema string
}

// Admin operates one outbox and the inboxes that it feeds. It is safe for
// concurrent use, and never closes what it is lent.
type Admin struct {
	own    store
	stores []store // own, then Config.Consumers
	kafka  *kafka.Config
	other  OtherBroker
	groups map[string]string
	log    *slog.Logger
	silent *silences
	// outboxOnly leaves the consumers and the broker out of the status: see Outboxes.
	outboxOnly bool

	// For one of a Fleet's outboxes, choice ends each command of a verdict, and
	// sharedBrokerError stands in for asking the broker whether it is up.
	choice            string
	sharedBrokerError func() string
}

// New checks cfg. It does not touch the database.
func New(pool *pgxpool.Pool, cfg Config) (*Admin, error) {
	a := &Admin{kafka: cfg.Kafka, other: cfg.OtherBroker, groups: maps.Clone(cfg.Groups), log: cmp.Or(cfg.Logger, slog.Default()), silent: &silences{}}
	for _, db := range append([]Database{{Pool: pool}}, cfg.Consumers...) {
		if db.Pool == nil {
			return nil, errors.New("admin: a pool is nil: pass one to New, and one in each of Config.Consumers")
		}
		name, err := schema.Parse(cmp.Or(db.Schema, cfg.Schema))
		if err != nil {
			return nil, err
		}
		a.stores = append(a.stores, store{operatordb.New(db.Pool, name)})
	}
	a.own = a.stores[0]
	return a, nil
}

// store is pgonce's schema in one database, which may have an outbox, inboxes or both.
type store struct{ operatordb.DB }

func (s store) outbox() outboxstore.Operator { return outboxstore.Operator{DB: s.DB} }
func (s store) inboxes() inboxstore.Operator { return inboxstore.Operator{DB: s.DB} }

// convert turns a store's rows into this package's. The result is never nil, so it is [] in JSON.
func convert[Row, T any](rows []Row, one func(Row) T) []T {
	all := make([]T, len(rows))
	for i, row := range rows {
		all[i] = one(row)
	}
	return all
}
