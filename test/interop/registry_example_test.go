package interop

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/hamba/avro/v2"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"github.com/pgonce/pgonce/inbox"
)

// avroDecoder returns a decoder for inbox.Handle. It reads each record with the
// schema that it was written with, which it fetches from the registry once.
func avroDecoder[T any](registry *sr.Client) func([]byte) (T, error) {
	schemas, _ := lru.New[int, avro.Schema](1000) // fails only for a size below 1
	return func(payload []byte) (value T, err error) {
		id, data, err := new(sr.ConfluentHeader).DecodeID(payload)
		if err != nil {
			return value, err
		}
		schema, ok := schemas.Get(id)
		if !ok {
			if schema, err = fetchSchema(registry, id); err != nil {
				return value, fmt.Errorf("schema %d: %w", id, err)
			}
			schemas.Add(id, schema)
		}
		err = avro.Unmarshal(schema, data, &value)
		return value, err
	}
}

func fetchSchema(registry *sr.Client, id int) (avro.Schema, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	found, err := registry.SchemaByID(ctx, id)
	if answer, ok := errors.AsType[*sr.ResponseError](err); ok && answer.StatusCode == http.StatusNotFound {
		return nil, err // the record is at fault, and is parked
	} else if err != nil {
		return nil, inbox.RetryAfter(time.Second, err) // the registry is, and the record waits
	}
	return avro.Parse(found.Schema)
}

type avroOrder struct {
	SKU      string `avro:"sku"`
	Quantity int    `avro:"quantity"`
}

const avroOrderSchema = `{"type":"record","name":"Order","fields":[{"name":"sku","type":"string"},{"name":"quantity","type":"int"}]}`

func Example_avroFromASchemaRegistry() {
	server := srfake.New()
	defer server.Close()
	server.SeedSchema("orders-value", 1, 7, sr.Schema{Schema: avroOrderSchema})

	registry, err := sr.NewClient(sr.URLs(server.URL()))
	if err != nil {
		fmt.Println(err)
		return
	}
	decode := avroDecoder[avroOrder](registry) // for inbox.Handle(in, "order.placed", decode, placeOrder)
	fmt.Println(decode([]byte("\x00\x00\x00\x00\x07\x02A\x04")))
	// Output: {A 2} <nil>
}
