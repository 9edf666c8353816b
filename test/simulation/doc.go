// Package simulation tests the simulations themselves. Each lives beside the code
// that it drives, as TestSimulation in internal/cursor and in inbox/internal/schedule.
// The test here plants bugs in that code, and requires that they are found.
//
// `make simulate` runs the simulations with many more seeds than their default.
package simulation
