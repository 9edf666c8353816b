package dashboard

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgonce/pgonce/admin"
)

// choiceFields are the parameters that choose messages. They travel in URLs, because
// a browser changes the line ends in a form's fields.
var choiceFields = []string{
	"outbox", "consumer", "id", "biz_id", "source", "type", "occurrence", "tenant", "seq", "topic", "key", "group", "error", "since", "until", "intercepted",
}

// choice is the messages that a request is about, and the outbox whose Admin reaches them.
type choice struct {
	outbox
	admin.Selector
}

// choose reads a request's choiceFields. Without an outbox, the dashboard's own is meant.
func (d *dashboard) choose(q url.Values) (c choice, err error) {
	name := cmp.Or(q.Get("outbox"), d.outboxes[0].Name)
	i := slices.IndexFunc(d.outboxes, func(o outbox) bool { return o.Name == name })
	if i < 0 {
		return c, problem{http.StatusBadRequest, "That outbox is in none of the databases given. Start again from the overview."}
	}
	c.outbox, c.Selector = d.outboxes[i], admin.Selector{
		Consumer: q.Get("consumer"), ID: q.Get("id"), BizID: q.Get("biz_id"), Source: q.Get("source"), Type: q.Get("type"),
		Occurrence: q.Get("occurrence"), Tenant: q.Get("tenant"), Topic: q.Get("topic"), Key: q.Get("key"),
		Group: q.Get("group"), Error: q.Get("error"), Intercepted: q.Get("intercepted") != "",
	}
	if c.Seq, err = strconv.ParseInt(cmp.Or(q.Get("seq"), "0"), 10, 64); err != nil {
		return c, problem{http.StatusBadRequest, "The seq is not a number. Open the message from its list."}
	}
	if c.Since, err = timeOf(q, "since"); err != nil {
		return c, err
	}
	c.Until, err = timeOf(q, "until")
	return c, err
}

// timeOf reads a time, in UTC unless it has a zone. A missing one is zero.
func timeOf(q url.Values, name string) (time.Time, error) {
	given := strings.Replace(strings.TrimSpace(q.Get(name)), " ", "T", 1)
	if given == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.Parse(layout, given); err == nil && at.Year() > 1 {
			return at, nil
		}
	}
	return time.Time{}, problem{http.StatusBadRequest, fmt.Sprintf("%q is not a time. Give one such as 2030-01-31 15:04, in UTC.", name)}
}

// pairsOf returns the choiceFields of q, for href.
func pairsOf(q url.Values) (pairs []string) {
	for _, name := range choiceFields {
		pairs = append(pairs, name, q.Get(name))
	}
	return pairs
}

// href makes a relative URL from pairs of a name and a value. A later pair replaces
// an earlier one, and an empty value leaves the name out.
func href(path string, pairs ...string) string {
	q := url.Values{}
	for pair := range slices.Chunk(pairs, 2) {
		if q.Del(pair[0]); pair[1] != "" {
			q.Set(pair[0], pair[1])
		}
	}
	return strings.TrimSuffix("./"+path+"?"+q.Encode(), "?")
}

// link names one message to path. outbox counts only for a message without a consumer.
func link(path, outbox string, m admin.Message, pairs ...string) string {
	if m.Consumer != "" {
		outbox = ""
	}
	var seq string
	if m.Seq != 0 {
		seq = strconv.FormatInt(m.Seq, 10)
	}
	return href(path, append([]string{
		"outbox", outbox, "consumer", m.Consumer, "id", m.ID, "biz_id", m.BizID, "source", m.Source, "type", m.Type, "occurrence", m.Occurrence,
		"tenant", m.Tenant, "seq", seq,
	}, pairs...)...)
}

// holderLink leads to the message that a held one waits for, and is otherwise empty.
func holderLink(outbox string, m admin.Message) string {
	if m.HeldByID == "" && m.HeldBySeq == 0 {
		return ""
	}
	return link("message", outbox, admin.Message{Consumer: m.Consumer, ID: m.HeldByID, BizID: m.HeldByBizID, Seq: m.HeldBySeq})
}
