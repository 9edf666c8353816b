// Package compatibility tests what users depend on from one release to the next: the
// exported API, the relay's flags, the stored data and the ways to install.
//
// The directory testdata holds what was released. After a compatible addition,
// `make record` brings it up to date. It refuses to record a break.
package compatibility
