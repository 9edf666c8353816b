package rabbitmq

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgonce/pgonce/internal/wire"
)

// queueName names the queue in which a group's messages of one topic wait.
func queueName(topic, group string) (string, error) {
	queue := topic + ":" + group
	if group == "" {
		return "", errors.New("rabbitmq: the group is empty: name one, such as the inbox's consumer")
	} else if len(queue) > maxShortString {
		return "", fmt.Errorf("rabbitmq: the queue's name %q is over %d bytes: shorten the topic or the group", queue, maxShortString)
	}
	return queue, nil
}

// classicQueue is the same for a Source and a Subscriber, so that one can take over from the other.
func classicQueue() amqp.Table {
	return amqp.Table{"x-queue-type": "classic", "x-single-active-consumer": true}
}

// contentOf returns a delivery's headers as text, whatever their types, and its
// payload, which is nil for a tombstone.
func contentOf(delivery amqp.Delivery) (headers map[string]string, payload []byte) {
	headers = make(map[string]string, len(delivery.Headers))
	for name, value := range delivery.Headers {
		switch value := value.(type) {
		case nil: // As text it would pass for an ID.
		case string:
			headers[name] = value
		case []byte:
			headers[name] = string(value)
		default:
			headers[name] = fmt.Sprint(value)
		}
	}
	if payload = delivery.Body; len(payload) == 0 {
		payload = []byte{}
		if headers[tombstoneHeader] == "true" {
			payload = nil
		}
	}
	delete(headers, tombstoneHeader)
	if headers[wire.WatermillID] == "" {
		delete(headers, wire.WatermillID) // watermill-amqp writes it even for a message that has none.
	}
	return headers, payload
}
