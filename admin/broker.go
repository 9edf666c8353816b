package admin

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/safe"
	"github.com/pgonce/pgonce/kafka"
)

// brokerTimeout bounds each question to Kafka, so that a broker that is down
// delays an answer about the database only briefly.
const brokerTimeout = 5 * time.Second

// OtherBroker is a broker other than Kafka. Status and Doctor say whether it answers,
// but know neither its topics nor its consumers' lag.
type OtherBroker struct {
	// Name is for messages, as in "RabbitMQ".
	Name string
	// Ping returns nil if the broker answers. If it is nil, the broker is not asked.
	Ping func(context.Context) error
}

// lag is what a consumer has not yet acknowledged on one topic.
type lag struct {
	messages int64
	// age is how long ago the oldest of them was published.
	age time.Duration
	// ageWithinLog leaves out the partitions whose log ends before the group's
	// offset, as after an unclean election. All of such a log counts as unread, and
	// its age would pass the records that it has lost off as still in flight.
	ageWithinLog time.Duration
	// started is false if the group has no offset in any partition.
	started bool
}

// noBroker is ConsumerStatus.LagUnknown where Config.Kafka is not set.
const noBroker = "no broker is given"

// notKafka is ConsumerStatus.LagUnknown where Config.OtherBroker is set.
const notKafka = "lag is read only from Kafka"

func withBrokerTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, brokerTimeout, fmt.Errorf("no answer from Kafka within %s", brokerTimeout))
}

// brokerError says why no broker answers. It is empty if one does, or none is given.
func (a *Admin) brokerError(ctx context.Context) string {
	if a.sharedBrokerError != nil {
		return "" // The fleet reports it, once.
	}
	ctx, cancel := withBrokerTimeout(ctx)
	defer cancel()
	var err error
	if a.kafka != nil {
		_, err = kafka.DescribeTopics(ctx, *a.kafka)
	} else if a.other.Ping != nil {
		err = a.other.Ping(ctx)
	}
	if err != nil {
		return safe.Text(err.Error(), maxErrorBytes)
	}
	return ""
}

// addLags asks about some consumers at a time, and gives them all one time limit.
func (a *Admin) addLags(ctx context.Context, consumers []ConsumerStatus) {
	ctx, cancel := withBrokerTimeout(ctx)
	defer cancel()
	var asking errgroup.Group
	asking.SetLimit(16)
	for i := range consumers {
		asking.Go(func() error {
			a.addLag(ctx, &consumers[i])
			return nil
		})
	}
	_ = asking.Wait()
}

func (a *Admin) addLag(ctx context.Context, c *ConsumerStatus) {
	if c.LagUnknown == readsAnotherOutbox {
		return
	}
	if a.kafka == nil {
		c.LagUnknown = noBroker
		if a.other.Name != "" {
			c.LagUnknown = notKafka
		}
		return
	}
	if a.sharedBrokerError != nil && a.sharedBrokerError() != "" {
		c.LagUnknown = a.sharedBrokerError()
		return
	}
	lags, err := a.lags(ctx, c.Name, c.Topics)
	if err != nil {
		c.LagUnknown = err.Error()
		return
	}
	for _, l := range lags {
		c.Lag += l.messages
		c.LagSeconds = max(c.LagSeconds, l.age.Seconds())
	}
}

// lags returns a consumer's lag by topic.
func (a *Admin) lags(ctx context.Context, consumer string, topics []string) (map[string]lag, error) {
	ctx, cancel := withBrokerTimeout(ctx)
	defer cancel()
	partitions, err := kafka.GroupLag(ctx, *a.kafka, cmp.Or(a.groups[consumer], consumer), topics...)
	if err != nil {
		return nil, err
	}
	lags := map[string]lag{}
	for _, p := range partitions {
		sum := lags[p.Topic]
		sum.started = sum.started || p.Committed >= 0
		if p.Lag > 0 {
			if p.Oldest.IsZero() {
				return nil, fmt.Errorf("the lag on topic %s has no age: grant this user Read on it, and let its producers set timestamps", p.Topic)
			}
			sum.messages, sum.age = sum.messages+p.Lag, max(sum.age, time.Since(p.Oldest))
			if p.Committed <= p.End {
				sum.ageWithinLog = max(sum.ageWithinLog, time.Since(p.Oldest))
			}
		}
		lags[p.Topic] = sum
	}
	return lags, nil
}

func (s Status) brokerName() string { return cmp.Or(s.OtherBroker, "Kafka") }

// checkOtherBroker is all that Doctor can say of a broker that is not Kafka.
func (a *Admin) checkOtherBroker(ctx context.Context) Finding {
	name, check := a.other.Name, strings.ToLower(a.other.Name)
	if a.other.Ping == nil {
		return finding(levelWarning, check, "no address is given, so "+name+" is not checked", "run doctor with the relay's own settings")
	}
	if failure := a.brokerError(ctx); failure != "" {
		return finding(levelError, check, failure, "check that "+name+" is up, and its address and credentials")
	}
	return finding(levelOK, check, name+" answers; topics are checked only on Kafka", "")
}
