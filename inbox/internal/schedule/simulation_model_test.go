package schedule_test

import (
	"fmt"
	"maps"
	"slices"
)

// message is the nth event of a key. The broker may hold it more than once.
type message struct{ key, n int }

// row is a row of inbox_aside.
type row struct {
	message
	seq, attempts int
	parked        bool
}

// tables is what PostgreSQL has committed.
type tables struct {
	claims  map[message]bool
	aside   []row     // oldest first
	effects []message // what handlers have written, in the order of their commits
	place   int       // every record before this offset has been acknowledged
	lastSeq int
}

func (t tables) clone() tables {
	t.claims, t.aside, t.effects = maps.Clone(t.claims), slices.Clone(t.aside), slices.Clone(t.effects)
	return t
}

// transaction is what an open transaction has written. Nobody else sees it.
type transaction struct {
	claims  []message
	stored  []row
	taken   []int // the seqs of the rows that it has deleted
	effects []message
}

// database models what READ COMMITTED shows, and what a failover does.
type database struct {
	tables
	open    map[*transaction]bool
	epoch   int
	standby tables
}

func newDatabase() *database {
	db := &database{tables: tables{claims: map[message]bool{}}, open: map[*transaction]bool{}}
	db.standby = db.clone()
	return db
}

// mustWait reports whether an open transaction has claimed m.
func (db *database) mustWait(m message) bool {
	for tx := range db.open {
		if slices.Contains(tx.claims, m) {
			return true
		}
	}
	return false
}

func (db *database) locked(seq int) bool {
	for tx := range db.open {
		if slices.Contains(tx.taken, seq) {
			return true
		}
	}
	return false
}

func (db *database) rowsOf(key int) (n int) {
	for _, r := range db.aside {
		if r.key == key {
			n++
		}
	}
	return n
}

// oldest returns nil if the key has no row.
func (db *database) oldest(key int) *row {
	if i := slices.IndexFunc(db.aside, func(r row) bool { return r.key == key }); i >= 0 {
		return &db.aside[i]
	}
	return nil
}

// commit returns false if the transaction has been ended by a failover.
func (db *database) commit(tx *transaction) bool {
	if !db.open[tx] {
		return false
	}
	delete(db.open, tx)
	for _, m := range tx.claims {
		db.claims[m] = true
	}
	db.aside = slices.DeleteFunc(db.aside, func(r row) bool { return slices.Contains(tx.taken, r.seq) })
	for _, r := range tx.stored {
		db.lastSeq++
		r.seq = db.lastSeq
		db.aside = append(db.aside, r)
	}
	db.effects = append(db.effects, tx.effects...)
	return true
}

// failOver loses whatever the standby lacks.
func (db *database) failOver() {
	db.tables = db.standby.clone()
	db.epoch++
	clear(db.open)
}

// check returns the first promise that the committed tables break.
func (db *database) check(log []message) error {
	var applied [keys]int
	for _, m := range db.effects {
		switch {
		case m.n < applied[m.key]:
			return fmt.Errorf("Once: %v was applied twice", m)
		case m.n > applied[m.key]:
			return fmt.Errorf("Ordered: %v was applied before its key's message %d", m, applied[m.key])
		}
		applied[m.key]++
	}
	for _, m := range log[:db.place] {
		if m.n >= applied[m.key] && !slices.ContainsFunc(db.aside, func(r row) bool { return r.message == m }) {
			return fmt.Errorf("Complete: %v was acknowledged, but is neither applied nor aside", m)
		}
	}
	return nil
}
