package dashboard

import (
	"context"
	"net/http"
	"strconv"
	"strings"
)

// overviewGroups is how many causes the overview lists.
const overviewGroups = 8

// outcomes has, for each action, its line in the log and what the overview says if it
// took some messages or none. N stands for how many.
var outcomes = map[string]struct{ log, some, none string }{
	"retried": {"parked messages retried", "Marked N for retry. The active relay or a running consumer takes it from here.",
		"Nothing was retried, so nothing has changed."},
	"discarded": {"parked messages discarded", "Discarded N. Anything that was held behind goes ahead.",
		"Nothing was discarded: no parked message matched."},
	"cancelled": {"scheduled events cancelled", "Cancelled N, which will never go out.",
		"Nothing was cancelled: the events have gone out, or were cancelled already."},
	"paused": {"consumer paused", "Paused. Every instance stops within 2 seconds; handlers that are running finish.",
		"That was paused already."},
	"resumed": {"consumer resumed", "Resumed. Every instance goes on within 2 seconds.",
		"That was not paused."},
	"queued": {"events queued to be reprocessed", "Queued N, which the running consumer now applies again.",
		"Nothing was queued: no event that the consumer has applied matches."},
}

type notice struct{ Class, Text string }

// noticeOf announces the action that led here. It is made from a number in the URL,
// never from text there, so that a forged link cannot put its own words on the page.
func noticeOf(r *http.Request) (n notice) {
	for name, outcome := range outcomes {
		switch took, err := strconv.ParseUint(r.FormValue(name), 10, 63); {
		case err != nil:
		case took == 0:
			n = notice{"warn", outcome.none}
		default:
			n = notice{"plain", strings.Replace(outcome.some, "N", count(int64(took)), 1)}
		}
	}
	switch {
	case r.Form.Has("left"):
		n = notice{"warn", n.Text + " Intercepted messages, and those that may have been applied before, stay as they are: open each to retry it."}
	case r.Form.Has("finished"):
		n = notice{"warn", "An earlier reprocess had been interrupted. It is now finished, and nothing else was done."}
	}
	return n
}

func (d *dashboard) overview(w http.ResponseWriter, r *http.Request) {
	current, overdue, err := d.monitor.read(r.Context())
	if err != nil {
		d.show(w, r, answer{}, err)
		return
	}
	top := current.Failures
	top.Groups = top.Groups[:min(len(top.Groups), overviewGroups)]
	d.show(w, r, answer{page: "overview", data: struct {
		*reading
		Verdict     verdict
		Overdue     bool
		TopFailures failures
		Done        notice
	}{current, current.verdict(), overdue, top, noticeOf(r)}}, nil)
}

// exactCounts has no verdict, because the page does not refresh.
func (d *dashboard) exactCounts(ctx context.Context, _ *http.Request) (answer, error) {
	return answer{page: "counts", data: takeSurvey(ctx, d.outboxes, true)}, ctx.Err()
}
