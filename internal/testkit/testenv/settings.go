package testenv

import (
	"net/url"
	"strings"
)

// OddSettings returns URL parameters, to be appended to a URL that has some, for
// a session in one of pgx's query modes whose every client setting is unusual.
func OddSettings(queryMode string) string {
	settings := url.Values{
		"default_query_exec_mode": {queryMode},
		"DateStyle":               {"SQL, DMY"}, "IntervalStyle": {"sql_standard"}, "TimeZone": {"Pacific/Chatham"},
		"bytea_output": {"escape"}, "extra_float_digits": {"-15"}, "array_nulls": {"off"}, "transform_null_equals": {"on"},
		"search_path": {"nowhere"}, "quote_all_identifiers": {"on"}, "client_min_messages": {"error"},
		"default_transaction_isolation": {"serializable"}, "default_transaction_deferrable": {"on"},
	}
	// pgx itself refuses these two in its simple protocol.
	if queryMode != "simple_protocol" {
		settings.Set("client_encoding", "LATIN1")
		settings.Set("standard_conforming_strings", "off")
	}
	return "&" + strings.ReplaceAll(settings.Encode(), "+", "%20")
}

// QueryModes lists pgx's query modes.
func QueryModes() []string {
	return []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"}
}
