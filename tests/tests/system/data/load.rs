//! A node under a flood of requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use foreshore::ErrorKind::{OutcomeUnknown, Unavailable};
use foreshore::{Grant, Put, Query};
use foreshore_tests::eventually;
use futures::future::join_all;
use tokio::task::JoinSet;

use super::{cluster_with, items, noise, scope, value};

#[tokio::test(flavor = "multi_thread")]
async fn a_polite_client_does_not_queue_behind_a_flood() {
    const BACKLOG: usize = 1_000;
    const POLITE_WRITES: usize = 10;
    let cluster = cluster_with(&["--memory-budget", "32MiB"]).await;
    let flooder = cluster.client("flooder", Grant::everything(), None).await;
    let polite = cluster.client("polite", Grant::everything(), None).await;
    let (served, bytes, mut flood) =
        (Arc::new(AtomicUsize::new(0)), noise(16 << 10, 1), JoinSet::new());
    for id in 0..BACKLOG {
        let (db, served, put) =
            (flooder.clone(), served.clone(), Put::new("bytes", id.to_string(), bytes.clone()));
        flood.spawn(async move {
            while db.write(put.clone()).await.is_ok() {
                served.fetch_add(1, Ordering::Relaxed);
            }
        });
    }
    let served = || served.load(Ordering::Relaxed);
    eventually("the flood is under way", async || (served() > 100).then_some(())).await;

    let before = served();
    for n in 0..POLITE_WRITES {
        polite.write(Put::new("serial", "a", n.to_string())).await.unwrap();
        assert_eq!(value(&polite, "serial", "a").await, Some(n.to_string()));
    }
    // In one queue with the flood, each write would have waited for the whole backlog.
    let overtook = (served() - before) / POLITE_WRITES;
    assert!(
        overtook < BACKLOG / 4,
        "{overtook} writes of the flood were served for each polite one"
    );
    assert!(
        flood.try_join_next().is_none(),
        "a write of the flood failed, and was not just slowed"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_that_runs_out_of_time_is_told_truly_what_was_written() {
    let cluster = cluster_with(&["--memory-budget", "16MiB"]).await;
    let (hasty, bytes) =
        (cluster.admin.with_timeout(Duration::from_millis(300)), noise(64 << 10, 1));
    let write = |id: usize| hasty.write(Put::new("bytes", id.to_string(), bytes.clone()));
    let answers = join_all((0..2_000).map(write)).await;

    // On the same stream as the flood, so behind all of it that was sent.
    cluster.admin.write(Put::new("bytes", "last", bytes)).await.unwrap();
    let stored = items(&cluster.admin, Query::scope(scope("bytes")).keys_only()).await;
    for (id, answer) in answers.iter().enumerate() {
        let is_stored = stored.iter().any(|item| item.id == id.to_string());
        match answer {
            Ok(_) => assert!(is_stored),
            Err(error) if error.kind() == Unavailable => assert!(!is_stored, "{error}"),
            Err(error) => assert_eq!(error.kind(), OutcomeUnknown, "{error}"),
        }
    }
    assert!(answers.iter().any(|answer| answer.as_ref().is_err_and(|it| it.kind() == Unavailable)));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_get_in_a_long_run_has_its_own_answer_whatever_interrupts_the_run() {
    let cluster = cluster_with(&[]).await;
    let stored = |n: usize| noise(n % 5 * 200, n as u64);
    let puts = (0..300).map(|n| Put::new("bytes", n.to_string(), stored(n)));
    cluster.admin.write(foreshore::Write::from_iter(puts)).await.unwrap();
    let edge = cluster.edge("edge", Grant::everything(), &[]).await;
    let db = edge.db().await;
    db.sync().await.unwrap();
    let ask = async |n: usize| match n % 37 {
        0 => drop(db.status().await.unwrap()),
        11 => assert_eq!(db.get("bytes", "missing", "").await, Ok(None)),
        12 => assert!(db.get("unknown", "0", "").await.is_err()),
        _ => {
            let item = db.get("bytes", &n.to_string(), "").await.unwrap().unwrap();
            assert_eq!((item.id, item.value), (n.to_string(), stored(n)));
        }
    };
    join_all((0..900).map(|n| ask(n % 300))).await;
}
