package stack

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
)

type proxyMode int

const (
	forwarding proxyMode = iota
	down
	blackhole
	swallowing
)

// Proxy forwards TCP connections from a loopback port and fails them on
// request. Down, Blackhole and SwallowReplies each replace the one before, and
// last until Restore. Its methods are safe for concurrent use.
type Proxy struct {
	listener net.Listener
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	mu     sync.Mutex
	target string
	mode   proxyMode
	links  map[*link]struct{}
	traps  []trap
}

// link is one client's connection. Proxy.mu guards its flags.
type link struct {
	client, server net.Conn
	// damaged: bytes or a close were withheld, so the stream cannot resume.
	damaged bool
	// stranded: silent whatever the mode.
	stranded bool
	// sprung, if set, is closed when the next reply has been dropped.
	sprung chan struct{}
}

type trap struct {
	request []byte
	sprung  chan struct{}
}

// StartProxy starts a proxy for the server at target, a host:port, which need
// not be listening yet.
func StartProxy(target string) (*Proxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, fmt.Errorf("start a proxy: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &Proxy{target: target, listener: listener, cancel: cancel, links: map[*link]struct{}{}}
	p.workers.Go(func() {
		for {
			client, err := listener.Accept()
			if err == nil {
				p.workers.Go(func() { p.serve(ctx, client) })
			} else if pause(ctx) != nil {
				return
			}
		}
	})
	return p, nil
}

// Addr returns the host:port that clients connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Retarget sends new connections to another server. Current ones are not affected.
func (p *Proxy) Retarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// Down cuts every connection, and resets new ones as soon as they arrive.
func (p *Proxy) Down() {
	p.setMode(down)
	p.Cut()
}

// Cut closes every current connection. New ones are not affected.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		p.cut(l)
	}
}

// Blackhole discards everything in both directions, on current and new
// connections. Neither side learns that the other has closed.
func (p *Proxy) Blackhole() { p.setMode(blackhole) }

// SwallowReplies delivers what clients send and discards what the server sends.
func (p *Proxy) SwallowReplies() { p.setMode(swallowing) }

// Strand silences the current connections until Cut, Down or Close, while new
// ones work: a firewall that has forgotten its flows. Only a client's own
// timeout gets it out.
func (p *Proxy) Strand() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.stranded = true
	}
}

// DropReplyTo delivers the next client write that contains request, discards
// the server's next bytes on that connection, and cuts it. The channel is
// closed once that has happened. The match is exact: pgx ends a transaction
// with "commit\x00".
func (p *Proxy) DropReplyTo(request []byte) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := trap{request: bytes.Clone(request), sprung: make(chan struct{})}
	p.traps = append(p.traps, t)
	return t.sprung
}

// Restore forwards again, and forgets DropReplyTo calls that have not matched.
// It cuts the connections that lost bytes, except stranded ones.
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mode, p.traps = forwarding, nil
	for l := range p.links {
		if l.damaged && !l.stranded {
			p.cut(l)
		}
	}
}

// Close cuts every connection and frees the port.
func (p *Proxy) Close() error {
	p.cancel()
	err := p.listener.Close()
	p.Down()
	p.workers.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (p *Proxy) setMode(mode proxyMode) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mode = mode
}

// cut needs p.mu.
func (p *Proxy) cut(l *link) {
	_ = l.client.Close()
	_ = l.server.Close()
	delete(p.links, l)
}

func (p *Proxy) serve(ctx context.Context, client net.Conn) {
	l := p.connect(ctx, client)
	if l == nil {
		if tcp, ok := client.(*net.TCPConn); ok {
			_ = tcp.SetLinger(0)
		}
		_ = client.Close()
		return
	}
	var replies sync.WaitGroup
	replies.Go(func() { p.pump(l, l.server, l.client) })
	p.pump(l, l.client, l.server)
	replies.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut(l)
}

// connect returns nil if the client is to be refused.
func (p *Proxy) connect(ctx context.Context, client net.Conn) *link {
	p.mu.Lock()
	target := p.target
	p.mu.Unlock()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode == down || p.target != target || ctx.Err() != nil {
		_ = server.Close()
		return nil
	}
	l := &link{client: client, server: server}
	p.links[l] = struct{}{}
	return l
}

func (p *Proxy) pump(l *link, from, to net.Conn) {
	// buf begins with the end of the previous read, so that a request split
	// between two reads still matches.
	const overlap = 256
	buf := make([]byte, overlap+32<<10)
	kept := 0
	for {
		n, err := from.Read(buf[kept:])
		seen := buf[:kept+n]
		if n > 0 && p.admit(l, from, seen, kept) {
			_, err = to.Write(seen[kept:])
		}
		if err != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			if !p.withhold(l, from) {
				p.cut(l)
			}
			return
		}
		kept = copy(buf, seen[max(0, len(seen)-overlap):])
	}
}

// admit reports whether seen[kept:], just read, is to be forwarded.
func (p *Proxy) admit(l *link, from net.Conn, seen []byte, kept int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.withhold(l, from) {
		return false
	}
	if from == l.server {
		if l.sprung == nil {
			return true
		}
		p.cut(l)
		close(l.sprung)
		l.sprung = nil
		return false
	}
	for i, t := range p.traps {
		if l.sprung == nil && bytes.Contains(seen[min(kept, max(0, kept-len(t.request)+1)):], t.request) {
			l.sprung = t.sprung
			p.traps = slices.Delete(p.traps, i, i+1)
			break
		}
	}
	return true
}

// withhold reports whether what from sends is lost, and records the damage. It needs p.mu.
func (p *Proxy) withhold(l *link, from net.Conn) bool {
	lost := l.stranded || p.mode == blackhole || (p.mode == swallowing && from == l.server)
	l.damaged = l.damaged || lost
	return lost
}
