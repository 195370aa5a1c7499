//! System clocks that jump. libfaketime moves a node's wall clock, and leaves its steady one alone.

use std::fs;
use std::path::{Path, PathBuf};

use foreshore::{Grant, Query, Role};
use foreshore_tests::WAIT_LIMIT;
use futures::TryStreamExt;
use tempfile::TempDir;
use tokio::time::timeout;

use super::*;

/// A system clock for the nodes that are started under it.
struct FakeClock {
    library: PathBuf,
    dir: TempDir,
}

impl FakeClock {
    fn new() -> Option<Self> {
        let debian = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let folders = [&debian, "/usr/lib64", "/usr/lib"].into_iter();
        let mut libraries = folders.map(|it| Path::new(it).join("faketime/libfaketimeMT.so.1"));
        let Some(library) = libraries.find(|it| it.is_file()) else {
            foreshore_tests::skip("libfaketime is not installed");
            return None;
        };
        let clock = Self { library, dir: tempfile::tempdir().unwrap() };
        clock.set("+0d");
        Some(clock)
    }

    fn set(&self, offset: &str) {
        foreshore_storage::write_atomically(self.dir.path().join("offset"), offset).unwrap();
    }

    fn core(&self, args: &[&str]) -> Process {
        Process::spawn(self.cli(), "core", &self.dir.path().join("core"), args)
    }

    fn cli(&self) -> Cli {
        self.cli_of(&self.dir.path().join("core"))
    }

    fn cli_of(&self, node: &Path) -> Cli {
        Cli::new(node)
            .with_env("LD_PRELOAD", self.library.to_str().unwrap())
            .with_env("FAKETIME_TIMESTAMP_FILE", self.dir.path().join("offset").to_str().unwrap())
            .with_env("FAKETIME_CACHE_DURATION", "1")
            .with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    }
}

async fn problem_says(core: &Process, words: &str) {
    let says =
        |status: &foreshore::Status| status.problem.as_ref().is_some_and(|it| it.contains(words));
    status_when(&core.db().await, words, says).await;
}

async fn has_no_problem(core: &Process) {
    status_when(&core.db().await, "it is healthy", |status| status.problem.is_none()).await;
}

/// Stores one of each thing that time takes away.
fn store_what_time_ends(cli: &Cli) {
    cli.ok(&["ns", "create", "stock"]);
    cli.ok(&["put", "stock", "a", "1", "--ttl", "1d"]);
    cli.ok(&["put", "stock", "later", "1", "--delay", "1d"]);
    cli.ok(&["ns", "create", "notes", "--mode", "timestamp", "--purge-after", "1d"]);
    cli.ok(&["delete", "notes", "gone"]);
    cli.ok(&["ns", "create", "log", "--mode", "timestamp", "--retention", "1d"]);
    cli.ok(&["events", "append", "log", "series", "1"]);
}

fn assert_time_ended_nothing(cli: &Cli) {
    for ns in ["stock", "notes", "log"] {
        assert_eq!(cli.json(&["compact", ns])[0]["freed"], 0, "{ns}");
    }
    assert_eq!(cli.ok(&["get", "stock", "a"]), "1");
    cli.run(&["get", "stock", "later"]).fails(3, "");
    assert_eq!(cli.json(&["scan", "log"]).len(), 1);
    // Neither too old for the horizon nor too far ahead.
    let now = foreshore::Timestamp::from(std::time::SystemTime::now()).to_string();
    cli.ok(&["put", "notes", "new", "1", "--timestamp", &now]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_core_ignores_a_jump_of_its_clock_running_or_stopped() {
    let Some(clock) = FakeClock::new() else { return };
    let mut core = clock.core(&[]);
    store_what_time_ends(&core.cli());

    for (offset, direction) in [("+40d", "ahead"), ("-40d", "back")] {
        clock.set(offset);
        problem_says(&core, direction).await;
        assert_time_ended_nothing(&core.cli());
    }
    clock.set("+0d");
    has_no_problem(&core).await;

    core.kill();
    clock.set("+40d");
    core.start();
    problem_says(&core, "accept-clock").await;
    assert_time_ended_nothing(&core.cli());
    clock.set("+0d");
    has_no_problem(&core).await;
    assert_time_ended_nothing(&core.cli());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_live_query_gets_back_what_seemed_expired_while_an_edges_clock_was_ahead() {
    let Some(clock) = FakeClock::new() else { return };
    let mut cluster = cluster(&[]).await;
    cluster.core.cli().ok(&["put", "stock", "offer", "1", "--ttl", "1h"]);
    let ticket = cluster.ticket("edge", Role::Edge, Grant::everything()).await;
    let dir = clock.dir.path().join("edge");
    let mut edge = Process::spawn(clock.cli_of(&dir), "edge", &dir, &["--join", &ticket]);
    edge.db().await.sync().await.unwrap();
    edge.stop();
    cluster.core.stop();

    clock.set("+2h");
    edge.start();
    let mut live = edge.db().await.live(Query::scope("stock".parse().unwrap())).await.unwrap();
    assert!(live.try_next().await.unwrap().unwrap().items.is_empty());
    cluster.core.start();
    let corrected = timeout(WAIT_LIMIT, live.try_next()).await.unwrap().unwrap().unwrap();
    assert_eq!(corrected.items[0].id, "offer");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_jump_that_is_accepted_is_followed_for_good() {
    let Some(clock) = FakeClock::new() else { return };
    let mut core = clock.core(&[]);
    let cli = core.cli();
    store_what_time_ends(&cli);
    clock.set("+40d");
    problem_says(&core, "accept-clock").await;
    cli.ok(&["cluster", "accept-clock"]);
    core.kill();
    core.start();
    has_no_problem(&core).await;
    cli.run(&["get", "stock", "a"]).fails(3, "");
    eventually("the task runs", async || {
        cli.run(&["get", "stock", "later"]).code.filter(|it| *it == 0)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_reboot_a_month_is_downtime_and_years_are_a_jump() {
    let Some(clock) = FakeClock::new() else { return };
    let mut core = clock.core(&[]);
    store_what_time_ends(&core.cli());
    let reboot = |core: &mut Process, offset| {
        core.stop();
        let path = core.dir.join("clock");
        let mut saved: serde_json::Value =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        saved["boot"] = "an earlier one".into();
        fs::write(path, saved.to_string()).unwrap();
        clock.set(offset);
        core.start();
    };
    reboot(&mut core, "+800d");
    problem_says(&core, "accept-clock").await;
    assert_time_ended_nothing(&core.cli());
    reboot(&mut core, "+30d");
    has_no_problem(&core).await;
    core.cli().run(&["get", "stock", "a"]).fails(3, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn recover_ignores_a_jump_of_the_clock() {
    let Some(clock) = FakeClock::new() else { return };
    let mut core = clock.core(&[]);
    store_what_time_ends(&core.cli());
    core.stop();
    clock.set("+40d");
    clock.cli().ok(&["recover", "--data", core.dir.to_str().unwrap()]);
    clock.set("+0d");
    core.start();
    assert_time_ended_nothing(&core.cli());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_accepts_its_own_clock() {
    let Some(clock) = FakeClock::new() else { return };
    let cores = Cores::around(foreshore_tests::Cluster::start().await).await;
    let ticket = cores.cluster.ticket("fast", foreshore::Role::Core, Grant::default()).await;
    let fast = clock.core(&["--join", &ticket]);
    cores.wait_for_voters(2).await;
    clock.set("+40d");
    problem_says(&fast, "against this core's folder").await;
    fast.cli().ok(&["cluster", "accept-clock"]);
    has_no_problem(&fast).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_of_two_voters_cannot_move_the_time_alone() {
    let Some(clock) = FakeClock::new() else { return };
    let cores = Cores::around(foreshore_tests::Cluster::start().await).await;
    let ticket = cores.cluster.ticket("fast", foreshore::Role::Core, Grant::default()).await;
    let fast = clock.core(&["--join", &ticket]);
    cores.wait_for_voters(2).await;
    store_what_time_ends(&fast.cli());
    fast.cli().ok(&["cluster", "transfer-leader", "fast"]);
    clock.set("+40d");
    problem_says(&fast, "ahead").await;
    assert_time_ended_nothing(&fast.cli());
}
