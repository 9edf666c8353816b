// Package place lets a source keep how far it has read in the consumer's
// database, where a failover or a restore takes it back together with the claims.
package place
