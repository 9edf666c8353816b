package redisfilter_test

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/inbox/redisfilter"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func TestEntriesComeBackInPlaceAndExpire(t *testing.T) {
	t.Parallel()
	addrs := map[string]string{}
	for _, name := range []string{"a", "b"} {
		addrs[name] = testenv.Redis(t).Addr()
	}
	for prefix, client := range map[string]redis.UniversalClient{
		"one:":  redis.NewClient(&redis.Options{Addr: addrs["a"]}),
		"ring:": redis.NewRing(&redis.RingOptions{Addrs: addrs}),
	} {
		defer client.Close()
		filter, err := redisfilter.New(client, redisfilter.Config{Prefix: prefix})
		require.NoError(t, err)
		keys, values := []string{"a", "b", "c", "d", "e", "f"}, []string{"\x00\xff", "2", "3", "4", "5", "6"}
		require.NoError(t, filter.Set(t.Context(), keys, values))
		got, err := filter.Get(t.Context(), append([]string{"absent"}, keys...))
		require.NoError(t, err)
		require.Equal(t, append([]string{""}, values...), got)
		require.InDelta(t, 270, client.TTL(t.Context(), prefix+"a").Val().Seconds(), 30)
	}
}

func TestNewNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	_, err := redisfilter.New(nil, redisfilter.Config{})
	require.ErrorContains(t, err, "client is nil")
	_, err = redisfilter.New(&redis.Client{}, redisfilter.Config{TTL: -time.Second})
	require.ErrorContains(t, err, "Config.TTL")
}
