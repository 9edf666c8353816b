package kafka

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"
	"github.com/rcrowley/go-metrics"
)

// conn is one connection to a broker, used by one request at a time.
type conn struct {
	broker *sarama.Broker
	dialer dialer
	cut    context.CancelFunc
	// onProgress is called whenever bytes have moved, in either direction.
	onProgress atomic.Pointer[func()]

	used time.Time
	// A broker that throttles a request reads nothing more from its connection until mutedUntil.
	mutedUntil time.Time
}

// openConn returns a connection that has passed TLS and SASL, and lasts until life ends.
func openConn(ctx, life context.Context, config *Config, addr string) (*conn, error) {
	life, cut := context.WithCancel(life)
	c := &conn{broker: sarama.NewBroker(addr), dialer: dialer{life: life, tls: config.TLS}, cut: cut}
	_, err := c.watch(ctx, networkTimeout, func() error {
		settings, err := config.sarama(life)
		if err != nil {
			return err
		}
		settings.Net.Proxy.Dialer, settings.MetricRegistry = c, noMetrics{settings.MetricRegistry}
		if err := c.broker.Open(settings); err != nil {
			return err
		}
		_, err = c.broker.Connected() // Open only starts the work. This waits for it.
		return err
	})
	return c, err
}

// watch runs exchange, and cuts it short if ctx ends or no byte moves for
// maxSilence. Unless it reports the connection intact, it has closed it.
func (c *conn) watch(ctx context.Context, maxSilence time.Duration, exchange func() error) (intact bool, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(maxSilence, func() { cancel(fmt.Errorf("%w within %s", errSilent, maxSilence)) })
	defer silence.Stop()
	c.onProgress.Store(new(func() { silence.Reset(maxSilence) }))

	stop := context.AfterFunc(ctx, c.close)
	err = exchange()
	if intact = stop() && err == nil; !intact {
		c.close()
	}
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return intact, err
}

func (c *conn) close() {
	c.cut()
	_ = c.broker.Close()
}

// Dial is called by sarama.
func (c *conn) Dial(network, addr string) (net.Conn, error) {
	socket, err := c.dialer.Dial(network, addr)
	if err != nil {
		return nil, err
	}
	return watchedSocket{socket, c.moved}, nil
}

func (c *conn) moved() { (*c.onProgress.Load())() }

// watchedSocket reports progress, and ignores sarama's deadlines, which would
// end a large request on a narrow link however steadily it moves.
type watchedSocket struct {
	net.Conn
	moved func()
}

func (watchedSocket) SetReadDeadline(time.Time) error  { return nil }
func (watchedSocket) SetWriteDeadline(time.Time) error { return nil }

func (s watchedSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.moved()
	}
	return n, err
}

func (s watchedSocket) Write(p []byte) (written int, err error) {
	for piece := range slices.Chunk(p, 128<<10) {
		n, err := s.Conn.Write(piece)
		if written += n; err != nil {
			return written, err
		}
		s.moved()
	}
	return written, nil
}

// noMetrics keeps sarama from measuring what nobody reads. Its histograms would
// take about 50 kB for each topic on each connection.
type noMetrics struct{ metrics.Registry }

func (r noMetrics) GetOrRegister(name string, metric any) any {
	switch metric.(type) {
	case func() metrics.Histogram:
		return metrics.NilHistogram{}
	case func() metrics.Meter:
		return metrics.NilMeter{}
	}
	return r.Registry.GetOrRegister(name, metric)
}
