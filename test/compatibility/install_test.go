package compatibility

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// A user's module, outside the checkout, holds the programs of Getting started.
func TestTheREADMEsCodeRunsThroughAnInstalledRelay(t *testing.T) {
	t.Parallel()
	for name, publish := range map[string]func(*testing.T, module.Version, string) []string{"zip": asProxy, "git": asRepository} {
		t.Run(name, func(t *testing.T) {
			version := module.Version{Path: modulePath, Version: "v0.0.1-" + strings.ReplaceAll(testenv.Name(), "_", "")}
			bin, scratch := t.TempDir(), t.TempDir()
			env := append(publish(t, version, pack(t, version)), "GOBIN="+bin, "GOWORK=off")
			forgetAtEnd(t, version)

			require.NoError(t, os.CopyFS(scratch, os.DirFS("../../examples/quickstart")))
			run(t, scratch, env, "go", "install", modulePath+"/cmd/relay@"+version.Version)
			run(t, scratch, env, "go", "mod", "init", "example.com/shop")
			run(t, scratch, env, "go", "mod", "edit", "-require", version.String())
			run(t, scratch, env, "go", "install", "-mod=mod", "./...")
			require.Contains(t, run(t, "", nil, filepath.Join(bin, "relay"), "version"), version.Version)

			// The programs name their topic and group, so each route needs a broker of its own.
			placeOrder(t, bin, testenv.OwnKafka(t, stack.KafkaOptions{}).Brokers(), "order-"+name)
		})
	}
}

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

// pack returns the path of the checkout's module zip.
func pack(t *testing.T, version module.Version) string {
	var packed bytes.Buffer
	require.NoError(t, zip.CreateFromDir(&packed, version, "../.."))
	path := filepath.Join(t.TempDir(), "module.zip")
	require.NoError(t, os.WriteFile(path, packed.Bytes(), 0o644))
	return path
}

// asProxy serves the zip from a directory, and returns the settings that find it.
func asProxy(t *testing.T, version module.Version, packed string) []string {
	proxy := t.TempDir()
	dir := filepath.Join(proxy, modulePath, "@v")
	require.NoError(t, os.MkdirAll(dir, 0o755))
	require.NoError(t, os.Rename(packed, filepath.Join(dir, version.Version+".zip")))
	for name, text := range map[string]string{
		"list":                    version.Version + "\n",
		version.Version + ".info": `{"Version": "` + version.Version + `"}`,
		version.Version + ".mod":  recorded(t, "../../go.mod"),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return []string{"GOPROXY=file://" + proxy + "," + goEnv(t, "GOPROXY"), "GONOPROXY=none", "GONOSUMDB=" + modulePath + "," + goEnv(t, "GONOSUMDB")}
}

// asRepository tags the zip's files in a new repository, and returns the
// settings under which git takes that for the module's home.
func asRepository(t *testing.T, version module.Version, packed string) []string {
	testenv.Program(t, "git")
	repository := filepath.Join(t.TempDir(), "pgonce")
	require.NoError(t, zip.Unzip(repository, version, packed))
	// A linked worktree has a file of this name, which would lead git to the real repository.
	require.NoError(t, os.RemoveAll(filepath.Join(repository, ".git")))
	env := []string{
		"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + modulePath,
		"GONOPROXY=" + modulePath, "GONOSUMDB=" + modulePath + "," + goEnv(t, "GONOSUMDB"),
	}
	run(t, repository, env, "git", "init")
	run(t, repository, env, "git", "add", ".")
	run(t, repository, env, "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Release")
	run(t, repository, env, "git", "tag", version.Version)
	return env
}

// forgetAtEnd takes the made-up version out of the module cache. A cache of the
// test's own would have every dependency compiled again.
func forgetAtEnd(t *testing.T, version module.Version) {
	cache := goEnv(t, "GOMODCACHE")
	t.Cleanup(func() {
		source := filepath.Join(cache, version.String())
		_ = filepath.WalkDir(source, func(path string, _ os.DirEntry, _ error) error { return os.Chmod(path, 0o755) })
		leftovers, _ := filepath.Glob(filepath.Join(cache, "cache/download", modulePath, "@v", version.Version+".*"))
		clones, _ := filepath.Glob(filepath.Join(cache, "cache/vcs/*.info"))
		for _, info := range clones {
			if strings.HasSuffix(recorded(t, info), "https://"+modulePath) {
				leftovers = append(leftovers, info, strings.TrimSuffix(info, ".info"))
			}
		}
		for _, path := range append(leftovers, source, filepath.Join(cache, "cache/download", modulePath, "@v/list")) {
			require.NoError(t, os.RemoveAll(path))
		}
	})
}

func goEnv(t *testing.T, name string) string {
	return strings.TrimSpace(run(t, "", nil, "go", "env", name))
}
