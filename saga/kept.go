package saga

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/sagastore"
)

// keptAs has the names by which an operator sees a kept event, and an erasure finds it.
func keptAs(typ, tenant, key, bizID string) sagastore.Kept {
	return sagastore.Kept{Type: identity.Stored(typ), Tenant: identity.Stored(tenant), Key: identity.Stored(key), BizID: identity.Stored(bizID)}
}

// keepIn adds an early event or a compensation to those that a saga keeps.
func keepIn(list *[]sagastore.Kept, named sagastore.Kept, value any) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	size := len(body)
	for _, kept := range *list {
		size += len(kept.Body)
	}
	if len(*list) >= maxKept || size > maxKeptBytes {
		return fmt.Errorf("it keeps at most %d early events or compensations, of %d bytes in all: split the process into smaller sagas", maxKept, maxKeptBytes)
	}
	named.Body = body
	*list = append(*list, named)
	return nil
}

// earlyMessage is the stored form of an event that waits for the start. Another
// producer's texts may hold any bytes, which a JSON string would change.
type earlyMessage struct {
	Source, Type, BizID, Occurrence, Tenant, ID, Topic, Key, Correlation, Cause []byte `json:",omitempty"`

	Headers [][2][]byte
	Payload []byte
	// Time is in microseconds since 1970, or 0.
	Time int64
}

// texts pairs the fields that are text in a message and bytes when stored.
func (e *earlyMessage) texts(m *inbox.Message) map[*[]byte]*string {
	return map[*[]byte]*string{
		&e.Source: &m.Source, &e.Type: &m.Type, &e.BizID: &m.BizID, &e.Occurrence: &m.Occurrence, &e.Tenant: &m.Tenant,
		&e.ID: &m.ID, &e.Topic: &m.Topic, &e.Key: &m.Key, &e.Correlation: &m.Correlation, &e.Cause: &m.Cause,
	}
}

func storedMessage(m inbox.Message) *earlyMessage {
	e := &earlyMessage{Payload: m.Payload}
	for stored, text := range e.texts(&m) {
		*stored = []byte(*text)
	}
	for name, value := range m.Headers {
		e.Headers = append(e.Headers, [2][]byte{[]byte(name), []byte(value)})
	}
	if !m.Time.IsZero() {
		e.Time = m.Time.UnixMicro()
	}
	return e
}

func restoredMessage(body []byte) (inbox.Message, error) {
	var e earlyMessage
	err := json.Unmarshal(body, &e)
	m := inbox.Message{Payload: e.Payload, Headers: map[string]string{}, Attempt: 1, Try: 1}
	for stored, text := range e.texts(&m) {
		*text = string(*stored)
	}
	for _, h := range e.Headers {
		m.Headers[string(h[0])] = string(h[1])
	}
	if e.Time != 0 {
		m.Time = time.UnixMicro(e.Time).UTC()
	}
	return m, err
}
