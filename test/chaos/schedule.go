package main

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgonce/pgonce/test/chaos/workload"
)

const (
	messagesPerRound = 200_000
	// From secondRoundAt messages on, every fault also meets a system that has been
	// through all the others. A smaller run is meant to end within a few minutes.
	secondRoundAt = 100_000
	// maxRounds keeps the oversized events, which grow each round, within the outbox's limit.
	maxRounds = 25
	// An ordinary round has this many times the messages of a lone fault's round.
	ordinaryShare = 4
	// shortPause is the longest pause before a fault where only some were chosen.
	shortPause = 3 * time.Second
	// scriptedEntries is the usual size of a transaction that a fault commits.
	scriptedEntries = 4
)

// fault is one kind of failure.
type fault struct {
	name string
	// length is the least time that it lasts. A step adds up to a third.
	length time.Duration
	// inject returns when the fault has happened and has been lifted.
	inject func(*run, context.Context, step) error
	// entries is how many it commits by itself, in at most two transactions.
	entries int
}

// tracks lists the faults of an ordinary round. Tracks run side by side. The faults
// of one track take turns, as they share a process or a proxy, or would undo each other.
func tracks() [][]fault {
	const s = time.Second
	return [][]fault{{
		{"active relay killed", 2 * s, (*run).killRelay, 0},
		{"active relay frozen past its lease", relayLease + 2*s, (*run).freezeRelay, 0},
		{"active relay stopped", s, (*run).stopRelay, 0},
		{"relay's database replies dropped", s, (*run).dropRelayReplies, 0},
		{"relay's database connections silent", 0, (*run).strandRelay, 0},
		{"active relay cut off from Kafka", 10 * s, (*run).cutRelayOff, scriptedEntries},
	}, {
		{"consumer killed", s, (*run).killConsumer, 0},
		{"consumer frozen past its session", workload.SessionTimeout + 3*s, (*run).freezeConsumer, 0},
		{"consumer left and rejoined (rebalance)", 2 * s, (*run).stopConsumer, 0},
		{"consumer's commit reply dropped", 0, (*run).dropConsumerCommitReply, 0},
		{"consumer's database connections silent", 0, (*run).strandConsumer, 0},
	}, {
		{"broker killed", 7 * s, (*run).killBroker, 0},
		{"brokers' acknowledgements dropped", 2 * s, (*run).dropAcknowledgements, 0},
		{"broker's connections silent", 0, (*run).strandBroker, 0},
	}, {
		{"producer's database crashed", s, atProducer((*run).crashDatabase), 0},
		{"producer's database failed over", 0, atProducer((*run).failOver), 0},
		{"producer's database switched over", 0, atProducer((*run).switchOver), 0},
		{"producer's standby away in mid-commit", standbyAway, atProducer((*run).failOverAfterAbsence), 0},
		{"long transaction committed", 12 * s, (*run).commitLate, 2 * scriptedEntries},
		{"long transaction rolled back", 12 * s, (*run).rollBackLate, scriptedEntries},
	}, {
		{"consumer's database crashed", s, atConsumer((*run).crashDatabase), 0},
		{"consumer's database failed over", 0, atConsumer((*run).failOver), 0},
		{"consumer's database switched over", 0, atConsumer((*run).switchOver), 0},
		{"consumer's standby away in mid-commit", standbyAway, atConsumer((*run).failOverAfterAbsence), 0},
		{"consumer's asynchronous standby promoted", 2 * s, atConsumer((*run).failOverAsynchronously), 0},
		{"consumer's database restored from backup", 3 * s, atConsumer((*run).restoreBackup), 0},
	}, {
		{"producer killed", s, (*run).killProducer, 0},
		{"producer's commit reply dropped", 0, (*run).dropProducerCommitReply, 0},
	}, {
		{"oversized event parked and retried", 5 * s, (*run).poisonRelay, scriptedEntries},
	}, {
		{"failing handler parked and redriven", 5 * s, (*run).poisonWithError, scriptedEntries},
	}, {
		{"permanent failure parked and redriven", 5 * s, (*run).poisonPermanently, scriptedEntries},
	}, {
		{"hot key with a slow handler", 5 * s, (*run).heatKey, hotEntries},
	}, {
		{"mass failure mended and retried", 2 * s, (*run).failEnMasse, massEntries},
	}}
}

// loneFaults have a round to themselves. A repair sends whatever is missing, so
// beside other faults nobody could tell what it had covered up.
func loneFaults() []fault {
	return []fault{{"unclean election truncated the log", time.Second, (*run).truncateLog, 0}}
}

func (o *options) tracks() [][]fault {
	if o.mode == directMode {
		return directTracks()
	}
	return tracks()
}

func (o *options) loneFaults() []fault {
	if o.mode == directMode {
		return nil
	}
	return loneFaults()
}

// step is one injection of a fault.
type step struct {
	fault
	// id is even, above zero and unique in the run. It and id+1 number the step's transactions.
	id    int
	round int
	// pause comes before the fault.
	pause time.Duration
	// choice picks the victim or the key.
	choice int
}

// round is a part of the run, with its share of the messages.
type round struct {
	tracks [][]step
	// messages is how many are committed when it ends, earlier rounds included.
	// allowance is the producers' part of them, and the faults commit the rest.
	messages, allowance int64
}

// roundCount returns how many ordinary rounds the run has.
func (o *options) roundCount() int {
	switch {
	case o.rounds != 0:
		return o.rounds
	case o.mode == checkoutMode:
		return int(min(1+(o.messages-1)/checkoutsPerRound, maxRounds))
	case o.messages < secondRoundAt:
		return 1
	}
	return int(min(max(1+(o.messages-1)/messagesPerRound, 2), maxRounds))
}

// plan is the schedule that the options stand for.
func (o *options) plan() []round {
	random := rand.New(rand.NewPCG(o.seed, 0))
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d) + 1)) }
	var rounds []round
	var id int
	var shares, scripted int64
	add := func(number int, tracks [][]fault, share int64, longestPause time.Duration) {
		var r round
		for _, faults := range tracks {
			if faults = o.chosen(faults); len(faults) == 0 {
				continue
			}
			// A track's pauses share out what its faults leave of the round.
			slack := roundLength
			for _, f := range faults {
				slack -= f.length
			}
			var steps []step
			for _, k := range random.Perm(len(faults)) {
				id += 2
				s := step{fault: faults[k], id: id, round: number, choice: random.IntN(1 << 20)}
				// A small run has a smaller hot key, which leaves the producers most of the messages.
				s.entries = min(s.entries, max(int(o.messages/10)/o.roundCount(), massEntries))
				s.length += upTo(s.length / 3)
				s.pause = upTo(min(max(slack, 0)/time.Duration(len(faults)+1), longestPause))
				steps = append(steps, s)
				scripted += int64(s.entries)
			}
			r.tracks = append(r.tracks, steps)
		}
		if len(r.tracks) > 0 {
			// Until the sum of the shares is known, messages counts shares.
			shares += share
			r.messages, r.allowance = shares, -scripted
			rounds = append(rounds, r)
		}
	}
	longestPause := roundLength
	if o.faults != "" {
		if longestPause = shortPause; o.mode == directMode {
			longestPause = directPause
		}
	}
	for i := range o.roundCount() {
		add(i, o.tracks(), ordinaryShare, longestPause)
		if i%2 == 0 {
			add(i, [][]fault{o.loneFaults()}, 1, 0)
		}
	}
	for i := range rounds {
		rounds[i].messages = o.messages * rounds[i].messages / shares
		rounds[i].allowance += rounds[i].messages
	}
	return rounds
}

// victim returns the step's choice among candidates.
func victim[T any](s step, candidates []T) T { return candidates[s.choice%len(candidates)] }

// entriesOf returns a scripted transaction on one key.
func entriesOf(key int64) workload.Transaction {
	return workload.Transaction{Keys: slices.Repeat([]int64{key}, scriptedEntries)}
}
