package inbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Mirrored reads copies of topics as if they were the originals. originals maps
// the name that source reads, such as MirrorMaker's "eu.orders", to the name
// that the producer wrote to, such as "orders".
//
// A record from Watermill or Debezium has its topic's name in its identity, so
// its copy would otherwise be applied again. Message.Topic is the original name
// too, so a key that is held in the original stays held in the copy.
func Mirrored(source Source, originals map[string]string) Source {
	return mirrored{source, maps.Clone(originals)}
}

type mirrored struct {
	source    Source
	originals map[string]string
}

// Topics names the copies, since those are what the broker has offsets for.
func (m mirrored) Topics() []string {
	if m.source == nil {
		return nil
	}
	return m.source.Topics()
}

func (m mirrored) Ready() error {
	if source, ok := m.source.(interface{ Ready() error }); ok {
		return source.Ready()
	}
	return nil
}

func (m mirrored) Consume(ctx context.Context, consumer string, deliver func(context.Context, []Record)) error {
	if m.source == nil {
		return errors.New("the source given to Mirrored is nil")
	}
	// A misspelt or swapped name would apply every record again, and show no error.
	for name, original := range m.originals {
		if !slices.Contains(m.Topics(), name) || original == "" || original != strings.TrimSpace(original) {
			return fmt.Errorf("the map given to Mirrored has %q: %q: map one of the source's topics, %q, to the name of its original", name, original, m.Topics())
		}
	}
	return m.source.Consume(ctx, consumer, func(ctx context.Context, records []Record) {
		records = slices.Clone(records)
		for i, rec := range records {
			if original, ok := m.originals[rec.Topic]; ok {
				records[i].Topic, records[i].notes.Mirror = original, rec.Topic
			}
		}
		deliver(ctx, records)
	})
}
