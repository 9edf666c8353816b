package inbox

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/internal/wire"
)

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
		id := Identity{Source: source, BizID: bizID(rec), Occurrence: rec.toIdentify().PlainHeaders()[wire.Occurrence]}
		if id.BizID == "" || typ == nil {
			return id, nil
		}
		if id.Type = typ(rec); id.Type == "" && (rec.Payload != nil || rec.notes.Literal) {
			return id, errors.New("the record has a biz ID but no type: check where IdentifyBy looks for it")
		}
		return id, nil
	}
}

// Header reads a header, whose name may be in any letter case. It takes off the
// JSON quotes that Spring or Kafka Connect added.
func Header(name string) func(Record) string {
	name = strings.TrimSpace(name)
	return func(rec Record) string { return identify.HeaderValue(rec.toIdentify().PlainHeaders(), name) }
}

// JSONField reads a string or a number from a JSON payload, at a path such as
// "id" or "meta.event_id". A number keeps its digits as they were written.
// Anything else reads as empty. It reads through the same wrappings as [JSON].
func JSONField(path string) func(Record) string {
	return func(rec Record) string {
		// The path may lead through the envelope, as "payload.id" does.
		if text := payload.Text(payload.Member(rec.Payload, path)); text != "" || rec.notes.Literal {
			return text
		}
		document := payload.Bare(rec.Payload)
		if text := payload.Text(payload.Member(document, path)); text != "" {
			return text
		}
		return payload.Text(payload.Member(payload.Content(document), path))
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
