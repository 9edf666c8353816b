package pgoncetest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/oklog/ulid/v2"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/inboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

// Deliver gives a message to two instances of a consumer at the same moment, as
// in a rebalance, and then to both again. It calls newInbox for each instance;
// they must use the harness's schema. Of the message, only Type is required.
//
// A scheduled event stops waiting, so it is then too late to cancel it. An effect
// has been called, and its result committed, when Deliver returns.
//
// The error says why the message was not applied: it is parked, held,
// or still failing after three tries. A duplicate or an ignored type is no error.
func (h *Harness) Deliver(newInbox func() *inbox.Inbox, m inbox.Message) error {
	h.t.Helper()
	if newInbox == nil || m.Type == "" {
		h.must(errors.New("newInbox is nil or Message.Type is empty: pass both to Deliver"))
	}
	first, second := newInbox(), newInbox()
	if first == second {
		h.must(errors.New("newInbox returned the same inbox twice: call inbox.New in it"))
	}
	h.release(m)
	m.ID, m.Source = cmp.Or(m.ID, ulid.Make().String()), cmp.Or(m.Source, "pgoncetest")
	m.BizID, m.Topic = cmp.Or(m.BizID, m.ID), cmp.Or(m.Topic, "pgoncetest")
	rounds := 0
	return h.run([]*inbox.Inbox{first, second}, []string{m.Topic}, func(context.Context) ([]inbox.Message, error) {
		if rounds++; rounds > 2 {
			return nil, nil
		}
		return []inbox.Message{m}, nil
	})
}

// Pump delivers the outbox's events of some topics to an inbox, in order, and
// goes on until its handlers enqueue no more of them. The inbox must use the
// harness's schema. Each call starts from the first event, so what an earlier
// one delivered comes again, as duplicates. Scheduled events are left
// waiting: see [Harness.Advance]. The error is as for Deliver.
func (h *Harness) Pump(in *inbox.Inbox, topics ...string) error {
	h.t.Helper()
	seen := map[string]bool{}
	return h.run([]*inbox.Inbox{in}, topics, func(ctx context.Context) (fresh []inbox.Message, err error) {
		events, err := h.events(ctx, 0, false)
		for _, e := range events {
			if slices.Contains(topics, e.Topic) && !seen[e.ID] {
				seen[e.ID], fresh = true, append(fresh, e.Message)
			}
		}
		return fresh, err
	})
}

// release moves a message into the log if it is scheduled, as a relay would have
// before any consumer got it.
func (h *Harness) release(m inbox.Message) {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	var named identity.Parts
	if m.ID == "" {
		named = identity.Parts(m.ForTenant(m.Tenant)).Stored()
	}
	h.must(h.outbox.ReleaseEarly(ctx, []string{identity.Stored(m.ID)}, named))
}

// run gives every inbox each round of messages, until next returns none.
func (h *Harness) run(inboxes []*inbox.Inbox, topics []string, next func(context.Context) ([]inbox.Message, error)) error {
	h.t.Helper()
	ctx, cancel := h.context()
	defer cancel()
	consumers := make([]*consumer, len(inboxes))
	for i, in := range inboxes {
		consumers[i] = h.start(in, topics, false)
		defer consumers[i].stop()
	}
	delivered := [][]string{}
	for {
		messages, err := next(ctx)
		h.must(err)
		if len(messages) == 0 {
			break
		}
		for _, m := range messages {
			delivered = append(delivered, storedNames(m))
		}
		for _, c := range consumers {
			c.give(messages)
		}
		for _, c := range consumers {
			h.must(c.awaitAnswers(ctx))
		}
		h.must(drainGates(ctx, consumers))
	}
	failures, err := h.failures(ctx, consumers[0].name, topics, delivered)
	h.must(err)
	return errors.Join(failures...)
}

// drainGates has the instances of a consumer run the messages that they acknowledged
// before running them: those of a type with an effect, a limit or a breaker.
func drainGates(ctx context.Context, instances []*consumer) (err error) {
	first := instances[0]
	for worked := first.controls.HasGates(); worked; {
		worked = false
		for _, c := range instances {
			if first.hurriedAt, err = first.store.Hurry(ctx, first.hurriedAt); err != nil {
				return err
			}
			did, err := c.work(ctx, nil)
			if err != nil {
				return err
			}
			worked = worked || did
		}
	}
	return nil
}

// checkConsumer keeps failures in another schema from passing for success.
func (h *Harness) checkConsumer(ctx context.Context, consumer string) error {
	known, err := inboxstore.NewConsumer(h.pool, h.schema, consumer).IsRegistered(ctx)
	if err == nil && !known {
		return fmt.Errorf("inbox %s does not use schema %s: give it the harness's database and schema", consumer, h.schema)
	}
	return err
}

// storedNames returns a message's ID and identity as an inbox stores them.
func storedNames(m inbox.Message) (names []string) {
	for _, name := range []string{m.ID, m.ForTenant(m.Tenant).Source, m.Type, m.BizID, m.Occurrence} {
		names = append(names, identity.Stored(name))
	}
	return names
}

// failures describes the messages with one of these IDs or identities that are set aside,
// or all such messages if delivered is nil.
func (h *Harness) failures(ctx context.Context, consumer string, topics []string, delivered [][]string) ([]error, error) {
	aside, err := inboxstore.NewConsumer(h.pool, h.schema, consumer).FindAside(ctx, topics, delivered)
	if delivered == nil && len(aside) > 0 && aside[0].AtTurnGate && aside[0].Reason == "" && !aside[0].Parked {
		// Failures come first, so there is none. To wait under a rate limit is as normal as to be scheduled.
		return nil, err
	}
	var failures []error
	for _, m := range aside {
		state := "is waiting for a retry: " + m.Reason
		switch {
		case m.Parked:
			state = "is parked: " + m.Reason
		case m.Paused:
			state = "is held, because its type is paused"
		case m.Reason == "" && m.AtTurnGate:
			state = "is held by a limit or an open breaker"
		case m.Reason == "":
			state = "is held behind an earlier message of its key"
		}
		failures = append(failures, fmt.Errorf("message %q of type %q %s", m.BizID, m.Type, state))
	}
	return failures, err
}

// record is a message as the relay would send it. Its fields overrule its headers.
func record(m inbox.Message) inbox.Record {
	if m.Tenant != "" {
		m.Identity, m.Key = m.ForTenant(m.Tenant), identity.Fold(m.Tenant, cmp.Or(m.Key, m.BizID))
	}
	headers := map[string]string{}
	maps.Copy(headers, m.Headers)
	headers[wire.ID], headers[wire.Source], headers[wire.Type] = m.ID, m.Source, m.Type
	for name, value := range map[string]string{wire.BizID: m.BizID, wire.Occurrence: m.Occurrence, wire.Key: m.Key} {
		if headers[name] = value; value == "" {
			delete(headers, name)
		}
	}
	if m.Correlation != "" && m.Correlation != m.ID {
		headers[wire.Correlation] = m.Correlation
	}
	if m.Cause != "" {
		headers[wire.Cause] = m.Cause
	}
	if !m.Time.IsZero() {
		headers[wire.Time] = m.Time.UTC().Format(time.RFC3339Nano)
	}
	return inbox.Record{Topic: m.Topic, Key: m.Key, Headers: headers, Payload: m.Payload, Time: time.Now(), Origin: m.ID}
}
