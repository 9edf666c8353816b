package dashboard

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

const (
	minToken = 16
	// refreshHeader marks the requests that live.js sends by itself.
	refreshHeader = "Pgonce-Refresh"
)

// access decides who is served.
type access struct {
	// digest is nil without a token. Comparing digests hides the token's length too.
	digest  []byte
	hosts   []string
	origins *http.CrossOriginProtection
	guesses *throttle
}

func newAccess(token string, hosts []string) (access, error) {
	a := access{origins: http.NewCrossOriginProtection(), guesses: newThrottle()}
	if token != "" {
		if token = strings.TrimSpace(token); len(token) < minToken {
			return a, fmt.Errorf("dashboard: Config.Token is too short: give %d random characters or more", minToken)
		}
		a.digest = digest(token)
	}
	for i, host := range hosts {
		if host = strings.TrimSpace(host); host == "" {
			continue
		}
		if !strings.Contains(host, "://") {
			host = "//" + host
		}
		u, err := url.Parse(host)
		if err != nil || u.Hostname() == "" || strings.Contains(u.Host, "*") {
			return a, fmt.Errorf("dashboard: Config.Hosts has no host name as item %d: give whole names, such as relay.example.com", i+1)
		}
		a.hosts = append(a.hosts, hostName(u.Host))
	}
	if len(a.hosts) > 0 && a.digest == nil {
		return a, errors.New("dashboard: Config.Hosts lets other machines in: set Config.Token too")
	}
	return a, nil
}

func digest(token string) []byte {
	sum := sha256.Sum256([]byte(token))
	return sum[:]
}

// admit reports whether r is to be served. If not, it has answered.
func (a access) admit(w http.ResponseWriter, r *http.Request) bool {
	status, why := a.refuse(r)
	switch {
	case status == 0:
		if a.digest != nil {
			a.guesses.remember(w, r)
		}
		return true
	case status == http.StatusTooManyRequests:
		w.Header().Set("Retry-After", "3")
	// A refresh with a token that has expired gets no challenge. That would open the
	// browser's dialog unasked, and keep from the page why its refresh has failed.
	case status == http.StatusUnauthorized && (r.Header.Get(refreshHeader) == "" || tokenOf(r) == ""):
		w.Header().Set("WWW-Authenticate", `Basic realm="pgonce", charset="UTF-8"`)
	}
	http.Error(w, why, status)
	return false
}

// refuse returns the status and reason with which to turn r away, or 0.
func (a access) refuse(r *http.Request) (status int, why string) {
	token := tokenOf(r)
	right := subtle.ConstantTimeCompare(a.digest, digest(token)) == 1
	switch {
	case a.digest == nil && !direct(r):
		return http.StatusForbidden, "Without a token the dashboard serves only this machine, over loopback and through no proxy. " +
			"Set one: ADMIN_TOKEN for the relay, Config.Token in Go."
	case a.digest != nil && token != "" && !a.guesses.admit(r, right):
		return http.StatusTooManyRequests, "Too many wrong tokens have come from your address. Try again in a few seconds."
	case a.digest != nil && !right:
		return http.StatusUnauthorized, "Give the token: as the password, with your own name as the user, or as a bearer token."
	case !a.allowsHost(hostName(r.Host)):
		return http.StatusForbidden, "The dashboard does not answer to this host name. Use localhost, or set a token and " +
			"list the name: ADMIN_HOSTS for the relay, Config.Hosts in Go."
	case a.origins.Check(r) != nil:
		return http.StatusForbidden, "The request comes from another site. Use the dashboard's own buttons."
	}
	return 0, ""
}

// allowsHost checks the Host header. That stops DNS rebinding, where another site
// points its own name at this server so that its scripts may read the page.
func (a access) allowsHost(host string) bool {
	if ip, err := netip.ParseAddr(host); err == nil {
		return a.digest != nil || ip.IsLoopback()
	}
	return host == "localhost" || slices.Contains(a.hosts, host)
}

// direct reports whether both ends of the connection are loopback, and no proxy
// has added a header that names another client.
func direct(r *http.Request) bool {
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip", "Via"} {
		if r.Header.Get(name) != "" {
			return false
		}
	}
	local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return ok && isLoopback(local.String()) && isLoopback(r.RemoteAddr)
}

func isLoopback(hostPort string) bool {
	addr, err := netip.ParseAddrPort(hostPort)
	return err == nil && addr.Addr().IsLoopback()
}

func hostName(hostPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostPort}).Hostname()), ".")
}

func tokenOf(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return strings.TrimSpace(password)
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}
