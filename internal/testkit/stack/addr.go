package stack

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// Ports come from below the kernel's ephemeral range, so that no outgoing
// connection takes one before its server binds it, or while that server is down.
const firstPort, portCount = 12000, 20000

var portsHandedOut sync.Map

// FreeAddr returns a loopback host:port that nothing listens on and that this
// process has not been given before. It panics if loopback has none.
func FreeAddr() string {
	err := errors.New("every port was handed out")
	for range 1000 {
		port := firstPort + rand.IntN(portCount)
		if _, taken := portsHandedOut.LoadOrStore(port, true); taken {
			continue
		}
		addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(port))
		if err = tryListen(addr); err == nil {
			return addr
		}
	}
	panic("no free port on loopback: " + err.Error())
}

// PortOf returns the port of a host:port.
func PortOf(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}

func tryListen(addr string) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	return listener.Close()
}
