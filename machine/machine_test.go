package machine_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgonce/pgonce/inbox"
	"github.com/pgonce/pgonce/internal/schema"
	"github.com/pgonce/pgonce/internal/testkit/testenv"
	"github.com/pgonce/pgonce/machine"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A refund takes a paid order back to pending.
var transitions = map[string][]string{"pending": {"paid", "cancelled"}, "paid": {"shipped", "pending"}}

type shop struct {
	*machine.Machine
	t      *testing.T
	pool   *pgxpool.Pool
	schema string
}

// newShop has the pending orders 1 to 50.
func newShop(t *testing.T) *shop {
	t.Parallel()
	s := &shop{t: t, pool: testenv.Pool(t)}
	s.schema = testenv.Migrated(t, s.pool)
	s.exec(`CREATE TABLE {schema}.orders (id int PRIMARY KEY, status text);
		INSERT INTO {schema}.orders SELECT generate_series(1, 50), 'pending'`)
	s.declare(machine.Config{Table: "orders", History: true})
	return s
}

func (s *shop) declare(cfg machine.Config) {
	cfg.TableSchema, cfg.Schema, cfg.Transitions = s.schema, s.schema, transitions
	var err error
	s.Machine, err = machine.New(cfg)
	require.NoError(s.t, err)
}

func (s *shop) exec(sql string) {
	_, err := s.pool.Exec(s.t.Context(), schema.Name(s.schema).SQL(sql))
	require.NoError(s.t, err)
}

func (s *shop) text(sql string) (text string) {
	require.NoError(s.t, s.pool.QueryRow(s.t.Context(), schema.Name(s.schema).SQL(sql)).Scan(&text))
	return text
}

func (s *shop) history() string {
	return s.text(`SELECT coalesce(string_agg(from_status || '>' || to_status, ' ' ORDER BY seq), '') FROM {schema}.machine_history`)
}

func (s *shop) begin(level pgx.TxIsoLevel) pgx.Tx {
	tx, err := s.pool.BeginTx(s.t.Context(), pgx.TxOptions{IsoLevel: level})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return tx
}

func (s *shop) try(id any, to string) (result machine.Result, err error) {
	err = pgx.BeginFunc(s.t.Context(), s.pool, func(tx pgx.Tx) error {
		result, err = s.Move(s.t.Context(), tx, id, to)
		return err
	})
	return result, err
}

func (s *shop) expect(id any, to string, outcome machine.Outcome, from string) {
	s.t.Helper()
	result, err := s.try(id, to)
	require.NoError(s.t, err)
	require.Equal(s.t, machine.Result{Outcome: outcome, From: from}, result)
}

// race makes a second move of order 1 wait for a first, and then ends the first.
func (s *shop) race(level pgx.TxIsoLevel, first, second string, end func(pgx.Tx, context.Context) error) (result machine.Result, err error) {
	ctx := s.t.Context()
	winner, loser := s.begin(level), s.begin(level)
	_, err = s.Move(ctx, winner, 1, first)
	require.NoError(s.t, err)
	waits := fmt.Sprintf(`SELECT (pg_blocking_pids(%d) <> '{}')::text`, loser.Conn().PgConn().PID())
	var waiting errgroup.Group
	waiting.Go(func() (err error) {
		if result, err = s.Move(ctx, loser, 1, second); err != nil {
			return err
		}
		return loser.Commit(ctx)
	})
	testenv.Eventually(s.t, "the second move to wait", func() bool { return s.text(waits) == "true" })
	require.NoError(s.t, end(winner, ctx))
	err = waiting.Wait()
	return result, err
}

func TestOnlyADeclaredTransitionWrites(t *testing.T) {
	s := newShop(t)
	s.exec(`UPDATE {schema}.orders SET status = NULL WHERE id = 3`)
	s.expect(1, "shipped", machine.NotAllowed, "pending")
	s.expect(1, "paid", machine.Applied, "pending")
	s.expect(1, "paid", machine.AlreadyThere, "paid")
	s.expect(1, "cancelled", machine.NotAllowed, "paid")
	s.expect(3, "paid", machine.NotAllowed, "")
	s.expect(99, "paid", machine.NoSuchRow, "")
	require.Equal(t, "paid pending", s.text(`SELECT string_agg(status, ' ' ORDER BY id) FROM {schema}.orders WHERE id <= 3`))
	require.Equal(t, s.schema+".orders status 1", s.text(`SELECT concat_ws(' ', table_name, column_name, row_id) FROM {schema}.machine_history`))
	require.Equal(t, "pending>paid", s.history())

	s.declare(machine.Config{Table: "orders"})
	s.exec(`DROP TABLE {schema}.machine_history`)
	s.expect(1, "shipped", machine.Applied, "paid")
}

func TestTheLoserOfARaceIsJudgedByWhatTheWinnerLeft(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, second string
		end          func(pgx.Tx, context.Context) error
		want         machine.Result
		history      string
	}{
		{"cancel", "cancelled", pgx.Tx.Commit, machine.Result{Outcome: machine.NotAllowed, From: "paid"}, "pending>paid"},
		{"pay again", "paid", pgx.Tx.Commit, machine.Result{Outcome: machine.AlreadyThere, From: "paid"}, "pending>paid"},
		{"ship", "shipped", pgx.Tx.Commit, machine.Result{Outcome: machine.Applied, From: "paid"}, "pending>paid paid>shipped"},
		{"pay rolls back", "cancelled", pgx.Tx.Rollback, machine.Result{Outcome: machine.Applied, From: "pending"}, "pending>cancelled"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newShop(t)
			result, err := s.race(pgx.ReadCommitted, "paid", c.second, c.end)
			require.NoError(t, err)
			require.Equal(t, c.want, result)
			require.Equal(t, c.history, s.history())
		})
	}
	for _, level := range []pgx.TxIsoLevel{pgx.RepeatableRead, pgx.Serializable} {
		t.Run(string(level), func(t *testing.T) {
			s := newShop(t)
			_, err := s.race(level, "paid", "cancelled", pgx.Tx.Commit)
			var pgErr *pgconn.PgError
			require.ErrorAs(t, err, &pgErr)
			require.Equal(t, pgerrcode.SerializationFailure, pgErr.Code)
			s.expect(1, "cancelled", machine.NotAllowed, "paid")
		})
	}
}

func TestManyRacingMovesHaveOneWinner(t *testing.T) {
	s := newShop(t)
	targets := []string{"paid", "cancelled", "paid", "cancelled", "paid", "cancelled"}
	for id := 1; id <= 50; id++ {
		results := make([]machine.Result, len(targets))
		var all errgroup.Group
		for i, to := range targets {
			all.Go(func() (err error) { results[i], err = s.try(id, to); return err })
		}
		require.NoError(t, all.Wait())
		final := s.text(fmt.Sprintf(`SELECT status FROM {schema}.orders WHERE id = %d`, id))
		counts := map[machine.Result]int{}
		for _, result := range results {
			counts[result]++
		}
		require.Equal(t, map[machine.Result]int{
			{Outcome: machine.Applied, From: "pending"}:  1,
			{Outcome: machine.AlreadyThere, From: final}: 2,
			{Outcome: machine.NotAllowed, From: final}:   3,
		}, counts)
	}
}

func TestAloneAMachineAppliesAPaymentRedeliveredAfterItsRefund(t *testing.T) {
	s := newShop(t)
	s.expect(1, "paid", machine.Applied, "pending")
	s.expect(1, "pending", machine.Applied, "paid")
	s.expect(1, "paid", machine.Applied, "pending")
	require.Equal(t, "pending>paid paid>pending pending>paid", s.history())
}

func TestTheInboxTellsARedeliveredPaymentFromANewOne(t *testing.T) {
	s := newShop(t)
	in, err := inbox.New(s.pool, inbox.Config{Consumer: "orders", Schema: s.schema})
	require.NoError(t, err)
	deliver := func(operation, to string) {
		require.NoError(t, pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error {
			_, err := in.Once(t.Context(), tx, inbox.Identity{Source: "psp", Type: "money", BizID: operation},
				func(ctx context.Context, tx pgx.Tx) error { _, err := s.Move(ctx, tx, 1, to); return err })
			return err
		}))
	}
	deliver("payment-1", "paid")
	deliver("refund-1", "pending")
	deliver("payment-1", "paid")
	require.Equal(t, "pending>paid paid>pending", s.history())
	deliver("payment-2", "paid")
	deliver("refund-1", "pending")
	require.Equal(t, "pending>paid paid>pending pending>paid", s.history())
}

func TestPortableOnAnyNamesTypesAndQueryModes(t *testing.T) {
	s := newShop(t)
	const idColumn, statusColumn = `Order "No" $1`, `select'; --%s`
	const uuid = "0b1f7d0e-5a57-4c0b-9d5c-3f1f4b7a9e11"
	s.exec(`CREATE TYPE {schema}."Stage" AS ENUM ('pending', 'paid', 'cancelled', 'shipped')`)
	direct := testenv.DatabaseURL(t)
	bouncer := testenv.PgBouncer(t, direct)
	for mode, url := range map[string]string{"cache_statement": direct, "cache_describe": bouncer, "exec": bouncer, "simple_protocol": bouncer} {
		via := *s
		via.pool = testenv.Connect(t, url+"&default_query_exec_mode="+mode)
		db := stdlib.OpenDBFromPool(via.pool)
		for i, c := range []struct {
			idType, statusType string
			id                 any
		}{
			{"bigint", s.schema + `."Stage"`, int64(1) << 40},
			{"uuid", "varchar(20)", uuid},
			{"varchar(40)", "char(12)", "it's; --"},
			{"bytea", "text", []byte{0, 255}},
		} {
			table := fmt.Sprintf(`My.{schema} "%s" %d`, mode, i)
			quoted := pgx.Identifier{s.schema, table}.Sanitize()
			_, err := s.pool.Exec(t.Context(), fmt.Sprintf(`CREATE TABLE %s (%s %s PRIMARY KEY, %s %s)`,
				quoted, pgx.Identifier{idColumn}.Sanitize(), c.idType, pgx.Identifier{statusColumn}.Sanitize(), c.statusType))
			require.NoError(t, err)
			via.declare(machine.Config{Table: table, IDColumn: idColumn, StatusColumn: statusColumn, History: true})
			via.expect(c.id, "paid", machine.NoSuchRow, "")
			_, err = s.pool.Exec(t.Context(), `INSERT INTO `+quoted+` VALUES ($1, 'pending')`, c.id)
			require.NoError(t, err)
			via.expect(c.id, "paid", machine.Applied, "pending")
			via.expect(c.id, "cancelled", machine.NotAllowed, "paid")

			tx, err := db.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			result, err := via.MoveSQL(t.Context(), tx, c.id, "shipped")
			require.NoError(t, err)
			require.NoError(t, tx.Commit())
			require.Equal(t, machine.Result{Outcome: machine.Applied, From: "paid"}, result)
			via.expect(c.id, "shipped", machine.AlreadyThere, "shipped")
		}
		require.NoError(t, db.Close())
	}
	require.Equal(t, "32", s.text(`SELECT count(*)::text FROM {schema}.machine_history`))
}

func TestAnUndeclaredTargetIsAnErrorThatLeavesTheTransactionUsable(t *testing.T) {
	s := newShop(t)
	tx := s.begin(pgx.ReadCommitted)
	_, err := s.Move(t.Context(), tx, 1, "settled")
	require.ErrorContains(t, err, `leads to "settled": declare one, or use one of ["cancelled" "paid" "pending" "shipped"]`)
	require.NoError(t, tx.Commit(t.Context()))
	_, err = s.Move(t.Context(), nil, 1, "paid")
	require.ErrorContains(t, err, "transaction is nil")
}

func TestATableThatDoesNotFitIsAnErrorAndStaysUnchanged(t *testing.T) {
	s := newShop(t)
	s.exec(`ALTER TABLE {schema}.orders ADD customer int DEFAULT 1;
		CREATE TABLE {schema}.frozen AS TABLE {schema}.orders;
		CREATE FUNCTION {schema}.skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE TRIGGER skip BEFORE UPDATE ON {schema}.frozen FOR EACH ROW EXECUTE FUNCTION {schema}.skip()`)
	for want, cfg := range map[string]machine.Config{
		"IDColumn must be unique":        {Table: "orders", IDColumn: "customer"},
		"check Config.Table":             {Table: "Orders"},
		"Config.StatusColumn":            {Table: "orders", StatusColumn: "state"},
		"a trigger that returns NULL":    {Table: "frozen"},
		"relay migrate` for the history": {Table: "absent", History: true},
	} {
		s.declare(cfg)
		_, err := s.try(1, "paid")
		require.ErrorContains(t, err, want)
	}
	require.Equal(t, "pending", s.text(`SELECT string_agg(DISTINCT status, ' ') FROM {schema}.orders`))
}

func TestABadConfigNamesItsField(t *testing.T) {
	t.Parallel()
	for want, cfg := range map[string]machine.Config{
		"Config.Table is empty":       {Transitions: transitions},
		"Config.IDColumn":             {Table: "t", IDColumn: "i\x00d", Transitions: transitions},
		"Config.Schema":               {Table: "t", Schema: "a-b", Transitions: transitions},
		"Config.Transitions is empty": {Table: "t", Transitions: map[string][]string{"a": nil}},
		"to itself":                   {Table: "t", Transitions: map[string][]string{"a": {"a"}}},
		"not empty":                   {Table: "t", Transitions: map[string][]string{"": {"a"}}},
	} {
		_, err := machine.New(cfg)
		require.ErrorContains(t, err, want)
	}
}

func TestCleanUpRemovesOnlyThisMachinesExpiredMoves(t *testing.T) {
	s := newShop(t)
	s.exec(`INSERT INTO {schema}.machine_history (moved_at, table_name, column_name, row_id, from_status, to_status)
		SELECT now() - i % 2 * interval '2 days', name, 'status', i, '', ''
		FROM generate_series(1, 5000) AS i, unnest(ARRAY['{schema}.orders', 'other']) AS name;
		UPDATE {schema}.machine_history SET table_name = replace(table_name, '"', '')`)
	removed, err := s.CleanUp(t.Context(), s.pool)
	require.NoError(t, err)
	require.Zero(t, removed)

	s.declare(machine.Config{Table: "orders", History: true, HistoryRetention: 24 * time.Hour})
	removed, err = s.CleanUp(t.Context(), s.pool)
	require.NoError(t, err)
	require.EqualValues(t, 2500, removed)
	require.Equal(t, "7500", s.text(`SELECT count(*)::text FROM {schema}.machine_history`))
}
