// Package command is the relay's command line: `relay run` and the operator's commands.
//
// # Adding a command
//
// A command only reads its flags, calls one method of package admin and prints the
// result, so write that method first: admin's documentation says where its parts
// go. Then copy trace.go, a short example, to a file named after the command, and
// add it to rootCommand. Give a flag its variable with flagenv.Bind, print with
// app.print so that --json works, and list the flags in docs/configuration.md.
// Then `make record` adds the command to the recorded flags.
//
// A subcommand goes beside its parent instead. One of `relay parked` is added in
// parkedCommand, and inherits --consumer and the flags that choose messages.
package command

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/spf13/cobra"

	"github.com/pgonce/pgonce/admin"
	"github.com/pgonce/pgonce/internal/flagenv"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/service"
)

const (
	exitFailed  = 1
	exitMistake = 2
	exitNo      = 3

	exitCodes = `
Exit codes:
  0  done
  1  failed: a server did not answer, or the command was interrupted
  2  a mistake in the command, the configuration or the set-up
  3  the answer is no: nothing matched, or a check found a fault
`
)

// Main runs the command that the process was started with, and exits.
func Main(broker Broker) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code := broker.Execute(ctx, os.Args[1:], os.Getenv, os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}

// Execute runs one command line and returns the exit code. Results go to stdout;
// logs, progress, warnings and the one line of an error go to stderr.
func (b Broker) Execute(ctx context.Context, args []string, getenv func(string) string, stdout, stderr io.Writer) int {
	a := &app{broker: b, getenv: getenv, stdout: stdout, stderr: stderr}
	defer a.close()
	root := a.rootCommand()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	code, err := exitFailed, service.Diagnose(ctx, err)
	if coded, ok := errors.AsType[exitError](err); ok {
		code = coded.code
	} else if !a.parsed {
		code, err = exitMistake, fmt.Errorf("%w: see `%s --help`", err, cmd.CommandPath())
	} else if errors.Is(err, admin.ErrInvalid) {
		code = exitMistake
	} else if schema.Misconfigured(err) {
		code, err = exitMistake, service.WithFix(err)
	} else if _, ok := errors.AsType[*pgconn.ConnectError](err); ok && ctx.Err() == nil {
		err = fmt.Errorf("%w: check that PostgreSQL is up, and the URL's host and port", err)
	}
	_, _ = fmt.Fprintln(stderr, "relay:", strings.TrimPrefix(hidePasswords(service.Line(err)), "relay: "))
	return code
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "relay",
		Short: "Publish a PostgreSQL outbox to " + a.broker.Name + ", and operate it",
		Example: `  export DATABASE_URL=postgres://app@localhost/shop ` + a.broker.Example + `
  relay migrate
  relay run`,
		Version:       buildInfo().Version,
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.parsed = true
			if err := flagenv.Read(cmd.Flags(), a.getenv); err != nil {
				return mistake("%w", err)
			}
			return a.chooseOutboxes(cmd.Flags())
		},
	}
	root.SetFlagErrorFunc(a.broker.explainFlag)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.SetUsageTemplate(root.UsageTemplate() + exitCodes)
	a.bindCommon(root.PersistentFlags())
	root.AddCommand(
		a.migrateCommand(), a.runCommand(), a.forwardCommand(), a.statusCommand(), a.parkedCommand(), a.scheduledCommand(), a.anomaliesCommand(), a.traceCommand(),
		a.reconcileCommand(), a.replayCommand(), a.reprocessCommand(), a.eraseCommand(), a.doctorCommand(), a.repairCommand(), a.versionCommand(),
		a.pauseCommand(), a.resumeCommand(), a.readersCommand(), a.sagasCommand(),
	)
	return root
}

// exitError is an error with an exit code other than exitFailed.
type exitError struct {
	error
	code int
}

func mistake(format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), exitMistake}
}

func answerIsNo(format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), exitNo}
}

// A URL typed in the wrong place comes back quoted in an error about arguments.
var (
	urlPassword     = regexp.MustCompile(`(://[^:\s]*:)\S*@`)
	keywordPassword = regexp.MustCompile(`(?i)(password=)('[^']*'|[^\s&]*)`)
)

func hidePasswords(line string) string {
	line = urlPassword.ReplaceAllStringFunc(line, func(match string) string {
		if match == "://USER:PASSWORD@" {
			return match
		}
		return urlPassword.ReplaceAllString(match, "${1}***@")
	})
	return keywordPassword.ReplaceAllString(line, "${1}***")
}
