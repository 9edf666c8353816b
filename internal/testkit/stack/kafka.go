package stack

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kfake"
	"golang.org/x/sync/errgroup"
)

// KafkaOptions configures StartKafka. The zero value is one plaintext broker.
type KafkaOptions struct {
	// Brokers is the size of the cluster. From three, topics default to three
	// replicas with two in sync, and any one broker may be down.
	Brokers int
	// Properties override every broker's server.properties.
	Properties map[string]string
	// Advertise, if set, is called once with each broker's number and address,
	// and returns the address that clients are sent to, such as a Proxy's.
	// Brokers still reach each other directly.
	Advertise func(broker int, addr string) (string, error)
	// Listeners adds listeners, from an upper-case name to a security protocol,
	// as in "MTLS": "SSL". Configure them with listener.name.mtls.* in
	// Properties, and find them with Kafka.Listener.
	Listeners map[string]string
	// AdvertiseListener is Advertise for each of Listeners. It gives some clients a way of their own to the brokers.
	AdvertiseListener func(name string, broker int, addr string) (string, error)
	// FormatArgs are added to the command that formats the storage, as in
	// "--add-scram", "SCRAM-SHA-256=[name=alice,password=secret]".
	FormatArgs []string
	// JVMFlags replace the default, which favours a quick start over throughput:
	// a 512 MiB heap and only the first compiler tier.
	JVMFlags []string
	// Notices receives a line about a download or a fallback. The default is standard error.
	Notices io.Writer
}

// Kafka is a throwaway Apache Kafka cluster in KRaft mode. Its brokers are
// numbered from 0, and their node ids are those numbers.
type Kafka struct {
	listeners map[string][]string
	brokers   []*broker
	dir       *tempDir
	fake      *kfake.Cluster
	closeFake func()
}

type broker struct {
	command Command

	mu      sync.Mutex
	process *Process
}

// StartKafka starts a cluster that creates no topic unasked. The first call on a
// machine downloads the jars with Maven.
//
// Without Java or the jars it starts kfake in this process and says so. That is
// an error instead under CI=true, or with options that kfake cannot honour.
func StartKafka(ctx context.Context, opts KafkaOptions) (*Kafka, error) {
	opts.Brokers = max(opts.Brokers, 1)
	if opts.Notices == nil {
		opts.Notices = os.Stderr
	}
	java, classpath, err := findKafka(ctx, opts.Notices)
	if err != nil {
		needsApache := opts.Advertise != nil || len(opts.Listeners)+len(opts.Properties) > 0
		if ctx.Err() != nil || needsApache || strings.EqualFold(os.Getenv("CI"), "true") {
			return nil, fmt.Errorf("start Apache Kafka: %w", err)
		}
		reason, _, _ := strings.Cut(err.Error(), "\n")
		_, _ = fmt.Fprintf(opts.Notices, "Using the in-process kfake instead of Apache Kafka: %s\n", reason)
		return startFakeKafka(opts.Brokers)
	}
	dir, err := newTempDir("kafka", nil)
	if err != nil {
		return nil, err
	}
	k := &Kafka{dir: dir}
	if err := k.create(ctx, java, classpath, opts); err != nil {
		return nil, errors.Join(fmt.Errorf("start Apache Kafka: %w", err), k.Close())
	}
	return k, nil
}

func startFakeKafka(brokers int) (*Kafka, error) {
	fake, err := kfake.NewCluster(kfake.NumBrokers(brokers), kfake.GroupMinSessionTimeout(time.Second))
	if err != nil {
		return nil, fmt.Errorf("start kfake: %w", err)
	}
	return &Kafka{fake: fake, closeFake: sync.OnceFunc(fake.Close), listeners: map[string][]string{
		clientListener:   fake.ListenAddrs(),
		internalListener: fake.ListenAddrs(),
	}}, nil
}

func (k *Kafka) create(ctx context.Context, java, classpath string, opts KafkaOptions) error {
	configs, err := k.writeConfigs(opts)
	if err != nil {
		return err
	}
	quickStart := []string{"-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"}
	jvm := func(flags []string, args ...string) Command {
		common := []string{"-XX:-UsePerfData", "-Djava.io.tmpdir=" + k.dir.path, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath}
		return Command{Path: java, Dir: k.dir.path, Args: slices.Concat(flags, common, args)}
	}
	if opts.JVMFlags == nil {
		opts.JVMFlags = quickStart
	}
	// A cluster id is 16 bytes in base64, and must not begin like a flag.
	clusterID := rand.Text()[:21] + "A"
	group, groupCtx := errgroup.WithContext(ctx)
	for _, config := range configs {
		k.brokers = append(k.brokers, &broker{command: jvm(opts.JVMFlags, "kafka.Kafka", config)})
		format := jvm(quickStart, append([]string{"kafka.tools.StorageTool", "format", "-t", clusterID, "-c", config}, opts.FormatArgs...)...)
		group.Go(func() error { return run(groupCtx, format) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	// No broker is ready until a majority runs, so they start together.
	group, groupCtx = errgroup.WithContext(ctx)
	for i := range k.brokers {
		group.Go(func() error { return k.Start(groupCtx, i) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	// The first search for a coordinator creates the offsets topic. Doing it
	// here spares the first consumer the wait.
	return k.brokers[0].process.WaitReady(ctx, func(context.Context) error {
		return k.ask(0, func(client sarama.Client) error {
			if n := len(client.Brokers()); n < len(k.brokers) {
				return fmt.Errorf("%d of %d brokers have joined", n, len(k.brokers))
			}
			return client.RefreshCoordinator("pgonce-warm-up")
		})
	})
}

// Brokers returns the addresses for clients, in the order of the brokers' numbers.
func (k *Kafka) Brokers() []string { return k.Listener(clientListener) }

// DirectBrokers returns plaintext addresses that KafkaOptions.Advertise does not affect.
func (k *Kafka) DirectBrokers() []string { return k.Listener(internalListener) }

// Listener returns the addresses of one of KafkaOptions.Listeners.
func (k *Kafka) Listener(name string) []string { return slices.Clone(k.listeners[name]) }

// Fake reports whether kfake stands in for Apache Kafka.
func (k *Kafka) Fake() bool { return k.fake != nil }

// Kill ends broker i with SIGKILL.
func (k *Kafka) Kill(i int) error {
	b, err := k.broker(i)
	if err != nil {
		return err
	}
	b.kill()
	return nil
}

// Start starts broker i again, on the same ports and data, and returns when it
// has joined the cluster. That takes a majority of the brokers.
func (k *Kafka) Start(ctx context.Context, i int) error {
	b, err := k.broker(i)
	if err != nil {
		return err
	}
	process, err := b.start()
	if err != nil {
		return err
	}
	return process.WaitReady(ctx, func(context.Context) error {
		return k.ask(i, func(client sarama.Client) error {
			_, err := client.Broker(int32(i))
			return err
		})
	})
}

// Close stops the cluster and removes its data.
func (k *Kafka) Close() error {
	if k.Fake() {
		k.closeFake()
		return nil
	}
	for _, b := range k.brokers {
		b.kill()
	}
	return k.dir.remove()
}

func (k *Kafka) broker(i int) (*broker, error) {
	if k.Fake() {
		return nil, errors.New("only Apache Kafka's brokers can be killed and started; install Java 17 and Maven")
	}
	if i < 0 || i >= len(k.brokers) {
		return nil, fmt.Errorf("there is no broker %d; they are numbered from 0 to %d", i, len(k.brokers)-1)
	}
	return k.brokers[i], nil
}

// ask calls fn with a client that has broker i's view of the cluster.
func (k *Kafka) ask(i int, fn func(sarama.Client) error) error {
	config := sarama.NewConfig()
	config.Metadata.Retry.Max = 0
	config.Net.ReadTimeout = 2 * time.Second
	client, err := sarama.NewClient(k.DirectBrokers()[i:i+1], config)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	return fn(client)
}

func (b *broker) start() (_ *Process, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.process.running() {
		b.process, err = StartProcess(b.command)
	}
	return b.process, err
}

func (b *broker) kill() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.process != nil {
		b.process.Kill()
	}
}
