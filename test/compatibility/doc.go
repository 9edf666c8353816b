// Package compatibility tests what users depend on from one release to the next: the
// exported API, the relay's flags, the stored data, the ways to install and the files that deploy it.
//
// The directory testdata holds what was released. After a compatible addition,
// `make record` brings it up to date. It refuses to record a break.
package compatibility
