package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/wire"
	"github.com/pgonce/pgonce/test/bench/internal/event"
)

func (s *scope) connectKafka(brokers []string) error {
	s.brokers = brokers
	client, err := s.kafkaClient(kgo.MetadataMinAge(watchEvery))
	s.offsets = kadm.NewClient(client)
	return err
}

// useCluster makes this scope, and no other, work on another cluster than the lab's.
func (s *scope) useCluster(brokers []string) error {
	s.lab = new(*s.lab)
	return s.connectKafka(brokers)
}

func (s *scope) newTopic(ctx context.Context) (string, error) {
	return s.newTopicOf(ctx, partitions, nil)
}

func (s *scope) newTopicOf(ctx context.Context, partitions int, settings map[string]string) (string, error) {
	name := s.newName()
	s.onExit(func(context.Context) error { return stack.DeleteTopic(s.brokers, name) })
	return name, stack.CreateTopic(ctx, s.brokers, name, partitions, settings)
}

// kafkaClient returns a franz-go client, which shares no code with any contestant's.
func (s *scope) kafkaClient(options ...kgo.Opt) (*kgo.Client, error) {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(s.brokers...), kgo.DisableClientMetrics())...)
	if err != nil {
		return nil, err
	}
	s.onExit(func(context.Context) error {
		client.Close()
		return nil
	})
	return client, nil
}

// producer sends events in pgonce's wire format, as fast as Kafka takes them.
type producer struct {
	client  *kgo.Client
	failure atomic.Pointer[error]
}

func (s *scope) newProducer() (*producer, error) {
	client, err := s.kafkaClient(kgo.RequiredAcks(kgo.AllISRAcks()), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.ProducerLinger(5*time.Millisecond), kgo.MaxBufferedRecords(20_000))
	return &producer{client: client}, err
}

func (p *producer) send(ctx context.Context, e *wire.Event) {
	id, key := []byte(e.ID), []byte(e.Key)
	p.client.Produce(ctx, &kgo.Record{Topic: e.Topic, Key: key, Value: e.Payload, Headers: []kgo.RecordHeader{
		{Key: wire.SpecVersion, Value: []byte("1.0")},
		{Key: wire.ID, Value: id},
		{Key: wire.WatermillID, Value: id},
		{Key: wire.Source, Value: []byte(e.Source)},
		{Key: wire.Type, Value: []byte(e.Type)},
		{Key: wire.Time, Value: e.Time.UTC().AppendFormat(nil, time.RFC3339Nano)},
		{Key: wire.Key, Value: key},
		{Key: wire.BizID, Value: []byte(e.BizID)},
	}}, p.sent)
}

func (p *producer) sent(_ *kgo.Record, err error) {
	if err != nil {
		p.failure.CompareAndSwap(nil, new(err))
	}
}

func (p *producer) flush(ctx context.Context) error {
	err := p.client.Flush(ctx)
	if failure := p.failure.Load(); failure != nil {
		return *failure
	}
	return err
}

// tail is the part of a topic that one run writes.
type tail struct {
	*scope
	topic string
	from  map[int32]int64
}

func (s *scope) newTail(ctx context.Context, topic string) (t *tail, err error) {
	t = &tail{scope: s, topic: topic}
	t.from, err = t.ends(ctx)
	return t, err
}

func (t *tail) ends(ctx context.Context) (map[int32]int64, error) {
	listed, err := t.offsets.ListEndOffsets(ctx, t.topic)
	if err == nil {
		err = listed.Error()
	}
	ends := map[int32]int64{}
	listed.Each(func(o kadm.ListedOffset) { ends[o.Partition] = o.Offset })
	return ends, err
}

// length counts records, duplicates included, without reading them.
func (t *tail) length(ctx context.Context) (length int, err error) {
	ends, err := t.ends(ctx)
	for partition, end := range ends {
		length += int(end - t.from[partition])
	}
	return length, err
}

// read adds records to tally until done, which is given their number so far.
// It calls arrived for each event's first record, whose Timestamp is the broker's time of append.
func (t *tail) read(ctx context.Context, format event.Format, tally *event.Tally, done func(records int) bool, arrived func(id int, record *kgo.Record)) error {
	from := map[int32]kgo.Offset{}
	for partition, offset := range t.from {
		from[partition] = kgo.NewOffset().At(offset)
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(t.brokers...), kgo.DisableClientMetrics(),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{t.topic: from}))
	if err != nil {
		return err
	}
	defer client.Close()
	for records := 0; !done(records); {
		wait, cancel := context.WithTimeout(ctx, patience)
		fetches := client.PollFetches(wait)
		cancel()
		if err := fetches.Err(); err != nil {
			return errors.Join(tally.All(), fmt.Errorf("read topic %s: %w", t.topic, err))
		}
		for record := range fetches.RecordsAll() {
			records++
			id, err := format.ID(record.Value)
			if err != nil {
				return err
			}
			if first, err := tally.Add(id); err != nil {
				return err
			} else if first {
				arrived(id, record)
			}
		}
	}
	return nil
}
