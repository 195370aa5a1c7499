//! Readers that stop half way through a snapshot or a watch's state.

use std::path::Path;
use std::time::Duration;

use foreshore::{
    Db, Delete, DeleteRange, ErrorKind, Event, Grant, Item, Query, Result, Start, Watch, limits,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::scene::*;

type Items = BoxStream<'static, Result<Item>>;

/// A snapshot and a watch's state, of which nothing is read yet.
async fn open(db: &Db, scope: &str) -> [Items; 2] {
    let snapshot = db.snapshot(Query::scope(scope.parse().unwrap())).await.unwrap();
    let events = db.watch(Watch::new(scope.parse().unwrap()).start(Start::State)).await.unwrap();
    let state =
        events.try_take_while(|event| std::future::ready(Ok(matches!(event, Event::State(_)))));
    let state = state.map_ok(|event| match event {
        Event::State(items) => stream::iter(items).map(Ok),
        other => unreachable!("{other:?}"),
    });
    [snapshot, state.try_flatten().boxed()]
}

async fn assert_too_old(readers: impl IntoIterator<Item = Items>, cause: &str) {
    for reader in readers {
        let error = reader.try_for_each(async |_| Ok(())).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::HistoryLost && error.message().contains(cause),
            "{error}"
        );
    }
}

fn bytes_in(dir: &Path) -> u64 {
    files_in(dir).iter().filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()
}

/// It is one test so that the lease is waited for only once.
#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_stops_holds_no_space_and_reads_on_while_the_log_can_recover_its_state() {
    let cluster = cluster(&[]).await;
    let admin = &cluster.admin;
    // Each scope is more than a stream holds.
    for scope in ["a/", "b/"] {
        fill(admin, "stock", scope, 1_600, 10_000).await;
    }
    let small = ["--memory-budget", "16MiB", "--log-retention", "4MiB"];
    let (daemon, remote) = synced_edge(&cluster, "daemon", Grant::everything(), &small).await;
    let mut options = cluster.edge_options("embedded", Grant::everything()).await;
    (options.memory_budget, options.log_bytes) = (16 << 20, 4 << 20);
    let dirs = [daemon.dir.clone(), options.dir.clone()];
    let embedded = Db::open(options).await.unwrap();
    let sync = async || (remote.sync().await.unwrap(), embedded.sync().await.unwrap());
    sync().await;

    let expected = items(admin, "stock/a/").await;
    let [mut resuming, mut cut, mut abandoned] = [const { Vec::new() }; 3];
    for (readers, scope) in
        [(&mut resuming, "stock/a/"), (&mut cut, "stock/b/"), (&mut abandoned, "stock/a/")]
    {
        // Streams that are not read would use up the window of a shared connection.
        readers.extend(open(&daemon.db().await, scope).await);
        readers.extend(open(&embedded, scope).await);
    }
    resuming.extend(open(&cluster.core.db().await, "stock/a/").await);
    for value in [1, 2] {
        put(admin, "stock", "a/01590", value).await;
        put(admin, "stock", "a/new", value).await;
    }
    admin.write(Delete::new("stock", "a/01595")).await.unwrap();
    admin.write(DeleteRange::record("stock", "b/01595")).await.unwrap();
    sync().await;
    tokio::time::sleep(limits::VIEW_IDLE + Duration::from_secs(5)).await;

    assert_too_old(cut, "a range of what was left to read has been deleted").await;
    for reader in resuming {
        assert!(reader.try_collect::<Vec<_>>().await.unwrap() == expected);
    }

    let overwrite = async |megabytes| {
        for _ in 0..megabytes {
            fill(admin, "notes", "", 100, 10_000).await;
            sync().await;
        }
        dirs.each_ref().map(|dir| bytes_in(dir))
    };
    let (before, after) = (overwrite(15).await, overwrite(45).await);
    assert!((0..2).all(|n| after[n] < before[n] + (30 << 20)), "{before:?} grew to {after:?}");
    assert_too_old(abandoned, "the log no longer reaches back").await;
}
