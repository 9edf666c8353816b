package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/pgonce/pgonce/internal/pace"
	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// stopTimeout is twice what SIGTERM is promised to take, for a busy machine.
const stopTimeout = 20 * time.Second

// member is a relay, a consumer or a producer, through all its restarts.
type member struct {
	name    string
	command stack.Command
	// database has a proxy for each host in the member's URL, which only it uses.
	database proxies
	// kafka has, for a relay, a proxy for each broker, which only it uses.
	kafka proxies
	// fail is called if the process ends unasked.
	fail func(error)

	mu      sync.Mutex
	process *stack.Process // nil while the member is meant to be down
}

// proxies are failed together.
type proxies []*stack.Proxy

func (ps proxies) each(do func(*stack.Proxy)) {
	for _, p := range ps {
		do(p)
	}
}

func (ps proxies) close() (err error) {
	for _, p := range ps {
		err = errors.Join(err, p.Close())
	}
	return err
}

func (m *member) start() error {
	process, err := stack.StartProcess(m.command)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.process = process
	go func() {
		err := process.Wait(context.Background())
		if m.current() == process {
			m.fail(errors.Join(fmt.Errorf("%s ended by itself:\n%s", m.name, process.Output().Tail(20)), err))
		}
	}()
	return nil
}

func (m *member) current() *stack.Process {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.process
}

// end passes the process, if there is one, to how.
func (m *member) end(how func(*stack.Process) error) error {
	m.mu.Lock()
	process := m.process
	m.process = nil
	m.mu.Unlock()
	if process == nil {
		return nil
	}
	return how(process)
}

func (m *member) kill() error {
	return m.end(func(process *stack.Process) error { process.Kill(); return nil })
}

// stop sends SIGTERM and demands a clean exit.
func (m *member) stop() error {
	if err := m.endWith(syscall.SIGTERM); err != nil {
		return fmt.Errorf("%s did not exit with status 0 within %s of SIGTERM: %w", m.name, stopTimeout, err)
	}
	return nil
}

// dump ends the process with its goroutines' stacks in its log.
func (m *member) dump() { _ = m.endWith(syscall.SIGQUIT) }

func (m *member) endWith(signal syscall.Signal) error {
	return m.end(func(process *stack.Process) error {
		defer process.Kill()
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		if err := process.Signal(signal); err != nil {
			return err
		}
		err := process.Wait(ctx)
		if ctx.Err() != nil && process.Signal(syscall.SIGQUIT) == nil {
			// The stacks say what it was waiting for.
			select {
			case <-process.Done():
			case <-time.After(time.Second):
			}
		}
		return err
	})
}

// restart ends the member with end, and starts it again after a while.
func (m *member) restart(ctx context.Context, end func(*member) error, after time.Duration) error {
	if err := end(m); err != nil {
		return err
	}
	if !pace.Sleep(ctx, after) {
		return ctx.Err()
	}
	return m.start()
}

// freeze stops the process for a while, with its connections and locks.
func (m *member) freeze(ctx context.Context, length time.Duration) error {
	process := m.current()
	if err := process.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	pace.Sleep(ctx, length)
	return errors.Join(process.Signal(syscall.SIGCONT), ctx.Err())
}
