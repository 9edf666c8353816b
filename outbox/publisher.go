package outbox

import (
	"cmp"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/outboxstore"
	"github.com/pgonce/pgonce/internal/wire"
)

// cqrsName is where Watermill's CQRS marshalers put an event's name.
const cqrsName = "name"

// Publisher returns a Watermill publisher that enqueues in tx, for code such as
// a CQRS event bus. It is of use only while tx is open, and closing it does
// nothing.
//
// An event's type is the message's "ce_type" metadata, else its CQRS name, else
// the topic. Its biz ID is "ce_bizid", else the message's UUID. Its key is
// "ce_partitionkey", else the biz ID. The other metadata become headers, but for
// the reserved ones. On the wire, the message's UUID is the event's own ULID.
// A nil payload is an empty value: only [Event.Tombstone] makes a tombstone.
func (o *Outbox) Publisher(tx pgx.Tx) message.Publisher { return publisher{o, onPgx(tx)} }

// PublisherSQL is Publisher for database/sql.
func (o *Outbox) PublisherSQL(tx SQLTx) message.Publisher { return publisher{o, onSQL(tx)} }

type publisher struct {
	box  *Outbox
	exec outboxstore.Exec
}

func (p publisher) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	events := make([]Event, len(messages))
	for i, m := range messages {
		// A message that was consumed and is published again has its tenant folded in.
		tenant, _ := identity.Unfold(m.Metadata[wire.Source])
		events[i] = Event{
			Tenant:  cmp.Or(tenant, handling.Tenant(m.Context())),
			Topic:   topic,
			Type:    cmp.Or(m.Metadata[wire.Type], m.Metadata[cqrsName], topic),
			Key:     identity.Plain(tenant, m.Metadata[wire.Key]),
			BizID:   cmp.Or(m.Metadata[wire.BizID], m.UUID),
			Payload: m.Payload,
			Headers: map[string]string{},
		}
		for name, value := range m.Metadata {
			if !wire.Reserved(name) {
				events[i].Headers[name] = value
			}
		}
	}
	// The first message's context must not give its tenant to the others.
	_, err := p.box.enqueue(WithTenant(messages[0].Context(), ""), p.exec, events...)
	return err
}

func (publisher) Close() error { return nil }
