package inbox

import (
	"context"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/identify"
)

// Source brings records from a broker to an inbox.
type Source interface {
	// Topics names what the source reads.
	Topics() []string

	// Consume passes records to deliver, each key's in order, until ctx is done;
	// it then waits for the Done calls still owed, stores its progress and
	// returns nil. It rides out outages, and returns an error only where
	// waiting cannot help. consumer is the inbox's name, a default for the
	// broker's group.
	//
	// deliver may be called from many goroutines, does not block and does not
	// keep the slice: the source bounds how many records it has outstanding.
	// The context given to deliver lasts for as long as the source owns those
	// records, as it does while their partition is assigned to it. Once it is
	// done, records not yet started are given up.
	Consume(ctx context.Context, consumer string, deliver func(context.Context, []Record)) error
}

// Record is one delivery from a broker.
type Record struct {
	Topic   string
	Key     string
	Headers map[string]string
	// Payload is nil for a [Tombstone], and not nil for an empty value.
	Payload []byte
	// Time is the broker's timestamp, if it has one.
	Time time.Time
	// Origin says where the broker keeps the record, such as "orders/3@1042",
	// and is the same on each redelivery. It may be empty.
	Origin string
	// Done is called exactly once. A nil error says that the record is
	// committed, a duplicate, or durably parked or held, and may be
	// acknowledged. Otherwise it was given up and must come again.
	Done func(error)

	notes identify.Notes
}

func (rec *Record) toIdentify() identify.Record {
	return identify.Record{Topic: rec.Topic, Key: rec.Key, Headers: rec.Headers, Payload: rec.Payload, Time: rec.Time, Origin: rec.Origin, Notes: rec.notes}
}
