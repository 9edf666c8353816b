package admin

import (
	"context"
	"fmt"

	"github.com/pgonce/pgonce/internal/operatordb"
)

const maxListed = 10_000

func checkLimit(limit int) error {
	if limit < 1 || limit > maxListed {
		return invalid("limit %d is out of range: give 1 to %d", limit, maxListed)
	}
	return nil
}

// A list has three parts, in this order. Its cursor is a part, and the last seq
// that was listed there or, among the interceptions, how many were.
const (
	partParked = iota
	partWaiting
	partIntercepted

	listCursor = "p%d.%d"
)

func badCursor(after string) error {
	return invalid("%.80q is no place in this list: give what the page before had as next", after)
}

// Parked returns the messages of the first page of [Admin.ParkedPage].
func (a *Admin) Parked(ctx context.Context, sel Selector, limit int) ([]Message, error) {
	messages, _, err := a.ParkedPage(ctx, sel, "", limit)
	return messages, err
}

// ParkedPage lists up to limit (at most 10,000) of the chosen messages that are set
// aside, without their payloads: the parked ones first, each kind oldest first.
// The others are held, pending, retrying or intercepted, as Message.State says.
//
// For the first page, after is empty. For each further one it is the next that the page
// before returned, which is empty at the end. A late page costs no more than the first.
// A message that is parked or retried meanwhile may be listed twice, or not at all.
func (a *Admin) ParkedPage(ctx context.Context, sel Selector, after string, limit int) (messages []Message, next string, err error) {
	if err := checkLimit(limit); err != nil {
		return nil, "", err
	}
	return a.list(ctx, sel, after, limit, false)
}

// Show returns the first message that Parked would list, with its Headers and Payload.
func (a *Admin) Show(ctx context.Context, sel Selector) (m Message, found bool, err error) {
	first, _, err := a.list(ctx, sel, "", 1, true)
	if err != nil || len(first) == 0 {
		return Message{}, false, err
	}
	return first[0], true, nil
}

func (a *Admin) list(ctx context.Context, sel Selector, after string, limit int, bodies bool) (messages []Message, next string, err error) {
	part, last := partParked, int64(0)
	if after != "" {
		if _, err := fmt.Sscanf(after, listCursor, &part, &last); err != nil || part < partParked || part > partIntercepted || last < 0 {
			return nil, "", badCursor(after)
		}
	}
	s, err := a.locate(ctx, sel)
	if err != nil {
		return nil, "", err
	}
	messages = []Message{}
	add := func(found []operatordb.Message) {
		for _, m := range found {
			if m.State == "parked" || m.Reason != "" && m.State != "intercepted" {
				m.Group = groupOf(m.Type, m.Reason)
			}
			messages = append(messages, messageOf(m))
		}
	}
	for ; part < partIntercepted; part, last = part+1, 0 {
		span := operatordb.Span{Parked: part == partParked, After: last, Limit: min(limit+1, batchSize)}
		err := s.walk(ctx, span, func(entries []operatordb.Entry) (bool, error) {
			for len(entries) > 0 && len(messages) < limit {
				n := min(len(entries), limit-len(messages))
				found, err := s.table.List(ctx, s.chosen, s.batch(span.Parked, entries[:n]), bodies)
				if err != nil {
					return false, err
				}
				add(found)
				last, entries = entries[n-1].Seq, entries[n:]
			}
			if len(entries) > 0 {
				next = fmt.Sprintf(listCursor, part, last)
			}
			return next == "", nil
		})
		if err != nil {
			return nil, "", err
		}
		if next != "" {
			return messages, next, nil
		}
	}
	if table, ok := s.interceptions(); ok {
		room := limit - len(messages)
		found, err := table.Interceptions(ctx, s.chosen, last, room+1)
		if err != nil {
			return nil, "", err
		}
		if len(found) > room {
			found, next = found[:room], fmt.Sprintf(listCursor, partIntercepted, last+int64(room))
		}
		add(found)
	}
	return messages, next, nil
}
