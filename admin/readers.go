package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/outboxstore"
)

// Reader is a consumer that reads the outbox itself, with inbox.FromOutbox. Retention
// waits for it until [Admin.DropReader]. Status.Readers lists them.
type Reader struct {
	Consumer string `json:"consumer"`
	// Inbox says where it first kept its claims, which tells readers of one name apart.
	Inbox  string   `json:"inbox"`
	Topics []string `json:"topics"`
	// Position is the one up to which it has finished every event.
	Position int64 `json:"position"`
	// Unread counts its topics' events that it has not finished. Estimated says that over
	// 10,000 events lie ahead of it, where counting stops. If it has stopped while a transaction
	// was open, all events after that one's count.
	Unread              int64   `json:"unread"`
	Estimated           bool    `json:"estimated"`
	OldestUnreadSeconds float64 `json:"oldest_unread_seconds"`
	// AwaySeconds is how long ago it last reported. A Running one does so every 5 seconds.
	AwaySeconds float64 `json:"away_seconds"`
	Running     bool    `json:"running"`
	// HoldsRetention says that the outbox has events, of any topic, that stay until it has passed them.
	HoldsRetention bool `json:"holds_retention"`
	// CanMove says that the relay publishes everything that it has still to read, so it
	// may go on from the broker.
	CanMove bool `json:"can_move"`
}

// readsAnotherOutbox is ConsumerStatus.LagUnknown for a reader of an outbox that is not this Admin's.
const readsAnotherOutbox = "it reads another outbox, whose status has its lag"

func (a *Admin) readers(ctx context.Context, most int64) ([]Reader, error) {
	readers, err := a.own.outbox().Readers(ctx, most)
	return convert(readers, func(r outboxstore.ReaderStatus) Reader { return Reader(r) }), err
}

func (a *Admin) addReaders(ctx context.Context, s *Status, most int64) (err error) {
	if s.WithoutRelay, s.ExcludedTopics, err = a.own.outbox().Routing(ctx); err == nil {
		s.Readers, err = a.readers(ctx, most)
	}
	return err
}

// slowest returns the reader of that name which is furthest behind, if there is one.
func slowest(readers []Reader, consumer string) (Reader, bool) {
	if i := slices.IndexFunc(readers, func(r Reader) bool { return r.Consumer == consumer }); i >= 0 {
		return readers[i], true
	}
	return Reader{}, false
}

// takeLagsFromReaders gives each consumer that is a reader its lag in the outbox.
func (s *Status) takeLagsFromReaders() {
	for i := range s.Consumers {
		if r, ok := slowest(s.Readers, s.Consumers[i].Name); ok {
			s.Consumers[i].Lag, s.Consumers[i].LagSeconds, s.Consumers[i].LagUnknown = r.Unread, r.OldestUnreadSeconds, ""
		}
	}
}

// DropReaderOptions chooses what retention is to wait for no longer: a Consumer, or the Relay.
type DropReaderOptions struct {
	Consumer string
	// Inbox is needed only among readers of one name. See [Reader].
	Inbox string
	// Relay leaves the outbox to its readers, as if no relay had ever run.
	Relay bool
	// Force drops it although it has events to deal with that it will get in no other way.
	Force bool
}

// DropReader has retention wait no longer for a reader that is gone for good, or has
// moved to the broker. dropped is false if there is no such reader.
//
// One that runs again is a reader again, goes on from its cursor, and reports what has
// been deleted meanwhile as skipped. So a running one cannot be dropped. A relay that
// runs again goes on too, but does not notice what is missing.
func (a *Admin) DropReader(ctx context.Context, o DropReaderOptions) (dropped bool, err error) {
	consumer := identity.Typed(strings.TrimSpace(o.Consumer))
	if o.Relay == (consumer != "") || o.Relay && o.Inbox != "" {
		return false, invalid("give either the consumer to drop, or the relay")
	}
	if o.Relay {
		return a.dropRelay(ctx, o.Force)
	}
	readers, err := a.readers(ctx, operatordb.MostCounted)
	readers = slices.DeleteFunc(readers, func(r Reader) bool { return r.Consumer != consumer || o.Inbox != "" && r.Inbox != o.Inbox })
	if err != nil || len(readers) == 0 {
		return false, err
	}
	switch r := readers[0]; {
	case len(readers) > 1:
		return false, invalid("%d readers have that name: give the inbox of one, from %q", len(readers), convert(readers, func(r Reader) string { return r.Inbox }))
	case r.Running:
		return false, invalid("consumer %.80q is reading the outbox: stop it first", consumer)
	case (r.Unread > 0 || r.Estimated) && !r.CanMove && !o.Force:
		return false, invalid("consumer %.80q has %d events unread, and no broker gets them all: run it on the outbox until it has caught up, or force the drop", consumer, r.Unread)
	}
	n, err := a.own.outbox().DropReader(ctx, outboxstore.ReaderName{Consumer: consumer, Inbox: readers[0].Inbox})
	return n > 0, err
}

func (a *Admin) dropRelay(ctx context.Context, force bool) (bool, error) {
	s, err := a.outboxStatus(ctx, operatordb.MostCounted)
	switch unsent := s.Pending + s.Parked + s.Held; {
	case err != nil || s.WithoutRelay:
		return false, err
	case s.ActiveRelay != "":
		return false, invalid("relay %s is active: stop all relays first", s.ActiveRelay)
	case len(s.Readers) == 0:
		return false, invalid("the outbox has no reader, so nothing would deliver its events: start a consumer on it first")
	case unsent > 0 && !force:
		return false, invalid("%d events are not published: run a relay until they are, or force the drop", unsent)
	}
	n, err := a.own.outbox().DropRelay(ctx)
	return n > 0, err
}

// readers judges them from the outbox's side, so their own databases need not be given.
func (j *judgement) readers() {
	for _, r := range j.Readers {
		p := Problem{Consumer: r.Consumer}
		switch {
		case r.HoldsRetention && exceeds(r.AwaySeconds, downAfter):
			p.Kind, p.Since = kindConsumerDown, j.ago(r.AwaySeconds)
			p.Summary = fmt.Sprintf("consumer %s has not read the outbox for %s: it has %d events unread, and retention waits for it", r.Consumer, duration(r.AwaySeconds), r.Unread)
			p.NextStep = "Start it, or read its log. If it is gone for good or has moved to the broker, drop it with `relay readers drop`."
		case exceeds(r.OldestUnreadSeconds, behindAfter):
			p.Kind, p.Since = kindConsumerStalled, j.ago(r.OldestUnreadSeconds)
			p.Summary = fmt.Sprintf("consumer %s is %d events and %s behind in the outbox, and retention waits for it", r.Consumer, r.Unread, duration(r.OldestUnreadSeconds))
			p.NextStep = "If it is neither down nor paused, it is too slow: read its log, or raise its concurrency. Only one of its instances reads at a time."
		default:
			continue
		}
		j.add(p, "readers", "list")
	}
	for _, topic := range j.ExcludedTopics {
		if !j.WithoutRelay && !slices.ContainsFunc(j.Readers, func(r Reader) bool { return slices.Contains(r.Topics, topic) }) {
			j.add(Problem{Kind: kindTopicUnread, Summary: "the relay excludes topic " + topic + ", and no consumer reads it from the outbox",
				NextStep: "Start its consumer before its events expire, or stop excluding it and replay them."}, "readers", "list")
		}
	}
}
