package stack

import (
	"context"
	"errors"
)

// Service is a throwaway server that keeps no data: PgBouncer or Redis.
type Service struct {
	addr    string
	url     string
	dir     *tempDir
	process *Process
}

func (s *Service) start(ctx context.Context, c Command, ready func(context.Context) error) (_ *Service, err error) {
	c.Dir = s.dir.path
	if s.process, err = StartProcess(c); err != nil {
		return nil, errors.Join(err, s.dir.remove())
	}
	if err := s.process.WaitReady(ctx, ready); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Addr returns the server's host:port.
func (s *Service) Addr() string { return s.addr }

// URL returns the URL that clients connect to.
func (s *Service) URL() string { return s.url }

// Process returns the server's process.
func (s *Service) Process() *Process { return s.process }

// Close kills the server.
func (s *Service) Close() error {
	s.process.Kill()
	return s.dir.remove()
}
