package wire

import (
	"net/url"
	"strconv"
	"time"
)

// DeliveryKey names the metadata in which a Watermill unmarshaler hands the
// inbox a Delivery, since a Watermill message has no field for one. It is not
// a header on the wire.
const DeliveryKey = "_pgonce_delivery"

// Delivery is what a broker knows of a record besides its headers and value.
type Delivery struct {
	// Topic shows whether the rest is stale, as after a handler has published
	// the same message elsewhere.
	Topic, Key, Origin string
	Time               time.Time
}

// Encode returns plain ASCII, whatever bytes the key has.
func (d Delivery) Encode() string {
	return url.Values{
		"topic": {d.Topic}, "key": {d.Key}, "origin": {d.Origin}, "time": {strconv.FormatInt(d.Time.UnixMilli(), 10)},
	}.Encode()
}

// DecodeDelivery reverses Encode.
func DecodeDelivery(text string) (d Delivery, ok bool) {
	values, err := url.ParseQuery(text)
	millis, badTime := strconv.ParseInt(values.Get("time"), 10, 64)
	return Delivery{values.Get("topic"), values.Get("key"), values.Get("origin"), time.UnixMilli(millis)}, err == nil && badTime == nil
}
