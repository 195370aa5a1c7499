package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// Enough for commits to share their syncs, and few enough not to crowd the processors.
const writers = 32

// postgres writes to a publisher, and reads from its subscriber.
type postgres struct {
	idle             chan *pgx.Conn
	reader, listener *pgx.Conn
}

func connectToPostgres(ctx context.Context, publisher, subscriber string) (*postgres, error) {
	var failures error
	open := func(folder string) *pgx.Conn {
		settings := fmt.Sprintf("host='%s' port=5432 user=bench dbname=postgres", folder)
		connection, err := pgx.Connect(ctx, settings)
		failures = errors.Join(failures, err)
		return connection
	}
	p := &postgres{make(chan *pgx.Conn, writers), open(subscriber), open(subscriber)}
	for range writers {
		p.idle <- open(publisher)
	}
	return p, failures
}

func (p *postgres) put(ctx context.Context, n uint64) error {
	writer := <-p.idle
	defer func() { p.idle <- writer }()
	// With a context that can end, pgx would set a watcher on each statement.
	ctx = context.WithoutCancel(ctx)
	_, err := writer.Exec(ctx, "INSERT INTO items VALUES ($1, $2)", id(n), value())
	return err
}

// watch relies on a trigger on the subscriber, which notifies the channel "items".
func (p *postgres) watch(ctx context.Context, seen func(id string)) error {
	if _, err := p.listener.Exec(ctx, "LISTEN items"); err != nil {
		return err
	}
	go func() {
		for {
			notification, err := p.listener.WaitForNotification(ctx)
			if errors.Is(err, context.Canceled) {
				return
			}
			must(err)
			seen(notification.Payload)
		}
	}()
	return nil
}

func (p *postgres) count(ctx context.Context) (count uint64, err error) {
	err = p.reader.QueryRow(ctx, "SELECT count(*) FROM items").Scan(&count)
	return count, err
}
