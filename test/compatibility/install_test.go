package compatibility

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

var everyRoute = flag.Bool("every-route", false, "install every module by every route, which compiles pgonce once more")

// The commands that the docs give. For RocketMQ, its name takes the place of rabbitmq.
const (
	relayFromClone       = "go install ./cmd/relay"
	libraryFromClone     = "go mod edit -replace github.com/pgonce/pgonce=/path/to/clone && go mod tidy"
	brokerRelayFromClone = "go build ./cmd/relay"
	brokerFromClone      = "go mod edit -replace github.com/pgonce/pgonce=/path/to/clone -replace github.com/pgonce/pgonce/rabbitmq=/path/to/clone/rabbitmq && go mod tidy"
	brokerByVersion      = "go mod edit -require github.com/pgonce/pgonce@VERSION -require github.com/pgonce/pgonce/rabbitmq@VERSION"
	brokerRelayByVersion = "go build -mod=mod github.com/pgonce/pgonce/rabbitmq/cmd/relay"
)

// brokerModules are the directories of the modules that have a relay of their own.
var brokerModules = []string{"rabbitmq", "rocketmq"}

// user installs pgonce outside the checkout: from a clone if there is one, or else by its version.
type user struct {
	version, clone, bin string
	env                 []string
}

// Each route compiles pgonce afresh, so by default each broker's module takes only one.
func TestTheREADMEsCodeAndEveryRelayRunOnceInstalled(t *testing.T) {
	t.Parallel()
	type route struct {
		publish func(*testing.T, *user)
		brokers []string
	}
	routes := map[string]route{"zip": {asProxy, brokerModules[:1]}, "clone": {asClone, brokerModules[1:]}}
	if *everyRoute {
		routes = map[string]route{"zip": {asProxy, brokerModules}, "clone": {asClone, brokerModules}, "git": {asRepository, brokerModules}}
	}
	for name, route := range routes {
		t.Run(name, func(t *testing.T) {
			u := &user{version: "v0.0.1-" + strings.ReplaceAll(testenv.Name(), "_", ""), bin: t.TempDir()}
			u.env = []string{"GOBIN=" + u.bin, "GOWORK=off"}
			forgetAtEnd(t, u.version)
			route.publish(t, u)

			for _, broker := range route.brokers {
				relay := u.installBroker(t, broker)
				env := []string{"DATABASE_URL=" + testenv.Database(t), "PGONCE_SCHEMA="}
				run(t, "", env, relay, "migrate")
				require.Contains(t, strings.ToLower(run(t, "", env, relay, "run", "--help")), broker)
			}
			u.installQuickstart(t)
			// The programs name their topic and group, so each route needs a broker of its own.
			placeOrder(t, u.bin, testenv.OwnKafka(t, stack.KafkaOptions{}).Brokers(), "order-"+name)
		})
	}
}

// The test above runs these files, and so the README's code.
func TestTheREADMEsCodeIsInTheQuickstart(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob("../../examples/quickstart/*/*.go")
	require.NoError(t, err)
	var code string
	for _, file := range files {
		code += squeeze(recorded(t, file))
	}
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(recorded(t, "../../README.md"), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		require.True(t, strings.Contains(code, squeeze(block[1])), "the README shows code that examples/quickstart lacks:\n%s", block[1])
	}
}

// installQuickstart installs the relay, and the programs of Getting started.
func (u *user) installQuickstart(t *testing.T) {
	own := u.newModule(t, "examples/quickstart")
	if u.clone != "" {
		u.follow(t, "README.md", relayFromClone, u.clone, "")
		u.follow(t, "README.md", libraryFromClone, own, "")
	} else {
		run(t, t.TempDir(), u.env, "go", "install", modulePath+"/cmd/relay@"+u.version)
		require.Contains(t, run(t, "", nil, filepath.Join(u.bin, "relay"), "version"), u.version)
		run(t, own, u.env, "go", "get", modulePath+"@"+u.version, "./...")
	}
	run(t, own, u.env, "go", "install", "./...")
}

// installBroker compiles a program that imports a broker's module, and returns the path of that module's relay.
func (u *user) installBroker(t *testing.T, broker string) string {
	const page = "docs/brokers.md"
	own := u.newModule(t, broker+"/example/consumer")
	builtIn := own
	if u.clone != "" {
		builtIn = filepath.Join(u.clone, broker)
		u.follow(t, page, brokerRelayFromClone, builtIn, broker)
		u.follow(t, page, brokerFromClone, own, broker)
	} else {
		u.follow(t, page, brokerByVersion, own, broker)
		u.follow(t, page, brokerRelayByVersion, own, broker)
		run(t, own, u.env, "go", "mod", "tidy")
	}
	run(t, own, u.env, "go", "build", "-o", "consumer")
	return filepath.Join(builtIn, "relay")
}

// newModule makes an example the user's own module, and returns its directory.
func (u *user) newModule(t *testing.T, example string) string {
	const name = "example.com/shop"
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("../../"+example)))
	require.NoError(t, filepath.WalkDir(dir, func(file string, entry os.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text := strings.ReplaceAll(recorded(t, file), modulePath+"/"+example, name)
		return os.WriteFile(file, []byte(text), 0o644)
	}))
	run(t, dir, u.env, "go", "mod", "init", name)
	return dir
}

// follow runs a command that a page of the docs gives.
func (u *user) follow(t *testing.T, page, command, dir, broker string) {
	require.True(t, strings.Contains(recorded(t, "../../"+page), command), "%s no longer says: %s", page, command)
	filledIn := strings.NewReplacer("/path/to/clone", u.clone, "VERSION", u.version, "rabbitmq", broker).Replace(command)
	run(t, dir, u.env, "sh", "-c", filledIn)
}

func squeeze(code string) string { return strings.Join(strings.Fields(code), " ") }

func placeOrder(t *testing.T, bin string, brokers []string, order string) {
	database := testenv.Database(t)
	env := []string{"DATABASE_URL=" + database, "KAFKA_BROKERS=" + strings.Join(brokers, ","), "ADMIN_ADDR=127.0.0.1:0", "PGONCE_SCHEMA="}
	relay := filepath.Join(bin, "relay")
	shop := testenv.Start(t, stack.Command{Path: filepath.Join(bin, "shop"), Args: []string{"first", "first"}, Env: env})
	testenv.Eventually(t, "the shop to skip its second order", func() bool {
		return strings.Contains(shop.Output().String(), "duplicate message skipped")
	})
	require.NoError(t, shop.Stop(t.Context()))
	run(t, "", env, relay, "readers", "drop", "--consumer", "stock")
	publisher := testenv.Start(t, stack.Command{Path: relay, Args: []string{"run"}, Env: env})
	consumer := testenv.Start(t, stack.Command{Path: filepath.Join(bin, "consumer"), Env: env})
	run(t, "", env, filepath.Join(bin, "producer"), order)

	testenv.Eventually(t, "the order to be applied", func() bool {
		return strings.Contains(run(t, "", env, relay, "trace", "--json", order), `"applied"`)
	})
	testenv.Eventually(t, "the relay to store its cursor", func() bool {
		return strings.Contains(run(t, "", env, relay, "trace", "--json", order), `"published"`)
	})
	run(t, "", env, relay, "replay", "--biz-id", order)
	testenv.Eventually(t, "the copy to be skipped", func() bool {
		return strings.Count(consumer.Output().String(), "duplicate message skipped") >= 3 // two are the shop's
	})
	require.NoError(t, consumer.Stop(t.Context()))
	require.NoError(t, publisher.Stop(t.Context()))

	var available int
	require.NoError(t, testenv.Connect(t, database).QueryRow(t.Context(), `SELECT available FROM stock`).Scan(&available))
	require.Equal(t, 96, available)
}
