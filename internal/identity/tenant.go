package identity

import "strings"

// tenantPrefix starts every source and key that has a tenant folded in. It is in
// pgonce's own name, so that no source or key from before tenants starts with it.
const tenantPrefix = "pgonce-tenant:"

// The tenant's own slashes are escaped, so the first slash always ends it.
var (
	escape   = strings.NewReplacer("%", "%25", "/", "%2F")
	unescape = strings.NewReplacer("%25", "%", "%2F", "/")
)

// Fold puts a tenant into a source or a key: "pgonce-tenant:acme/billing". The
// result is what is stored and sent, so tables, brokers and programs that know
// nothing of tenants still keep them apart. Without a tenant, text stays as it
// is. The SQL function for_tenant gives the same results.
func Fold(tenant, text string) string {
	if tenant == "" {
		return text
	}
	return tenantPrefix + escape.Replace(tenant) + "/" + text
}

// Unfold reverses Fold. Text that Fold cannot have made has no tenant.
func Unfold(folded string) (tenant, text string) {
	rest, ok := strings.CutPrefix(folded, tenantPrefix)
	if !ok {
		return "", folded
	}
	escaped, text, _ := strings.Cut(rest, "/")
	tenant = unescape.Replace(escaped)
	if tenant == "" || text == "" || escape.Replace(tenant) != escaped {
		return "", folded
	}
	return tenant, text
}

// UnfoldSource is Unfold for a source that a program has made, which may be empty but for its tenant.
func UnfoldSource(folded string) (tenant, source string) {
	const filler = "."
	tenant, source = Unfold(folded + filler)
	return tenant, strings.TrimSuffix(source, filler)
}

// Plain takes a known tenant out of a key. A key that has another, or none, stays as it is.
func Plain(tenant, key string) string {
	if its, plain := Unfold(key); its == tenant {
		return plain
	}
	return key
}
