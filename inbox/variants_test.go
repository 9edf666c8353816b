package inbox_test

import (
	"strings"
	"testing"
)

// A world whose test runs under one of these names is sharded, or has a filter.
const (
	withShards = "TestPromisesHoldOnAShardedInbox/"
	withFilter = "TestPromisesHoldBehindAFilter/"
)

func runs(t testing.TB, variant string) bool { return strings.HasPrefix(t.Name(), variant) }

func TestPromisesHoldOnAShardedInbox(t *testing.T) {
	testPromises(t)
	t.Run("two instances", TestOnceWhenTwoInstancesGetOneMessage)
	t.Run("racing cleanup", TestOnceWhenCleanupRacesARedelivery)
	t.Run("cleanup", TestCleanupKeepsWhatIsAsideRecentOrAnothers)
	t.Run("after cleanup", TestOnceWhenAMessageReturnsAfterItsClaimWasCleanedUp)
	t.Run("Once and SQL", TestOnceBetweenTheSQLFunctionAndGo)
	t.Run("restore", TestFilterDoesNotSuppressTheReplayAfterARestore)
}

func TestPromisesHoldBehindAFilter(t *testing.T) {
	testPromises(t)
	t.Run("PgBouncer", TestPortableBehindPgBouncerInEachQueryMode)
}

func testPromises(t *testing.T) {
	t.Parallel()
	t.Run("redelivery", TestOnceAndOrderedThroughRedelivery)
	t.Run("parking", TestOrderedThroughParkingRestartAndRetry)
	t.Run("overlap", TestOnceAndOrderedWithOverlappingConsumersAndRedrivers)
	t.Run("rebalance", TestOnceAndOrderedWhenAHandlerOutlastsItsPartition)
	t.Run("identities", TestOnceForEachConsumerSourceTypeAndOccurrence)
	t.Run("lost commit", TestOnceWhenTheReplyToCommitIsLost)
}
