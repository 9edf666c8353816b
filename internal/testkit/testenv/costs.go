package testenv

import (
	"encoding/json"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/stack"
)

// Cost is what one run of a statement took.
type Cost struct {
	SQL string
	// Buffers counts the pages that it touched, cached or not.
	Buffers int
	// Rows counts those that it returned.
	Rows int
}

// Costs are those of the statements that have run on a [MeteredPool].
type Costs struct {
	mu  sync.Mutex
	all []Cost
}

// All returns the costs so far.
func (c *Costs) All() []Cost {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.all
}

// Highest returns the cost of the statement that touched the most buffers.
func (c *Costs) Highest() (highest Cost) {
	for _, cost := range c.All() {
		if cost.Buffers > highest.Buffers {
			highest = cost
		}
	}
	return highest
}

// planNode is a step of a plan, as EXPLAIN writes it.
type planNode struct {
	Rows  float64 `json:"Actual Rows"`
	Hit   int     `json:"Shared Hit Blocks"`
	Read  int     `json:"Shared Read Blocks"`
	Plans []planNode
}

// A node's count includes its children's, but for a WITH that writes and that the
// main query does not read. That runs afterwards.
func (n planNode) buffers() int {
	buffers := n.Hit + n.Read
	for _, child := range n.Plans {
		buffers = max(buffers, child.buffers())
	}
	return buffers
}

// MeteredPostgres starts a server of the test's own for [MeteredPool]. Its module
// auto_explain, which only a superuser may load, reports each statement's plan, at a
// level that client_min_messages cannot hide.
// Autovacuum is off, so the tables have no statistics unless the test takes them.
func MeteredPostgres(t testing.TB) *stack.Postgres {
	t.Helper()
	return OwnPostgres(t, stack.PostgresOptions{NoFsync: true, Settings: map[string]string{
		"shared_preload_libraries": "auto_explain", "auto_explain.log_min_duration": "0", "auto_explain.log_level": "info",
		"auto_explain.log_format": "json", "auto_explain.log_analyze": "on", "auto_explain.log_buffers": "on",
		"auto_explain.log_timing": "off", "autovacuum": "off",
	}})
}

// MeteredPool is Connect for a [MeteredPostgres], and records what each statement
// costs. Unlike a time, that does not depend on how busy the machine is.
func MeteredPool(t testing.TB, url string) (*pgxpool.Pool, *Costs) {
	t.Helper()
	costs, config := &Costs{}, Connect(t, url).Config()
	config.ConnConfig.OnNotice = func(_ *pgconn.PgConn, notice *pgconn.Notice) {
		_, plan, isPlan := strings.Cut(notice.Message, "plan:\n")
		var explained struct {
			SQL  string `json:"Query Text"`
			Plan planNode
		}
		if isPlan && assert.NoError(t, json.Unmarshal([]byte(plan), &explained)) {
			costs.mu.Lock()
			defer costs.mu.Unlock()
			costs.all = append(costs.all, Cost{explained.SQL, explained.Plan.buffers(), int(explained.Plan.Rows)})
		}
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool, costs
}
