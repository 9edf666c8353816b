package command

import (
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestAMistakeGivesOneLineWithTheFixAndNoPassword(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	elsewhere, err := url.Parse(s.env["DATABASE_URL"])
	require.NoError(t, err)
	elsewhere.User, elsewhere.Path = url.UserPassword("nobody", "hunter2"), "/nowhere"
	taken := testenv.Proxy(t, stack.FreeAddr()).Addr()
	run := "run " + s.kafkaFlag()

	for _, c := range []struct{ line, variable, fix string }{
		{run, "DATABASE_URL=", "set DATABASE_URL"},
		{run, "DATABASE_URL=postgres://app:hunter2@127.0.0.1:port/shop", "postgres://USER:PASSWORD@HOST"},
		{run, "DATABASE_URL=" + elsewhere.String(), "check the role, password and database"},
		{"migrate", "DATABASE_URL=" + elsewhere.String(), "check the role, password and database"},
		{run, "DATABASE_URL=" + s.env["DATABASE_URL"] + "&schema=public", "schema (use --schema or PGONCE_SCHEMA instead)"},
		{"migrate", "DATABASE_URL=" + s.env["DATABASE_URL"] + "&schema=public", "schema (use --schema or PGONCE_SCHEMA instead)"},
		{"status", "DATABASE_URL=" + s.env["DATABASE_URL"] + "&pgbouncer=true", "remove or correct them: pgbouncer"},
		{run, "DATABASE_URL=Host=127.0.0.1;Password=hunter2", "semicolons"},
		{run, "DATABASE_PASSWORD_FILE=hunter2", "DATABASE_PASSWORD_FILE"},
		{run, "PGONCE_SCHEMA=unmigrated", "run `relay migrate --schema unmigrated`"},
		{"status", "PGONCE_SCHEMA=unmigrated", "run `relay migrate --schema unmigrated`"},
		{"repair", "PGONCE_SCHEMA=unmigrated", "run `relay migrate --schema unmigrated`"},
		{"status --schema a;b", "", "letters, digits and underscores"},
		{"migrate --inbox-shards 1", "", "give 2 to 64"},
		{"run", "", "KAFKA_BROKERS"},
		{"run --kafka-brokers app:hunter2@127.0.0.1", "", "set SASL separately"},
		{run, "PGONCE_LEASE=soon", "PGONCE_LEASE is invalid: give a duration"},
		{run, "PGONCE_LEASE=1ms", "PGONCE_LEASE (--lease) is 1ms: give 1s"},
		{run, "PGONCE_LEASE=0", "PGONCE_LEASE is invalid"},
		{run, "PGONCE_RETENTION=0", "or forever"},
		{run, "PGONCE_ARCHIVE=perhaps", "give true or false"},
		{run, "LOG_LEVEL=loud", "debug, info, warn or error"},
		{run, "ADMIN_ADDR=" + taken, "set ADMIN_ADDR"},
		{"status", "CONSUMER_DATABASE_URLS=mysql://app:hunter2@127.0.0.1/stock", "consumer database 1"},
		{"status --group stock", "", "CONSUMER=GROUP"},
		{"status postgres://app:hunter2@127.0.0.1/shop", "", "relay status --help"},
		{"status password=hunter2", "", "relay status --help"},
		{"stats", "", "status"},
		{"migrate --after 1", "", "add --print"},
		{"parked lst", "", "relay parked --help"},
		{"parked retry", "", "nothing is chosen"},
		{"parked retry --all --key=", "", "give a value"},
		{"erase --key a --key b --reason asked", "", "given twice"},
		{"reprocess --consumer stock --biz-id 1 --biz-id 2", "", "given twice"},
		{"reconcile --consumer stock --consumer billing", "", "given twice"},
		{"parked retry --consumer stock --seq 1 --seq 2", "", "given twice"},
		{"scheduled cancel --occurrence= --occurrence b", "", "given twice"},
		{"parked discard --all", "", "--reason"},
		{"parked list --consumer typo", "", "has never run"},
		{"parked list --limit 0", "", "give 1 or more"},
		{"parked list --after 7", "", "no place in this list"},
		{"parked retry --group timeouts", "", "relay parked groups"},
		{"parked retry --since 1h --until 2h", "", "time range is empty"},
		{"parked park --error refused", "", "leave them out"},
		{"scheduled cancel", "", "nothing is chosen"},
		{"scheduled cancel --key k --occurrence=", "", "--occurrence is empty"},
		{"scheduled cancel --since 2h", "", "give +2h"},
		{"trace", "", "relay trace --help"},
		{"reconcile", "", "--consumer"},
		{"replay", "", "nothing is chosen"},
		{"replay --since yesterday", "", "how long ago"},
		{"replay --since 1h --until 2h", "", "must be before"},
	} {
		env := maps.Clone(s.env)
		env["ADMIN_ADDR"] = "127.0.0.1:0"
		name, value, _ := strings.Cut(c.variable, "=")
		env[name] = value
		r := command(t, env, strings.Fields(c.line)...)
		require.Equal(t, exitMistake, r.code, "%v: %s", c, r.stderr)
		require.Regexp(t, `^relay: [^\n]+\n$`, r.stderr, c)
		require.NotContains(t, r.stderr, "relay: relay:", c)
		require.Contains(t, r.stderr, c.fix, c)
		require.NotContains(t, r.stdout+r.stderr, "hunter2", c)
	}

	down := map[string]string{"DATABASE_URL": "postgres://app:hunter2@" + stack.FreeAddr() + "/shop"}
	for _, line := range []string{"status", "migrate --wait 0s"} {
		r := command(t, down, strings.Fields(line)...)
		require.Equal(t, exitFailed, r.code)
		require.Regexp(t, `^relay: .*refused.*check that PostgreSQL is up.*\n$`, r.stderr)
		require.NotContains(t, r.stderr, "hunter2")
	}
}

func TestThePasswordFileIsForTheOutboxDatabaseAlone(t *testing.T) {
	t.Parallel()
	server := testenv.OwnPostgres(t)
	u, err := url.Parse(server.URL())
	require.NoError(t, err)
	password, _ := u.User.Password()
	u.User = url.User(u.User.Username())
	file := filepath.Join(t.TempDir(), "password")
	require.NoError(t, os.WriteFile(file, []byte(password+"\n"), 0o600))
	env := map[string]string{"DATABASE_URL": u.String(), "DATABASE_PASSWORD_FILE": file}
	r := command(t, env, "migrate")
	require.Zero(t, r.code, r.stderr)

	a := &app{databaseURL: u.String(), passwordFile: file}
	defer a.close()
	consumers, err := a.open(t.Context(), server.AdminURL("postgres"))
	require.NoError(t, err)
	require.NoError(t, consumers.Ping(t.Context()))
}

// eachCommand visits every command, with its inherited flags in place.
func eachCommand(visit func(*cobra.Command)) {
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		cmd.Flags().AddFlagSet(cmd.PersistentFlags())
		cmd.Flags().AddFlagSet(cmd.InheritedFlags())
		visit(cmd)
		for _, sub := range cmd.Commands() {
			walk(sub)
		}
	}
	walk((&app{broker: Kafka(), stdout: io.Discard, stderr: io.Discard}).rootCommand())
}

func TestEveryHelpHasAnExampleAndExitCodesButNoSecret(t *testing.T) {
	t.Parallel()
	eachCommand(func(cmd *cobra.Command) {
		args := append(strings.Fields(cmd.CommandPath())[1:], "--help")
		r := command(t, map[string]string{"DATABASE_URL": "postgres://app:hunter2@127.0.0.1/shop"}, args...)
		require.Zero(t, r.code)
		require.Regexp(t, `(?s)Examples:.*`+cmd.CommandPath()+`.*--json.*Exit codes:`, r.stdout)
		require.NotContains(t, r.stdout, "hunter2")
		if cmd.Name() == "run" {
			cmd.Flags().VisitAll(func(flag *pflag.Flag) {
				require.Regexp(t, `\(\$[A-Z_]+\)$`, flag.Usage, "--%s needs a variable", flag.Name)
			})
		}
	})
}

func TestEveryFlagAndVariableIsInTheManual(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../../docs/configuration.md")
	require.NoError(t, err)
	variable := regexp.MustCompile(`\$([A-Z_]+)`)
	eachCommand(func(cmd *cobra.Command) {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			names := []string{"--" + flag.Name}
			for _, match := range variable.FindAllStringSubmatch(flag.Usage, -1) {
				names = append(names, match[1])
			}
			for _, name := range names {
				require.True(t, strings.Contains(string(manual), "`"+name+"`"), "docs/configuration.md lacks %s", name)
			}
		})
	})
}

func TestPrintedMigrationsMakeTheSameSchemaAsMigrate(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	name := testenv.Schema(t)
	s.exec(command(t, nil, "migrate", "--print", "--schema", name).stdout)
	s.expect(0, "status", "--schema", name)
	s.expect(0, "migrate", "--schema", name)

	upgrade := decoded[struct{ SQL string }](s, 0, "migrate", "--print", "--after", "1")
	require.Contains(t, upgrade.SQL, ".inbox (")
	require.NotRegexp(t, `CREATE SEQUENCE \S+\.outbox_position`, upgrade.SQL)
	require.Positive(t, decoded[build](s, 0, "version").SchemaVersion)
}

func TestTimesAndDurationsTakeTheirOrdinaryForms(t *testing.T) {
	t.Parallel()
	want := time.Date(2030, 1, 31, 0, 0, 0, 0, time.UTC)
	for _, text := range []string{"2030-01-31", "2030-01-31 00:00", "2030-01-31t00:00:00z", "2030-01-31T02:00:00.000+02:00", " 2030-01-31 02:00:00+02"} {
		var m moment
		require.NoError(t, m.Set(text), text)
		require.True(t, want.Equal(m.at), text)
	}
	for text, want := range map[string]time.Duration{" 7D": 7 * day, "90m": 90 * time.Minute, "Forever": -1} {
		d := duration{mayBeForever: true}
		require.NoError(t, d.Set(text))
		require.Equal(t, want, d.Duration)
	}
}

func FuzzADurationIsNeverNegativeByAccident(f *testing.F) {
	for _, seed := range []string{"", "d", "-1d", "-1s", "65535d", "999999d", "1.5d", "9999999h", "forever"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var d, again duration
		if d.Set(text) == nil {
			require.GreaterOrEqual(t, d.Duration, time.Duration(0))
			if d.Duration < 65535*day {
				require.NoError(t, again.Set(d.String()))
				require.Equal(t, d, again)
			}
		}
	})
}
