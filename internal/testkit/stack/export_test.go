package stack

import "context"

// StartFetchedPostgres starts a server as if none were installed.
func StartFetchedPostgres(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx, "", PostgresOptions{NoFsync: true})
}
