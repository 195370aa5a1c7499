package main

import (
	"context"
	"errors"
	"log"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const shedPause = 100 * time.Millisecond

// The server's --max-txn-ops must allow it.
const fillBatch = 500

type etcd struct{ client *clientv3.Client }

// connectToLeader spares each write the hop from a follower.
func connectToLeader(ctx context.Context, members []string) (*etcd, error) {
	for _, member := range members {
		client, err := clientv3.New(clientv3.Config{Endpoints: []string{member}})
		if err != nil {
			return nil, err
		}
		status, err := client.Status(ctx, member)
		if err != nil {
			return nil, err
		}
		if status.Leader == status.Header.MemberId {
			return &etcd{client}, nil
		}
		client.Close()
	}
	return nil, errors.New("no member of etcd leads")
}

func (e *etcd) fill(ctx context.Context, held, items uint64) result {
	var batches atomic.Uint64
	end := held + items
	together(4, func() {
		for {
			first := held + (batches.Add(1)-1)*fillBatch
			if first >= end {
				return
			}
			var puts []clientv3.Op
			for n := first; n < min(first+fillBatch, end); n++ {
				puts = append(puts, clientv3.OpPut(id(n), string(value())))
			}
			_, err := e.client.Txn(ctx).Then(puts...).Commit()
			must(err)
		}
	})
	return result{Held: end}
}

// A member that is too far behind sheds puts. The time that they then take counts against it.
func (e *etcd) put(ctx context.Context, n uint64) error {
	for {
		_, err := e.client.Put(ctx, id(n), string(value()))
		if !errors.Is(err, rpctypes.ErrTooManyRequests) {
			return err
		}
		time.Sleep(shedPause)
	}
}

func (e *etcd) watch(ctx context.Context, seen func(id string)) error {
	responses := e.client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	if first := <-responses; !first.Created {
		return errors.Join(errors.New("the watch did not open"), first.Err())
	}
	go func() {
		for response := range responses {
			must(response.Err())
			for _, event := range response.Events {
				seen(string(event.Kv.Key))
			}
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			log.Fatal("the watch ended")
		}
	}()
	return nil
}

func (e *etcd) count(ctx context.Context) (uint64, error) {
	response, err := e.client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return 0, err
	}
	return uint64(response.Count), nil
}
