package command

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// nameOf returns the name that commands give the database at a URL.
func nameOf(t *testing.T, databaseURL string) string {
	t.Helper()
	u, err := url.Parse(databaseURL)
	require.NoError(t, err)
	return u.Host + u.Path
}

func TestCommandsCoverManySchemas(t *testing.T) {
	t.Parallel()
	database := testenv.Database(t)
	s := &site{t: t, pool: testenv.Connect(t, database), topic: testenv.Topic(t, 1), brokers: testenv.Brokers(t), schema: "tenant_1"}
	s.env = map[string]string{"DATABASE_URL": database, "PGONCE_SCHEMAS": "Tenant_*"}
	for _, name := range []string{"migrate", "status", "doctor"} {
		r := s.expect(exitNo, name)
		assert.Contains(t, r.stdout+r.stderr, "no outbox matches tenant_*", name)
	}

	s.exec(`CREATE SCHEMA tenant_1; CREATE SCHEMA tenant_files; CREATE TABLE tenant_files.t (); CREATE SCHEMA "tenant_'; --"; CREATE SCHEMA other`)
	s.expect(0, "migrate", "--schema", "tenant_2")
	out := s.expect(0, "migrate").stdout
	assert.Contains(t, out, "): 2.")
	assert.Contains(t, out, "tenant_files holds no outbox: to give it one, run `relay migrate --schema tenant_files`")
	assert.Contains(t, s.expect(exitMistake, "parked", "list").stderr, "add --schema NAME")
	s.expect(0, "parked", "list", "--schema", "tenant_2")

	relay := s.start("a")
	s.enqueueNumbered(3)
	s.requireNumberedInOrder()
	testenv.Eventually(t, "all to be well", func() bool { return command(t, s.env, "status", "--check").code == 0 })
	status := decoded[admin.FleetStatus](s, 0, "status")
	require.Len(t, status.Outboxes, 2)
	assert.Len(t, status.LeftAlone, 2)
	assert.Contains(t, s.expect(0, "doctor", s.kafkaFlag()).stdout, "Outboxes checked: 2, without an error: 2.")

	labels := fmt.Sprintf(`database=%q,schema="tenant_2"`, nameOf(t, database))
	relay.await("/metrics", http.StatusOK, "pgonce_outbox_parked{"+labels+"} 0", "pgonce_relay_active{"+labels+"} 1", `schema="tenant_1"} 3`)
	// The gauges of an outbox at rest are reused, but not once it has changed.
	s.schema = "tenant_2"
	s.exec(fmt.Sprintf(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload)
		VALUES ('i', 's', '%s', 't', 'k', 'big', convert_to(repeat('x', 3000000), 'UTF8'))`, s.topic))
	relay.await("/metrics", http.StatusOK, "pgonce_outbox_parked{"+labels+"} 1")
	assert.Contains(t, s.expect(exitNo, "status", "--check").stdout, "relay parked groups --schema tenant_2")

	relay.await("/", http.StatusOK, "1 problem needs a person.", "tenant_files holds no outbox", "tenant_&#39;; --")
	link := regexp.MustCompile(`outboxes/\w+/tenant_2/`).FindString(relay.get("/"))
	relay.await("/"+link+"failures", http.StatusOK, "All outboxes", "parked")
	relay.await("/"+link+"assets/style.css", http.StatusOK)
	relay.await("/"+strings.Replace(link, "tenant_2", "other", 1), http.StatusNotFound)

	// A locked outbox is named, and keeps no command from the other.
	lock, err := s.pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = lock.Rollback(t.Context()) }()
	_, err = lock.Exec(t.Context(), "LOCK tenant_2.outbox")
	require.NoError(t, err)
	assert.Regexp(t, `(?s)keeps the outbox locked.*tenant_1 +a/.*tenant_2 +unknown`, s.expect(exitFailed, "status").stdout)
	assert.Contains(t, s.expect(exitNo, "doctor", s.kafkaFlag()).stdout, "Outboxes checked: 2, without an error: 1.")
	relay.await("/metrics", http.StatusOK, "pgonce_status_up{"+labels+"} 0", `schema="tenant_1"} 1`)
}

func TestMistakesInChoosingOutboxes(t *testing.T) {
	t.Parallel()
	const a, b = "postgres://u:s3cret@postgres-a.invalid,postgres-b.invalid/shop", "postgresql://u:s3cret,x@c.invalid:6432/shop"
	for _, c := range []struct {
		env        map[string]string
		args, want string
	}{
		{map[string]string{"DATABASE_URLS": a + "," + b}, "parked list", "--database with one of c.invalid:6432/shop, postgres-a.invalid:5432/shop"},
		{map[string]string{"DATABASE_URLS": a + ", " + b}, "status --database shop", "does not name one database"},
		{map[string]string{"DATABASE_URLS": a + "\n" + b, "PGONCE_SCHEMAS": "t_*"}, "migrate --schema t_1", "say which database has the schema t_1"},
		{map[string]string{"DATABASE_URLS": a + " " + a}, "status", "postgres-a.invalid:5432/shop twice"},
		{map[string]string{"DATABASE_URLS": a + " password=s3cret"}, "status", "item 2 of DATABASE_URLS is no URL"},
		{map[string]string{"DATABASE_URLS": a, "DATABASE_URL": b}, "run", "both DATABASE_URL and DATABASE_URLS are set"},
		{map[string]string{"DATABASE_URL": a + "," + b}, "run", "put a list of databases in DATABASE_URLS"},
		{map[string]string{"DATABASE_URL": a, "PGONCE_SCHEMAS": "t_*", "PGONCE_SCHEMA": "x"}, "run", "both PGONCE_SCHEMA and PGONCE_SCHEMAS are set"},
		{map[string]string{"DATABASE_URL": a, "PGONCE_SCHEMAS": "t_%"}, "run", "such as tenant_*"},
		{map[string]string{"DATABASE_URL": a, "PGONCE_SCHEMAS": "t_*"}, "migrate --print", "add --schema NAME"},
		{map[string]string{"PGONCE_SCHEMAS": "t_*"}, "status", "no database is given"},
	} {
		r := command(t, c.env, strings.Fields(c.args)...)
		assert.Equal(t, exitMistake, r.code, c.want)
		assert.Contains(t, r.stderr, c.want)
		assert.NotContains(t, r.stdout+r.stderr, "s3cret")
	}
}

func TestTwoRelaysOnFourServersOutliveOneOfEach(t *testing.T) {
	t.Parallel()
	all := &site{t: t, topic: testenv.Topic(t, 3), brokers: testenv.Brokers(t)}
	var servers []*stack.Postgres
	var urls []string
	var shards []*site
	for range 4 {
		server := testenv.OwnPostgres(t)
		servers, urls = append(servers, server), append(urls, server.URL())
		shards = append(shards, &site{t: t, pool: testenv.Connect(t, server.URL()), topic: all.topic, schema: "pgonce"})
	}
	all.env = map[string]string{"DATABASE_URLS": strings.Join(urls, ","), "PGONCE_LEASE": "2s"}
	all.expect(0, "migrate")
	// All have one source and one topic. Each key stays in one shard, as an application's would.
	enqueue := func(shards ...*site) {
		for _, shard := range shards {
			for range 5 {
				shard.exec(fmt.Sprintf(`SELECT {schema}.enqueue('shop', '%s', 'order.placed', '%d', key => '%p')`, all.topic, all.sent, shard))
				all.sent++
			}
		}
	}
	awaitHolders := func(want string, under ...*site) {
		t.Helper()
		testenv.Eventually(t, "the leases to be held by "+want, func() bool {
			enqueue(under...)
			var holders []string
			for _, shard := range under {
				var holder string
				require.NoError(t, shard.pool.QueryRow(t.Context(), `SELECT left(holder, 1) FROM pgonce.outbox_cursor`).Scan(&holder))
				holders = append(holders, holder)
			}
			slices.Sort(holders)
			return strings.Join(holders, "") == want
		})
	}

	// A server that is down at the start delays no other.
	require.NoError(t, servers[0].Stop())
	shards[0].pool.Reset()
	a := all.start("a")
	awaitHolders("aaa", shards[1:]...)
	require.NoError(t, servers[0].Start(t.Context()))
	b := all.start("b")
	awaitHolders("aabb", shards...)

	a.Kill()
	require.NoError(t, servers[3].Crash())
	shards[3].pool.Reset()
	awaitHolders("bbb", shards[:3]...)
	down := nameOf(t, urls[3])
	b.await("/readyz", http.StatusOK)
	b.await("/metrics", http.StatusOK, fmt.Sprintf(`pgonce_status_up{database=%s,schema="*"} 0`, strconv.Quote(down)))
	status := all.expect(exitNo, "status", "--check")
	assert.Contains(t, status.stdout, "relay doctor --database "+down)
	all.expect(0, "status", "--database", nameOf(t, urls[0]))

	require.NoError(t, servers[3].Start(t.Context()))
	awaitHolders("bbbb", shards...)
	all.requireNumberedInOrder()
	for _, databaseURL := range urls {
		u, _ := url.Parse(databaseURL)
		password, _ := u.User.Password()
		assert.NotContains(t, status.stdout+status.stderr+b.Output().String()+b.get("/metrics")+b.get("/"), password)
	}
}
