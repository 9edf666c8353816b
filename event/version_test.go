package event_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/outbox"
)

// A note was first one line, then a list of words, and is now a struct.
var (
	firstWord = func(words []string) string { return words[0] }
	subject   = func(line string) string { return firstWord(strings.Fields(line)) }

	filedV1 = event.JSON("notes", "note.filed", event.Options[string]{Key: subject, OncePer: subject})
	filedV2 = event.JSON("notes", "note.filed", event.Options[[]string]{Key: firstWord, OncePer: firstWord,
		Version: 2, Upgrade: event.From(filedV1, func(line string) ([]string, error) { return strings.Fields(line), nil })})
	filedV3 = event.JSON("notes", "note.filed", event.Options[note]{Key: about, OncePer: about,
		Version: 3, Upgrade: event.From(filedV2, func(words []string) (note, error) {
			if len(words) > 2 {
				return note{}, errors.New("too many words")
			}
			return note{words[0], strings.Join(words[1:], "")}, nil
		})})
)

func TestVersionsShareOneIdentityAndAreUpgraded(t *testing.T) {
	w := newWorld(t)
	send(w, filedV1, "a one")
	send(w, filedV2, []string{"b", "two"})
	send(w, filedV3, note{"c", "three"})
	// The same operations again, in another version.
	send(w, filedV3, note{"a", "one"})
	send(w, filedV1, "c three")

	for name, handle := range handlerForms {
		in := w.inbox(name)
		handle(w, in, filedV3)
		require.NoError(t, w.Pump(in, "notes"))
		require.ElementsMatch(t, []string{"one", "two", "three"}, w.applied(), name)
		w.exec(`TRUNCATE {schema}.applied`)
	}
}

func TestANewerVersionIsAppliedInOrderOnceTheConsumerKnowsIt(t *testing.T) {
	w := newWorld(t)
	writtenV2 := event.JSON("notes", written.Type(), event.Options[note]{Key: about,
		Version: 2, Upgrade: event.From(written, func(n note) (note, error) { return n, nil })})
	send(w, writtenV2, note{"a", "first"})
	send(w, written, note{"a", "second"})

	old := w.inbox("reader")
	written.Handle(old, w.record)
	require.ErrorContains(t, w.Pump(old, "notes"), "deploy one that knows it")
	require.Empty(t, w.applied())
	require.Equal(t, []string{"0"}, w.column(`SELECT max(attempts)::text FROM {schema}.inbox_aside`), "waiting costs no attempt")

	w.exec(`UPDATE {schema}.inbox_aside SET retry_at = now() WHERE retry_at IS NOT NULL`)
	upgraded := w.inbox("reader")
	writtenV2.Handle(upgraded, w.record)
	testenv.Eventually(t, "both to be applied", func() bool { return w.Pump(upgraded, "notes") == nil })
	require.Equal(t, []string{"first", "second"}, w.applied())
}

func TestAnUpgradeThatFailsIsAnError(t *testing.T) {
	t.Parallel()
	decode := func(kind event.Kind[note], payload string) error {
		_, err := kind.Decode(inbox.Message{Identity: inbox.Identity{Type: "note.filed"}, Payload: []byte(payload)})
		return err
	}
	require.NoError(t, decode(filedV3, `"a one"`))
	require.ErrorContains(t, decode(filedV3, `"a one two"`), "upgrade from version 2: too many words")
	require.ErrorContains(t, decode(filedV3, `"a"`), "text is empty")
	require.ErrorContains(t, decode(filedV3, `{"text":"version 3, without its header"}`), "decode version 1")
	require.ErrorContains(t, decode(event.JSON("notes", "note.filed", event.Options[note]{Version: 3}), `{"text":"x"}`), "add it with Options.Upgrade")
}

func TestHeadersThatArePassedOnDoNotChangeTheVersion(t *testing.T) {
	t.Parallel()
	received := map[string]string{"ce_dataversion": "7", "region": "eu"}
	passOn := func(e *outbox.Event) { e.Headers = received }
	first, err := filedV1.Event(t.Context(), "a one", passOn)
	require.NoError(t, err)
	third, err := filedV3.Event(t.Context(), note{"a", "one"}, passOn)
	require.NoError(t, err)
	require.Equal(t, map[string]string{"region": "eu"}, first.Headers)
	require.Equal(t, map[string]string{"ce_dataversion": "3", "region": "eu"}, third.Headers)
	require.Equal(t, "7", received["ce_dataversion"])
}
