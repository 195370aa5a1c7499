package main

import (
	"context"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// throughput has each caller put one new item after another.
func throughput(
	ctx context.Context, store peer, held uint64, callers int, warmUp, duration time.Duration,
) result {
	var next, answered atomic.Uint64
	next.Store(held)
	start := time.Now().Add(warmUp)
	end := start.Add(duration)
	together(callers, func() {
		for now := time.Now(); now.Before(end); {
			must(store.put(ctx, next.Add(1)-1))
			if now = time.Now(); now.After(start) && now.Before(end) {
				answered.Add(1)
			}
		}
	})
	return result{Held: next.Load(), PerSecond: float64(answered.Load()) / duration.Seconds()}
}

// lag times each write from when it was due until a watcher sees it. No write waits for another.
func lag(
	ctx context.Context, store peer, held uint64, interval, warmUp, duration time.Duration,
) result {
	count := int((warmUp + duration) / interval)
	unseen := make(map[string]time.Duration, count)
	for n := range count {
		unseen[id(held+uint64(n))] = time.Duration(n) * interval
	}
	lags := hdrhistogram.New(1, int64(time.Hour), 3)
	var start atomic.Pointer[time.Time]
	var pending sync.WaitGroup
	// Each write is both acknowledged and seen.
	pending.Add(2 * count)
	must(store.watch(ctx, func(id string) {
		due, isOurs := unseen[id]
		if !isOurs {
			return
		}
		delete(unseen, id)
		if due >= warmUp {
			must(lags.RecordValue(int64(time.Since(*start.Load()) - due)))
		}
		pending.Done()
	}))

	now := time.Now()
	start.Store(&now)
	for n := range count {
		sleepUntil(now.Add(time.Duration(n) * interval))
		go func() {
			must(store.put(ctx, held+uint64(n)))
			pending.Done()
		}()
	}
	pending.Wait()
	seconds := func(percent float64) float64 {
		return time.Duration(lags.ValueAtQuantile(percent)).Seconds()
	}
	return result{Held: held + uint64(count), Median: seconds(50), P99: seconds(99)}
}

// sleepUntil asks the kernel, since an idle Go runtime rounds a sleep up to a millisecond.
func sleepUntil(due time.Time) {
	for left := time.Until(due); left > 0; left = time.Until(due) {
		timeout := syscall.NsecToTimeval(int64(left))
		syscall.Select(0, nil, nil, nil, &timeout)
	}
}

func together(count int, work func()) {
	var running sync.WaitGroup
	for range count {
		running.Add(1)
		go func() {
			defer running.Done()
			work()
		}()
	}
	running.Wait()
}
