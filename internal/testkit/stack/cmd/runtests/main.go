// Command runtests is behind `make test` and `make test-all`. It runs go test in
// each module, with one PostgreSQL and one Kafka for all of them.
//
//	runtests [-all] [-left FILE] [-modules 'DIR...'] [-packages 'PATTERN...'] -- [FLAG OF GO TEST...]
//
// Without -all, a test that needs a program which this machine lacks is left
// out, and named at the end. With -all it fails.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

type options struct {
	all                         bool
	leftFile, modules, packages string
	flags                       []string
}

// job is one run of go test.
type job struct {
	module string
	args   []string
}

func main() {
	var o options
	flag.BoolVar(&o.all, "all", false, "fail a test that lacks a program")
	flag.StringVar(&o.leftFile, "left", "", "record in this file which tests were left out; with -all, run only those")
	flag.StringVar(&o.modules, "modules", ".", "the modules' directories")
	flag.StringVar(&o.packages, "packages", "./...", "the packages in each module")
	flag.Parse()
	o.flags = flag.Args()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) (err error) {
	jobs, err := o.jobs()
	if err != nil {
		return err
	}
	// Under CI=true the stack refuses to let kfake stand in for Apache Kafka.
	// That is right for -all on any machine, and wrong without it even in CI.
	err = errors.Join(os.Setenv("CI", strconv.FormatBool(o.all)), os.Setenv(stack.LeaveOutVariable, strconv.FormatBool(!o.all)))
	if err != nil {
		return err
	}
	servers, err := stack.OpenServers(ctx, stack.PostgresOptions{NoFsync: true}, stack.KafkaOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, servers.Close()) }()
	ranOn, err := describe(ctx, servers)
	if err != nil {
		return err
	}

	verbose := slices.ContainsFunc(o.flags, func(f string) bool { return f == "-v" || strings.HasPrefix(f, "-bench") })
	r := &results{out: os.Stdout, all: o.all, verbose: verbose}
	for _, j := range jobs {
		if err := j.run(ctx, servers, r); err != nil {
			return err
		}
	}
	fmt.Printf("\n%d tests passed on %s.\n", r.passed, ranOn)
	printLeft(os.Stdout, r.left)
	if o.leftFile != "" && !o.all {
		if err := writeLeft(o.leftFile, r.left); err != nil {
			return err
		}
	}
	if len(r.failed) > 0 {
		return errors.New(strings.Join(r.failed, " "))
	}
	return nil
}

func (o options) jobs() (jobs []job, err error) {
	if o.all && o.leftFile != "" {
		left, err := readLeft(o.leftFile)
		return jobsFor(left, o.flags), err
	}
	for module := range strings.FieldsSeq(o.modules) {
		jobs = append(jobs, job{module, slices.Concat(strings.Fields(o.packages), o.flags)})
	}
	return jobs, nil
}

// run returns an error only if go test could not do its work. Failed tests are in r.
func (j job) run(ctx context.Context, servers *stack.Servers, r *results) error {
	// Tests mostly wait, so more run at once than there may be cores.
	cmd := exec.CommandContext(ctx, "go", append([]string{"test", "-json", "-count=1", "-p=3", "-parallel=6", "-timeout=15m"}, j.args...)...)
	cmd.Dir, cmd.Stderr = j.module, os.Stderr
	cmd.Env = append(cmd.Environ(), servers.Environment()...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 10 * time.Second
	events, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	explained, readErr := r.read(j.module, events)
	if err := cmd.Wait(); err != nil && (!explained || ctx.Err() != nil) {
		return fmt.Errorf("go test in %s: %w", j.module, err)
	}
	return readErr
}

func describe(ctx context.Context, servers *stack.Servers) (string, error) {
	conn, err := pgconn.Connect(ctx, servers.DatabaseURL)
	if err != nil {
		return "", err
	}
	version, _, _ := strings.Cut(conn.ParameterStatus("server_version"), " ")
	kafka := "Apache Kafka " + stack.KafkaVersion
	if servers.Kafka == nil {
		kafka = "the Kafka in TEST_KAFKA_BROKERS"
	} else if servers.Kafka.Fake() {
		kafka = "kfake, which stands in for Apache Kafka without Java 17 and Maven"
	}
	return "PostgreSQL " + version + " and " + kafka, conn.Close(ctx)
}
