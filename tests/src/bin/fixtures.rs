//! Saves what this build stores and says, for the tests of every later release to open.
//!
//! `./x fixtures NAME` writes `tests/fixtures/NAME.tar.gz`. The keys in it guard nothing else.

use std::path::Path;
use std::process::Command;

use foreshore::admin::Invite;
use foreshore::cluster::ClusterChange;
use foreshore::{
    Aggregate, Call, Get, Grant, Mode, Put, Query, Role, Search, Statistic, Timestamp, Write,
};
use foreshore_net::Client;
use foreshore_protocol::{Context, Request};
use foreshore_tests::{Cluster, WAIT_LIMIT, eventually, plugin};

#[tokio::main]
async fn main() {
    let archive = std::env::args().nth(1).expect("usage: fixtures ARCHIVE");
    let mut cluster = Cluster::start().await;
    cluster.namespace("stock", Mode::Serial).await;
    cluster.namespace("notes", Mode::Timestamp).await;
    std::fs::copy(plugin("counter"), cluster.path("counter.wasm")).expect("it is copied");
    let cli = cluster.core.cli().with_env("FORESHORE_BACKUP_PASSPHRASE", "fixture");
    let [backups, counter] =
        ["backups", "counter.wasm"].map(|it| cluster.path(it).display().to_string());
    let large = format!("{:?}", "large ".repeat(300_000));
    cli.run_with_input(&["put", "stock", "large", "-"], large.as_bytes()).ok();
    for command in [
        &["plugin", "deploy", "counter", &counter, "--read", "stock", "--write", "stock"][..],
        &["index", "create", "stock", "near", "--dim", "2", "--metric", "l2"],
        &["put", "stock", "tea", r#"{"price":3}"#, "--key", "green", "--vector", "[1,0]"],
        &["put", "stock", "tea", r#"{"price":4}"#, "--key", "black", "--vector", "[0,1]"],
        &["backup", "create", &backups],
        &["put", "notes", "kept", "1", "--timestamp", "2026-01-02T00:00:00Z", "--ttl", "36500d"],
        &["delete", "notes", "deleted", "--all", "--timestamp", "2026-01-02T00:00:00Z"],
        &["call", "counter", "add", r#"{"ns":"stock","id":"count","by":1}"#],
        &["index", "create", "stock", "by-price", "--field", "price"],
        &["ns", "create", "visits", "--mode", "timestamp", "--retention", "36500d"],
        &["events", "append", "visits", "door", "2", "--time", "2026-01-02T00:00:00Z", "--id", "a"],
        &["put", "stock", "later", "1", "--at", "2126-01-01T00:00:00Z"],
        &["ns", "create", "quiet"],
        // Nothing is ever written there, so it never posts.
        &["sink", "create", "out", "quiet", "https://endpoint.invalid"],
        &["index", "wait", "stock"],
        &["backup", "create", &backups],
    ] {
        cli.ok(command);
    }
    let mut edge = cluster.edge("edge", Grant::everything(), &[]).await;
    cluster.client("client", Grant::everything(), None).await.close().await;
    std::fs::write(cluster.path("scan.jsonl"), cli.ok(&["--json", "scan", "stock"]))
        .expect("it is saved");
    record_messages(&cluster.core.dir, &cluster.path("wire")).await;
    edge.cli().ok(&["sync"]);

    // Killed, so that its last commits are in the Raft log alone.
    cluster.core.kill();
    let at_edge = edge.db().await;
    eventually("the edge is offline", async || {
        at_edge.status().await.ok().filter(|it| !it.connected)
    })
    .await;
    edge.cli().ok(&["put", "notes", "pending", "2", "--timestamp", "2026-01-03T00:00:00Z"]);
    edge.stop();

    let parts = ["core", "edge", "client", "backups", "wire", "counter.wasm", "scan.jsonl"];
    let mut tar = Command::new("tar");
    // RocksDB's own diary, and code that was compiled for this processor.
    tar.args(["--exclude=LOG", "--exclude=compiled", "--owner=0", "--group=0", "--numeric-owner"]);
    let status = tar.args(["-czf", &archive, "-C"]).arg(cluster.path("")).args(parts).status();
    assert!(status.expect("tar runs").success());
}

/// Each file is a request and then its reply. All can be made again, at any later time.
async fn record_messages(core: &Path, dir: &Path) {
    let stock = || "stock".parse().expect("a scope");
    let early = Timestamp::from_micros(1_767_225_600_000_000);
    let requests = [
        Request::Get(Get { ns: "stock".into(), id: "tea".into(), key: "green".into() }),
        Request::Query(Query::scope("stock/tea".parse().expect("a scope")).into()),
        Request::Search(Search::new(stock(), &[1.0, 0.1]).exact().into()),
        Request::Write(Write::from(Put::new("notes", "kept", "0").timestamp(early))),
        Request::Call(Call::new("counter", "add", r#"{"ns":"stock","id":"other","by":0}"#)),
        Request::Invite(Invite::new("guest", Role::Client, Grant::everything()).into()),
        Request::ChangeCluster(ClusterChange::Promote { core: "core".into() }),
        Request::Head { within: None },
        Request::Namespace("notes".into()),
        Request::Namespaces,
        Request::Indexes,
        Request::Plugins,
        Request::Members,
        Request::Status,
        Request::Sync,
        Request::Cores,
        Request::Aggregate(Aggregate::new(Query::scope(stock()), Statistic::Count, None).into()),
        Request::Delayed { failed: false, resume: None },
        Request::Sinks,
    ];
    let client = Client::for_folder(core).expect("the core is running");
    std::fs::create_dir(dir).expect("the folder is made");
    for (number, request) in requests.into_iter().enumerate() {
        let reply = client
            .request(request.clone(), Context::default(), WAIT_LIMIT)
            .await
            .expect("it is answered");
        let both = [rmp_serde::to_vec_named(&request), rmp_serde::to_vec_named(&reply)]
            .map(|it| it.expect("it encodes"));
        std::fs::write(dir.join(format!("{number:02}")), both.concat()).expect("it is saved");
    }
}
