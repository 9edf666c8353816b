// Package interop tests pgonce with other people's libraries, and runs the
// guide to adopting it. It is a module so that users depend on none of them.
package interop
