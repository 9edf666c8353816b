package outboxstore

import (
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgonce/pgonce/internal/operatordb"
	"github.com/pgonce/pgonce/internal/session"
)

// Trouble is something that the active relay cannot publish to. It converts to admin.RelayTrouble.
type Trouble struct {
	Broker    string  `json:"broker"`
	Topic     string  `json:"topic"`
	Partition *int    `json:"partition"`
	Error     string  `json:"error"`
	Seconds   float64 `json:"seconds"`
}

// Report is what the active relay says about itself.
type Report struct {
	RenewEvery time.Duration
	// BrokersReached is nil unless some brokers do not answer.
	BrokersReached *int
	Trouble        []Trouble
	Omitted        int
}

const reportSQL = `
	WITH ` + inTerm + `, stored AS (
		INSERT INTO {schema}.outbox_report (term, reported_at, lease, renew_every, brokers_reached, trouble, trouble_omitted)
		SELECT $2, now(), make_interval(secs => $3), make_interval(secs => $4), $5::int, $6::text::jsonb, $7::int FROM in_term
		ON CONFLICT (only_row) DO UPDATE SET term = excluded.term, reported_at = excluded.reported_at,
			lease = excluded.lease, renew_every = excluded.renew_every, brokers_reached = excluded.brokers_reached,
			trouble = excluded.trouble, trouble_omitted = excluded.trouble_omitted
	)
	SELECT EXISTS (SELECT FROM in_term)`

// Report replaces the stored report.
func (l *Lease) Report(ctx context.Context, r Report) error {
	trouble, err := json.Marshal(append([]Trouble{}, r.Trouble...))
	if err != nil {
		return err
	}
	return l.writeInTerm(ctx, reportSQL, l.duration.Seconds(), r.RenewEvery.Seconds(), r.BrokersReached, string(trouble), r.Omitted)
}

// The report r is that of the relay which holds the lease c.
const currentReport = `{schema}.outbox_report AS r JOIN {schema}.outbox_cursor AS c ON c.term = r.term AND c.lease_until > now()`

const cutOffTermSQL = `
	SELECT r.term, r.brokers_reached FROM ` + currentReport + ` WHERE r.brokers_reached IS NOT NULL AND c.holder <> $1`

// CutOffTerm returns the term of an active relay, other than holder, that some
// brokers do not answer, and how many do. The term is 0 if there is no such relay.
func (s *Store) CutOffTerm(ctx context.Context, holder string) (term int64, reached int, err error) {
	err = s.read(ctx, leaseTimeout, func(b *pgx.Batch) {
		session.ScanEach(b.Queue(s.schema.SQL(cutOffTermSQL), holder), []any{&term, &reached}, func() {})
	})
	return term, reached, err
}

const takeOverSQL = `
	UPDATE {schema}.outbox_cursor
	SET holder = $1, term = term + 1, lease_until = clock_timestamp() + make_interval(secs => $2)
	WHERE term = $3 AND EXISTS (SELECT FROM {schema}.outbox_report WHERE term = $3 AND brokers_reached < $4::int)`

// TakeOver ends a term and keeps the lease for holder to acquire, if that term's
// relay still reaches fewer brokers than holder does.
func (s *Store) TakeOver(ctx context.Context, holder string, duration time.Duration, term int64, reached int) (bool, error) {
	rows, err := s.change(ctx, takeOverSQL, holder, duration.Seconds(), term, reached)
	return rows > 0, err
}

const opTroubleSQL = `
	SELECT coalesce(t.broker, ''), coalesce(t.topic, ''), t.partition, coalesce(t.error, ''),
		coalesce(t.seconds, 0) + greatest(extract(epoch FROM now() - r.reported_at), 0)::float8
	FROM ` + currentReport + `,
		jsonb_to_recordset(r.trouble) AS t(broker text, topic text, partition int, error text, seconds float8)`

// The lease was last renewed at lease_until - lease.
const opRelayStateSQL = `
	SELECT coalesce(max(r.trouble_omitted), 0),
		greatest(max(extract(epoch FROM now() - (c.lease_until - r.lease + r.renew_every))), 0)::float8
	FROM ` + currentReport

// RelayState is what is known of the active relay. It is empty if there is none,
// or one of the first release.
type RelayState struct {
	Trouble []Trouble
	Omitted int
	// OverdueSeconds is how long ago it should have renewed its lease.
	OverdueSeconds float64
}

// RelayState reads the active relay's report.
func (o Operator) RelayState(ctx context.Context) (s RelayState, err error) {
	if err = o.DB.Row(ctx, opRelayStateSQL, pgx.NamedArgs{}, &s.Omitted, &s.OverdueSeconds); err != nil {
		return s, err
	}
	s.Trouble, err = operatordb.Collect(ctx, o.DB, opTroubleSQL, nil, func(t *Trouble) []any {
		return []any{&t.Broker, &t.Topic, &t.Partition, &t.Error, &t.Seconds}
	})
	return s, err
}
