package admin

import (
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// Message is an event in the outbox or, with a Consumer, a message in an inbox.
// An inbox keeps a name that is very long or not text as a digest, "#sha256:…",
// which a Selector takes too.
type Message struct {
	// State is one of:
	//   - "parked": it waits for an operator;
	//   - "held": it waits behind an earlier one of its key;
	//   - "pending": the relay keeps trying to publish it;
	//   - "retrying": the consumer tries it again at RetryAt;
	//   - "intercepted": it will be parked when it arrives;
	//   - "missing": Reconcile found no trace of it in the inbox.
	State      string `json:"state"`
	Consumer   string `json:"consumer,omitempty"`
	ID         string `json:"id"`
	Source     string `json:"source"`
	Type       string `json:"type"`
	BizID      string `json:"biz_id"`
	Occurrence string `json:"occurrence,omitempty"`
	Topic      string `json:"topic"`
	Key        string `json:"key"`
	// Seq is the number of a message that is aside in an inbox. It tells apart
	// messages that agree in everything above, as a mismatch may with the first payload.
	Seq int64 `json:"seq,omitempty"`
	// Time is the event's own time.
	Time time.Time `json:"time,omitzero"`

	// Reason is the last failure, or what the operator who parked it gave.
	Reason   string    `json:"reason,omitempty"`
	Attempts int       `json:"attempts"`
	ParkedAt time.Time `json:"parked_at,omitzero"`
	RetryAt  time.Time `json:"retry_at,omitzero"`
	// Unprovable says that the message is older than the claims that its inbox
	// still keeps, or is a mismatch. Its operation may have been applied before,
	// so a retry needs Force.
	Unprovable bool `json:"unprovable,omitempty"`
	// Origin says where the broker keeps the message.
	Origin string `json:"origin,omitempty"`

	// Tombstone says that the message has no value at all, which is not the same
	// as an empty one.
	Tombstone bool `json:"tombstone,omitempty"`
	// Bytes is the size of the payload. Headers and Payload are filled only
	// where a method says so.
	Bytes   int               `json:"bytes"`
	Headers map[string]string `json:"headers,omitempty"`
	Payload []byte            `json:"payload,omitempty"`
}

// Selector chooses the messages that match all of its fields that are set.
type Selector struct {
	// Consumer names an inbox. Empty means the outbox.
	Consumer string

	ID, BizID, Topic, Key    string
	Source, Type, Occurrence string
	// Seq chooses one message of an inbox by its Message.Seq.
	Seq int64
	// All must be set to change messages with none of the fields above, so that
	// an empty variable cannot choose everything.
	All bool
}

func (s Selector) narrows() bool { return s != Selector{Consumer: s.Consumer, All: s.All} }

func (s Selector) requireChoice() error {
	if !s.All && !s.narrows() {
		return invalid("nothing is chosen: give an ID, a biz ID, a key or a topic, or ask for all")
	}
	return nil
}

// stored checks s, and returns it in the form in which the tables hold names.
func (s Selector) stored() (operatordb.Selector, error) {
	if s.Seq < 0 || s.Seq > 0 && s.Consumer == "" {
		return operatordb.Selector{}, invalid("seq %d chooses nothing: give a consumer, and a number from the list of its parked messages", s.Seq)
	}
	for name, value := range map[string]*string{
		"id": &s.ID, "biz_id": &s.BizID, "topic": &s.Topic, "key": &s.Key, "source": &s.Source, "type": &s.Type, "occurrence": &s.Occurrence,
	} {
		if s.Consumer != "" {
			*value = identity.Typed(*value)
		} else if !isText(*value) {
			return operatordb.Selector{}, invalid("%s %.80q is not text, and the outbox holds only text: check it", name, *value)
		}
	}
	return operatordb.Selector(s), nil
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.ContainsRune(s, 0) }
