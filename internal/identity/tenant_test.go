package identity_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/identity"
)

// Stored claims and partitions depend on this form.
func TestTheFoldedFormIsFixed(t *testing.T) {
	t.Parallel()
	require.Equal(t, "pgonce-tenant:eu%2F100%25/a/b", identity.Fold("eu/100%", "a/b"))
	require.Equal(t, "a/b", identity.Fold("", "a/b"))
}

// If each pair can be had back, no two share a folded form. If each form that
// unfolds can be made again, no pair has two.
func FuzzFoldingIsUnambiguous(f *testing.F) {
	for _, tenant := range []string{"a", "a/b", "a%2Fb", "%", "%25", "/", "pgonce-tenant:a", "\xff\x00"} {
		for _, text := range []string{"c", "/c", "acme:shop", "pgonce-tenant:a/c", "pgonce-tenant:/c", "pgonce-tenant:a/", "pgonce-tenant:a", "pgonce-tenant:a%2fb/c"} {
			f.Add(tenant, text)
		}
	}
	f.Fuzz(func(t *testing.T, tenant, text string) {
		require.Equal(t, text, identity.Fold(identity.Unfold(text)))
		if tenant != "" && text != "" {
			gotTenant, gotText := identity.Unfold(identity.Fold(tenant, text))
			require.Equal(t, [2]string{tenant, text}, [2]string{gotTenant, gotText})
		}
	})
}
