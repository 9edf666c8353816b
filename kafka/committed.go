package kafka

import (
	"errors"

	"github.com/IBM/sarama"
)

// committedOffsets returns a group's offset in each partition, or -1.
func committedOffsets(client sarama.Client, group string, partitions map[string][]int32) (map[string]map[int32]int64, error) {
	offsets := map[string]map[int32]int64{}
	if len(partitions) == 0 {
		return offsets, nil
	}
	coordinator, err := client.Coordinator(group)
	if err != nil {
		return nil, err
	}
	response, err := coordinator.FetchOffset(sarama.NewOffsetFetchRequest(client.Config().Version, group, partitions))
	if err != nil {
		return nil, err
	}
	// Apache Kafka answers -1 for a group that has never run. Some stand-ins, such as kfake, answer this.
	neverRan := errors.Is(response.Err, sarama.ErrGroupIDNotFound)
	if !neverRan && !errors.Is(response.Err, sarama.ErrNoError) {
		return nil, response.Err
	}
	for topic, numbers := range partitions {
		offsets[topic] = map[int32]int64{}
		for _, partition := range numbers {
			if neverRan {
				offsets[topic][partition] = -1
				continue
			}
			block := response.GetBlock(topic, partition)
			if block == nil {
				return nil, sarama.ErrIncompleteResponse
			}
			if !errors.Is(block.Err, sarama.ErrNoError) {
				return nil, block.Err
			}
			offsets[topic][partition] = block.Offset
		}
	}
	return offsets, nil
}
