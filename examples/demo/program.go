package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

const (
	orderService = "github.com/pgonce/pgonce/examples/order-service"
	stockService = "github.com/pgonce/pgonce/examples/stock-service"
	relayProgram = "github.com/pgonce/pgonce/cmd/relay"
)

func buildPrograms(ctx context.Context) error {
	for _, pkg := range []string{orderService, stockService, relayProgram} {
		if _, err := stack.Build(ctx, pkg); err != nil {
			return err
		}
	}
	return nil
}

// program is one of the shop's processes. It can start again at the same address.
type program struct {
	name, pkg, addr string
	args, env       []string
	process         *stack.Process
}

func (p *program) url() string { return "http://" + p.addr }

// launch starts the program and does not wait for it.
func (p *program) launch(ctx context.Context) error {
	path, err := stack.Build(ctx, p.pkg)
	if err != nil {
		return err
	}
	// The user's settings and credentials are for other servers.
	var env []string
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "KAFKA_") || strings.HasPrefix(name, "PGONCE_") || strings.HasPrefix(name, "ADMIN_") {
			env = append(env, name+"=")
		}
	}
	env = append(env, "HTTP_ADDR="+p.addr, "ADMIN_ADDR="+p.addr, "STUCK_AFTER=", "STOCK_DATABASE_URL=")
	p.process, err = stack.StartProcess(stack.Command{Path: path, Args: p.args, Env: append(env, p.env...)})
	return err
}

func (p *program) awaitReady(ctx context.Context) error {
	return p.process.WaitReady(ctx, func(ctx context.Context) error {
		return p.call(ctx, http.MethodGet, "/readyz", nil, nil)
	})
}

func (p *program) start(ctx context.Context) error {
	if err := p.launch(ctx); err != nil {
		return err
	}
	return p.awaitReady(ctx)
}

// stop sends SIGTERM, and fails unless the program exits 0 within 10 seconds.
func (p *program) stop(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := p.process.Stop(ctx); err != nil {
		return fmt.Errorf("stop %s: %w\n%s", p.name, err, p.process.Output().Tail(20))
	}
	return nil
}

func (p *program) alive() error {
	select {
	case <-p.process.Done():
		return fmt.Errorf("%s has ended by itself:\n%s", p.name, p.process.Output().Tail(20))
	default:
		return nil
	}
}

var client = &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: customers}}

// call sends request as JSON, and decodes a successful answer into answer. Either may be nil.
func (p *program) call(ctx context.Context, method, path string, request, answer any) (err error) {
	var body []byte
	if request != nil {
		if body, err = json.Marshal(request); err != nil {
			return err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, p.url()+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := client.Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return err
	}
	if response.StatusCode >= 300 {
		return fmt.Errorf("%s answers %s %s with %s: %s", p.name, method, path, response.Status, bytes.TrimSpace(body))
	}
	if answer == nil {
		return nil
	}
	return json.Unmarshal(body, answer)
}
