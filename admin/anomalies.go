package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// Anomaly is a time that something outside pgonce broke one of its promises. The
// relay or the consumer that noticed it wrote it down, and it stays until
// [Admin.ClearAnomalies] takes it.
type Anomaly struct {
	// Kind is one of:
	//   - "skipped": records left the broker, or an outbox, before the consumer had read them;
	//   - "mismatch": a message had the identity of an earlier one, but another payload;
	//   - "rewind": the relay or a reader found the outbox back at an earlier state.
	Kind      string    `json:"kind"`
	NoticedAt time.Time `json:"noticed_at"`
	Database  string    `json:"database"`
	// Consumer and Topic are empty for a rewind.
	Consumer string `json:"consumer,omitempty"`
	Topic    string `json:"topic,omitempty"`
	// Detail says what happened, for people.
	Detail string `json:"detail"`

	// Records is how many were skipped, or 0 where nobody can know.
	Records int64 `json:"records,omitempty"`

	// The rest names the message of a mismatch.
	ID         string `json:"id,omitempty"`
	Source     string `json:"source,omitempty"`
	Type       string `json:"type,omitempty"`
	BizID      string `json:"biz_id,omitempty"`
	Occurrence string `json:"occurrence,omitempty"`
	Tenant     string `json:"tenant,omitempty"`
	Key        string `json:"key,omitempty"`
}

// AnomalyGroup sums up the anomalies of one kind, consumer and topic.
type AnomalyGroup struct {
	Kind     string `json:"kind"`
	Database string `json:"database"`
	Consumer string `json:"consumer,omitempty"`
	Topic    string `json:"topic,omitempty"`
	// Count is of skipped records, of mismatches or of rewinds.
	Count int64 `json:"count"`
	// More says that Count may be too low: nobody knows how many records a loss
	// took, or the consumer has over 10,000 mismatches, where counting stops.
	More bool `json:"more"`
	// Since is when the first was noticed.
	Since time.Time `json:"since"`
	// NextStep says what an operator should do.
	NextStep string `json:"next_step"`
}

// AnomalySelector chooses the anomalies that match all of its fields that are set.
type AnomalySelector struct {
	// Only a mismatch has a BizID or a Tenant, and a rewind has nothing but a Kind.
	Kind, Consumer, Topic, BizID, Tenant string
	// All must be set to clear with none of the fields above.
	All bool
}

const (
	kindSkipped  = "skipped"
	kindMismatch = "mismatch"
	kindRewind   = "rewind"

	// mismatchesCounted keeps Status cheap while a producer reuses a biz ID for every message.
	mismatchesCounted = 10_000
)

// nextSteps has every kind of anomaly, with what an operator should do about it.
var nextSteps = map[string]string{
	kindSkipped: "Records were deleted unread. If the outbox still has them, send them again with `relay reconcile --consumer NAME --repair`, or else ask their producer to. " +
		"Then run `relay anomalies clear skipped --consumer NAME`.",
	kindMismatch: "A producer used one biz ID for different payloads, and the later ones were skipped or parked. See `relay anomalies list mismatch`, " +
		"and give each operation a biz ID of its own. Then run `relay anomalies clear mismatch --consumer NAME`.",
	kindRewind: "The outbox's database went back, so consumers may have applied events whose business rows are gone. " +
		"Compare their data with the producer's. Then run `relay anomalies clear rewind`.",
}

// anomalyTables returns a database's table of one kind, or of each for "".
func (a *Admin) anomalyTables(s store, kind string) []operatordb.Anomalies {
	tables := []operatordb.Anomalies{s.inboxes().Skipped(), s.inboxes().Mismatches()}
	if s == a.own { // The outbox in a consumer's database is not this Admin's.
		tables = append(tables, s.outbox().Rewinds())
	}
	return slices.DeleteFunc(tables, func(t operatordb.Anomalies) bool { return kind != "" && kind != t.Kind })
}

func (a *Admin) anomalyGroups(ctx context.Context, s store) (all []AnomalyGroup, err error) {
	for _, table := range a.anomalyTables(s, "") {
		groups, err := table.Groups(ctx, mismatchesCounted)
		if err != nil {
			return nil, err
		}
		for _, g := range groups {
			g.NextStep = nextSteps[g.Kind]
			all = append(all, AnomalyGroup(g))
		}
	}
	return all, nil
}

// resolve returns the kind's name in its plain form, and the rest as the tables hold it.
func (s AnomalySelector) resolve() (kind string, chosen operatordb.Selector, err error) {
	kind = strings.ToLower(strings.TrimSpace(s.Kind))
	if s.Kind != "" && nextSteps[kind] == "" {
		return "", chosen, invalid("%.80q is no kind of anomaly: give skipped, mismatch or rewind", s.Kind)
	}
	consumer := strings.TrimSpace(s.Consumer)
	if consumer == "" && s.Consumer != "" {
		return "", chosen, invalid("the consumer's name is blank: give one, or leave it out")
	}
	return kind, operatordb.Selector{Consumer: identity.Typed(consumer), Topic: identity.Typed(s.Topic), BizID: identity.Typed(s.BizID), Tenant: s.Tenant}, checkTenant(s.Tenant)
}

// Anomalies lists the oldest limit (at most 10,000) of the chosen anomalies that
// are not yet cleared. Where a consumer's database cannot be read, the rest comes
// with an error that matches [ErrPartial].
func (a *Admin) Anomalies(ctx context.Context, sel AnomalySelector, limit int) ([]Anomaly, error) {
	if err := checkLimit(limit); err != nil {
		return nil, err
	}
	kind, chosen, err := sel.resolve()
	if err != nil {
		return nil, err
	}
	databases, err := gather(ctx, a, func(ctx context.Context, s store, _ []consumer) (all []operatordb.Anomaly, err error) {
		for _, table := range a.anomalyTables(s, kind) {
			found, err := table.List(ctx, chosen, limit)
			if err != nil {
				return nil, err
			}
			all = append(all, found...)
		}
		return all, nil
	})
	if failed(err) {
		return nil, err
	}
	all := convert(slices.Concat(databases...), func(n operatordb.Anomaly) Anomaly {
		n.Tenant, n.Source, n.Key = unfolded(n.Source, n.Key)
		return Anomaly(n)
	})
	slices.SortStableFunc(all, func(a, b Anomaly) int { return a.NoticedAt.Compare(b.NoticedAt) })
	return all[:min(len(all), limit)], err
}

// ClearAnomalies takes the chosen anomalies out of Status and the gauges, and
// returns how many. It mends nothing: it says that an operator has dealt with
// them. A mismatch that was parked stays parked, and Trace still shows it.
//
// It changes nothing unless every database can be read. After a later error the
// count says how far it got; running it again is harmless.
func (a *Admin) ClearAnomalies(ctx context.Context, sel AnomalySelector) (cleared int64, err error) {
	if sel == (AnomalySelector{}) {
		return 0, invalid("nothing is chosen: give a kind, a consumer, a topic or a biz ID, or ask for all")
	}
	kind, chosen, err := sel.resolve()
	if err != nil {
		return 0, err
	}
	if err := a.reachAll(ctx); err != nil {
		return 0, err
	}
	for _, s := range a.stores {
		for _, table := range a.anomalyTables(s, kind) {
			n, err := table.Clear(ctx, chosen)
			if err != nil {
				return cleared, err
			}
			cleared += n
		}
	}
	return cleared, nil
}
