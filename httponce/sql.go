package httponce

import "github.com/pgonce/pgonce/internal/schema"

// Lifetimes are given in microseconds.
type statements struct {
	claim, stored, store, issue, spend, sweep string
}

func newStatements(name schema.Name) statements {
	return statements{
		claim: name.SQL(`
			INSERT INTO {schema}.http_response AS r (id, fingerprint, expires_at)
			SELECT $1::bytea, $2::bytea, now() + $3::bigint * interval '1 microsecond'
			WHERE pg_try_advisory_xact_lock($4::bigint)
			ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, expires_at = excluded.expires_at
			WHERE r.expires_at <= now()`),
		stored: name.SQL(`SELECT fingerprint, response, {schema}.await_standby() FROM {schema}.http_response WHERE id = $1 AND expires_at > now()`),
		// The row is always there. Unlike an UPDATE, an upsert finds it without a
		// scan, which under SERIALIZABLE would conflict with other keys' claims.
		store: name.SQL(`
			INSERT INTO {schema}.http_response (id, response, fingerprint, expires_at) VALUES ($1, $2, '', now())
			ON CONFLICT (id) DO UPDATE SET response = excluded.response`),
		issue: name.SQL(`INSERT INTO {schema}.http_token (id, expires_at) VALUES ($1, now() + $2::bigint * interval '1 microsecond')`),
		spend: name.SQL(`DELETE FROM {schema}.http_token WHERE id = $1 AND expires_at > now()`),
		sweep: name.SQL(`
			WITH responses AS (
				DELETE FROM {schema}.http_response WHERE id = ANY (ARRAY(
					SELECT id FROM {schema}.http_response WHERE expires_at <= now() ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
			)
			DELETE FROM {schema}.http_token WHERE id = ANY (ARRAY(
				SELECT id FROM {schema}.http_token WHERE expires_at <= now() ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))`),
	}
}
