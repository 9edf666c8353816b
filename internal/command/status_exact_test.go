package command

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStatusMarksEstimatesAndCountsOnRequest(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.exec(`INSERT INTO {schema}.outbox (id, source, topic, type, key, biz_id, payload) SELECT '', '', 't', '', '', '', '' FROM generate_series(1, 12000)`)

	require.Regexp(t, `pending +about 12000, the oldest`, s.expect(0, "status").stdout)
	require.Equal(t, []string{"pending"}, s.status().Estimated)
	require.Regexp(t, `pending +12000, the oldest`, s.expect(0, "status", "--exact").stdout)
}
