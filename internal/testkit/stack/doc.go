// Package stack starts throwaway servers and programs on loopback, for the
// demo, the tests, the chaos run and the benchmarks.
//
// Nothing outlives its owner. Every child process and temporary directory has
// a guard: a shell that waits on a pipe which only the owner holds. However the
// owner ends, SIGKILL included, the pipe closes and the guard cleans up.
//
// A context given to a Start function bounds the start only. The server then
// runs until it is closed.
//
// The package never reads DATABASE_URL or KAFKA_BROKERS, which may name
// production servers.
package stack
