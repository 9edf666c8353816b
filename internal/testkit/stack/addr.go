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

// reservations holds the sockets that reserve ports, so that the garbage collector does not close them.
var reservations sync.Map

// FreeAddr returns a loopback host:port that nothing listens on, and that FreeAddr
// gives to no one else, in any process, while this process runs. It panics if loopback has none.
func FreeAddr() string {
	var err error
	for range 1000 {
		addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(firstPort+rand.IntN(portCount)))
		if err = reserve(addr); err == nil {
			return addr
		}
	}
	panic("no free port on loopback: " + err.Error())
}

// reserve takes the UDP port of the same number. That leaves the TCP port to its
// server, which may need seconds to bind it, and keeps the tests of other packages,
// which run as other processes, from choosing it meanwhile.
func reserve(addr string) error {
	reservation, err := net.ListenPacket("udp", addr)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return errors.Join(err, reservation.Close())
	}
	reservations.Store(addr, reservation)
	return listener.Close()
}

// PortOf returns the port of a host:port.
func PortOf(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}
