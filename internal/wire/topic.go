package wire

import (
	"fmt"
	"slices"
	"strings"
)

// CheckTopics returns an error for the first name that no topic can have.
func CheckTopics(topics ...string) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	for _, topic := range topics {
		if topic == "" || topic == "." || topic == ".." || len(topic) > 249 || strings.Trim(topic, allowed) != "" {
			return fmt.Errorf("%.80q is not a topic name: use 1 to 249 letters, digits, dots, underscores and hyphens", topic)
		}
	}
	return nil
}

// ParseTopics checks configured names, and returns them trimmed, sorted and each once.
func ParseTopics(configured []string) ([]string, error) {
	topics := make([]string, len(configured))
	for i, topic := range configured {
		topics[i] = strings.TrimSpace(topic)
	}
	slices.Sort(topics)
	return slices.Compact(topics), CheckTopics(topics...)
}
