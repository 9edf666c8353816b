package event

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/pgonce/pgonce/inbox"
)

// versionHeader is a CloudEvents extension. Version 1 is sent without it, as
// producers that know nothing of versions do.
const versionHeader = "ce_dataversion"

// newerVersionWait is how often a message of a version that this program does not
// know is tried again. Any instance may retry it, so the first one to be upgraded will.
const newerVersionWait = 10 * time.Second

// Upgrade reads an event's earlier versions as a T.
type Upgrade[T any] struct {
	typ     string
	version int
	read    func(version int, payload []byte) (T, error)
	mistake error
}

// From upgrades the payloads of an earlier declaration of the same type, and
// through it those of the versions that it can upgrade itself. Each version has
// its own codec and its own Validate. An error from convert parks the message.
func From[Old, T any](earlier Kind[Old], convert func(Old) (T, error)) Upgrade[T] {
	mistake := earlier.checkDeclaration()
	if convert == nil {
		mistake = errors.New("the function is nil: pass one that converts the earlier payload")
	}
	return Upgrade[T]{typ: earlier.typ, version: earlier.options.Version, mistake: mistake,
		read: func(version int, payload []byte) (value T, err error) {
			old, err := earlier.read(version, payload)
			if err != nil {
				return value, err
			}
			if value, err = convert(old); err != nil {
				return value, fmt.Errorf("upgrade from version %d: %w", earlier.options.Version, err)
			}
			return value, nil
		}}
}

// Decode returns a message's payload as a handler would get it: upgraded and
// validated. A handler can return the error as it is. That parks a payload which
// cannot be read, and has one of a newer version wait for a newer consumer.
func (k Kind[T]) Decode(m inbox.Message) (T, error) {
	if m.Type != k.typ {
		return *new(T), k.named(fmt.Errorf("the message is of type %.255q: decode it with that type's declaration", m.Type))
	}
	return k.decode(&m, m.Payload)
}

// decode takes the payload apart from the message, since an inbox's decoder gets
// it without the envelope that some other producers add.
func (k Kind[T]) decode(m *inbox.Message, payload []byte) (value T, err error) {
	if err := k.checkDeclaration(); err != nil {
		return value, k.named(err)
	}
	if m.Payload == nil {
		return value, inbox.Permanent(k.named(errors.New("the record is a tombstone: give inbox.Tombstone to inbox.Handle or to Ignore")))
	}
	version := 1
	if stated, ok := m.Headers[versionHeader]; ok {
		if version, err = strconv.Atoi(stated); err != nil || version < 1 {
			return value, inbox.Permanent(k.named(fmt.Errorf("the header %s is %.40q: its producer must send a whole number from 1", versionHeader, stated)))
		}
	}
	if version > k.options.Version {
		return value, inbox.RetryAfter(newerVersionWait, k.named(fmt.Errorf(
			"the payload is of version %d, and this consumer knows only up to %d: deploy one that knows it", version, k.options.Version)))
	}
	if value, err = k.read(version, payload); err != nil {
		return value, unreadable(k.named(err))
	}
	return value, nil
}

// unreadable parks a message, unless its codec has asked for it again later, as
// one does while its schema registry is down.
func unreadable(err error) error {
	var later interface{ RetryAfter() time.Duration }
	if errors.As(err, &later) {
		return err
	}
	return inbox.Permanent(err)
}

// read reads a payload of this declaration's version or an earlier one.
func (k Kind[T]) read(version int, payload []byte) (value T, err error) {
	switch {
	case version == k.options.Version:
		if value, err = k.codec.Decode(payload); err != nil {
			err = fmt.Errorf("decode version %d of the payload: %w", version, err)
		}
	case version <= k.options.Upgrade.version:
		value, err = k.options.Upgrade.read(version, payload)
	default:
		err = fmt.Errorf("the payload is of version %d, which this consumer does not declare: add it with Options.Upgrade", version)
	}
	if err != nil {
		return value, err
	}
	return value, validate(value)
}
