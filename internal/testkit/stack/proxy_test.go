package stack_test

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

// proxied is a proxy before a listener, so that a test holds both ends of each connection.
type proxied struct {
	*stack.Proxy
	t        *testing.T
	listener net.Listener
}

func newProxied(t *testing.T) proxied {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return proxied{testenv.Proxy(t, listener.Addr().String()), t, listener}
}

// connect returns both ends of a connection that has carried bytes each way.
func (p proxied) connect() (client, server net.Conn) {
	client, err := net.Dial("tcp", p.Addr())
	require.NoError(p.t, err)
	server, err = p.listener.Accept()
	require.NoError(p.t, err)
	p.t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	requireDelivered(p.t, client, server, "hello")
	requireDelivered(p.t, server, client, "welcome")
	return client, server
}

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	require.NoError(t, err)
}

func requireDelivered(t *testing.T, from, to net.Conn, text string) {
	t.Helper()
	send(t, from, text)
	got := make([]byte, len(text))
	require.NoError(t, to.SetReadDeadline(time.Now().Add(testenv.Patience)))
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.Equal(t, text, string(got))
}

func readWithin(t *testing.T, conn net.Conn, limit time.Duration) error {
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(limit)))
	_, err := conn.Read(make([]byte, 1))
	return err
}

// requireSilent has to wait for a duration: silence is the absence of any event.
func requireSilent(t *testing.T, conn net.Conn) {
	t.Helper()
	require.ErrorIs(t, readWithin(t, conn, 300*time.Millisecond), os.ErrDeadlineExceeded)
}

func requireCut(t *testing.T, conn net.Conn) {
	t.Helper()
	err := readWithin(t, conn, testenv.Patience)
	require.Error(t, err)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestProxyDownCutsAndRefuses(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	client, server := p.connect()
	p.Down()
	requireCut(t, client)
	requireCut(t, server)
	// The reset may come before or after the dial returns.
	if refused, err := net.Dial("tcp", p.Addr()); err == nil {
		defer refused.Close()
		requireCut(t, refused)
	}
}

func TestProxyForwardsAgainOnceRestored(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	p.Down()
	p.DropReplyTo([]byte("hello"))
	p.Restore()
	client, server := p.connect()
	require.NoError(t, client.Close())
	requireCut(t, server)
}

func TestProxyRetargetsOnlyNewConnections(t *testing.T) {
	t.Parallel()
	p, other := newProxied(t), newProxied(t)
	client, server := p.connect()
	p.Retarget(other.listener.Addr().String())
	p.listener = other.listener
	p.connect()
	requireDelivered(t, client, server, "still the first server")
}

func TestProxyBlackholeHidesBytesAndCloses(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	client, server := p.connect()
	idleClient, idleServer := p.connect()
	p.Blackhole()
	send(t, server, "lost")
	requireSilent(t, client)
	send(t, client, "lost")
	require.NoError(t, client.Close())
	requireSilent(t, server)
	p.Restore()
	requireCut(t, server)
	requireDelivered(t, idleClient, idleServer, "nothing was lost here")
}

func TestProxySwallowsOnlyReplies(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	client, server := p.connect()
	p.SwallowReplies()
	requireDelivered(t, client, server, "request")
	send(t, server, "reply")
	requireSilent(t, client)
}

func TestProxyStrandsOnlyCurrentConnections(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	client, server := p.connect()
	p.Strand()
	send(t, client, "lost")
	p.connect()
	p.Restore()
	requireSilent(t, server)
	p.Cut()
	requireCut(t, client)
}

func TestProxyDropsOneReplyToASplitRequest(t *testing.T) {
	t.Parallel()
	p := newProxied(t)
	client, server := p.connect()
	requireDelivered(t, client, server, "commit")
	dropped := p.DropReplyTo([]byte("commit"))
	requireDelivered(t, client, server, "begin")
	requireDelivered(t, server, client, "begun")
	requireDelivered(t, client, server, "com")
	requireDelivered(t, client, server, "mit")
	send(t, server, "done")
	requireCut(t, client)
	<-dropped

	client, server = p.connect()
	requireDelivered(t, client, server, "commit")
	requireDelivered(t, server, client, "done")
}
