package event

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"strconv"

	"github.com/pgonce/pgonce/internal/handling"
	"github.com/pgonce/pgonce/outbox"
)

// deriveIdentity gives an event that a handler makes an identity that is new,
// but the same each time that the handler runs for this message.
//
// Take a handler that commits a follow-up event, which is published and applied.
// Then a failover loses that commit, and the handler runs again. With a random biz
// ID, the second follow-up would be applied too. With a derived one, it is a duplicate.
//
// What goes into the digest must never change: the second run may be by a later release.
func deriveIdentity(call *handling.Call, e *outbox.Event) error {
	// A schedule is the default occurrence, and will not do. A time that is computed
	// from the clock differs in the second run. A fixed delay makes a handler that
	// schedules its own event again send a duplicate of the message that it is handling.
	needsOccurrence := e.Occurrence == "" && (e.Delay != 0 || !e.DeliverAt.IsZero())
	// Outside a handler, inbox.CausedBy names a cause but no consumer, and nothing keeps count.
	if call == nil || call.Consumer == "" || e.BizID != "" && !needsOccurrence {
		return nil
	}
	if call.Batch {
		return errors.New("a batch handler must say which message caused it, so that it is the same event if the handler runs again: pass inbox.CausedBy(ctx, m) as the context")
	}
	// Only events that are alike in all of this are told apart by their order, so a
	// handler may take keys in any order, as it does when it ranges over a map.
	alike := join(e.Tenant, e.Topic, e.Type, e.Key, e.BizID)
	cause, n := call.Identity, call.Next(alike)
	if call.Sender != nil {
		if saga, earlier, known := call.Sender(alike); known {
			cause, n = saga, earlier+n
		}
	}
	ordinal := strconv.Itoa(n)
	if call.BeforeCommit {
		// An effect's call can hand an event to its commit, whose own first event is number 0 too.
		ordinal = "call " + ordinal
	}
	sum := sha256.Sum256([]byte(join(call.Consumer, cause.Source, cause.Type, cause.BizID, cause.Occurrence, alike, ordinal)))
	derived := hex.EncodeToString(sum[:16])

	e.BizID = cmp.Or(e.BizID, derived)
	if needsOccurrence {
		e.Occurrence = derived
	}
	return nil
}

// join puts each part's length before it, so that no two lists give one text.
func join(parts ...string) string {
	var text []byte
	for _, part := range parts {
		text = append(binary.BigEndian.AppendUint32(text, uint32(len(part))), part...)
	}
	return string(text)
}
