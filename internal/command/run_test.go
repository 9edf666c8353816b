package command

import (
	"context"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// terminate requires exit status 0 within the ten seconds that are promised.
func (p process) terminate() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), 10*time.Second)
	defer cancel()
	require.NoError(p.t, p.Stop(ctx))
}

func TestAStandbyTakesOverWithOrderIntact(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		signal syscall.Signal
		lease  string
	}{
		// No test waits five minutes, so this lease has to be handed over.
		"after a clean stop":          {syscall.SIGTERM, "5m"},
		"after a kill":                {syscall.SIGKILL, "2s"},
		"after a freeze and a resume": {syscall.SIGSTOP, "2s"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			first := s.start("first", "PGONCE_LEASE="+c.lease)
			s.awaitActive("first")
			second := s.start("second", "PGONCE_LEASE=5m")
			second.await("/readyz", http.StatusOK)

			for i := range 40 {
				s.enqueueNumbered(100)
				if i == 20 {
					require.NoError(t, first.Signal(c.signal))
				}
			}
			s.awaitActive("second")
			s.enqueueNumbered(100)
			s.awaitDrained(0, 0)
			switch c.signal {
			case syscall.SIGTERM:
				require.NoError(t, first.Wait(t.Context()))
			case syscall.SIGSTOP:
				require.NoError(t, first.Signal(syscall.SIGCONT))
				s.enqueueNumbered(100)
				first.await("/metrics", http.StatusOK, "pgonce_relay_active 0")
				first.await("/readyz", http.StatusOK)
				s.awaitActive("second")
			}
			s.requireNumberedInOrder()
			second.terminate()
			require.NotContains(t, s.status().ActiveRelay, "second")
		})
	}
}

func TestServersThatAreNotYetUpAreWaitedFor(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.enqueueNumbered(10)
	url, database := testenv.ProxiedDatabase(t, s.env["DATABASE_URL"])
	broker := testenv.Proxy(t, s.brokers[0])
	database.Down()
	broker.Down()
	env := []string{"DATABASE_URL=" + url, "KAFKA_BROKERS=" + broker.Addr()}
	patient, impatient := s.start("patient", env...), s.start("impatient", env...)

	impatient.await("/healthz", http.StatusOK)
	impatient.terminate()
	patient.await("/readyz", http.StatusServiceUnavailable, "PostgreSQL", "Kafka")
	patient.await("/metrics", http.StatusOK, "pgonce_status_up 0")
	database.Restore()
	testenv.Eventually(t, "the relay to wait for Kafka", func() bool { return patient.Output().Count("waiting for Kafka") > 0 })
	require.Empty(t, s.status().ActiveRelay, "a relay that cannot publish leaves the lease to others")
	broker.Restore()
	patient.await("/readyz", http.StatusOK)
	s.requireNumberedInOrder()
	patient.await("/metrics", http.StatusOK, "pgonce_status_up 1", "pgonce_relay_published_total{")

	database.Blackhole()
	patient.terminate()
}

func TestEveryCommandWorksBehindPgBouncer(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.schema = testenv.Schema(t)
	s.env = map[string]string{"DATABASE_URL": testenv.PgBouncer(t, s.env["DATABASE_URL"]), "PGONCE_SCHEMA": s.schema}
	s.expect(0, "migrate")
	s.start("first")
	s.start("second").await("/readyz", http.StatusOK)
	s.enqueueNumbered(20)
	c := s.consume(s.pool, nil)
	s.awaitLag(0)
	c.stop()

	pooled := s.env["DATABASE_URL"]
	for _, mode := range []string{"", "exec", "simple_protocol"} {
		if mode != "" {
			s.env["DATABASE_URL"] = pooled + "&default_query_exec_mode=" + mode
		}
		for _, line := range []string{
			"migrate", "repair", "doctor", "status", "trace order-1", "replay --since 1h", "parked list", "parked list --consumer stock",
			"parked park --consumer stock --source a --type b --biz-id c", "parked show --consumer stock", "parked retry --consumer stock --all",
		} {
			s.expect(0, strings.Fields(line)...)
		}
		for _, line := range []string{"parked retry --all", "parked discard --all --reason x", "parked discard --consumer stock --all --reason x"} {
			s.expect(exitNo, strings.Fields(line)...)
		}
		s.awaitDrained(0, 0)
		s.exec(`DELETE FROM {schema}.inbox WHERE biz_id = 'order-1'`)
		require.Equal(t, int64(1), decoded[reconcileResult](s, exitNo, "reconcile", "--consumer", "stock", "--grace", "0").Missing)
	}
}

func TestSIGTERMWhileTheBrokerSwallowsRepliesLeavesEventsPending(t *testing.T) {
	t.Parallel()
	var proxy *stack.Proxy
	cluster := testenv.OwnKafka(t, stack.KafkaOptions{
		Advertise: func(_ int, addr string) (string, error) {
			proxy = testenv.Proxy(t, addr)
			return proxy.Addr(), nil
		},
		Listeners: map[string]string{"LOGIN": "SASL_PLAINTEXT"},
		Properties: map[string]string{
			"listener.name.login.sasl.enabled.mechanisms": "PLAIN",
			"listener.name.login.plain.sasl.jaas.config":  `org.apache.kafka.common.security.plain.PlainLoginModule required user_app="right";`,
		},
	})
	s := newSite(t)
	s.brokers = cluster.Brokers()
	require.NoError(t, stack.CreateTopic(t.Context(), s.brokers, s.topic, 3, nil))

	// Checked here because a cluster of its own would take another ten seconds.
	refused := s.start("refused", "KAFKA_BROKERS="+cluster.Listener("LOGIN")[0],
		"KAFKA_SASL_MECHANISM=plain", "KAFKA_SASL_USERNAME=app", "KAFKA_SASL_PASSWORD=hunter2")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	require.ErrorContains(t, refused.Wait(ctx), "exit status 2")
	require.Contains(t, refused.Output().String(), "check the SASL user and password")
	require.NotContains(t, refused.Output().String(), "hunter2")

	first := s.start("first")
	s.enqueueNumbered(10)
	s.awaitDrained(0, 0)
	proxy.SwallowReplies()
	s.enqueueNumbered(50)
	first.await("/readyz", http.StatusServiceUnavailable, "Kafka")
	first.terminate()
	status := s.status()
	require.Equal(t, int64(50), status.Pending)
	require.Empty(t, status.ActiveRelay)

	proxy.Restore()
	s.start("second")
	s.enqueueNumbered(10)
	s.awaitDrained(0, 0)
	s.requireNumberedInOrder()
}

func TestRepairResumesARelayAfterItsSequenceWasReset(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`SELECT setval('{schema}.outbox_position', 1000)`)
	s.enqueueNumbered(5)
	running := s.start("relay")
	s.awaitDrained(0, 0)
	s.exec(`ALTER SEQUENCE {schema}.outbox_position RESTART`)
	s.enqueueNumbered(5)

	running.await("/readyz", http.StatusServiceUnavailable, "relay repair")
	require.Contains(t, s.expect(exitNo, "doctor").stdout, "fix: run `relay repair`")
	require.Contains(t, s.expect(exitFailed, "replay", "--all").stderr, "relay repair")
	repaired := s.expect(0, "repair", "--json")
	require.JSONEq(t, `{"moved": 5}`, repaired.stdout)
	require.Contains(t, repaired.stderr, `"Ordered"`)
	running.await("/readyz", http.StatusOK)
	s.requireNumberedInOrder()
	s.expect(0, "doctor")
}
