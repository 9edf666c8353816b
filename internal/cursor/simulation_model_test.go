package cursor

import (
	"maps"
	"slices"
	"strconv"
)

// events is a set of events, one bit for each. So a run has at most 64.
type events uint64

// row is a row of the outbox.
type row struct {
	position int64
	n        int // it was the nth to be enqueued
	// after must go out before it: what was committed when it was enqueued, and
	// its transaction's earlier events.
	after events
}

func (r row) event() events { return 1 << r.n }
func (r row) id() string    { return strconv.Itoa(r.n) }

func eventsOf(rows []row) (set events) {
	for _, r := range rows {
		set |= r.event()
	}
	return set
}

// stored is the tables outbox_cursor and outbox_gap.
type stored struct {
	holder, term, revision int
	mark                   int64
	markID                 string
	gaps                   map[int64]int64
}

func (s stored) sortedGaps() (gaps []Gap) {
	for _, first := range slices.Sorted(maps.Keys(s.gaps)) {
		gaps = append(gaps, Gap{First: first, Last: s.gaps[first]})
	}
	return gaps
}

// passed reports whether a relay that starts from s would never read a position.
func (s stored) passed(position int64) bool {
	if position > s.mark {
		return false
	}
	for first, last := range s.gaps {
		if first <= position && position <= last {
			return false
		}
	}
	return true
}

// disk is what survives a crash of PostgreSQL, and what a standby receives.
type disk struct {
	rows     []row // committed, in position order
	cursor   stored
	sequence int64
	// loggedXID is the highest id of a transaction that has committed a write.
	loggedXID uint64
}

func (d disk) clone() disk {
	d.rows, d.cursor.gaps = slices.Clone(d.rows), maps.Clone(d.cursor.gaps)
	return d
}

// transaction is an open one that has taken its id. Nobody else sees its rows.
type transaction struct {
	xid  uint64
	rows []row
	// A savepoint takes an id too, which no snapshot lists. savepoint is 0 if
	// there is none, and rowsBefore counts the rows from before it.
	savepoint  uint64
	rowsBefore int
}

// database models what PostgreSQL shows a reader of the outbox.
type database struct {
	disk
	standby disk
	open    []*transaction // oldest first
	// lastXID is the last id handed out, and lastEnded the highest that has ended.
	lastXID, lastEnded uint64
	enqueued           int
}

func newDatabase() *database {
	db := &database{disk: disk{cursor: stored{gaps: map[int64]int64{}}, loggedXID: 2}, lastXID: 2, lastEnded: 2}
	db.standby = db.clone()
	return db
}

func (db *database) begin() *transaction {
	db.lastXID++
	db.open = append(db.open, &transaction{xid: db.lastXID})
	return db.open[len(db.open)-1]
}

func (db *database) enqueue(tx *transaction) {
	if db.enqueued < 64 {
		db.sequence++
		tx.rows = append(tx.rows, row{position: db.sequence, n: db.enqueued, after: eventsOf(db.rows) | eventsOf(tx.rows)})
		db.enqueued++
	}
}

// savepoint sets one, or rolls back to the one that is set.
func (db *database) savepoint(tx *transaction) {
	if tx.savepoint == 0 {
		db.lastXID++
		tx.savepoint, tx.rowsBefore = db.lastXID, len(tx.rows)
		return
	}
	db.lastEnded = max(db.lastEnded, tx.savepoint)
	tx.savepoint, tx.rows = 0, tx.rows[:tx.rowsBefore]
}

func (db *database) end(tx *transaction, commit bool) {
	db.open = slices.DeleteFunc(db.open, func(other *transaction) bool { return other == tx })
	db.lastEnded = max(db.lastEnded, tx.xid, tx.savepoint)
	if commit && len(tx.rows) > 0 {
		db.loggedXID = max(db.loggedXID, tx.xid, tx.savepoint)
		db.rows = append(db.rows, tx.rows...)
		slices.SortFunc(db.rows, func(a, b row) int { return int(a.position - b.position) })
	}
}

// takeXID is a transaction that takes an id and writes nothing.
func (db *database) takeXID() uint64 {
	db.lastXID++
	db.lastEnded = db.lastXID
	return db.lastXID
}

// restart comes back with d, after a crash or as the promoted standby. Open
// transactions are gone, and ids that never reached the log are handed out again.
func (db *database) restart(d disk) {
	db.disk, db.open = d.clone(), nil
	db.lastXID, db.lastEnded = d.loggedXID, d.loggedXID
}

func (db *database) snapshot() Snapshot {
	s := Snapshot{Xmin: db.lastEnded + 1, Xmax: db.lastEnded + 1}
	for _, tx := range db.open {
		if tx.xid < s.Xmax {
			s.Running, s.Xmin = append(s.Running, tx.xid), min(s.Xmin, tx.xid)
		}
	}
	return s
}

func (db *database) idAt(position int64) string {
	if i := slices.IndexFunc(db.rows, func(r row) bool { return r.position == position }); i >= 0 {
		return db.rows[i].id()
	}
	return ""
}

func (db *database) read(q Query, limit int) (rows []row, head Head) {
	for _, r := range db.rows {
		inGap := slices.ContainsFunc(q.Gaps, func(g Gap) bool { return g.First <= r.position && r.position <= g.Last })
		if len(rows) < limit && (inGap || q.Tail && r.position > q.Mark) {
			rows = append(rows, r)
		}
	}
	return rows, Head{Snapshot: db.snapshot(), StoredMark: db.cursor.mark, LastPosition: db.sequence, IDAtMark: db.idAt(q.Mark)}
}

// checkpoint has the conditions of the real statement. holder, term and revision are as the relay last stored them.
func (db *database) checkpoint(holder, term, revision int, p Progress) (ok bool) {
	s, id := &db.cursor, db.idAt(p.Mark)
	if s.holder != holder || s.term != term || s.revision != revision || id != p.MarkID && (id != "" || s.mark != p.Mark) {
		return false
	}
	s.revision, s.mark, s.markID = revision+1, p.Mark, id
	maps.Copy(s.gaps, p.Gaps)
	maps.DeleteFunc(s.gaps, func(_, last int64) bool { return last == 0 })
	db.loggedXID = db.takeXID()
	return true
}
