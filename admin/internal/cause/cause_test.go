package cause

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/safe"
)

func TestErrorsOfOneCauseComeTogetherAndOthersStayApart(t *testing.T) {
	const unique = `ERROR: duplicate key value violates unique constraint "%s" (SQLSTATE 23505): Key (id)=(%s) exists`
	causes := [][]string{
		{"order 17 not found", "order 123456 not found", "order -3 not found", "order ord_8f3k2 not found", "order ord_kfjqz not found",
			"order 0b9c1e7a-55d2-4c1b-9f3e-7a1d2c3b4e5f not found", "order 01ARZ3NDEKTSV4RRFFQ69G5FAV not found", "order deadbeef not found",
			"order 0xc000123456 not found", `order "a \"b\" c" not found`, "order 'O'Brien' not found", "order `x` not found", "order #7 not found"},
		{"order 17 is closed"},
		{"can't reach ann@example.com, won't retry", "can't reach bob@example.org, won't retry"},
		{"can't reach ann@example.com, will retry"},
		{"dial tcp 10.0.0.7:5432: connection refused", "dial tcp db-2.internal:6432: connection refused"},
		{"dial tcp 10.0.0.7:5432: i/o timeout"},
		{"expired at 2030-01-31T15:04:05Z after 1.5s", "expired at 2030-02-01 09:00:00.123 after 2m3s", "expired at Mon, 02 Jan 2006 15:04:05 after 900ms"},
		{"no stock for [1 2 3]", "no stock for [44]", `no stock for ["a", "b"]`},
		{fmt.Sprintf(unique, "orders_pkey", "a b"), fmt.Sprintf(unique, "orders_pkey", "c")},
		{fmt.Sprintf(unique, "orders_email_key", "c")},
		{"ERROR: failed (SQLSTATE 22003)"}, {"ERROR: failed (SQLSTATE 22P02)"},
		{`Post "https://psp/charges/1": status 503`, `Post "https://psp/charges/abc": status 503`},
		{`Post "https://psp/charges/1": status 429`},
		{"charge 404: 502 Bad Gateway", "charge 7: 502 Bad Gateway"},
		{"declined: not_found"}, {"declined: not_allowed"}, {"declined: card_expired"}, {"declined: card_stolen"},
		{"cannot decode into int32"}, {"cannot decode into int64"},
		{"panic: index out of range [3] with length 2\ngoroutine 7 [running]:\nmain.f(0x1)\n\t/a/b.go:1 +0x1d",
			"panic: index out of range [10] with length 0\ngoroutine 99 [running]:\nmain.g()\n\t/a/c.go:22"},
		{"panic: nil map\ngoroutine 7 [running]:\nmain.f(0x1)\n\t/a/b.go:1 +0x1d"},
		{"boom", "boom\nmain.f\n\t/a/b.go:1", "boom\nmain.g\n\t/a/c.go:2", "boom\n\tat a.B.c(B.java:3)"},
		{"boom\nand the rollback failed"},
		{`bad body "` + strings.Repeat("x", 3000), `bad body "y"`},
		{"id 1 " + strings.Repeat("and so on ", 300), "id 123456 " + strings.Repeat("and so on ", 300)},
	}
	seen := map[string]string{}
	for _, texts := range causes {
		want := Of(safe.Text(texts[0], 2000))
		assert.NotContains(t, seen, want, "%q falls in with %q", texts[0], seen[want])
		seen[want] = texts[0]
		for _, text := range texts {
			assert.Equal(t, want, Of(safe.Text(text, 2000)), "%.80q", text)
		}
	}
	require.Equal(t, "order <*> not found.", Of("order 17 not found."))
}

// Scripts and links keep IDs.
func TestAnIDIsTheSameInEveryVersion(t *testing.T) {
	require.Equal(t, "7d676a400e", ID("order.placed", Of("order 17 not found")))
}

func FuzzAnyTextHasACause(f *testing.F) {
	for _, seed := range []string{"", `"`, `\`, `'\`, "=(", "...", "a.", "é'", `\n\t.go:`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) { require.True(t, utf8.ValidString(Of(safe.Text(text, 2000)))) })
}
