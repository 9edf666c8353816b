package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/identity"
)

// Anomaly is a time that something outside pgonce broke one of its promises. The
// relay or the consumer that noticed it wrote it down, and it stays until
// [Admin.ClearAnomalies] takes it.
type Anomaly struct {
	// Kind is one of:
	//   - "skipped": records left the broker before the consumer had read them;
	//   - "mismatch": a message had the identity of an earlier one, but another payload;
	//   - "rewind": the relay found its database back at an earlier state.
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
	// Only a mismatch has a BizID, and a rewind has nothing but a Kind.
	Kind, Consumer, Topic, BizID string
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

// anomalyKind is the statements for one table of anomalies.
type anomalyKind struct {
	name, nextStep string
	// inOutbox says that only the Admin's own database has them.
	inOutbox           bool
	group, list, clear string
}

var anomalyKinds = []anomalyKind{{
	name: kindSkipped,
	nextStep: "Records left the broker unread. Send them again with `relay reconcile --consumer NAME --repair`, or ask their producer to. " +
		"Then run `relay anomalies clear skipped --consumer NAME`.",
	group: `
		SELECT consumer, topic, coalesce(sum(records), 0)::bigint, bool_or(records IS NULL), min(noticed_at)
		FROM {schema}.inbox_skipped GROUP BY consumer, topic ORDER BY consumer, topic`,
	list: `
		SELECT noticed_at, consumer, topic,
			format('partition %s, %s from offset %s: %s', partition, coalesce(records || ' unread', 'an unknown number unread'), first_offset,
				CASE cause WHEN 'retention' THEN 'retention removed them' WHEN 'truncated' THEN 'the log was truncated'
					WHEN 'recreated' THEN 'the topic was deleted and made again' ELSE cause END),
			coalesce(records, 0), '', '', '', '', '', ''
		FROM {schema}.inbox_skipped WHERE ` + skippedChosenSQL + ` ORDER BY noticed_at LIMIT @limit::int`,
	clear: `WITH gone AS (DELETE FROM {schema}.inbox_skipped WHERE ` + skippedChosenSQL + ` RETURNING 1) SELECT count(*) FROM gone`,
}, {
	name: kindMismatch,
	nextStep: "A producer used one biz ID for different payloads, and the later ones were skipped or parked. See `relay anomalies list mismatch`, " +
		"and give each operation a biz ID of its own. Then run `relay anomalies clear mismatch --consumer NAME`.",
	group: `
		WITH RECURSIVE ` + mismatchedConsumersSQL + `
		SELECT c.consumer, m.topic, count(*) FILTER (WHERE m.n <= @most::int), max(max(m.n)) OVER (PARTITION BY c.consumer) > @most::int, min(m.noticed_at)
		FROM mismatched AS c, LATERAL (
			SELECT topic, noticed_at, row_number() OVER (ORDER BY noticed_at ROWS UNBOUNDED PRECEDING) AS n FROM {schema}.inbox_mismatch
			WHERE consumer = c.consumer AND cleared_at IS NULL ORDER BY noticed_at LIMIT @most::int + 1) AS m
		GROUP BY c.consumer, m.topic ORDER BY c.consumer, m.topic`,
	list: `
		WITH RECURSIVE ` + mismatchedConsumersSQL + `
		SELECT noticed_at, m.consumer, topic, ` + mismatchDetailSQL + `, 0, message_id, source, type, biz_id, occurrence, key
		FROM mismatched AS c, LATERAL (
			SELECT * FROM {schema}.inbox_mismatch WHERE consumer = c.consumer AND ` + mismatchChosenSQL + `
			ORDER BY noticed_at LIMIT @limit::int) AS m
		ORDER BY noticed_at LIMIT @limit::int`,
	// The row stays, so that a redelivery of the same payload is not reported again.
	clear: `
		WITH changed AS (UPDATE {schema}.inbox_mismatch SET cleared_at = now() WHERE ` + mismatchChosenSQL + ` RETURNING 1)
		SELECT count(*) FROM changed`,
}, {
	name: kindRewind,
	nextStep: "The outbox's database went back, so consumers may have applied events whose business rows are gone. " +
		"Compare their data with the producer's. Then run `relay anomalies clear rewind`.",
	inOutbox: true,
	group:    `SELECT '', '', count(*), false, min(noticed_at) FROM {schema}.outbox_rewind HAVING count(*) > 0`,
	list: `
		SELECT noticed_at, '', '', format('the relay had read up to position %s, and the outbox went back to %s', read_up_to, rewound_to),
			0, '', '', '', '', '', ''
		FROM {schema}.outbox_rewind WHERE ` + rewindChosenSQL + ` ORDER BY noticed_at LIMIT @limit::int`,
	clear: `WITH gone AS (DELETE FROM {schema}.outbox_rewind WHERE ` + rewindChosenSQL + ` RETURNING 1) SELECT count(*) FROM gone`,
}}

// An AnomalySelector as a condition on each table.
const (
	topicChosenSQL    = `(@consumer::text = '' OR consumer = @consumer) AND (@topic::text = '' OR topic = @topic)`
	skippedChosenSQL  = topicChosenSQL + ` AND @biz_id::text = ''`
	mismatchChosenSQL = topicChosenSQL + ` AND (@biz_id::text = '' OR biz_id = @biz_id) AND cleared_at IS NULL`
	rewindChosenSQL   = `@consumer::text = '' AND @topic::text = '' AND @biz_id::text = ''`
)

// The consumers that have a mismatch to clear, at one index probe each. They do
// not come from inbox_consumer, which may lack one that only calls Once.
const mismatchedConsumersSQL = `mismatched (consumer) AS (
	(SELECT consumer FROM {schema}.inbox_mismatch WHERE cleared_at IS NULL ORDER BY consumer LIMIT 1)
	UNION ALL
	SELECT next.consumer FROM mismatched AS previous, LATERAL (
		SELECT consumer FROM {schema}.inbox_mismatch WHERE cleared_at IS NULL AND consumer > previous.consumer ORDER BY consumer LIMIT 1) AS next)`

const mismatchDetailSQL = `'another payload under an identity that was claimed already, so it was '
	|| CASE WHEN parked THEN 'parked' ELSE 'skipped' END || coalesce(' (' || nullif(origin, '') || ')', '')`

// kindsIn returns the kinds that a database has, or only the named one.
func (a *Admin) kindsIn(s store, name string) []anomalyKind {
	return slices.DeleteFunc(slices.Clone(anomalyKinds), func(k anomalyKind) bool {
		return k.inOutbox && s != a.own || name != "" && name != k.name
	})
}

func (a *Admin) anomalyGroups(ctx context.Context, s store) (all []AnomalyGroup, err error) {
	for _, kind := range a.kindsIn(s, "") {
		groups, err := collect(ctx, s, kind.group, pgx.NamedArgs{"most": mismatchesCounted}, func(g *AnomalyGroup) []any {
			g.Kind, g.Database, g.NextStep = kind.name, s.database, kind.nextStep
			return []any{&g.Consumer, &g.Topic, &g.Count, &g.More, instant{&g.Since}}
		})
		if err != nil {
			return nil, err
		}
		all = append(all, groups...)
	}
	return all, nil
}

// resolve returns the kind's name in its plain form, and the statements' arguments.
func (s AnomalySelector) resolve() (kind string, args pgx.NamedArgs, err error) {
	kind = strings.ToLower(strings.TrimSpace(s.Kind))
	if s.Kind != "" && !slices.ContainsFunc(anomalyKinds, func(k anomalyKind) bool { return k.name == kind }) {
		return "", nil, invalid("%.80q is no kind of anomaly: give skipped, mismatch or rewind", s.Kind)
	}
	consumer := strings.TrimSpace(s.Consumer)
	if consumer == "" && s.Consumer != "" {
		return "", nil, invalid("the consumer's name is blank: give one, or leave it out")
	}
	return kind, pgx.NamedArgs{"consumer": identity.Typed(consumer), "topic": identity.Typed(s.Topic), "biz_id": identity.Typed(s.BizID)}, nil
}

// Anomalies lists the oldest limit (at most 10,000) of the chosen anomalies that
// are not yet cleared. Where a consumer's database cannot be read, the rest comes
// with an error that matches [ErrPartial].
func (a *Admin) Anomalies(ctx context.Context, sel AnomalySelector, limit int) ([]Anomaly, error) {
	if err := checkLimit(limit); err != nil {
		return nil, err
	}
	name, args, err := sel.resolve()
	if err != nil {
		return nil, err
	}
	args["limit"] = limit
	databases, err := gather(ctx, a, func(ctx context.Context, s store, _ []consumer) (all []Anomaly, err error) {
		for _, kind := range a.kindsIn(s, name) {
			found, err := collect(ctx, s, kind.list, args, func(n *Anomaly) []any {
				n.Kind, n.Database = kind.name, s.database
				return []any{instant{&n.NoticedAt}, &n.Consumer, &n.Topic, &n.Detail, &n.Records, &n.ID, &n.Source, &n.Type, &n.BizID, &n.Occurrence, &n.Key}
			})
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
	all := append([]Anomaly{}, slices.Concat(databases...)...)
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
	name, args, err := sel.resolve()
	if err != nil {
		return 0, err
	}
	if err := a.reachAll(ctx); err != nil {
		return 0, err
	}
	for _, s := range a.stores {
		for _, kind := range a.kindsIn(s, name) {
			n, err := s.change(ctx, kind.clear, args)
			if err != nil {
				return cleared, err
			}
			cleared += n
		}
	}
	return cleared, nil
}
