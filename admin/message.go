package admin

import (
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgonce/pgonce/admin/internal/cause"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/safe"
)

// Message is an event in the outbox or, with a Consumer, a message in an inbox.
// An inbox keeps a name that is very long or not text as a digest, "#sha256:…",
// which a Selector takes too.
type Message struct {
	// State is one of:
	//   - "parked": it waits for an operator;
	//   - "held": it waits behind an earlier one of its key or, in an inbox,
	//     because its type is paused or its key is busy;
	//   - "pending": the relay keeps trying to publish it;
	//   - "retrying": the consumer tries it again at RetryAt;
	//   - "intercepted": it will be parked when it arrives;
	//   - "scheduled": it goes out at DueAt;
	//   - "missing": Reconcile found no trace of it in the inbox;
	//   - "mismatch": Reconcile found its identity claimed by another payload.
	State      string `json:"state"`
	Consumer   string `json:"consumer,omitempty"`
	ID         string `json:"id"`
	Source     string `json:"source"`
	Type       string `json:"type"`
	BizID      string `json:"biz_id"`
	Occurrence string `json:"occurrence,omitempty"`
	Tenant     string `json:"tenant,omitempty"`
	Topic      string `json:"topic"`
	Key        string `json:"key"`
	// Seq is the number of a message that is aside in an inbox. It tells apart
	// messages that agree in everything above, as a mismatch may with the first payload.
	Seq int64 `json:"seq,omitempty"`
	// Time is the event's own time.
	Time  time.Time `json:"time,omitzero"`
	DueAt time.Time `json:"due_at,omitzero"`

	// Reason is the last failure, or what the operator who parked it gave.
	Reason string `json:"reason,omitempty"`
	// Group is the ID of its ParkedGroup, if it has failed.
	Group    string    `json:"group,omitempty"`
	Attempts int       `json:"attempts"`
	ParkedAt time.Time `json:"parked_at,omitzero"`
	RetryAt  time.Time `json:"retry_at,omitzero"`
	// Unprovable says that the message is older than the claims that its inbox
	// still keeps, or is a mismatch. Its operation may have been applied before,
	// so a retry needs Force.
	Unprovable bool `json:"unprovable,omitempty"`
	// Intercepted says that an operator has stopped it by its identity, as one does
	// when it crashes its consumer. See [Admin.Retry].
	Intercepted bool `json:"intercepted,omitempty"`
	// These name the message that a held one waits for: the first of its key.
	// They are empty where it is the first itself, as in a pause.
	HeldByID    string `json:"held_by_id,omitempty"`
	HeldByBizID string `json:"held_by_biz_id,omitempty"`
	HeldBySeq   int64  `json:"held_by_seq,omitempty"`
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
	// Tenant chooses one tenant's messages. A Key or a Source is its tenant's, so
	// without Tenant those two choose only messages that have none.
	Tenant string
	// Seq chooses one message of an inbox by its Message.Seq.
	Seq int64
	// All must be set to change messages with no other field but Consumer, so that
	// an empty variable cannot choose everything.
	All bool

	// The rest serves to list, group, retry and discard. Other operations refuse it.

	// Group is the ID of a ParkedGroup.
	Group string
	// Error is a part of Message.Reason, letter for letter.
	Error string
	// Since and Until bound the time at which a message was parked or, if it is not,
	// set aside; in the outbox, enqueued. For a scheduled event they bound the time
	// at which it is due. Until is exclusive, and either may be zero.
	Since, Until time.Time
	// Intercepted chooses only the messages with Message.Intercepted.
	Intercepted bool
}

func (s Selector) narrows() bool { return s != Selector{Consumer: s.Consumer, All: s.All} }

func (s Selector) requireChoice() error {
	if !s.All && !s.narrows() {
		return invalid("nothing is chosen: give an ID, a biz ID, a key, a topic, a tenant, a group or an error, or ask for all")
	}
	return nil
}

// stored checks s, and returns it in the form in which the tables hold names.
func (s Selector) stored() (operatordb.Selector, error) {
	if s.Group != "" || s.Error != "" || !s.Since.IsZero() || !s.Until.IsZero() || s.Intercepted {
		return operatordb.Selector{}, invalid("a selector's group, error, times and interception serve only to list, retry and discard: leave them out")
	}
	return s.storedForAside()
}

// storedForAside is stored for the operations that heed every field.
func (s Selector) storedForAside() (operatordb.Selector, error) {
	if s.Group != "" {
		s.Group = strings.ToLower(strings.TrimSpace(s.Group))
		if len(s.Group) != cause.IDLength || strings.Trim(s.Group, "0123456789abcdef") != "" {
			return operatordb.Selector{}, invalid("%.80q is no group: give an ID from `relay parked groups`", s.Group)
		}
	}
	if !s.Until.IsZero() && !s.Since.Before(s.Until) {
		return operatordb.Selector{}, invalid("the time range is empty: since (%s) must be before until (%s)", s.Since.Format(time.RFC3339), s.Until.Format(time.RFC3339))
	}
	if s.Intercepted && s.Consumer == "" {
		return operatordb.Selector{}, invalid("only a consumer intercepts messages: give its name")
	}
	s.Error = safe.Text(s.Error, math.MaxInt) // Errors are stored with their line breaks escaped.
	if s.Seq < 0 || s.Seq > 0 && s.Consumer == "" {
		return operatordb.Selector{}, invalid("seq %d chooses nothing: give a consumer, and a number from the list of its parked messages", s.Seq)
	}
	if err := checkTenant(s.Tenant); err != nil {
		return operatordb.Selector{}, err
	}
	s.Source, s.Key = folded(s.Tenant, s.Source), folded(s.Tenant, s.Key)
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
