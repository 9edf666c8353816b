package stack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	startTimeout = 3 * time.Minute
	stopTimeout  = 30 * time.Second
	pollInterval = 50 * time.Millisecond
)

// Command describes a program to start.
type Command struct {
	Path string
	Args []string
	// Env holds NAME=value pairs that are added to this process's environment.
	// DATABASE_URL and KAFKA_BROKERS are never inherited.
	Env []string
	// Dir is the working directory. The default is this process's.
	Dir string
	// Log, if set, also receives everything that the program prints.
	Log io.Writer

	user *syscall.Credential
	// orphanSignal names the signal that ends the program when its owner dies.
	// The default is KILL.
	orphanSignal string
}

// Process is a started program. Its methods are safe for concurrent use.
type Process struct {
	cmd    *exec.Cmd
	output Output
	done   chan struct{}
	err    error
}

// StartProcess starts a program that ends, at the latest, with this process.
// It has a process group of its own, so a terminal's Ctrl-C reaches only its owner.
func StartProcess(c Command) (*Process, error) {
	cmd := exec.Command(c.Path, c.Args...)
	p := &Process{cmd: cmd, done: make(chan struct{})}
	cmd.Dir = c.Dir
	cmd.Env = append(slices.DeleteFunc(cmd.Environ(), func(pair string) bool {
		return strings.HasPrefix(pair, "DATABASE_URL=") || strings.HasPrefix(pair, "KAFKA_BROKERS=")
	}), c.Env...)
	cmd.Stdout = &p.output
	if c.Log != nil {
		cmd.Stdout = io.MultiWriter(&p.output, c.Log)
	}
	cmd.Stderr = cmd.Stdout
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: c.user}
	cmd.WaitDelay = 5 * time.Second
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start %s: %w", p.name(), err)
	}
	dismiss, err := guard(`kill -s "$1" -- "-$2"`, cmp.Or(c.orphanSignal, "KILL"), strconv.Itoa(p.PID()))
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return nil, err
	}
	go func() {
		p.err = cmd.Wait()
		dismiss()
		close(p.done)
	}()
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Output returns the end of what the program has printed, on both streams.
func (p *Process) Output() *Output { return &p.output }

// Done is closed when the program has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Signal sends sig to the program.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Kill sends SIGKILL to the program and its process group, and returns when
// the program has ended. It does nothing to one that already has.
func (p *Process) Kill() {
	if p.running() {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL)
	}
	<-p.done
}

// Wait returns nil if the program exits with status 0, an *exec.ExitError if it
// ends otherwise, and the context's error if that ends first.
func (p *Process) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Stop sends SIGTERM and returns what Wait does. If the context ends first, it
// kills the program.
func (p *Process) Stop(ctx context.Context) error { return p.stopWith(ctx, syscall.SIGTERM) }

func (p *Process) stopWith(ctx context.Context, sig os.Signal) error {
	defer p.Kill()
	if err := p.Signal(sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return p.Wait(ctx)
}

// WaitReady calls check until it returns nil. It gives up, quoting the
// program's last lines, when the program or the context ends, or after three minutes.
func (p *Process) WaitReady(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		err := check(ctx)
		if !p.running() {
			return fmt.Errorf("%s ended before it was ready (%s):\n%s", p.name(), p.cmd.ProcessState, p.output.Tail(30))
		}
		if err == nil {
			return nil
		}
		if cause := pause(ctx); cause != nil {
			return fmt.Errorf("%s is not ready: %w: %w\n%s", p.name(), cause, err, p.output.Tail(30))
		}
	}
}

func (p *Process) name() string { return filepath.Base(p.cmd.Path) }

func (p *Process) running() bool {
	if p == nil {
		return false
	}
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// run runs a program to its end.
func run(ctx context.Context, c Command) error {
	p, err := StartProcess(c)
	if err != nil {
		return err
	}
	defer p.Kill()
	if err := p.Wait(ctx); err != nil {
		return fmt.Errorf("%s: %w\n%s", p.name(), err, p.output.Tail(30))
	}
	return nil
}

func pause(ctx context.Context) error {
	select {
	case <-time.After(pollInterval):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
