package identify

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/wire"
)

// The headers of producers that do not send CloudEvents.
const (
	cqrsName          = "name"
	debeziumID        = "id"
	debeziumType      = "type"
	debeziumEventType = "eventType"
)

// ErrNoIdentity is for a record that no known producer wrote.
var ErrNoIdentity = errors.New("the record has no identity: send ce_source, ce_type and ce_id headers, or set Config.Identify")

// recognize returns a record's identity, and the record as a handler sees it.
// With an error the record is unchanged, so that a retry starts from what the
// broker sent.
func recognize(sent Record, custom Custom) (Record, identity.Parts, error) {
	rec, malformed := unwrapDeclared(sent)
	id, err := identityOf(rec, custom)
	if sent.Payload == nil && !sent.Literal {
		id, err = tombstoneIdentity(rec, id, err)
	}
	if err == nil {
		return rec, id, nil
	}
	if errors.Is(err, ErrNoIdentity) {
		// Some producers send a structured CloudEvent without saying so.
		if rec, err := unwrap(sent); err == nil {
			return rec, usualIdentity(rec), nil
		}
		err = cmp.Or(malformed, err)
	}
	return sent, identity.Parts{}, err
}

// PlainHeaders is the record's headers as identities are read from them.
func (rec Record) PlainHeaders() map[string]string {
	if rec.Literal {
		return rec.Headers
	}
	plain, _ := PlainHeaders(rec.Headers)
	return plain
}

func identityOf(rec Record, custom Custom) (id identity.Parts, err error) {
	var tenant string
	if custom != nil {
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("Config.Identify: %w", detach.Panicked(cause))
			}
		}()
		if id, err = custom(rec); err != nil {
			return id, fmt.Errorf("Config.Identify: %w", err)
		}
		tenant, id.Source = identity.UnfoldSource(id.Source)
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), cmp.Or(id.Type, rec.Topic)
	}
	if id.BizID == "" {
		id = usualIdentity(rec)
	}
	if id.Source == "" || id.Type == "" || id.BizID == "" {
		return id, ErrNoIdentity
	}
	if custom != nil {
		// Config.Identify may name a tenant. If it only replaces the source, the
		// producer's tenant stays, or two tenants' events would pass for duplicates.
		inSource, source := identity.Unfold(id.Source)
		tenant = cmp.Or(tenant, inSource, sentTenant(rec))
		// Stored as a digest, the source would hide its tenant from an operator's commands.
		if id.Source = identity.Fold(tenant, source); tenant != "" && identity.Stored(id.Source) != id.Source {
			return id, fmt.Errorf("Config.Identify: the tenant and the source are stored together, and must fit %d bytes of plain text: hash the tenant", identity.MaxBytes)
		}
	}
	return id, nil
}

// sentTenant is the tenant that a record's producer gave it.
func sentTenant(rec Record) string {
	tenant, _ := identity.Unfold(rec.PlainHeaders()[wire.Source])
	return tenant
}

// usualIdentity reads a binary CloudEvent, else a message from Watermill, else
// one from Debezium's outbox router.
func usualIdentity(rec Record) identity.Parts {
	h := rec.PlainHeaders()
	id := identity.Parts{Source: h[wire.Source], Type: h[wire.Type], BizID: h[wire.BizID], Occurrence: h[wire.Occurrence]}
	if id.BizID == "" {
		id.BizID = h[wire.ID]
	}
	switch {
	case id.Source != "" && id.Type != "" && id.BizID != "":
	case h[wire.WatermillID] != "":
		// A source that is empty but for a tenant defaults to the topic too.
		if tenant, source := identity.Unfold(id.Source + rec.Topic); tenant != "" && source == rec.Topic {
			id.Source += rec.Topic
		}
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), cmp.Or(id.Type, h[cqrsName], rec.Topic)
		id.BizID = cmp.Or(id.BizID, h[wire.WatermillID])
	case h[debeziumID] != "":
		// A source that is empty but for a tenant defaults to the topic too.
		if tenant, source := identity.Unfold(id.Source + rec.Topic); tenant != "" && source == rec.Topic {
			id.Source += rec.Topic
		}
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), usualType(rec)
		id.BizID = cmp.Or(id.BizID, h[debeziumID])
	}
	return id
}

func usualType(rec Record) string {
	h := rec.PlainHeaders()
	return cmp.Or(h[wire.Type], h[debeziumEventType], h[debeziumType], rec.Topic)
}

func eventID(headers map[string]string) string {
	if id := headers[wire.ID]; id != "" {
		return id
	}
	return cmp.Or(headers[wire.WatermillID], headers[debeziumID])
}

// tombstoneOccurrence tells a tombstone from the event whose ID it repeats.
const tombstoneOccurrence = "tombstone"

// tombstoneIdentity corrects what identityOf found for a tombstone.
//
// Debezium follows a deleted row's event with a tombstone that has the same
// headers, or none. Under the same identity it would pass for a duplicate. With
// no identity it would be parked, though its place in the log names it well.
func tombstoneIdentity(rec Record, id identity.Parts, err error) (identity.Parts, error) {
	switch {
	case err == nil && !namesItself(rec.Headers):
		id.Occurrence += tombstoneOccurrence
	case errors.Is(err, ErrNoIdentity) && rec.Key != "" && rec.Origin != "":
		// Only what inbox_aside keeps exactly goes in, so a retry gets the same ID.
		place := Record{Topic: rec.Topic, Key: rec.Key, Origin: rec.Origin, Time: eventTime(rec)}
		return identity.Parts{Source: rec.Topic, Type: usualType(rec), BizID: madeUpID(place), Occurrence: tombstoneOccurrence}, nil
	}
	return id, err
}

// FromDebezium reports whether a record's only ID is the one that Debezium's outbox router sends.
func FromDebezium(headers map[string]string) bool {
	return headers[debeziumID] != "" && !namesItself(headers)
}
