package session

import (
	"fmt"
	"unicode/utf8"
)

// Encoding is a SQL expression for the encoding in which our text travels.
// Where a statement runs in a caller's transaction, pass its text as bytes and
// read it with convert_from($1::bytea, Encoding).
//
// Go's text is UTF-8, so in a UTF-8 database client_encoding must not apply. A
// database in another encoding cannot hold all text. There the session's own
// setting stays in force, because the rows that are stored were written under it.
const Encoding = `CASE getdatabaseencoding() WHEN 'UTF8' THEN 'UTF8' ELSE pg_client_encoding() END`

// AsText is a SQL expression that reads the parameter $n, which is bytes, as text.
func AsText(n int) string { return fmt.Sprintf(`convert_from($%d::bytea, %s)`, n, Encoding) }

// IsASCII reports whether texts are the same in every encoding, and so can travel as strings.
func IsASCII(texts ...string) bool {
	for _, s := range texts {
		for i := range len(s) {
			if s[i] >= utf8.RuneSelf {
				return false
			}
		}
	}
	return true
}

// Durable is a SQL expression that makes the transaction's commit wait for the
// disk and the synchronous standby, if synchronous_commit would not.
const Durable = `CASE WHEN current_setting('synchronous_commit') IN ('off', 'local') THEN set_config('synchronous_commit', 'on', true) END`

// Pin is the first statement of a transaction in which only pgonce's statements
// run. Until that transaction ends it overrules each setting that could change a
// result. Timeouts are left alone, since they only turn a result into an error.
//
// With row_security off, a policy that would hide rows raises an error instead.
const Pin = `SELECT set_config('client_encoding', ` + Encoding + `, true), set_config('row_security', 'off', true),
	set_config('DateStyle', 'ISO, YMD', true), set_config('IntervalStyle', 'postgres', true), set_config('TimeZone', 'UTC', true),
	set_config('bytea_output', 'hex', true), set_config('extra_float_digits', '1', true), set_config('array_nulls', 'on', true), ` + Durable

// LimitIdle is a SQL expression that has the server end the transaction, and so
// free its locks, if the client stays silent for $1 milliseconds. A shorter limit
// that is set already stays.
const LimitIdle = `CASE WHEN current_setting('idle_in_transaction_session_timeout')::interval
		NOT BETWEEN interval '1 millisecond' AND $1::bigint * interval '1 millisecond'
	THEN set_config('idle_in_transaction_session_timeout', $1::bigint::text, true) END`

// OnlyIndexScans is a SELECT that leaves the planner only plain index scans, until the
// transaction ends. A caller may append more settings to its list.
const OnlyIndexScans = `SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)`
