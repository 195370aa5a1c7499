// Command load drives etcd and PostgreSQL through their usual Go clients, for the benchmarks in
// tests/bench. It checks that the peer holds what was written, and prints a result as JSON.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"strings"
	"time"
)

// A peer holds the items numbered from zero.
type peer interface {
	// put returns once the item is durable.
	put(ctx context.Context, n uint64) error
	// watch reports the id of each item that becomes visible after it has returned.
	watch(ctx context.Context, seen func(id string)) error
	count(ctx context.Context) (uint64, error)
}

type result struct {
	// Held is how many items the peer has afterwards.
	Held      uint64  `json:"held"`
	PerSecond float64 `json:"per_second"`
	// Median and P99 are in seconds.
	Median float64 `json:"median"`
	P99    float64 `json:"p99"`
}

var (
	members    = flag.String("etcd", "", "the addresses of etcd's members, with commas between")
	publisher  = flag.String("publisher", "", "the folder of a PostgreSQL publisher's socket")
	subscriber = flag.String("subscriber", "", "the folder of its subscriber's socket")
	held       = flag.Uint64("held", 0, "how many items the peer has already")
	items      = flag.Uint64("items", 0, "for fill: how many to add")
	callers    = flag.Int("callers", 1, "for put: how many are in flight")
	interval   = flag.Duration("interval", time.Millisecond, "for lag: the time between writes")
	warmUp     = flag.Duration("warm-up", 0, "how long to work before measuring")
	duration   = flag.Duration("duration", time.Second, "how long to measure for")
)

func main() {
	flag.Parse()
	// The processors are shared with the peer, and memory is plentiful.
	debug.SetGCPercent(800)
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Minute)
	defer cancel()

	store, err := connect(ctx)
	must(err)
	var measured result
	switch work := flag.Arg(0); {
	case work == "fill" && *members != "":
		measured = store.(*etcd).fill(ctx, *held, *items)
	case work == "put":
		measured = throughput(ctx, store, *held, *callers, *warmUp, *duration)
	case work == "lag":
		measured = lag(ctx, store, *held, *interval, *warmUp, *duration)
	default:
		log.Fatal("usage: load FLAG... put | lag | fill (etcd only)")
	}
	found, err := store.count(ctx)
	must(err)
	if found != measured.Held {
		must(fmt.Errorf("the peer has %d items of %d", found, measured.Held))
	}
	must(json.NewEncoder(os.Stdout).Encode(measured))
}

func connect(ctx context.Context) (peer, error) {
	if *members != "" {
		return connectToLeader(ctx, strings.Split(*members, ","))
	}
	if *publisher == "" || *subscriber == "" {
		return nil, fmt.Errorf("name a peer: -etcd, or -publisher and -subscriber")
	}
	return connectToPostgres(ctx, *publisher, *subscriber)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
