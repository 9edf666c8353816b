package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// operatorName is the application name of the run's own sessions.
const operatorName = "operator"

// site is the producer's or the consumer's database: a primary, a synchronous
// standby, and the two usual ways for a client to find the primary. Some members
// name both servers in their URL. The others go through PgBouncer, and keep their
// connections to it when the server behind it changes.
//
// All of a site's faults are on one track, so only one at a time changes its servers.
type site struct {
	name string
	// count returns how many messages the database, or a copy of it, has committed or applied.
	count func(context.Context, *pgxpool.Pool) (int64, error)

	primary *stack.Postgres
	// primaryCloser removes the primary, which may have begun as a standby.
	primaryCloser io.Closer
	standby       *stack.Standby
	// front always leads to the primary, like a virtual IP address. PgBouncer and pool use it.
	front   *stack.Proxy
	bouncer *stack.Service
	pool    *pgxpool.Pool

	// direct names the members whose URL has two hosts, and hosts has their proxies
	// for the first and for the second. The servers take turns at being primaryHost.
	direct      []string
	hosts       [2]proxies
	primaryHost int
	// pooled has the proxies of the members behind PgBouncer.
	pooled proxies

	// history is locked by a fault that undoes commits, and read-locked while the
	// operator frees a parked key. Otherwise the fault could undo the operator's
	// retry, and the key would rightly stay parked for good.
	history sync.RWMutex
}

// start starts the servers. Call close even if it fails.
func (s *site) start(ctx context.Context, pgBouncer bool) (err error) {
	// Faults kill processes and never the machine, so fsync would save no commit. It
	// would only slow each new standby, which syncs every file of its copy.
	s.primary, err = stack.StartPostgres(ctx, stack.PostgresOptions{NoFsync: true, Settings: map[string]string{
		// Frequent checkpoints keep crash recovery as short at the end of a run as at its start.
		"checkpoint_timeout": "30s",
		"shared_buffers":     "256MB",
	}})
	if err != nil {
		return err
	}
	s.primaryCloser = s.primary
	if s.front, err = stack.StartProxy(s.primary.Addr()); err != nil {
		return err
	}
	if s.pool, err = pgxpool.New(context.WithoutCancel(ctx), s.url(operatorName, s.front.Addr())+"&pool_max_conns=8"); err != nil {
		return err
	}
	if pgBouncer {
		if s.bouncer, err = stack.StartPgBouncer(ctx, urlOf(s.pool)); err != nil {
			return fmt.Errorf("start PgBouncer (--pgbouncer=false does without it): %w", err)
		}
	}
	return s.addStandby(ctx)
}

// keepPgBouncer replaces a PgBouncer that has ended, as a service manager would,
// and tells its last words. Versions 1.18 to 1.20 can crash on a cancel request.
func (s *site) keepPgBouncer(ctx context.Context, say func(format string, args ...any)) error {
	for s.bouncer != nil {
		select {
		case <-ctx.Done():
			return nil
		case <-s.bouncer.Process().Done():
		}
		say("the %s's PgBouncer has ended, and is started again:\n%s", s.name, s.bouncer.Process().Output().Tail(3))
		if err := s.bouncer.Close(); err != nil {
			return err
		}
		s.bouncer = nil
		// It is ready only when the database is, and a fault may keep that down for a while.
		next, err := stack.StartPgBouncer(ctx, urlOf(s.pool))
		if err != nil {
			return fmt.Errorf("start the %s's PgBouncer again: %w", s.name, err)
		}
		s.bouncer = next
		s.pooled.each(func(p *stack.Proxy) { p.Retarget(next.Addr()) })
	}
	return nil
}

// url returns the database's URL for a client that finds it at addrs.
func (s *site) url(client string, addrs ...string) string {
	u, _ := url.Parse(s.primary.URL()) // The stack has made it.
	u.Host = strings.Join(addrs, ",")
	return u.String() + "&application_name=" + client
}

// admit returns a member's URL, and the proxies that it leads through.
func (s *site) admit(member string, pooled bool) (string, proxies, error) {
	const poolSize = "&pool_max_conns=12"
	if pooled {
		proxy, err := stack.StartProxy(s.bouncer.Addr())
		if err != nil {
			return "", nil, err
		}
		s.pooled = append(s.pooled, proxy)
		return s.url(member, proxy.Addr()) + poolSize, proxies{proxy}, nil
	}
	var own proxies
	for host, addr := range []string{s.primary.Addr(), s.standby.Addr()} {
		proxy, err := stack.StartProxy(addr)
		if err != nil {
			return "", nil, err
		}
		own, s.hosts[host] = append(own, proxy), append(s.hosts[host], proxy)
	}
	s.direct = append(s.direct, member)
	return s.url(member, own[0].Addr(), own[1].Addr()) + "&target_session_attrs=read-write" + poolSize, own, nil
}

// addStandby gives the primary a new synchronous standby, at the host that is free.
func (s *site) addStandby(ctx context.Context) (err error) {
	if s.standby, err = s.primary.StartStandby(ctx); err != nil {
		return err
	}
	s.hosts[1-s.primaryHost].each(func(p *stack.Proxy) { p.Retarget(s.standby.Addr()) })
	if err := s.standby.SetSynchronous(ctx, true); err != nil {
		return err
	}
	// The commits before that did not wait, and a failover may come at once.
	return s.standby.CatchUp(ctx)
}

// handOver makes the standby the primary by calling promote. The old primary is
// left as it is until meanwhile has returned, and is then replaced with a new standby.
func (s *site) handOver(ctx context.Context, promote, meanwhile func(context.Context) error) error {
	// There must be a primary even if the run has failed by now, for the checker.
	if err := promote(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	old := s.primaryCloser
	s.primary, s.primaryCloser, s.standby, s.primaryHost = s.standby.Postgres, s.standby, nil, 1-s.primaryHost
	s.front.Retarget(s.primary.Addr())
	s.front.Cut()
	s.pool.Reset()
	if err := errors.Join(meanwhile(ctx), old.Close()); err != nil {
		return err
	}
	return s.addStandby(ctx)
}

// replacePrimary crashes the primary for good, and hands over.
func (s *site) replacePrimary(ctx context.Context, promote func(context.Context) error) error {
	if err := s.primary.Crash(); err != nil {
		return err
	}
	return s.handOver(ctx, promote, func(context.Context) error { return nil })
}

// open connects to one of the servers as its superuser. The caller closes the pool.
func (s *site) open(ctx context.Context, server *stack.Postgres) (*pgxpool.Pool, error) {
	return pgxpool.New(ctx, server.AdminURL(s.pool.Config().ConnConfig.Database)+"&application_name="+operatorName)
}

func (s *site) close() error {
	if s.pool != nil {
		s.pool.Close()
	}
	err := errors.Join(s.hosts[0].close(), s.hosts[1].close(), s.pooled.close())
	if s.bouncer != nil {
		err = errors.Join(err, s.bouncer.Close())
	}
	if s.front != nil {
		err = errors.Join(err, s.front.Close())
	}
	if s.standby != nil {
		err = errors.Join(err, s.standby.Close())
	}
	if s.primaryCloser != nil {
		err = errors.Join(err, s.primaryCloser.Close())
	}
	return err
}
