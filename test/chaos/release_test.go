package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/test/chaos/workload"
)

// releaseCommit is the last release, which users upgrade from.
const releaseCommit = "07ca60490eee8644012fcd14691962c0319b5d2e"

// The history that the release has left: events that are published, and their claims.
// What is aside, in keys of 1,000 with a parked head, belongs to a topic and a
// consumer that the workload does not use.
const (
	storeEvents = `
		INSERT INTO pgonce.outbox (position, created_at, id, source, topic, type, key, biz_id, payload)
		SELECT n, now() - interval '1 day', id, 'chaos', 'history', 'entry.written', n / 1000, id, '{"key": 1, "version": 1}'
		FROM (SELECT generate_series(1, %[1]d) AS n) AS series, lpad(n::text, 26, '0') AS id;
		SELECT setval('pgonce.outbox_position', %[1]d);
		UPDATE pgonce.outbox_cursor SET mark = %[1]d, mark_id = lpad('%[1]d', 26, '0');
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

// installRelease replaces the world's schemas with the release's, gives roles the
// grants that its manual lists, and stores a history.
func (u *upgrade) installRelease(source string, stored, aside int) {
	t, ctx := u.t, u.ctx
	manual, err := os.ReadFile(filepath.Join(source, "docs/operations.md"))
	require.NoError(t, err)
	grants := documentedGrants.FindSubmatch(manual)
	require.NotNil(t, grants)

	u.relayPath = u.old.relay
	var filling errgroup.Group
	for at, history := range map[*site]string{u.producerSite: storeEvents, u.consumerSite: storeClaims} {
		u.exec(at.pool, `DROP SCHEMA pgonce CASCADE`)
		u.command(at.pool, "migrate")
		superuser, err := at.open(ctx, at.primary)
		require.NoError(t, err)
		t.Cleanup(superuser.Close)
		u.exec(superuser, fmt.Sprintf(createRoles, at.pool.Config().ConnConfig.User))
		u.exec(at.pool, string(grants[1])+shareWorkload)
		filling.Go(func() error {
			_, err := at.pool.Exec(ctx, fmt.Sprintf(history, stored, aside))
			return err
		})
	}
	require.NoError(t, filling.Wait())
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
