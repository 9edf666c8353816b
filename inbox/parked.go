package inbox

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/pgonce/pgonce/inbox/internal/state"
	"github.com/pgonce/pgonce/internal/detach"
	"github.com/pgonce/pgonce/internal/handling"
)

// No more than this waits for Config.OnParked.
const (
	mostNotices     = 10_000
	mostNoticeBytes = 64 << 20
)

// notifier calls Config.OnParked on a goroutine of its own, so that no worker waits for it.
type notifier struct {
	cfg     *Config
	log     *slog.Logger
	waiting chan notice
	bytes   atomic.Int64
	skipped sampler
}

type notice struct {
	Message
	reason string
	// reached is set in a notice that is about no message, and is closed when its turn comes.
	reached chan struct{}
}

// newNotifier returns nil if there is no callback. Its methods then do nothing.
func newNotifier(in *Inbox) *notifier {
	if in.cfg.OnParked == nil {
		return nil
	}
	return &notifier{cfg: &in.cfg, log: in.report.log, waiting: make(chan notice, mostNotices)}
}

// add takes note of the jobs whose parking has just committed.
func (n *notifier) add(ctx context.Context, jobs []*job) {
	if n == nil {
		return
	}
	for _, j := range jobs {
		if j.State != state.Parked {
			continue
		}
		parked := notice{Message: j.Item.Message, reason: j.Verdict.Reason}
		parked.Attempt = j.Attempts
		if n.bytes.Add(parked.size()) <= mostNoticeBytes {
			select {
			case n.waiting <- parked:
				continue
			default:
			}
		}
		n.bytes.Add(-parked.size())
		n.skip(ctx, &parked, "too many are waiting for it")
	}
}

func (p *notice) size() int64 {
	size := len(p.Payload)
	for name, value := range p.Headers {
		size += len(name) + len(value)
	}
	return int64(size)
}

// start makes the calls until stop has been called and none is waiting. Once
// drain is done, the rest are skipped.
func (n *notifier) start(drain context.Context) (stop func()) {
	if n == nil {
		return func() {}
	}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			select {
			case parked := <-n.waiting:
				n.call(drain, &parked)
			case <-stopping:
				if len(n.waiting) == 0 {
					return
				}
			}
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}

func (n *notifier) call(ctx context.Context, parked *notice) {
	if parked.reached != nil {
		close(parked.reached)
		return
	}
	defer n.bytes.Add(-parked.size())
	if ctx.Err() != nil {
		n.skip(ctx, parked, errStopping.Error())
		return
	}
	ctx = handling.WithTenant(withBaggage(withProducer(ctx, &parked.Message), &parked.Message), parked.Tenant)
	ctx, cancel := context.WithTimeout(ctx, n.cfg.Timeout)
	defer cancel()
	_, err := detach.Call(ctx, abandonAfter, func() (struct{}, error) {
		n.cfg.OnParked(ctx, parked.Message, parked.reason)
		return struct{}{}, nil
	})
	if err != nil {
		n.log.ErrorContext(ctx, "Config.OnParked failed; the message stays parked", naming(&parked.Message, "error", describe(err))...)
	}
}

func (n *notifier) skip(ctx context.Context, parked *notice, why string) {
	if unlogged, ok := n.skipped.allow(time.Now()); ok {
		n.log.ErrorContext(ctx, "Config.OnParked is not called for a parked message: "+why, naming(&parked.Message, "unlogged", unlogged)...)
	}
}
