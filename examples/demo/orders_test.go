package main

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgonce/pgonce/internal/testkit/testenv"
)

func count(t *testing.T, db *pgxpool.Pool, from string, args ...any) (n int) {
	t.Helper()
	require.NoError(t, db.QueryRow(t.Context(), `SELECT count(*) FROM `+from, args...).Scan(&n))
	return n
}

func place(t *testing.T, s *shop, quantity int64) string {
	t.Helper()
	id, err := s.order(t.Context(), "A", quantity)
	require.NoError(t, err)
	return id
}

func pay(t *testing.T, s *shop, id string) string {
	status, body := send(t, s.orders, "POST /orders/"+id+"/pay", "")
	return fmt.Sprint(status, " ", body)
}

// expire brings an order's deadline forward to now.
func expire(t *testing.T, s *shop, id string) {
	t.Helper()
	moved, err := s.ordersDB.Exec(t.Context(), `UPDATE pgonce.outbox_scheduled SET due_at = now() WHERE biz_id = $1`, id)
	require.NoError(t, err)
	require.EqualValues(t, 1, moved.RowsAffected())
}

// settle waits until so many events of a type are applied, by the service with that database.
func settle(t *testing.T, db *pgxpool.Pool, eventType string, n int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " of ", eventType), func() bool { return count(t, db, `pgonce.inbox WHERE type = $1`, eventType) == n })
	require.Zero(t, count(t, db, `pgonce.inbox_aside`))
}

// race lets two moves of an order queue for its row, first before second.
func race(t *testing.T, s *shop, id string, first, second func()) {
	t.Helper()
	var moves sync.WaitGroup
	defer moves.Wait()
	tx, err := s.ordersDB.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), `SELECT FROM orders WHERE id = $1 FOR UPDATE`, id)
	require.NoError(t, err)
	for i, move := range []func(){first, second} {
		moves.Go(move)
		testenv.Eventually(t, "a move to wait for the order", func() bool {
			return count(t, s.ordersDB, `pg_stat_activity WHERE datname = current_database() AND wait_event IN ('transactionid', 'tuple')`) > i
		})
	}
}

func TestAnUnpaidOrderIsCancelledAndItsStockReturns(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"single", "shared", "batch"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			ctx, s := t.Context(), testShop(t, mode)
			require.NoError(t, s.open(ctx))
			require.NoError(t, s.setStock(ctx, "A", 100))

			// No sum of these quantities can pass for another.
			inTime, late, payWins, cancelWins, tooMany := place(t, s, 1), place(t, s, 2), place(t, s, 4), place(t, s, 8), place(t, s, 500)
			require.Equal(t, "rejected", outcome(t, s, tooMany))
			settle(t, s.ordersDB, "stock.reserved", 4)
			require.EqualValues(t, 85, available(t, s, "A"))
			for range 2 {
				require.Regexp(t, `^200 .*"paid"`, pay(t, s, strings.ToLower(inTime)))
			}
			require.Equal(t, 3, count(t, s.ordersDB, `pgonce.outbox_scheduled`))
			require.Equal(t, 3, count(t, s.ordersDB, `pgonce.outbox_scheduled WHERE due_at - now() BETWEEN '10 min' AND '15 min'`))

			expire(t, s, late)
			settle(t, s.stockDB, "reservation.cancelled", 1)
			require.EqualValues(t, 87, available(t, s, "A"))
			require.Regexp(t, `^409 .*is cancelled`, pay(t, s, late))
			require.Regexp(t, `^409 .*is rejected`, pay(t, s, tooMany))

			var won, lost string
			race(t, s, payWins, func() { won = pay(t, s, payWins) }, func() { expire(t, s, payWins) })
			settle(t, s.ordersDB, "order.payment_due", 2)
			race(t, s, cancelWins, func() { expire(t, s, cancelWins) }, func() { lost = pay(t, s, cancelWins) })
			require.Regexp(t, `^200 `, won)
			require.Regexp(t, `^409 .*is cancelled`, lost)

			// These are cancelled before the stock service has heard of them.
			require.NoError(t, s.stock.stop(ctx))
			early, neverReserved := place(t, s, 16), place(t, s, 600)
			require.Regexp(t, `^409 .*is pending`, pay(t, s, early))
			expire(t, s, early)
			expire(t, s, neverReserved)
			settle(t, s.ordersDB, "order.payment_due", 5)
			require.NoError(t, s.rewind(ctx))
			require.NoError(t, s.stock.start(ctx))
			settle(t, s.ordersDB, "stock.rejected", 2)
			settle(t, s.stockDB, "reservation.cancelled", 3)

			st := &story{shop: s, out: &screen{w: io.Discard}, stocked: map[string]int64{"A": 100}}
			require.NoError(t, st.drain(ctx))
			for id, want := range map[string]string{
				inTime: "paid", payWins: "paid", late: "cancelled", cancelWins: "cancelled", early: "cancelled", neverReserved: "cancelled",
			} {
				require.Equal(t, want, outcome(t, s, id))
			}
			require.Equal(t, 3, count(t, s.ordersDB, `pgonce.outbox WHERE type = 'reservation.cancelled'`))
			require.EqualValues(t, 95, available(t, s, "A"))
		})
	}
}

func TestAnOrderRepeatedUnderItsKeyIsPlacedOnce(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), testShop(t, "single")
	require.NoError(t, s.prepare(ctx))
	s.orders.env = append(s.orders.env, "PAY_WITHIN=1s")
	require.NoError(t, s.orders.start(ctx))
	const order, key = `{"sku":"A","quantity":2}`, "Idempotency-Key"
	status, first := send(t, s.orders, "POST /orders", order, key, `"k"`)
	require.Equal(t, http.StatusCreated, status)

	s.orders.process.Kill()
	s.orders.args = []string{"--pay-within", "1h"}
	require.NoError(t, s.orders.start(ctx))
	status, again := send(t, s.orders, "POST /orders", order, key, "k")
	require.Equal(t, http.StatusCreated, status)
	require.Equal(t, first, again)
	status, _ = send(t, s.orders, "POST /orders", `{"sku":"A","quantity":3}`, key, "k")
	require.Equal(t, http.StatusUnprocessableEntity, status)
	status, other := send(t, s.orders, "POST /orders", order, key, "k", "Authorization", "Bearer another")
	require.Equal(t, http.StatusCreated, status)
	require.NotEqual(t, first, other)

	require.Equal(t, 2, count(t, s.ordersDB, `orders`))
	require.Equal(t, 2, count(t, s.ordersDB, `pgonce.outbox`))
	for _, deadline := range []string{"after:1s", "after:3600s"} {
		require.Equal(t, 1, count(t, s.ordersDB, `pgonce.outbox_scheduled WHERE occurrence = $1`, deadline))
	}
}

func TestTheSweepMendsAnOrderWhoseEventWasLost(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), testShop(t, "single")
	require.NoError(t, s.open(ctx))
	require.NoError(t, s.setStock(ctx, "A", 10))
	for i, args := range [][]string{nil, {"--stock-database-url", s.stockDB.Config().ConnString()}} {
		// The event is published where nobody reads it, and then made to look as if it had gone to its topic.
		require.NoError(t, s.orders.stop(ctx))
		nowhere := testenv.Topic(t, 1)
		s.orders.args = []string{"--orders-topic", nowhere}
		require.NoError(t, s.orders.start(ctx))
		lost := place(t, s, 3)
		testenv.Eventually(t, "the event to be published", func() bool {
			return count(t, s.ordersDB, `pgonce.outbox WHERE position > (SELECT mark FROM pgonce.outbox_cursor)`) == 0
		})
		require.NoError(t, s.orders.stop(ctx))
		_, err := s.ordersDB.Exec(ctx, `UPDATE pgonce.outbox SET topic = $1`, s.ordersName)
		require.NoError(t, err)
		require.Equal(t, 1, count(t, s.ordersDB, `orders WHERE status = 'pending'`))

		s.orders.args = append(args, "--stuck-after", "1s")
		require.NoError(t, s.orders.start(ctx))
		require.Equal(t, "confirmed", outcome(t, s, lost))
		require.EqualValues(t, 7-3*i, available(t, s, "A"))
		log := s.orders.process.Output().String()
		require.Contains(t, log, "stuck in pending")
		require.Equal(t, args != nil, strings.Contains(log, "has not got an event"))
	}
}
