package eventpb_test

import (
	"context"
	"fmt"
	"log"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/pgonce/pgonce/event"
	"github.com/pgonce/pgonce/event/eventpb"
	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/outbox"
)

// Product stands for a message that protoc has generated.
type Product = wrapperspb.StringValue

func ExampleNew() {
	var ProductListed = eventpb.New("products", "product.listed", event.Options[*Product]{Key: (*Product).GetValue})

	e, err := ProductListed.Event(context.Background(), &Product{Value: "lamp"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s %s %q\n", e.Key, e.ContentType, e.Payload)
	// Output: lamp application/protobuf "\n\x04lamp"
}

func received(e outbox.Event) inbox.Message {
	return inbox.Message{Identity: inbox.Identity{Type: e.Type}, Headers: e.Headers, Payload: append([]byte{}, e.Payload...)}
}

func TestAMessageArrivesAsItWasSentAndAlwaysInTheSameBytes(t *testing.T) {
	t.Parallel()
	kind := eventpb.New("t", "t", event.Options[*structpb.Struct]{})
	for _, fields := range []map[string]any{{}, {"a": 1, "b": "two", "c": true, "d": nil, "e": 5}} {
		sent, err := structpb.NewStruct(fields)
		require.NoError(t, err)
		first, err := kind.Event(t.Context(), sent)
		require.NoError(t, err)
		for range 20 {
			again, err := kind.Event(t.Context(), sent)
			require.NoError(t, err)
			require.Equal(t, first.Payload, again.Payload)
		}
		got, err := kind.Decode(received(first))
		require.NoError(t, err)
		require.True(t, proto.Equal(sent, got))
	}

	_, err := kind.Event(t.Context(), nil)
	require.ErrorContains(t, err, "the payload is nil")
	_, err = kind.Decode(received(outbox.Event{Type: "t", Payload: []byte{0xff}}))
	require.ErrorContains(t, err, "decode version 1")
	_, err = kind.Decode(inbox.Message{Identity: inbox.Identity{Type: "t"}})
	require.ErrorContains(t, err, "tombstone", "it must not pass for an empty message")
}

func TestAnEventCanMoveFromJSONToProtobuf(t *testing.T) {
	t.Parallel()
	v1 := event.JSON("t", "t", event.Options[string]{})
	v2 := eventpb.New("t", "t", event.Options[*Product]{Version: 2,
		Upgrade: event.From(v1, func(name string) (*Product, error) { return &Product{Value: name}, nil })})
	e, err := v1.Event(t.Context(), "lamp")
	require.NoError(t, err)
	got, err := v2.Decode(received(e))
	require.NoError(t, err)
	require.Equal(t, "lamp", got.GetValue())
}

func TestPackageEventDoesNotImportProtobuf(t *testing.T) {
	t.Parallel()
	imports, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "github.com/pgonce/pgonce/event").Output()
	require.NoError(t, err)
	require.Contains(t, string(imports), "github.com/pgonce/pgonce/inbox")
	require.NotContains(t, string(imports), "protobuf")
}
