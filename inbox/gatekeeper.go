package inbox

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/schedule"
	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// An instance's calls share callSlots. A message takes one, and another for each
	// callSlotBytes of its size, which bounds their memory at 64 MiB.
	callSlots     = 2048
	callSlotBytes = 32 << 10

	// A lease lasts for its type's timeout and leaseMargin. One that has less than
	// renewWithin left is renewed, so that a result can wait for a connection.
	leaseMargin = 5 * time.Second
	renewWithin = 3 * time.Second

	// These bound one round trip.
	mostOffers    = 64
	mostMovedKeys = 2000
)

// gatekeeper leases the rows that wait at turn gates, and starts a turn for each. A
// run has one only if a type has an effect, a limit or a breaker. doc.go has the protocol.
type gatekeeper struct {
	run      *run
	policies map[string]*policy // by stored type
	// transactions has a value for each effect that is using a connection.
	transactions chan struct{}
	// gateShares is the same for each gate.
	gateShares *pace.Shares
	wake       chan struct{}
	turnsDone  sync.WaitGroup

	mu sync.Mutex
	// calls has the slots for effects, and handlers those for other limited types.
	calls, handlers *schedule.Room
	turns           map[*turn]bool
	// The next round trip tells PostgreSQL of these.
	movedOn   map[inboxstore.Key]bool
	succeeded map[string]bool

	// Only the loop in keep touches these.
	surveyAt   time.Time
	surveyedTo string
}

// newGatekeeper returns nil if no route takes turns.
func newGatekeeper(r *run) *gatekeeper {
	policies := map[string]*policy{}
	for _, route := range r.routes {
		if p := route.policy; p != nil && p.takesTurns {
			policies[p.typ] = p
		}
	}
	if len(policies) == 0 {
		return nil
	}
	atOnce := schedule.WorkersForRows(r.in.cfg.Concurrency)
	return &gatekeeper{
		run: r, policies: policies, transactions: make(chan struct{}, atOnce), wake: make(chan struct{}, 1),
		calls: schedule.NewRoomWithSpare(callSlots), handlers: schedule.NewRoom(atOnce),
		turns: map[*turn]bool{}, gateShares: pace.NewShares(atOnce),
		movedOn: map[inboxstore.Key]bool{}, succeeded: map[string]bool{},
	}
}

// types lists the stored types whose gates it keeps.
func (g *gatekeeper) types() []string {
	if g == nil {
		return nil
	}
	return slices.Collect(maps.Keys(g.policies))
}

// policyAt returns nil for a gate that this instance does not keep.
func (g *gatekeeper) policyAt(gate string) *policy {
	typ, _ := inboxstore.SplitTurnGate(gate)
	return g.policies[typ]
}

func (g *gatekeeper) roomOf(p *policy) *schedule.Room {
	if p.effect {
		return g.calls
	}
	return g.handlers
}

// want needs the lock.
func (g *gatekeeper) want(gate string, at time.Time) {
	if p := g.policyAt(gate); p != nil {
		g.roomOf(p).Want(gate, at)
	}
}

// unlockAndWake ends a change that the loop should act on.
func (g *gatekeeper) unlockAndWake() {
	g.mu.Unlock()
	pace.Signal(g.wake)
}

// notice takes note of the jobs that a worker has left in inbox_aside, so that they need not wait for a survey.
func (g *gatekeeper) notice(jobs []*job) {
	if first := jobs[0]; first.State != state.Idle && !slices.ContainsFunc(jobs, func(j *job) bool { return j.State == state.Held }) {
		return
	}
	now := time.Now()
	g.mu.Lock()
	defer g.unlockAndWake()
	for _, j := range jobs {
		if j.State.Final() && j.Verdict.Gate != "" {
			g.want(j.Verdict.Gate, now)
		}
		// The row that it was stored behind may have gone in the same moment.
		if j.State == state.Held {
			g.movedOn[inboxstore.Key{Topic: identity.Stored(j.Item.Topic), Key: identity.Stored(j.Item.orderKey)}] = true
		}
	}
}

// keep leases rows until ctx is done. Turns run under drain, which outlives it.
func (g *gatekeeper) keep(ctx, drain context.Context) {
	outage, failing := pace.Backoff(100*time.Millisecond, time.Second), false
	for ctx.Err() == nil {
		began := time.Now()
		a, next := g.plan(began)
		if len(a.Asks)+len(a.MovedOn)+len(a.Succeeded)+len(a.Renew) == 0 && !a.Survey {
			select {
			case <-ctx.Done():
			case <-g.wake:
			case <-time.After(time.Until(next)):
			}
			continue
		}
		if err := g.admit(ctx, drain, a, began); err != nil {
			if ctx.Err() == nil {
				g.run.health.workFailed(err)
			}
			failing = true
			pace.Sleep(ctx, outage.NextBackOff())
			continue
		}
		if failing {
			outage.Reset()
			g.run.health.workSucceeded()
		}
		failing = false
		// Resting as long as it worked lets turns end meanwhile, so that they share the next trip.
		pace.Sleep(ctx, min(time.Since(began), 10*time.Millisecond))
	}
	g.turnsDone.Wait()
	g.leave(ctx)
}

// plan collects what there is to tell and ask, and says when there may be more.
func (g *gatekeeper) plan(now time.Time) (a admission, next time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	a.pauses, next = g.run.pauses.Load(), now.Add(pollEvery)
	a.Paused = a.pauses.types
	for _, room := range []*schedule.Room{g.calls, g.handlers} {
		if a.pauses.all {
			break
		}
		offers, wantedAt := room.Deal(now, mostOffers)
		for _, offer := range offers {
			a.Asks = append(a.Asks, g.ask(offer))
		}
		if !wantedAt.IsZero() && wantedAt.Before(next) {
			next = wantedAt
		}
	}
	if g.surveyAt.After(now) && g.surveyAt.Before(next) {
		next = g.surveyAt
	}
	a.Survey, a.SurveyAfter = !g.surveyAt.After(now) && !g.calls.Crowded() && !g.handlers.Crowded(), g.surveyedTo
	for t := range g.turns {
		if now.After(t.renewAt) {
			a.Renew, a.renewed = append(a.Renew, inboxstore.Renewal{Row: t.row, For: t.ask.Lease}), append(a.renewed, t)
		}
	}
	g.takeNews(&a.Admission)
	return a, next
}

// admission is one round trip to the gates.
type admission struct {
	inboxstore.Admission
	pauses  *pauses // those that Paused is from
	renewed []*turn
}

// takeNews needs the lock.
func (g *gatekeeper) takeNews(a *inboxstore.Admission) {
	for key := range g.movedOn {
		if len(a.MovedOn) == mostMovedKeys {
			break
		}
		a.MovedOn = append(a.MovedOn, key)
		delete(g.movedOn, key)
	}
	a.Succeeded = slices.Collect(maps.Keys(g.succeeded))
	clear(g.succeeded)
}

func (g *gatekeeper) ask(offer schedule.Offer) inboxstore.Ask {
	p := g.policyAt(offer.Gate)
	timeout, _ := g.run.in.cfg.timeoutOf(p)
	ask := inboxstore.Ask{
		Gate: offer.Gate, Lease: timeout + leaseMargin, Room: offer.Slots, SlotBytes: math.MaxInt32,
		MostRunning: p.Concurrency, PerSecond: p.PerSecond, ExpiredBefore: p.expiredBefore(g.run.databaseTime()),
	}
	if p.effect {
		ask.SlotBytes = callSlotBytes
	}
	if p.BreakAfter > 0 {
		ask.Probe = probeEvery
	}
	return ask
}

// admit makes the round trip, and starts the turns.
func (g *gatekeeper) admit(ctx, drain context.Context, a admission, askedAt time.Time) error {
	limited, cancel := context.WithTimeout(drain, statementTimeout)
	defer cancel()
	got, err := g.run.in.store.Admit(limited, a.Admission)
	if err == nil {
		if g.run.dispatcher.dueKeys() < mostDueKeys { // otherwise a poll finds them
			g.run.dispatcher.addDue(got.Due)
		}
		for _, gate := range got.Closed {
			g.run.in.report.breakerClosed(ctx, gate)
		}
	}
	now := time.Now()
	g.mu.Lock()
	defer g.mu.Unlock()
	if err != nil {
		// A survey finds the gates again. A breaker that misses a success gets the next one.
		for _, key := range a.MovedOn {
			g.movedOn[key] = true
		}
		g.surveyAt = now
		return err
	}
	if a.Survey {
		if g.surveyedTo = got.SurveyedTo; g.surveyedTo == "" {
			g.surveyAt = now.Add(pollEvery)
		}
	}
	for _, t := range a.renewed {
		// A row that was locked is tried again, since its transaction may yet roll back.
		if t.renewAt = now.Add(renewWithin / 6); got.HasRenewed(t.row) {
			t.renewAt = askedAt.Add(t.ask.Lease - renewWithin)
		}
	}
	for gate, wait := range got.Waiting {
		// The next survey is in time for the others, so they take no memory.
		if wait < pollEvery {
			g.want(gate, now.Add(wait))
		}
	}
	for _, leased := range got.Leased {
		ask := &a.Asks[slices.IndexFunc(a.Asks, func(ask inboxstore.Ask) bool { return ask.Gate == leased.Gate })]
		t := &turn{
			keeper: g, ask: ask, policy: g.policyAt(ask.Gate), row: new(leased.Row), slots: 1 + leased.Bytes/ask.SlotBytes,
			askedAt: askedAt, renewAt: askedAt.Add(ask.Lease - renewWithin),
		}
		g.turns[t] = true
		g.roomOf(t.policy).Hold(ask.Gate, t.slots)
		g.turnsDone.Go(func() { t.run(ctx, drain, &leased.Message, a.pauses) })
	}
	return nil
}

// end takes back the slots of a turn whose row has left inbox_aside, or has no lease any more.
func (g *gatekeeper) end(t *turn) {
	g.mu.Lock()
	defer g.unlockAndWake()
	delete(g.turns, t)
	g.movedOn[t.row.Key()] = true
	g.freeSlots(t)
}

// leaveRunning keeps slots for a call that ignores its context, until it has returned.
// Otherwise such calls would pile up, more at each timeout.
func (g *gatekeeper) leaveRunning(t *turn, returned <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	t.leftRunning = true
	g.roomOf(t.policy).Hold(t.ask.Gate, t.slots)
	go func() {
		<-returned
		g.mu.Lock()
		defer g.unlockAndWake()
		g.freeSlots(t)
	}()
}

// freeSlots needs the lock.
func (g *gatekeeper) freeSlots(t *turn) {
	g.want(t.ask.Gate, time.Now())
	g.roomOf(t.policy).Hold(t.ask.Gate, -t.slots)
}

// leave gives up the leases of the turns that a shutdown has cut short, so that other
// instances need not wait for them to end. A call that is still running keeps its lease.
func (g *gatekeeper) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	var a inboxstore.Admission
	g.mu.Lock()
	for t := range g.turns {
		if !t.leftRunning {
			a.Renew = append(a.Renew, inboxstore.Renewal{Row: t.row})
		}
	}
	g.takeNews(&a)
	g.mu.Unlock()
	if len(a.Renew)+len(a.MovedOn)+len(a.Succeeded) > 0 {
		_, _ = g.run.in.store.Admit(ctx, a) // If this fails, the leases end by themselves.
	}
}
