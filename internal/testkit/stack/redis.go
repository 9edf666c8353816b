package stack

import (
	"context"
	"net"
)

// StartRedis starts an empty Redis that saves nothing.
func StartRedis(ctx context.Context) (*Service, error) {
	program, err := findProgram("redis-server", "redis-server", "/usr/bin")
	if err != nil {
		return nil, err
	}
	dir, err := newTempDir("redis", nil)
	if err != nil {
		return nil, err
	}
	s := &Service{addr: FreeAddr(), dir: dir}
	s.url = "redis://" + s.addr
	command := Command{Path: program, Args: []string{"--bind", "127.0.0.1", "--port", PortOf(s.addr), "--save", ""}}
	return s.start(ctx, command, func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}
