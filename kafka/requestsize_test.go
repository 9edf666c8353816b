package kafka

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
)

func TestRequestSizerSettlesAtWhatTheLinkCarries(t *testing.T) {
	t.Parallel()
	s, now := newRequestSizer(), time.Now()
	settle := func(latency time.Duration, bytesPerSecond int) int {
		for range 40 {
			size, _ := s.next(now)
			took := latency + time.Duration(size)*time.Second/time.Duration(bytesPerSecond)
			if now = now.Add(took); took > silenceAllowed(size, size) {
				s.timedOut(size)
			} else {
				s.answered(now, size, took, 0)
			}
		}
		return s.budget
	}
	require.Equal(t, largestRequestBytes, settle(time.Millisecond, 100<<20))
	require.InEpsilon(t, 80_000, settle(0, 10_000), 0.01)
	require.Equal(t, smallestRequestBytes, settle(0, 100))
	require.Equal(t, largestRequestBytes, settle(6*time.Second, 100<<20), "smaller requests do nothing for slow replicas")

	s.answered(now, 4<<20, 0, 4*requestTime)
	budget, pause := s.next(now)
	require.Equal(t, 1<<20, budget)
	require.Equal(t, 4*requestTime, pause)
}

func TestOnlySilenceEndsARequest(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		c := &conn{broker: sarama.NewBroker(""), cut: func() { _ = near.Close() }}
		socket := watchedSocket{near, c.moved}
		write := func() error {
			require.NoError(t, socket.SetWriteDeadline(time.Now().Add(networkTimeout)))
			_, err := socket.Write(make([]byte, 1<<20))
			return err
		}
		go func() {
			for range 64 {
				<-time.After(time.Second)
				_, _ = far.Read(make([]byte, 16<<10))
			}
		}()
		_, err := c.watch(context.Background(), networkTimeout, write)
		require.NoError(t, err)
		_, err = c.watch(context.Background(), networkTimeout, write)
		require.ErrorIs(t, err, errSilent)
	})
}
