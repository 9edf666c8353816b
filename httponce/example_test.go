package httponce_test

import (
	"fmt"
	"log"
	"net/http"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/httponce"
)

// What the application has already.
var (
	pool         *pgxpool.Pool
	mux          *http.ServeMux
	guard        *httponce.Guard
	authenticate func(http.Handler) http.Handler
	accountOf    func(*http.Request) string
	checkOut     http.Handler
)

func Example() {
	guard, err := httponce.New(pool, httponce.Config{Caller: accountOf})
	if err != nil {
		log.Fatal(err)
	}

	placeOrder := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx := httponce.Tx(r.Context())
		if _, err := tx.Exec(r.Context(), "INSERT INTO orders (sku) VALUES ($1)", r.FormValue("sku")); err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
	})
	mux.Handle("POST /orders", authenticate(guard.RequireKey(placeOrder)))
}

func ExampleTxSQL() {
	guard, err := httponce.New(pool, httponce.Config{Caller: accountOf, UseSQL: true})
	if err != nil {
		log.Fatal(err)
	}

	placeOrder := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx := httponce.TxSQL(r.Context())
		if _, err := tx.ExecContext(r.Context(), "INSERT INTO orders (sku) VALUES ($1)", r.FormValue("sku")); err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
	})
	mux.Handle("POST /orders", authenticate(guard.RequireKey(placeOrder)))
}

func ExampleGuard_IssueToken() {
	mux.HandleFunc("GET /checkout", func(w http.ResponseWriter, r *http.Request) {
		token, err := guard.IssueToken(r)
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Cache-Control", "no-store")
		fmt.Fprintf(w, `<form method="post"><input type="hidden" name="%s" value="%s"><button>Buy</button></form>`,
			httponce.TokenField, token)
	})
	mux.Handle("POST /checkout", guard.RequireToken(checkOut))
}
