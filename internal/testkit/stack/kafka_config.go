package stack

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	clientListener     = "CLIENT"
	internalListener   = "INTERNAL"
	controllerListener = "CONTROLLER"
)

// writeConfigs chooses the cluster's addresses and returns each broker's properties file.
func (k *Kafka) writeConfigs(opts KafkaOptions) ([]string, error) {
	protocols := map[string]string{clientListener: "PLAINTEXT", internalListener: "PLAINTEXT", controllerListener: "PLAINTEXT"}
	maps.Copy(protocols, opts.Listeners)
	k.listeners = map[string][]string{}
	var protocolMap, voters, files []string
	for name, protocol := range protocols {
		protocolMap = append(protocolMap, name+":"+protocol)
		for range opts.Brokers {
			k.listeners[name] = append(k.listeners[name], FreeAddr())
		}
	}
	for i, addr := range k.listeners[controllerListener] {
		voters = append(voters, fmt.Sprintf("%d@%s", i, addr))
	}

	for i := range opts.Brokers {
		var bound, advertised []string
		for name, addrs := range k.listeners {
			bound = append(bound, name+"://"+addrs[i])
			var err error
			if name == clientListener && opts.Advertise != nil {
				addrs[i], err = opts.Advertise(i, addrs[i])
			} else if opts.Listeners[name] != "" && opts.AdvertiseListener != nil {
				addrs[i], err = opts.AdvertiseListener(name, i, addrs[i])
			}
			if err != nil {
				return nil, fmt.Errorf("advertise broker %d: %w", i, err)
			}
			advertised = append(advertised, name+"://"+addrs[i])
		}
		base := filepath.Join(k.dir.path, "broker-"+strconv.Itoa(i))
		properties := defaultProperties(opts.Brokers)
		maps.Copy(properties, map[string]string{
			"node.id":                        strconv.Itoa(i),
			"log.dirs":                       base,
			"listeners":                      strings.Join(bound, ","),
			"advertised.listeners":           strings.Join(advertised, ","),
			"listener.security.protocol.map": strings.Join(protocolMap, ","),
			"controller.quorum.voters":       strings.Join(voters, ","),
		})
		maps.Copy(properties, opts.Properties)
		if err := os.WriteFile(base+".properties", formatProperties(properties), 0o600); err != nil {
			return nil, err
		}
		files = append(files, base+".properties")
	}
	return files, nil
}

func defaultProperties(brokers int) map[string]string {
	replicas := strconv.Itoa(min(brokers, 3))
	inSync := "1"
	if brokers >= 3 {
		inSync = "2"
	}
	return map[string]string{
		"process.roles":              "broker,controller",
		"controller.listener.names":  controllerListener,
		"inter.broker.listener.name": internalListener,
		"auto.create.topics.enable":  "false",

		"default.replication.factor":               replicas,
		"offsets.topic.replication.factor":         replicas,
		"transaction.state.log.replication.factor": replicas,
		"min.insync.replicas":                      inSync,
		"transaction.state.log.min.isr":            inSync,

		// The rest make a small cluster that starts, rebalances and fails over quickly.
		"offsets.topic.num.partitions":         "3",
		"transaction.state.log.num.partitions": "1",
		"group.initial.rebalance.delay.ms":     "0",
		"group.min.session.timeout.ms":         "500",
		"broker.heartbeat.interval.ms":         "500",
		"broker.session.timeout.ms":            "6000",
		"log.cleaner.dedupe.buffer.size":       "8388608",
		"log.index.size.max.bytes":             "1048576",
		"log.segment.delete.delay.ms":          "1000",
		"num.network.threads":                  "2",
	}
}

// formatProperties escapes values, so that they may hold a PEM block.
func formatProperties(properties map[string]string) []byte {
	escape := strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`)
	var text []byte
	for name, value := range properties {
		text = fmt.Appendf(text, "%s=%s\n", name, escape.Replace(value))
	}
	return text
}
