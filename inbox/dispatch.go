package inbox

import (
	"context"
	"sync"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/internal/inboxstore"
)

// dispatcher shares the scheduler among goroutines: it adds the lock, the clock
// and the waking of workers. It answers no job while it holds the lock, because
// a source's Done may take a lock that the source holds while it delivers.
type dispatcher struct {
	mu        sync.Mutex
	wake      sync.Cond
	scheduler *schedule.Scheduler[item]
	// watched has the deliveries whose end is awaited, and how to stop awaiting it.
	watched map[<-chan struct{}]func() bool
	stopped bool
	idle    int // workers that wait in take
	// rest is nil except under pgoncetest: see lockstep.go.
	rest *rest
}

func newDispatcher(s *schedule.Scheduler[item]) *dispatcher {
	d := &dispatcher{scheduler: s, watched: map[<-chan struct{}]func() bool{}}
	d.wake.L = &d.mu
	return d
}

// unlock also wakes a worker if there is work. That worker wakes the next.
func (d *dispatcher) unlock() {
	if d.scheduler.HasReady() {
		d.wake.Signal()
	}
	d.mu.Unlock()
}

// add queues jobs. It returns false once stopped.
func (d *dispatcher) add(jobs []*job) bool {
	d.mu.Lock()
	defer d.unlock()
	if d.stopped {
		return false
	}
	var previous <-chan struct{}
	for _, j := range jobs {
		d.scheduler.Add(j.Item.Topic, j.Item.orderKey, j)
		if ended := j.Delivery.Done(); ended != previous && ended != nil && d.watched[ended] == nil {
			d.watched[ended], previous = context.AfterFunc(j.Delivery, func() { d.revoke(ended) }), ended
		}
	}
	return true
}

// addDue gives keys' rows in inbox_aside a turn. It returns how many had one already.
func (d *dispatcher) addDue(keys []inboxstore.Key) (known int) {
	d.mu.Lock()
	defer d.unlock()
	for _, k := range keys {
		if !d.scheduler.AddDue(k.Topic, k.Key) {
			known++
		}
	}
	return known
}

func (d *dispatcher) dueKeys() int {
	d.mu.Lock()
	defer d.unlock()
	return d.scheduler.DueKeys()
}

func (d *dispatcher) setPauses(all bool, gate func(*job) string) {
	d.mu.Lock()
	defer d.unlock()
	d.scheduler.Pause(all)
	d.scheduler.SetGate(gate)
}

// take waits for the next batch. It returns false once stopped.
func (d *dispatcher) take(b *batch) bool {
	d.mu.Lock()
	defer d.unlock()
	for !d.stopped {
		if d.takeReady(b) {
			return true
		}
		d.idle++
		d.rest.mayHaveBegun()
		d.wake.Wait()
		d.idle--
	}
	return false
}

// takeIfNoneIdle takes a batch if one is waiting and every worker is busy.
func (d *dispatcher) takeIfNoneIdle(b *batch) bool {
	d.mu.Lock()
	defer d.unlock()
	return !d.stopped && d.idle == 0 && d.takeReady(b)
}

func (d *dispatcher) takeReady(b *batch) bool {
	if revoked := d.scheduler.Take(b, time.Now()); len(revoked) > 0 {
		go answer(revoked)
	}
	return len(b.Jobs) > 0
}

// giveBack ends a worker's hold on a batch, and answers the jobs that are over.
func (d *dispatcher) giveBack(b *batch) {
	d.mu.Lock()
	left, waits := d.scheduler.Return(b, make([]*job, 0, len(b.Jobs)), time.Now())
	if d.stopped {
		left = append(left, d.scheduler.Remove(everything)...)
	}
	for _, w := range waits {
		d.rest.waitBegan(w.For)
	}
	d.rest.worked()
	d.unlock()
	for _, w := range waits {
		time.AfterFunc(w.For, func() {
			d.mu.Lock()
			defer d.unlock()
			d.scheduler.Resume(w.Queue)
			d.rest.waitEnded(w.For)
		})
	}
	answer(left)
}

// revoke gives up the queued jobs of a delivery that has ended, so that a
// rebalance need not wait for a free worker.
func (d *dispatcher) revoke(ended <-chan struct{}) {
	d.mu.Lock()
	delete(d.watched, ended)
	revoked := d.scheduler.Remove(func(j *job) bool { return j.Delivery != nil && j.Delivery.Done() == ended })
	d.unlock()
	answer(revoked)
}

// stop gives up all that is queued, and ends the workers.
func (d *dispatcher) stop() {
	d.mu.Lock()
	d.stopped = true
	for _, unwatch := range d.watched {
		unwatch()
	}
	queued := d.scheduler.Remove(everything)
	d.wake.Broadcast()
	d.unlock()
	answer(queued)
}

func everything(*job) bool { return true }
