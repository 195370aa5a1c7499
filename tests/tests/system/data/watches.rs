//! Watches and the log: every commit, whole and in order, or a clear error.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use foreshore::ErrorKind::HistoryLost;
use foreshore::{Change, Delete, Event, Grant, Item, Put, Start, Values, Watch, Write};
use foreshore_tests::Cli;
use futures::future::join_all;
use serde_json::{Value, json};

use super::{
    assert_fails, cluster, cluster_with, distant_client, next_commit, next_event, noise, scope,
    text,
};

fn item_of(change: &Change) -> &Item {
    let Change::Put { item, .. } = change else { panic!("{change:?} is no put") };
    item
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_gives_each_commit_once_whole_and_in_order_across_a_crash() {
    let mut cluster = cluster().await;
    let db = cluster.admin.clone();
    let mut events = db.watch(Watch::new(scope("serial/in/"))).await.unwrap();
    let write = async |n: u32| {
        let puts = ["in/a", "out", "in/b"].map(|id| Put::new("serial", id, n.to_string()));
        (db.write(Write::from_iter(puts)).await.unwrap().position, n.to_string())
    };

    let mut written = join_all((0..100).map(write)).await;
    let mut seen = vec![next_commit(&mut events).await.unwrap()];
    cluster.core.kill();
    cluster.core.start();
    written.extend(join_all((100..200).map(write)).await);
    while seen.len() < written.len() {
        seen.push(next_commit(&mut events).await.unwrap());
    }

    written.sort_by_key(|(position, _)| position.seq);
    for (commit, (position, n)) in seen.iter().zip(written) {
        let puts = commit.changes.iter().map(item_of).map(|item| (&*item.id, text(&item.value)));
        assert_eq!(commit.position, position);
        assert_eq!(Vec::from_iter(puts), [("in/a", n.clone()), ("in/b", n)]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_resumes_after_a_position_with_previous_values_on_request() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let first = db.write(Put::new("serial", "a", "1")).await.unwrap().position;
    db.write(Put::new("serial", "a", "2")).await.unwrap();
    db.write(Delete::new("serial", "a")).await.unwrap();

    let resumed = Watch::new(scope("serial")).start(Start::After(first));
    for (watch, expected) in
        [(resumed.clone(), [None, None]), (resumed.with_previous(), [Some("1"), Some("2")])]
    {
        let mut events = db.watch(watch).await.unwrap();
        for expected in expected {
            let change = next_commit(&mut events).await.unwrap().changes.remove(0);
            let (Change::Put { previous, .. } | Change::Delete { previous, .. }) = change else {
                panic!("{change:?}")
            };
            assert_eq!(previous.map(|item| text(&item.value)).as_deref(), expected);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_current_state_and_the_commits_after_it_meet_with_no_gap_or_overlap() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let put = |n: usize| Put::new("bytes", format!("{n:04}"), vec![0; 1_000]);
    db.write(Write::from_iter((0..1_000).map(put))).await.unwrap();

    let writing = async {
        for n in 1_000..1_100 {
            db.write(put(n)).await.unwrap();
        }
    };
    let watching = async {
        let mut events = db.watch(Watch::new(scope("bytes")).start(Start::State)).await.unwrap();
        let mut seen = Vec::new();
        while seen.len() < 1_100 {
            match next_event(&mut events).await.unwrap() {
                Event::State(items) => seen.extend(items),
                Event::Commit(commit) => seen.extend(commit.changes.iter().map(item_of).cloned()),
                _ => {}
            }
        }
        Vec::from_iter(seen.iter().map(|item| item.id.parse::<usize>().unwrap()))
    };
    assert_eq!(tokio::join!(writing, watching).1, Vec::from_iter(0..1_100));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_watcher_holds_up_nobody_and_is_told_when_it_is_too_far_behind() {
    let cluster = cluster_with(&["--log-retention", "4MiB", "--memory-budget", "256MiB"]).await;
    let db = &cluster.admin;
    let watcher = cluster.client("watcher", Grant::everything(), None).await;
    let mut events = watcher.watch(Watch::new(scope("bytes"))).await.unwrap();
    // More than the log, the dispatcher's 4 MiB and the stream's window hold together.
    let bytes = noise(500_000, 1);
    for n in 0..50 {
        db.write(Put::new("bytes", n.to_string(), bytes.clone())).await.unwrap();
    }

    for n in 0..50 {
        match next_commit(&mut events).await {
            Ok(commit) => assert_eq!(item_of(&commit.changes[0]).id, n.to_string()),
            behind => return assert_fails(behind, HistoryLost, "too far behind"),
        }
    }
    panic!("the node kept more for the watcher than its log's bound");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_downloads_only_the_values_that_it_asks_for() {
    let cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    let puts = [("large", noise(2 << 20, 1)), ("small", "s".into())];
    let write = Write::from_iter(puts.map(|(id, bytes)| Put::new("bytes", id, bytes)));
    cluster.admin.write(write).await.unwrap();
    let lengths = async |values| {
        let watch = Watch::new(scope("bytes")).start(Start::Oldest).values(values);
        let commit = next_commit(&mut db.watch(watch).await.unwrap()).await.unwrap();
        let length = |item: &Item| (!item.omitted).then_some(item.value.len());
        Vec::from_iter(commit.changes.iter().map(item_of).map(length))
    };

    assert_eq!(lengths(Values::None).await, [None, None]);
    assert_eq!(lengths(Values::Small).await, [None, Some(1)]);
    let log = Cli::new(cluster.path("far")).json(&["log", "--scope", "bytes"]);
    assert_eq!(
        json!([log[0]["omitted"], log[0].get("value").is_some(), log[1]["value"]]),
        json!([true, false, "s"])
    );
    assert!(proxy.bytes_down() < 100_000);
    assert_eq!(lengths(Values::All).await, [Some(2 << 20), Some(1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_shows_who_wrote_what() {
    let cluster = cluster().await;
    let till = cluster.client("till", Grant::everything(), None).await;
    till.write(Put::new("serial", "a", "1")).await.unwrap();
    cluster.admin.write(Put::new("stamped", "b", "2")).await.unwrap();
    till.write(Delete::new("serial", "a")).await.unwrap();
    let cli = cluster.core.cli();
    let log = |flags: &[&str]| {
        let lines = cli.json(&[&["log"], flags].concat());
        json!(Vec::from_iter(lines.iter().map(|it| json!([it["author"], it["op"], it["id"]]))))
    };

    assert_eq!(log(&["--by", "till"]), json!([["till", "put", "a"], ["till", "delete", "a"]]));
    assert_eq!(log(&["--scope", "stamped"]), json!([["core", "put", "b"]]));
    let everything = cli.json(&["log"]);
    assert!(everything.iter().any(|line| line["name"] == "namespace/serial"));
    let last = everything.last().unwrap()["time"].to_string();
    assert_eq!(log(&["--since", &last]), json!([["till", "delete", "a"]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_watch_command_prints_each_change_as_it_happens() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let from = cli.json(&["put", "serial", "a", "1"]).remove(0)["position"].take();
    let mut command =
        cli.command(&["watch", "serial", "--json", "--previous", "--from", from.as_str().unwrap()]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();

    let position = cli.json(&["put", "serial", "a", "2"]).remove(0)["position"].take();
    let line = lines.next();
    child.kill().and_then(|()| child.wait()).unwrap();
    let line: Value = line.unwrap().unwrap().parse().unwrap();
    assert_eq!(
        json!([line["position"], line["value"], line["previous"]["value"], line["last"]]),
        json!([position, 2, 1, true])
    );
}
