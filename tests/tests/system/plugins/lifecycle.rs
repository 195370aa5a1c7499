//! Deploying, replacing, rolling back, watching and removing plugins.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use foreshore::Put;
use foreshore_tests::{Cli, Cluster, eventually};
use futures::future::join_all;
use serde_json::json;

use super::{call, calling, contents, core_with, file, reaching};

/// A built component with a custom section added, which gives it another hash and changes nothing.
fn variant(name: &str, mark: u8) -> Vec<u8> {
    [&fs::read(file(name)).unwrap()[..], &[0, 3, 1, b'v', mark]].concat()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_call_fails_or_counts_twice_while_versions_are_swapped() {
    let cluster = core_with("counter").await;
    let (db, is_done) = (&cluster.admin, AtomicBool::new(false));
    let caller = async |_| {
        let mut made = 0;
        while !is_done.load(Ordering::Relaxed) {
            call(db, "counter", "add", json!({"ns": "n", "id": "hits"})).await.unwrap();
            made += 1;
        }
        made
    };
    let swapping = async {
        for mark in 0..2 {
            db.deploy("counter", variant("counter", mark).into(), reaching("n")).await.unwrap();
        }
        db.roll_back_plugin("counter").await.unwrap();
        db.roll_back_plugin("counter").await.unwrap();
        call(db, "counter", "add", json!({"ns": "n", "id": "hits"})).await.unwrap();
        is_done.store(true, Ordering::Relaxed);
    };
    let (made, ()) = tokio::join!(join_all((0..4).map(caller)), swapping);
    assert_eq!(contents(db, "n").await, [format!("hits/={}", made.iter().sum::<u32>() + 1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rollback_brings_back_the_code_and_its_settings_after_a_restart_too() {
    let mut cluster = Cluster::start().await;
    let cli = cluster.core.cli();
    cli.ok(&["plugin", "deploy", "p", &file("probe"), "--config", "1"]);
    cli.run(&["plugin", "rollback", "p"]).fails(3, "no earlier version");
    cli.ok(&["plugin", "deploy", "p", &file("probe"), "--config", "2"]);
    cli.ok(&["plugin", "deploy", "p", &file("counter")]);
    cli.run(&["call", "p", "context"]).fails(3, "no function");

    cluster.core.stop();
    fs::remove_dir_all(cluster.core.dir.join("compiled")).unwrap();
    cluster.core.start();
    for config in [2, 1] {
        cli.ok(&["plugin", "rollback", "p"]);
        assert_eq!(cli.json(&["call", "p", "context"])[0]["result"]["config"], config);
    }
    cli.run(&["plugin", "rollback", "p"]).fails(3, "no earlier version");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_config_that_the_plugin_cannot_use_is_refused_at_deploy() {
    let cluster = Cluster::start().await;
    let cli = cluster.core.cli();
    let deploy =
        |name, flags: &[&str]| cli.run(&[&["plugin", "deploy", name, &file(name)], flags].concat());
    deploy("keep-latest", &[]).fails(2, r#"--config and an object like {"count":10}"#);
    for (name, config, cause) in [
        ("keep-latest", "{count", "--config"),
        ("keep-latest", r#"{"cuont":3}"#, "unknown field `cuont`"),
        ("keep-latest", r#"{"count":0}"#, "nonzero"),
        ("rollup", r#"{"interval":"hourly","after":"1d"}"#, "\"hourly\" is not a duration"),
    ] {
        deploy(name, &["--config", config]).fails(2, cause);
    }
    assert_eq!(cluster.admin.plugins().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_policy_in_use_can_be_replaced_by_a_policy_but_not_removed() {
    let cluster = core_with("counter").await;
    let cli = cluster.core.cli();
    let keep = |count: u32| {
        let config = json!({"count": count}).to_string();
        cli.ok(&["plugin", "deploy", "trim", &file("keep-latest"), "--config", &config])
    };
    keep(2);
    cli.run(&["ns", "alter", "n", "--policy", "counter"]).fails(2, "is no policy");
    cli.ok(&["ns", "alter", "n", "--policy", "trim"]);
    cli.run(&["plugin", "remove", "trim"]).fails(4, "in use as the policy of \"n\"");
    cli.run(&["plugin", "deploy", "trim", &file("counter")]).fails(4, "in use");

    for key in ["1", "2", "3"] {
        cluster.admin.write(Put::new("n", "a", key).key(key)).await.unwrap();
    }
    cli.ok(&["compact", "n"]);
    assert_eq!(contents(&cluster.admin, "n").await, ["a/2=2", "a/3=3"]);
    keep(1);
    let is_trimmed = async || (contents(&cluster.admin, "n").await == ["a/3=3"]).then_some(());
    eventually("the new version has seen the unchanged record", is_trimmed).await;

    cli.ok(&["ns", "drop", "n"]);
    cli.ok(&["plugin", "remove", "trim"]);
    cli.run(&["plugin", "rollback", "trim"]).fails(3, "no plugin \"trim\"");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_administrator_sees_calls_errors_time_and_logs() {
    let cluster = core_with("probe").await;
    let cli = cluster.core.cli();
    cli.ok(&["call", "probe", "log", r#""low on tea""#]);
    cli.ok(&["call", "probe", "calls"]);
    cli.run(&["call", "probe", "fail", r#""sold out""#]).fails(1, "sold out");

    let listed = cli.json(&["plugin", "list"]).remove(0);
    assert_eq!((&listed["calls"], &listed["errors"]), (&json!(3), &json!(1)));
    assert!(listed["seconds"].as_f64().unwrap() > 0.0);
    let logs = cli.ok(&["plugin", "logs", "probe"]);
    let untimed = logs.lines().map(|line| line.split_once(' ').unwrap().1);
    assert_eq!(Vec::from_iter(untimed), ["warn  log: low on tea", "error fail: sold out"]);
    let first = cluster.admin.plugin_logs("probe", None).await.unwrap()[0].time;
    assert_eq!(cluster.admin.plugin_logs("probe", Some(first)).await.unwrap().len(), 1);
    cli.run(&["plugin", "logs", "prboe"]).fails(3, "no plugin");

    // Other callers' data may be in them.
    cluster.client("till", calling("probe", "n"), None).await;
    let till = Cli::new(cluster.path("till"));
    till.run(&["plugin", "logs", "probe"]).fails(6, "administrator");
    let listed = till.json(&["plugin", "list"]).remove(0);
    assert_eq!((&listed["name"], &listed["calls"]), (&json!("probe"), &json!(null)));
}

#[tokio::test(flavor = "multi_thread")]
async fn compiled_code_outlasts_a_restart_heals_when_damaged_and_goes_with_its_plugin() {
    let mut cluster = core_with("counter").await;
    let (db, cli) = (cluster.admin.clone(), cluster.core.cli());
    let cached = cluster.core.dir.join("compiled").join(&db.plugins().await.unwrap()[0].hash);
    let add = async || call(&db, "counter", "add", json!({"ns": "n", "id": "hits"})).await.unwrap();
    let written = fs::metadata(&cached).unwrap();
    cluster.core.stop();
    cluster.core.start();
    assert_eq!(add().await, 1);
    assert_eq!(fs::metadata(&cached).unwrap().ino(), written.ino());

    cluster.core.stop();
    fs::write(&cached, "damaged").unwrap();
    cluster.core.start();
    let is_whole = async || (fs::metadata(&cached).unwrap().len() == written.len()).then_some(());
    eventually("it is compiled again with no call to prompt that", is_whole).await;
    assert_eq!(add().await, 2);

    cli.ok(&["plugin", "remove", "counter"]);
    cli.run(&["call", "counter", "add"]).fails(3, "no plugin");
    eventually("its code is removed", async || (!cached.exists()).then_some(())).await;
}
