package inbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/inbox/internal/payload"
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/lent"
)

// AnyType stands for every type that is not registered by name. Give it to a
// Handle function or to Ignore.
const AnyType = "*"

// Handle registers fn for messages of a type. Call it before Run, which reports
// any mistake.
//
// What fn writes through tx commits with the message's claim, or not at all.
// An error or a panic rolls back and is retried, so fn may run more than once
// and should have no effect outside tx. The transaction is lent: ending it is a
// failure, while savepoints (tx.Begin) are fine. A payload that decode refuses
// is parked at once, unless the error is a [RetryAfter], which suits a schema
// registry that is down. If T is a pointer, a [Tombstone] is nil.
func Handle[T any](in *Inbox, typ string, decode func([]byte) (T, error), fn func(context.Context, pgx.Tx, Message, T) error) {
	in.register(typ, decode != nil && fn != nil, pgxRoute(decode, fn))
}

func pgxRoute[T any](decode func([]byte) (T, error), fn func(context.Context, pgx.Tx, Message, T) error) *route {
	return &route{
		joinable: true,
		takesNil: payload.IsPointer[T](),
		one: func(ctx context.Context, l *lent.Loan, m *Message) error {
			value, err := decodeMessage(decode, m)
			if err != nil {
				return err
			}
			return fn(ctx, l.Tx, *m, value)
		},
	}
}

// HandleSQL is Handle for code written against database/sql. The transaction
// runs on a connection of the inbox's pool, through pgx's driver.
func HandleSQL[T any](in *Inbox, typ string, decode func([]byte) (T, error), fn func(context.Context, *sql.Tx, Message, T) error) {
	in.register(typ, decode != nil && fn != nil, &route{
		takesNil: payload.IsPointer[T](),
		viaSQL:   true,
		one: func(ctx context.Context, l *lent.Loan, m *Message) error {
			value, err := decodeMessage(decode, m)
			if err != nil {
				return err
			}
			return fn(ctx, l.SQL, *m, value)
		},
	})
}

// HandleBatch is Handle for set-based SQL. fn gets up to Config.BatchSize of
// the messages that are waiting, never a duplicate, each key's in order, with
// their decoded payloads at the same indexes. A batch that fails is halved
// until the message at fault is alone.
func HandleBatch[T any](in *Inbox, typ string, decode func([]byte) (T, error), fn func(context.Context, pgx.Tx, []Message, []T) error) {
	in.register(typ, decode != nil && fn != nil, &route{
		takesNil: payload.IsPointer[T](),
		many: func(ctx context.Context, l *lent.Loan, messages []Message) (int, error) {
			values := make([]T, len(messages))
			for i := range messages {
				var err error
				if values[i], err = decodeMessage(decode, &messages[i]); err != nil {
					return i, err
				}
			}
			return nobody, fn(ctx, l.Tx, messages, values)
		},
	})
}

// Ignore acknowledges messages of these types without claiming them. A type
// that is neither handled nor ignored fails, so that an old replica loses
// nothing during a rolling update.
func (in *Inbox) Ignore(types ...string) {
	for _, typ := range types {
		in.register(typ, true, ignored)
	}
}

// nobody is the suspect of a failure that points at no one message.
const nobody = -1

// route is what to do with a type. It has either one or many. An effect has one, for its result.
type route struct {
	one    func(context.Context, *lent.Loan, *Message) error
	many   func(context.Context, *lent.Loan, []Message) (suspect int, err error)
	effect func(context.Context, *Message) (commitResult, error)
	viaSQL bool
	// policy is nil unless the type has one, or is an effect.
	policy *policy
	// takesNil says that the handler is for a pointer, and so gets its type's tombstones.
	takesNil bool
	// joinable says that the route is from Handle or HandleAlso, and shares that it is from HandleAlso alone.
	joinable, shares bool
	// parts are the routes that were joined into this one, if any.
	parts []*route
}

func (r *route) loanKind() lent.Kind {
	if r.viaSQL {
		return lent.ForSQL
	}
	return lent.ForPgx
}

var (
	ignored   = &route{}
	unhandled = &route{one: func(_ context.Context, _ *lent.Loan, m *Message) error {
		if m.Payload == nil {
			return fmt.Errorf("type %.255q has no handler, and %w", m.Type, errTombstone)
		}
		return fmt.Errorf("type %.255q has no handler: register one with Handle, or call Ignore", m.Type)
	}}
)

type routes map[string]*route

func (rs routes) of(typ string) *route {
	if r := rs[typ]; r != nil {
		return r
	}
	if r := rs[AnyType]; r != nil {
		return r
	}
	return unhandled
}

// ofMessage is the route of a message that has an identity.
func (rs routes) ofMessage(m *Message) *route {
	typ := m.Type
	if rs[typ] == nil {
		typ = rs.otherSpelling(m)
	}
	if m.Payload == nil {
		return rs.ofTombstone(m, typ)
	}
	return rs.of(typ)
}

// otherSpelling finds the registered form of a type whose header is in JSON.
// Earlier releases took such a header as it was. So a program may have registered
// the type with its quotes, and a row of inbox_aside may have it with them.
func (rs routes) otherSpelling(m *Message) string {
	if plain, changed := identify.PlainHeaders(m.Headers); changed {
		for name, sent := range m.Headers {
			if m.Type == sent && rs[plain[name]] != nil {
				return plain[name]
			}
			if m.Type == plain[name] && rs[sent] != nil {
				return sent
			}
		}
	}
	return m.Type
}

// types lists the registered types in their stored form.
func (rs routes) types() (handled, skipped []string) {
	handled, skipped = []string{}, []string{}
	for typ, r := range rs {
		if r == ignored {
			skipped = append(skipped, identity.Stored(typ))
		} else {
			handled = append(handled, identity.Stored(typ))
		}
	}
	slices.Sort(handled)
	slices.Sort(skipped)
	return handled, skipped
}

func (in *Inbox) register(typ string, complete bool, r *route) {
	in.setUp(fmt.Sprintf("type %q was registered", typ), func() error {
		switch previous := in.routes[typ]; {
		case strings.TrimSpace(typ) == "":
			return errors.New("a type is empty: name it, or use AnyType")
		case !complete:
			return fmt.Errorf("the decoder or handler of type %q is nil: pass both, with Raw for bytes", typ)
		case previous != nil && canJoin(previous, r):
			r = in.routes.join(typ, r)
		case previous != nil && (previous != ignored || r != ignored):
			return fmt.Errorf("type %q is registered twice: give it one handler, which can enqueue a follow-up event for the other job, or use a second consumer", typ)
		}
		in.routes[typ] = r
		return nil
	})
}
