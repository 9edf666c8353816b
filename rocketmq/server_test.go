package rocketmq_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

const maxMessageSize = 200_000

// lockMaxLiveTime is a minute by default, which every change of members would wait out.
var jvmFlags = []string{"-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData",
	"--add-opens=java.base/java.nio=ALL-UNNAMED", "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
	"-Drocketmq.broker.rebalance.lockMaxLiveTime=1000"}

const nameServerConfig = `bindAddress=127.0.0.1
listenPort=%s
`

const brokerConfig = `brokerName=pgonce
namesrvAddr=%s
bindAddress=127.0.0.1
brokerIP1=127.0.0.1
brokerIP2=127.0.0.1
listenPort=%s
flushDiskType=SYNC_FLUSH
autoCreateTopicEnable=false
maxMessageSize=%d
mappedFileSizeCommitLog=67108864
mappedFileSizeConsumeQueue=600000
maxHashSlotNum=10000
maxIndexNum=100000
timerWheelEnable=false
`

// server is a throwaway RocketMQ on loopback: a name server and one broker.
type server struct {
	nameServer, brokerAddr  string
	dir, classpath, logging string
	admin                   admin.Admin
	command                 stack.Command
	process                 *stack.Process
}

func startServer(t testing.TB) *server {
	t.Helper()
	logging, err := filepath.Abs("testdata/logback.xml")
	require.NoError(t, err)
	s := &server{nameServer: stack.FreeAddr(), brokerAddr: stack.FreeAddr(), dir: t.TempDir(), classpath: download(t), logging: logging}
	java := func(class, config string) stack.Command {
		file := filepath.Join(s.dir, class+".properties")
		require.NoError(t, os.WriteFile(file, []byte(config), 0o600))
		return s.java("org.apache.rocketmq."+class, "-c", file)
	}
	nameServer := testenv.Start(t, java("namesrv.NamesrvStartup", fmt.Sprintf(nameServerConfig, stack.PortOf(s.nameServer))))
	require.NoError(t, nameServer.WaitReady(t.Context(), booted(nameServer)))

	s.admin, err = admin.NewAdmin(admin.WithResolver(primitive.NewPassthroughResolver([]string{s.nameServer})))
	require.NoError(t, err)
	s.command = java("broker.BrokerStartup", fmt.Sprintf(brokerConfig, s.nameServer, stack.PortOf(s.brokerAddr), maxMessageSize))
	t.Cleanup(func() {
		if s.process != nil {
			s.process.Kill()
		}
		require.NoError(t, s.admin.Close())
	})
	require.NoError(t, s.restart(t.Context()))
	return s
}

func (s *server) java(class string, args ...string) stack.Command {
	return stack.Command{Path: "java", Dir: s.dir, Env: []string{"ROCKETMQ_HOME=" + s.dir}, Args: slices.Concat(jvmFlags,
		[]string{"-Duser.home=" + s.dir, "-Djava.io.tmpdir=" + s.dir, "-Drmq.logback.configurationFile=" + s.logging, "-cp", s.classpath, class}, args)}
}

func (s *server) restart(ctx context.Context) (err error) {
	if s.process != nil {
		s.process.Kill()
	}
	if s.process, err = stack.StartProcess(s.command); err != nil {
		return err
	}
	return s.process.WaitReady(ctx, booted(s.process))
}

func (s *server) createTopic(ctx context.Context, topic string) error {
	return s.process.WaitReady(ctx, func(ctx context.Context) error {
		err := s.admin.CreateTopic(ctx, admin.WithTopicCreate(topic), admin.WithBrokerAddrCreate(s.brokerAddr),
			admin.WithReadQueueNums(8), admin.WithWriteQueueNums(8))
		if err == nil {
			_, err = s.admin.FetchPublishMessageQueues(ctx, topic)
		}
		return err
	})
}

func booted(process *stack.Process) func(context.Context) error {
	return func(context.Context) error {
		if process.Output().Count("boot success") == 0 {
			return errors.New("it is still starting")
		}
		return nil
	}
}

// download returns the servers' class path, which it builds from testdata once per machine.
func download(t testing.TB) string {
	t.Helper()
	sources := sha256.New()
	classes, err := filepath.Glob("testdata/*.java")
	require.NoError(t, err)
	for _, name := range append(classes, "testdata/pom.xml") {
		text, err := os.ReadFile(name)
		require.NoError(t, err)
		sources.Write(text)
	}
	dir, err := stack.Cached(t.Context(), fmt.Sprintf("rocketmq-%x", sources.Sum(nil)[:6]), func(dir string) error {
		services := filepath.Join(dir, "META-INF", "service")
		require.NoError(t, os.MkdirAll(services, 0o755))
		for _, args := range [][]string{
			{"mvn", "--batch-mode", "--quiet", "--strict-checksums", "--file", "testdata/pom.xml", "-DoutputDirectory=" + dir,
				"-DincludeScope=runtime", "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"},
			append([]string{"javac", "-proc:none", "-cp", filepath.Join(dir, "*"), "-d", dir}, classes...),
		} {
			output, err := exec.CommandContext(t.Context(), args[0], args[1:]...).CombinedOutput()
			require.NoError(t, err, "RocketMQ needs Maven and a JDK, 17 or later:\n%s", output)
		}
		return os.WriteFile(filepath.Join(services, "org.apache.rocketmq.store.ha.HAService"), []byte("NoReplication\n"), 0o644)
	})
	require.NoError(t, err)
	return dir + string(os.PathListSeparator) + filepath.Join(dir, "*")
}
