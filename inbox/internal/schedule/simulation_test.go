package schedule_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/inbox/internal/state"
)

var (
	seeds     = flag.Uint64("seeds", 3000, "how many interleavings to simulate")
	firstSeed = flag.Uint64("first-seed", 0, "the first of them")
)

const (
	keys           = 3
	stepsWithFault = 400
	stepsToFinish  = 50_000
)

// TestSimulation runs the real scheduler and state machine in two instances, a
// step at a time in a seeded order, against a model of PostgreSQL and a broker.
func TestSimulation(t *testing.T) {
	t.Parallel()
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		if err := simulate(seed); err != nil {
			t.Fatalf("%v\nRepeat it with -first-seed %d -seeds 1.", err, seed)
		}
	}
}

// item is what a job carries here.
type item struct {
	message
	offset int
	from   *assignment
	row    row // for a job that was read from inbox_aside
	epoch  int
}

type job = schedule.Job[item]

// assignment is an instance's hold on the one partition.
type assignment struct {
	ctx          context.Context
	revoke       func()
	epoch, next  int
	acknowledged map[int]bool
	place        int
}

type instance struct {
	scheduler  *schedule.Scheduler[item]
	classes    [2]*schedule.Class[item]
	workers    [2]worker
	waits      []schedule.Wait[item]
	assignment *assignment
	gate       func(*job) string
}

func (in *instance) readPauses(ofType, ofAll bool) {
	if in.gate = nil; ofType {
		in.gate = func(j *job) string { return []string{"pause", "", ""}[j.Item.n%3] }
	}
	in.scheduler.Pause(ofAll)
	in.scheduler.SetGate(in.gate)
}

type worker struct {
	batch schedule.Batch[item]
	busy  bool
	tx    *transaction
}

type world struct {
	*rand.Rand
	db        *database
	log       []message
	poisoned  map[message]bool
	instances [2]*instance
	owner     int // the other instance may go on for a while, not knowing that it has lost the partition
	policy    state.Policy
	now       time.Time
	faults    bool
	broken    error
	// paused says that an operator has paused the type of every third message.
	paused bool
}

func simulate(seed uint64) error {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), db: newDatabase(), poisoned: map[message]bool{}, now: time.Unix(1, 0), faults: true}
	w.policy = state.Policy{MaxAttempts: 1 + w.IntN(5), RetryDelay: time.Millisecond, MaxHeldPerKey: 1 + w.IntN(6)}
	var sent [keys]int
	for range 20 {
		m := message{key: w.IntN(keys)}
		m.n, sent[m.key] = sent[m.key], sent[m.key]+1
		w.log, w.poisoned[m] = append(w.log, m), w.oneIn(6)
		if w.oneIn(5) { // the relay sends something again
			w.log = append(w.log, w.log[w.IntN(len(w.log))])
		}
	}
	w.restart(0)
	w.restart(1)
	w.assign()

	for step := range stepsWithFault + stepsToFinish {
		if w.faults = step < stepsWithFault; w.faults && w.oneIn(25) {
			w.fault()
		}
		w.step()
		if err := cmp.Or(w.broken, w.db.check(w.log)); err != nil {
			return err
		}
		if !w.faults && w.db.place == len(w.log) && len(w.db.aside) == 0 {
			return nil
		}
	}
	return errors.New("Complete: the faults have ended, but the consumer does not finish")
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

func (w *world) fault() {
	switch w.IntN(6) {
	case 5:
		w.paused = !w.paused
	case 0:
		w.db.standby = w.db.clone()
	case 1:
		w.db.failOver()
	case 2:
		i := w.IntN(2)
		if w.restart(i); i == w.owner {
			w.assign()
		}
	case 3:
		w.owner = 1 - w.owner
		w.assign()
	case 4:
		w.instances[1-w.owner].revoke()
	}
}

// restart is a crash: the server rolls back what the instance had open.
func (w *world) restart(i int) {
	if old := w.instances[i]; old != nil {
		for k := range old.workers {
			delete(w.db.open, old.workers[k].tx)
		}
	}
	s := schedule.New[item](w.policy, 2+w.IntN(2))
	w.instances[i] = &instance{scheduler: s, classes: [2]*schedule.Class[item]{s.NewClass(1 + w.IntN(8)), s.NewClass(1 + w.IntN(2))}}
}

// assign has the owner read its place.
func (w *world) assign() {
	in := w.instances[w.owner]
	in.revoke()
	ctx, revoke := context.WithCancel(context.Background())
	in.assignment = &assignment{ctx: ctx, revoke: revoke, epoch: w.db.epoch, next: w.db.place, place: w.db.place, acknowledged: map[int]bool{}}
}

func (in *instance) revoke() {
	if in.assignment != nil {
		in.assignment.revoke()
		in.assignment = nil
	}
}

func (w *world) step() {
	w.now = w.now.Add(100 * time.Millisecond)
	in := w.instances[w.IntN(2)]
	switch w.IntN(12) {
	case 0, 1:
		w.deliver(in)
	case 2:
		w.checkpoint()
	case 3: // a poll
		in.readPauses(w.faults && w.paused, w.faults && w.oneIn(20))
		for key := range keys {
			if r := w.db.oldest(key); r != nil && !r.parked {
				in.scheduler.AddDue("", strconv.Itoa(key))
			}
		}
	case 4:
		if len(in.waits) > 0 {
			i := w.IntN(len(in.waits))
			in.scheduler.Resume(in.waits[i].Queue)
			in.waits = slices.Delete(in.waits, i, i+1)
		}
		if w.oneIn(3) {
			in.scheduler.Remove((*job).Revoked)
		}
	case 5: // an operator retries
		if r := w.db.oldest(w.IntN(keys)); r != nil && r.parked {
			r.parked, r.attempts, w.poisoned[r.message] = false, 0, w.oneIn(3)
		}
	default:
		w.work(in, &in.workers[w.IntN(2)])
	}
}

func (w *world) deliver(in *instance) {
	a := in.assignment
	for n := 1 + w.IntN(6); a != nil && n > 0 && a.next < len(w.log); n-- {
		m := w.log[a.next]
		in.scheduler.Add("", strconv.Itoa(m.key), &job{Item: item{message: m, offset: a.next, from: a, epoch: a.epoch}, Class: in.classes[m.n/4%2], Delivery: a.ctx,
			Bytes: w.IntN(2) << 20, // so that some queues count as long, and their keys as busy
		})
		a.next++
	}
}

func (w *world) checkpoint() {
	a := w.instances[w.owner].assignment
	if a.epoch != w.db.epoch {
		w.assign()
		return
	}
	for a.acknowledged[a.place] {
		a.place++
	}
	w.db.place = a.place
}

// work is one step of a worker: taking a batch, its first round trip, or its commit.
func (w *world) work(in *instance, k *worker) {
	b := &k.batch
	switch {
	case !k.busy:
		in.scheduler.Take(b, w.now)
		k.busy = len(b.Jobs) > 0
		for _, j := range b.Jobs {
			if in.gate != nil && in.gate(j) != "" && (j.State == state.Queued || j.State == state.Loaded) {
				w.broken = fmt.Errorf("Pause: %v was taken to be run", j.Item.message)
			}
		}
		return
	case k.tx != nil:
		w.finish(k)
	case w.faults && w.oneIn(20):
		b.Failed(state.Failed{Cause: state.Outage + state.Cause(w.IntN(2))}, nil, false)
	default:
		if w.begin(in, k) {
			return
		}
	}
	delete(w.db.open, k.tx)
	k.busy, k.tx = false, nil
	left, waits := in.scheduler.Return(b, nil, w.now)
	in.waits = append(in.waits, waits...)
	for _, j := range left {
		if j.Item.from != nil && j.State.Final() && j.State != state.Rewound {
			j.Item.from.acknowledged[j.Item.offset] = true
		}
	}
}

// begin reports whether the worker keeps its batch, to wait for a claim or to go on to its commit.
func (w *world) begin(in *instance, k *worker) (keeps bool) {
	b, first, tx := &k.batch, k.batch.Jobs[0], &transaction{}
	if first.Delivery == nil {
		return w.beginRows(in, k)
	}
	if first.Refused() && w.oneIn(2) {
		if b.Tell(first, state.RoomForKey{}); first.State != state.Failing {
			return false
		}
	}
	if slices.ContainsFunc(b.Jobs, func(j *job) bool { return w.db.mustWait(j.Item.message) }) {
		return true
	}
	k.tx, w.db.open[tx] = tx, true
	if !b.Claimed(func(i int) state.Claimed {
		it := b.Jobs[i].Item
		duplicate := w.db.claims[it.message] || slices.Contains(tx.claims, it.message)
		if !duplicate {
			tx.claims = append(tx.claims, it.message)
		}
		return state.Claimed{WrongEpoch: it.epoch != w.db.epoch, Duplicate: duplicate, RowsAhead: w.db.rowsOf(it.key)}
	}, w.now) {
		return false
	}
	if first.State == state.Failing && first.IfCommitted != state.Duplicate && w.faults && w.oneIn(4) {
		b.Tell(first, state.TooManyKeys{Now: w.now})
		return false
	}
	return true
}

func (w *world) beginRows(in *instance, k *worker) (keeps bool) {
	b, first := &k.batch, k.batch.Jobs[0]
	// Like PostgreSQL, this finds a row by its number, and does not ask whether it is the oldest.
	find := func(j *job) int { return slices.Index(w.db.aside, j.Item.row) }
	changed := func(j *job) bool { return find(j) < 0 || j.Item.epoch != w.db.epoch || w.db.locked(j.Item.row.seq) }
	switch {
	case first.State == state.Due:
		if w.load(in, b) {
			return false
		}
	case slices.ContainsFunc(b.Jobs, changed):
	case first.State == state.FailingAgain:
		r := &w.db.aside[find(first)]
		r.attempts, r.parked = first.Attempts, first.Verdict.Park
		b.Committed()
		return false
	default:
		k.tx = &transaction{}
		for _, j := range b.Jobs {
			k.tx.taken = append(k.tx.taken, j.Item.row.seq)
		}
		w.db.open[k.tx] = true
		return b.Claimed(func(int) state.Claimed { return state.Claimed{} }, w.now)
	}
	b.Tell(first, state.RowGone{})
	return false
}

// load reads the rows of a Due job's key, and reports whether any may run.
func (w *world) load(in *instance, b *schedule.Batch[item]) bool {
	key, _ := strconv.Atoi(b.Jobs[0].Key().Key)
	bookmark, most := b.Jobs[0].RowsWanted()
	after, _ := bookmark.(item)
	var jobs []*job
	for _, r := range w.db.aside {
		if r.key != key || after.epoch == w.db.epoch && r.seq <= after.row.seq {
			continue
		}
		if r.parked || len(jobs) == most {
			break
		}
		j := &job{Item: item{message: r.message, row: r, epoch: w.db.epoch}, Class: in.classes[r.n/4%2]}
		b.Tell(j, state.RowRead{Attempts: r.attempts})
		jobs = append(jobs, j)
	}
	if len(jobs) > 0 {
		b.Loaded(jobs, jobs[len(jobs)-1].Item)
	}
	return len(jobs) > 0
}

// finish runs the handlers and commits.
func (w *world) finish(k *worker) {
	b := &k.batch
	for _, j := range b.Jobs {
		switch j.IfCommitted {
		case state.Applied:
			if w.faults && (w.poisoned[j.Item.message] || w.oneIn(30)) {
				e := state.Failed{Cause: state.Handler, Permanent: w.oneIn(5)}
				if w.oneIn(4) {
					e.Cause = []state.Cause{state.Conflict, state.ServerTrouble}[w.IntN(2)]
				}
				b.Failed(e, j, w.oneIn(5))
				return
			}
			k.tx.effects = append(k.tx.effects, j.Item.message)
		case state.Held, state.Parked, state.Postponed:
			k.tx.stored = append(k.tx.stored, row{message: j.Item.message, attempts: j.Attempts, parked: j.Verdict.Park})
		default:
		}
	}
	switch {
	case w.faults && len(k.tx.effects) > 1 && w.oneIn(50):
		b.ChangedSettings(true)
	case w.db.commit(k.tx) && (!w.faults || !w.oneIn(15)):
		b.Committed()
	default: // the connection is lost, before the commit or after
		b.Failed(state.Failed{Cause: state.Disconnect}, nil, false)
	}
}
