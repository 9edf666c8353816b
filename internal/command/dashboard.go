package command

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/pflag"

	"github.com/pgonce/pgonce/admin/dashboard"
	"github.com/pgonce/pgonce/internal/flagenv"
)

const dashboardOff = "the dashboard is off, because ADMIN_ADDR is not a loopback address and there is no token: " +
	"set ADMIN_TOKEN or ADMIN_TOKEN_FILE to 16 random characters or more"

// dashboardOptions has no flag for the token itself, because a command line is public.
type dashboardOptions struct{ tokenFile, hosts, metricsURLs string }

func (o *dashboardOptions) bind(flags *pflag.FlagSet) {
	flags.StringVar(&o.tokenFile, "admin-token-file", "", "a file with the dashboard's token; or put the token in $ADMIN_TOKEN")
	flags.StringVar(&o.hosts, "admin-hosts", "", "the dashboard's host names besides localhost, separated by commas")
	flags.StringVar(&o.metricsURLs, "consumer-metrics-urls", "", "the consumers' /metrics, for the dashboard's duplicates, separated by commas")
	flagenv.Bind(flags, "admin-token-file", "ADMIN_TOKEN_FILE", "admin-hosts", "ADMIN_HOSTS", "consumer-metrics-urls", "CONSUMER_METRICS_URLS")
}

// handler returns what to serve at / on addr. token is the value of ADMIN_TOKEN.
func (o *dashboardOptions) handler(newPage func(dashboard.Config) (http.Handler, error), addr net.Addr, token string, log *slog.Logger) (http.Handler, error) {
	token, err := o.token(strings.TrimSpace(token))
	if err != nil {
		return nil, err
	}
	page, err := newPage(dashboard.Config{Token: token, Hosts: items(o.hosts), ConsumerMetrics: items(o.metricsURLs), Logger: log})
	if err != nil {
		return nil, mistake("%s", strings.NewReplacer("dashboard: ", "", "Config.Token", "ADMIN_TOKEN (or ADMIN_TOKEN_FILE)",
			"Config.Hosts", "ADMIN_HOSTS", "Config.ConsumerMetrics", "CONSUMER_METRICS_URLS").Replace(err.Error()))
	}
	// The address is open to other machines. Even a request from loopback may then
	// come from outside, through a sidecar proxy, so the token is required.
	if tcp, ok := addr.(*net.TCPAddr); token == "" && (!ok || !tcp.IP.IsLoopback()) {
		log.Info(dashboardOff)
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { http.Error(w, dashboardOff, http.StatusForbidden) }), nil
	}
	return page, nil
}

// token never quotes the file's name, which may be the token, given by mistake.
func (o *dashboardOptions) token(given string) (string, error) {
	const maxFile = 4096
	if o.tokenFile == "" {
		return given, nil
	}
	if given != "" {
		return "", mistake("both ADMIN_TOKEN and ADMIN_TOKEN_FILE are set: keep one")
	}
	var content []byte
	file, err := os.Open(o.tokenFile)
	if err == nil {
		defer file.Close()
		content, err = io.ReadAll(io.LimitReader(file, maxFile+1))
	}
	if err != nil {
		return "", mistake("cannot read ADMIN_TOKEN_FILE (%w): give the path of a file that holds the token", errors.Unwrap(err))
	}
	token := strings.TrimSpace(string(content))
	if token == "" || len(content) > maxFile || strings.ContainsFunc(token, unicode.IsControl) {
		return "", mistake("ADMIN_TOKEN_FILE holds no token: write one line of 16 random characters or more")
	}
	return token, nil
}

func items(list string) []string { return strings.Fields(strings.ReplaceAll(list, ",", " ")) }
