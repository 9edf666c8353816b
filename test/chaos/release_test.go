package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	// releaseCommit is the last release, which users upgrade from.
	releaseCommit = "07ca60490eee8644012fcd14691962c0319b5d2e"
	// entriesPerFeed makes 200 entries a second.
	entriesPerFeed = 20
)

// The history that the release has left: events that are published, and their claims.
// What is aside, in keys of 1,000 with a parked head, belongs to a topic and a
// consumer that the workload does not use.
const (
	storeEvents = `
		INSERT INTO pgonce.outbox (position, created_at, id, source, topic, type, key, biz_id, payload)
		SELECT n, now() - interval '1 day', id, 'chaos', 'history', 'entry.written', n / 1000, id, '{"key": 1, "version": 1}'
		FROM (SELECT generate_series(1, %[1]d) AS n) AS series, lpad(n::text, 26, '0') AS id;
		SELECT setval('pgonce.outbox_position', %[1]d);
		UPDATE pgonce.outbox_cursor SET mark = %[1]d, mark_id = lpad('%[1]d', 26, '0'), newest = now() - interval '1 day';
		INSERT INTO pgonce.outbox_aside (position, parked_at, topic, key, reason)
		SELECT n, CASE WHEN head THEN now() END, 'history', n / 1000, CASE WHEN head THEN 'too large' ELSE '' END
		FROM generate_series(1, %[2]d) AS n, LATERAL (SELECT n = 1 OR n %% 1000 = 0 AS head) AS place;
		ANALYZE pgonce.outbox, pgonce.outbox_aside`
	storeClaims = `
		INSERT INTO pgonce.inbox (biz_id, consumer, source, type, message_id, payload_hash)
		SELECT id, '` + workload.Consumer + `', 'chaos', 'entry.written', id, n
		FROM (SELECT generate_series(1, %[1]d) AS n) AS series, lpad(n::text, 26, '0') AS id;
		INSERT INTO pgonce.inbox_consumer (consumer) VALUES ('dormant');
		INSERT INTO pgonce.inbox_aside (parked_at, reason, consumer, topic, key, source, type, biz_id, occurrence, message_id, payload)
		SELECT CASE WHEN head THEN now() END, CASE WHEN head THEN 'no such account' ELSE '' END,
			'dormant', 'history', n / 1000, 'chaos', 'entry.written', id, '', id, '{"key": 1, "version": 1}'
		FROM generate_series(1, %[2]d) AS n, lpad(n::text, 26, '0') AS id, LATERAL (SELECT n = 1 OR n %% 1000 = 0 AS head) AS place;
		ANALYZE pgonce.inbox, pgonce.inbox_aside`

	createRoles = `CREATE ROLE producer; CREATE ROLE relay; CREATE ROLE consumer; CREATE ROLE operator;
		GRANT producer, relay, consumer, operator TO %s`
	shareWorkload = `GRANT ALL ON ALL TABLES IN SCHEMA public TO producer, consumer`
)

var documentedGrants = regexp.MustCompile("(?s)## Privileges.*?```sql\n(.*?)```")

// version has the programs of one commit: the relay, and the workload's producers and consumers.
type version struct{ relay, workload string }

// releaseSource returns a directory with the release's files, which it takes from git's history once.
func releaseSource(t *testing.T) string {
	git := testenv.Program(t, "git")
	dir, err := stack.Cached(t.Context(), "release-"+releaseCommit, func(dir string) error {
		archive := filepath.Join(t.TempDir(), "release.tar")
		if err := runIn(t.Context(), "../..", git, "archive", "--output", archive, releaseCommit); err != nil {
			return fmt.Errorf("this test needs the last release from git's history: use a full clone, or run `git fetch --unshallow`: %w", err)
		}
		return runIn(t.Context(), dir, "tar", "-xf", archive)
	})
	require.NoError(t, err)
	return dir
}

// buildRelease compiles the release's programs into bin.
func buildRelease(ctx context.Context, source, bin string) (version, error) {
	built := version{relay: filepath.Join(bin, "relay"), workload: filepath.Join(bin, "chaos")}
	return built, runIn(ctx, source, "go", "build", "-buildvcs=false", "-o", bin, "./cmd/relay", "./internal/chaos")
}

func runIn(ctx context.Context, dir, program string, args ...string) error {
	command := exec.CommandContext(ctx, program, args...)
	command.Dir = dir
	if out, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", command, err, out)
	}
	return nil
}

// startRelease starts the release's programs, with steady traffic. No server is to fail,
// so the world is smaller than a chaos run's: one broker, one PostgreSQL and no proxies.
func startRelease(t *testing.T) *upgrade {
	testenv.NeedApacheKafka(t)
	source := releaseSource(t)
	ctx, fail := context.WithCancelCause(t.Context())
	u := &upgrade{t: t, ctx: ctx, run: &run{
		world: world{logs: t.TempDir()}, options: options{mode: "mixed", messages: messagesPerRound, patience: 2 * time.Minute},
		began: time.Now(), fail: fail, out: t.Output(), journal: log.New(t.Output(), "", 0),
	}}
	var err error
	u.old, err = buildRelease(ctx, source, t.TempDir())
	require.NoError(t, err)
	u.today = version{relay: testenv.Build(t, "github.com/pgonce/pgonce/cmd/relay"), workload: testenv.Build(t, "github.com/pgonce/pgonce/test/chaos")}
	u.say("built both versions")
	u.installRelease(source)

	u.kafka = &cluster{Kafka: testenv.OwnKafka(t, stack.KafkaOptions{})}
	u.must(stack.CreateTopic(ctx, u.kafka.Brokers(), workload.Topic, partitions, map[string]string{sizeSetting: strconv.Itoa(sizeLimit(0))}))
	u.tally, err = workload.OpenTally(u.tallyPath())
	require.NoError(t, err)
	u.closers = append(u.closers, u.tally.Close)
	u.scripted, err = workload.NewProducer(u.db.Producer, u.tally)
	require.NoError(t, err)

	var background sync.WaitGroup
	t.Cleanup(func() {
		fail(nil)
		background.Wait()
		for _, m := range u.members() {
			if process := m.current(); t.Failed() && process != nil {
				t.Logf("%s:\n%s", m.name, process.Output().Tail(15))
			}
		}
		require.NoError(t, u.close())
	})
	for i := range workload.Producers {
		u.join(&u.producers, "producer", u.producerSite, "produce", "--process", strconv.Itoa(i))
	}
	for i := range 2 {
		u.join(&u.relays, "relay", u.producerSite, "run", "--name", fmt.Sprintf("relay-%d", i))
	}
	for _, mode := range u.consumerModes() {
		u.join(&u.consumers, "consumer", u.consumerSite, "consume", "--mode", string(mode))
	}
	background.Go(func() { u.watch(ctx) })
	background.Go(func() {
		for allowed := int64(0); pace.Sleep(ctx, feedPause); {
			// What a slow machine has not written yet is not made up for later.
			allowed = min(allowed, u.committed.Load()+20*entriesPerFeed) + entriesPerFeed
			if err := u.db.Allow(ctx, allowed); err != nil {
				fail(err)
			}
		}
	})
	return u
}

// installRelease makes the two databases with the release's schema, gives roles the
// grants that its manual lists, and stores a history.
func (u *upgrade) installRelease(source string) {
	t, ctx := u.t, u.ctx
	manual, err := os.ReadFile(filepath.Join(source, "docs/operations.md"))
	require.NoError(t, err)
	grants := documentedGrants.FindSubmatch(manual)
	require.NotNil(t, grants)

	server := testenv.OwnPostgres(t)
	open := func(name string) *site {
		url, err := server.CreateDatabase(ctx, name)
		require.NoError(t, err)
		return &site{name: name, pool: testenv.Connect(t, url+"&application_name="+operatorName)}
	}
	u.producerSite, u.consumerSite = open("producer"), open("consumer")
	u.db = workload.Databases{Producer: u.producerSite.pool, Consumer: u.consumerSite.pool}
	u.must(u.db.Create(ctx))
	u.exec(testenv.Connect(t, server.AdminURL("postgres")), fmt.Sprintf(createRoles, u.db.Producer.Config().ConnConfig.User))

	var filling errgroup.Group
	for db, history := range map[*pgxpool.Pool]string{u.db.Producer: storeEvents, u.db.Consumer: storeClaims} {
		u.exec(db, `DROP SCHEMA pgonce CASCADE`)
		u.must(runIn(ctx, "", u.old.relay, "migrate", "--database-url", urlOf(db), "--schema", "pgonce"))
		u.exec(db, string(grants[1])+shareWorkload)
		filling.Go(func() error {
			_, err := db.Exec(ctx, fmt.Sprintf(history, *storedFlag, *asideFlag))
			return err
		})
	}
	u.must(filling.Wait())
	u.say("stored %d events and as many claims, and %d of each aside", *storedFlag, *asideFlag)
}

// join starts a member as the release, with only the grants that its manual gives the role.
func (u *upgrade) join(team *[]*member, role string, at *site, args ...string) {
	name := fmt.Sprintf("%s-%d", role, len(*team))
	log, err := os.Create(filepath.Join(u.logs, name+".log"))
	u.must(err)
	url := strings.Replace(urlOf(at.pool), "application_name="+operatorName, "application_name="+role+"&role="+role+"&pool_max_conns=12", 1)
	brokers := strings.Join(u.kafka.Brokers(), ",")
	env := append(relayEnv(url, brokers), databaseVariable+"="+url, brokersVariable+"="+brokers, tallyVariable+"="+u.tallyPath())
	m := &member{name: name, fail: u.fail, command: stack.Command{Args: args, Env: env, Log: log}}
	*team, u.closers = append(*team, m), append(u.closers, log.Close, m.kill)
	u.replace(m, u.old)
}

// asOperator returns the site as one sees it who has only the release's grants for an operator.
func (u *upgrade) asOperator(at *site) *site {
	return &site{pool: testenv.Connect(u.t, urlOf(at.pool)+"&role=operator")}
}

func (u *upgrade) exec(db *pgxpool.Pool, sql string) {
	u.t.Helper()
	_, err := db.Exec(u.ctx, sql)
	u.must(err)
}

func (u *upgrade) command(db *pgxpool.Pool, args ...string) {
	u.t.Helper()
	out, err := u.operate(u.ctx, db, args...)
	require.NoError(u.t, err, "%s", out)
}
