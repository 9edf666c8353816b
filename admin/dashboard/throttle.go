package dashboard

import (
	"crypto/rand"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/pgonce/pgonce/internal/pace"
)

const (
	// An address may give freeGuesses wrong tokens at once, and then one every guessEvery.
	freeGuesses = 10
	guessEvery  = time.Second
	// maxTurnWait bounds the queue: a request whose turn is further off is refused.
	maxTurnWait  = 3 * time.Second
	maxAddresses = 10_000

	knownCookie = "pgonce_known_browser"
)

// throttle limits how fast one address can try tokens.
//
// Delaying only the wrong tokens would limit nothing, because a guesser could take
// any delay for a no and hang up. So once an address has used its free guesses, each
// of its tokens waits for a turn before it is compared, even the right one.
//
// Behind a proxy everybody has one address, and a guesser could take every turn. A
// browser that has given the right token before therefore gets a cookie, with which
// it skips the queue. The cookie grants nothing else.
type throttle struct {
	cookie string

	mu sync.Mutex
	// paidUntil is when each address will have all its free guesses back.
	paidUntil *simplelru.LRU[netip.Prefix, time.Time]
}

func newThrottle() *throttle {
	paidUntil, _ := simplelru.NewLRU[netip.Prefix, time.Time](maxAddresses, nil) // It fails only for a size below 1.
	return &throttle{cookie: rand.Text(), paidUntil: paidUntil}
}

// admit waits for the request's turn, and reports whether it may learn if its token is right.
func (t *throttle) admit(r *http.Request, right bool) bool {
	if t.knows(r) {
		return true
	}
	wait := t.takeTurn(networkOf(r.RemoteAddr), right, time.Now())
	return wait <= 0 || wait <= maxTurnWait && pace.Sleep(r.Context(), wait)
}

// takeTurn returns how long a token from the network must wait.
func (t *throttle) takeTurn(from netip.Prefix, right bool, now time.Time) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	until, _ := t.paidUntil.Get(from)
	if until.Before(now) {
		until = now
	}
	until = until.Add(guessEvery)
	wait := until.Sub(now) - freeGuesses*guessEvery
	// In a queue the right token takes a turn too. Otherwise the wait of the next
	// request would tell whether the one before it was right.
	if wait <= maxTurnWait && (!right || wait > 0) {
		t.paidUntil.Add(from, until)
	}
	return wait
}

func (t *throttle) knows(r *http.Request) bool {
	return slices.ContainsFunc(r.CookiesNamed(knownCookie), func(c *http.Cookie) bool {
		return subtle.ConstantTimeCompare([]byte(c.Value), []byte(t.cookie)) == 1
	})
}

// remember gives the cookie to a browser whose token was right.
func (t *throttle) remember(w http.ResponseWriter, r *http.Request) {
	if !t.knows(r) {
		http.SetCookie(w, &http.Cookie{Name: knownCookie, Value: t.cookie, HttpOnly: true, Secure: r.TLS != nil, SameSite: http.SameSiteLaxMode})
	}
}

// networkOf treats an IPv6 /64 as one address, because one machine commonly has all of it.
func networkOf(hostPort string) netip.Prefix {
	addrPort, _ := netip.ParseAddrPort(hostPort)
	addr := addrPort.Addr().Unmap()
	network, _ := addr.Prefix(min(addr.BitLen(), 64))
	return network
}
