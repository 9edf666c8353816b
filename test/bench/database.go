package main

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgonce/pgonce/internal/testkit/stack"
	"github.com/pgonce/pgonce/migrations"
)

// database is one contestant's database, owned by an ordinary role.
type database struct {
	*pgxpool.Pool
	name, url string
}

// newDatabase returns a database with pgonce's schema and whatever the statements create.
func (s *scope) newDatabase(ctx context.Context, statements ...string) (*database, error) {
	db, err := s.newEmptyDatabase(ctx)
	if err != nil {
		return nil, err
	}
	if err := migrations.Apply(ctx, db.Pool, migrations.Config{}); err != nil {
		return nil, err
	}
	return db, db.execAll(ctx, statements...)
}

// newEmptyDatabase returns a database that is dropped when the scope ends, which causes a checkpoint.
func (s *scope) newEmptyDatabase(ctx context.Context) (db *database, err error) {
	db = &database{name: s.newName()}
	if db.url, err = s.postgres.CreateDatabase(ctx, db.name); err != nil {
		return nil, err
	}
	s.onExit(func(ctx context.Context) error {
		return stack.DropDatabase(ctx, s.postgres.AdminURL("postgres"), db.name)
	})
	db.Pool, err = s.connect(ctx, db.url)
	return db, err
}

func (s *scope) connect(ctx context.Context, url string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, err
	}
	config.MaxConns = connections
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	s.onExit(func(context.Context) error {
		pool.Close()
		return nil
	})
	return pool, nil
}

func (db *database) execAll(ctx context.Context, statements ...string) error {
	for _, statement := range statements {
		if _, err := db.Exec(ctx, statement); err != nil {
			return fmt.Errorf("%.60q: %w", statement, err)
		}
	}
	return nil
}

// counter returns a function for await, which counts the rows of a table, with any WHERE clause.
func (db *database) counter(ctx context.Context, from string) func() (int, error) {
	return func() (rows int, err error) {
		err = db.QueryRow(ctx, "SELECT count(*) FROM "+from).Scan(&rows)
		return rows, err
	}
}

// fillPool opens every connection, so that no timed part pays for a login.
func (db *database) fillPool(ctx context.Context) error {
	for range connections {
		conn, err := db.Acquire(ctx)
		if err != nil {
			return err
		}
		defer conn.Release()
	}
	return nil
}

// settle does now the vacuum and the checkpoint that a bulk load would cause later.
func (s *scope) settle(ctx context.Context, databases ...*database) error {
	for _, db := range databases {
		if err := db.execAll(ctx, "VACUUM (ANALYZE)"); err != nil {
			return err
		}
	}
	_, err := s.admin.Exec(ctx, "CHECKPOINT")
	return err
}
