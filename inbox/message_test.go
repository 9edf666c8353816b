package inbox

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/internal/identify"
	"github.com/pgonce/pgonce/internal/wire"
)

func FuzzReadGivesEveryRecordAStableIdentity(f *testing.F) {
	f.Add("shop", "placed", "01J", "order-1", "", "2030-01-02T03:04:05.678Z", "k", int64(0), false)
	f.Add("shop", "placed", "01J", "", "after:60s", "0000-01-01T00:00:00Z", "", int64(1_900_000_000), true)
	f.Add("", "", "", "", "", "9999-12-31T23:59:59-23:00", "", int64(-1), false)
	f.Add("\x00", "\xff", "", "#sha256:", " ", "noon", "\x00", int64(1)<<60, false)
	f.Add("0", "", "", "", "", "", "0", int64(-1), true)
	f.Fuzz(func(t *testing.T, source, typ, id, bizID, occurrence, at, key string, brokerTime int64, tombstone bool) {
		rec := Record{Topic: "orders", Key: key, Origin: "orders/0@7", Time: time.Unix(brokerTime, 0), Headers: map[string]string{
			wire.Source: source, wire.Type: typ, wire.ID: id, wire.BizID: bizID, wire.Occurrence: occurrence, wire.Time: at,
		}}
		if !tombstone {
			rec.Payload = []byte{}
		}
		m, err := read(rec, nil)
		if bizID == "" {
			bizID = id
		}
		named := source != "" && typ != "" && bizID != ""
		if named {
			require.NoError(t, err)
			require.Equal(t, identityOf(source, typ, bizID, occurrence), m.Identity)
		} else if tombstone && key != "" {
			require.NoError(t, err, "its place in the log names it")
		} else {
			require.ErrorIs(t, err, identify.ErrNoIdentity)
			require.Empty(t, m.Source, "a made-up identity cannot meet a real one")
		}
		require.NotEmpty(t, m.Key)
		require.True(t, m.Time.IsZero() || m.Time.UnixMicro() > 0 && m.Time.UTC().Year() <= 9999)

		again, _ := read(rec, nil)
		require.Equal(t, m.Identity, again.Identity)
		rec.Origin = "orders/0@8"
		next, _ := read(rec, nil)
		require.Equal(t, named, m.Identity == next.Identity)
	})
}
