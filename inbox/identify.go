package inbox

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/wire"
)

// The headers of producers that do not send CloudEvents.
const (
	cqrsName          = "name"
	debeziumID        = "id"
	debeziumType      = "type"
	debeziumEventType = "eventType"
)

var errNoIdentity = errors.New("the record has no identity: send ce_source, ce_type and ce_id headers, or set Config.Identify")

// IdentifyBy returns a Config.Identify that reads the type and the biz ID with
// [Header], [JSONField], [RecordKey] or functions of your own. An empty source
// and a nil typ stand for the topic.
//
// A record without that biz ID is read as usual. One that has the biz ID but
// not the type is parked, unless it is a tombstone.
func IdentifyBy(source string, typ, bizID func(Record) string) func(Record) (Identity, error) {
	return func(rec Record) (Identity, error) {
		if bizID == nil {
			return Identity{}, errors.New("IdentifyBy's bizID is nil: pass Header, JSONField or RecordKey")
		}
		id := Identity{Source: source, BizID: bizID(rec), Occurrence: rec.plainHeaders()[wire.Occurrence]}
		if id.BizID == "" || typ == nil {
			return id, nil
		}
		if id.Type = typ(rec); id.Type == "" && (rec.Payload != nil || rec.literal) {
			return id, errors.New("the record has a biz ID but no type: check where IdentifyBy looks for it")
		}
		return id, nil
	}
}

// Header reads a header, whose name may be in any letter case. It takes off the
// JSON quotes that Spring or Kafka Connect added.
func Header(name string) func(Record) string {
	name = strings.TrimSpace(name)
	return func(rec Record) string { return headerValue(rec.plainHeaders(), name) }
}

// JSONField reads a string or a number from a JSON payload, at a path such as
// "id" or "meta.event_id". A number keeps its digits as they were written.
// Anything else reads as empty. It reads through the same wrappings as [JSON].
func JSONField(path string) func(Record) string {
	return func(rec Record) string {
		// The path may lead through the envelope, as "payload.id" does.
		if text := jsonText(jsonMember(rec.Payload, path)); text != "" || rec.literal {
			return text
		}
		document := bareJSON(rec.Payload)
		if text := jsonText(jsonMember(document, path)); text != "" {
			return text
		}
		return jsonText(jsonMember(jsonContent(document), path))
	}
}

// RecordKey reads the record's key. As a biz ID it suits only topics where each
// key has one event of each type: any later one is a duplicate.
func RecordKey(rec Record) string { return cmp.Or(rec.Key, rec.Headers[wire.Key]) }

// IdempotencyKey returns a UUID for a call to another system that must take
// effect once. It depends only on the identity and the purpose, so it is the
// same on each attempt, instance and release of pgonce. Give every such call,
// in every consumer, a purpose of its own, such as "billing/charge".
func (id Identity) IdempotencyKey(purpose string) string {
	var text []byte
	for _, part := range []string{id.Source, id.Type, id.BizID, id.Occurrence, purpose} {
		text = append(binary.BigEndian.AppendUint64(text, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(text)
	sum[6], sum[8] = sum[6]&0x0f|0x80, sum[8]&0x3f|0x80 // version 8, standard variant
	return fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16])
}

// recognize returns a record's identity, and the record as a handler sees it.
// With an error the record is unchanged, so that a retry starts from what the
// broker sent.
func recognize(sent Record, identify func(Record) (Identity, error)) (Record, Identity, error) {
	rec, malformed := unwrapDeclared(sent)
	id, err := identityOf(rec, identify)
	if sent.Payload == nil && !sent.literal {
		id, err = tombstoneIdentity(rec, id, err)
	}
	if err == nil {
		return rec, id, nil
	}
	if errors.Is(err, errNoIdentity) {
		// Some producers send a structured CloudEvent without saying so.
		if rec, err := unwrap(sent); err == nil {
			return rec, usualIdentity(rec), nil
		}
		err = cmp.Or(malformed, err)
	}
	return sent, Identity{}, err
}

// plainHeaders is the record's headers as identities are read from them.
func (rec Record) plainHeaders() map[string]string {
	if rec.literal {
		return rec.Headers
	}
	plain, _ := plainHeaders(rec.Headers)
	return plain
}

func identityOf(rec Record, identify func(Record) (Identity, error)) (id Identity, err error) {
	if identify != nil {
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("Config.Identify: %w", detach.Panicked(cause))
			}
		}()
		rec.Done = nil
		if id, err = identify(rec); err != nil {
			return id, fmt.Errorf("Config.Identify: %w", err)
		}
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), cmp.Or(id.Type, rec.Topic)
	}
	if id.BizID == "" {
		id = usualIdentity(rec)
	}
	if id.Source == "" || id.Type == "" || id.BizID == "" {
		return id, errNoIdentity
	}
	return id, nil
}

// usualIdentity reads a binary CloudEvent, else a message from Watermill, else
// one from Debezium's outbox router. Stored claims depend on its answers: see
// readAsReleased before changing one.
func usualIdentity(rec Record) Identity {
	h := rec.plainHeaders()
	id := Identity{h[wire.Source], h[wire.Type], h[wire.BizID], h[wire.Occurrence]}
	if id.BizID == "" {
		id.BizID = h[wire.ID]
	}
	switch {
	case id.Source != "" && id.Type != "" && id.BizID != "":
	case h[wire.WatermillID] != "":
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), cmp.Or(id.Type, h[cqrsName], rec.Topic)
		id.BizID = cmp.Or(id.BizID, h[wire.WatermillID])
	case h[debeziumID] != "":
		id.Source, id.Type = cmp.Or(id.Source, rec.Topic), usualType(rec)
		id.BizID = cmp.Or(id.BizID, h[debeziumID])
	}
	return id
}

func usualType(rec Record) string {
	h := rec.plainHeaders()
	return cmp.Or(h[wire.Type], h[debeziumEventType], h[debeziumType], rec.Topic)
}

func eventID(headers map[string]string) string {
	if id := headers[wire.ID]; id != "" {
		return id
	}
	return cmp.Or(headers[wire.WatermillID], headers[debeziumID])
}
