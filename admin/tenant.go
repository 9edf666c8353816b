package admin

import (
	"github.com/pgonce/pgonce/internal/identity"
	"github.com/pgonce/pgonce/internal/operatordb"
)

// The tables hold a tenant inside the source and the key. Requests and results have it beside them.

// folded returns a tenant's source or key as it is stored. A digest, as a listing
// shows it for a long key, was made from the folded key already.
func folded(tenant, name string) string {
	if name == "" || identity.Typed(name) != identity.Stored(name) {
		return name
	}
	return identity.Fold(tenant, identity.Plain(tenant, name)) // A handler's Source is folded already.
}

// unfolded takes the tenant out of a stored source and key.
func unfolded(source, key string) (tenant, plainSource, plainKey string) {
	tenant, source = identity.Unfold(source)
	return tenant, source, identity.Plain(tenant, key)
}

func messageOf(m operatordb.Message) Message {
	m.Tenant, m.Source, m.Key = unfolded(m.Source, m.Key)
	return Message(m)
}

func checkTenant(tenant string) error {
	if !isText(tenant) {
		return invalid("tenant %.80q is not text, which every tenant is: check it", tenant)
	}
	return nil
}
