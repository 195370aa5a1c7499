//! `foreshore bench`: what it counts, what it notices, and that it leaves nothing behind.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use foreshore::{Db, Put, Rule};
use foreshore_tests::{Cli, Cluster, Output, eventually, grant};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::scene::{cluster, ids, items, put, synced_edge, value};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn number(run: &Value, pointer: &str) -> u64 {
    run.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {pointer} in {run}"))
}

/// Runs every workload, and checks that each did its own operations, and all of them.
fn run_all(cli: &Cli, flags: &str) -> Vec<Value> {
    let runs = cli.json(&words(&format!("bench --records 300 --operations 200 {flags}")));
    let mixes = runs.iter().map(|run| {
        let counts = ["/count", "/errors", "/unfinished"].map(|field| number(run, field));
        assert_eq!(counts, [200, 0, 0], "{run}");
        let mut names = Vec::from_iter(run["operations"].as_object().unwrap().keys().cloned());
        names.sort();
        format!("{} {}", run["workload"].as_str().unwrap(), names.join("+"))
    });
    assert_eq!(
        Vec::from_iter(mixes).join(", "),
        "A read+update, B read+update, C read, D insert+read, E insert+scan, F read+rmw"
    );
    runs
}

async fn namespaces(db: &Db) -> Vec<String> {
    db.namespaces().await.unwrap().into_iter().map(|namespace| namespace.name).collect()
}

/// A benchmark that goes on until it is interrupted.
struct Running {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    async fn start(cluster: &Cluster, cli: &Cli, flags: &str) -> Self {
        let [stdout, stderr] = ["bench.out", "bench.err"].map(|name| cluster.path(name));
        let mut command = cli.command(&words(&format!("bench --json --duration 1h {flags}")));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        let running = Self { child: command.spawn().unwrap(), stdout, stderr };
        running.says("loading").await;
        running
    }

    async fn says(&self, text: &str) {
        let said = async || fs::read_to_string(&self.stderr).unwrap().contains(text).then_some(());
        eventually(&format!("it says {text:?}"), said).await;
    }

    fn signal(&self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
    }

    async fn interrupt(mut self) -> Output {
        self.signal();
        let status = eventually("it ends", async || self.child.try_wait().unwrap()).await;
        Output {
            command: "foreshore bench".into(),
            code: status.code(),
            stdout: fs::read(&self.stdout).unwrap(),
            stderr: fs::read_to_string(&self.stderr).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[tokio::test]
async fn every_workload_runs_on_a_core_in_a_namespace_that_is_then_dropped() {
    let cluster = cluster(&[]).await;
    let cli = cluster.core.cli();
    let serial = run_all(&cli, "--seed 3");
    let stamped = run_all(&cli, "--seed 3 --mode timestamp --read local --value-size 8KiB");
    assert_eq!([&serial[0]["mode"], &stamped[0]["mode"]], ["serial", "timestamp"]);
    let updates = |runs: &[Value]| number(&runs[0], "/operations/update/count");
    assert_eq!(updates(&serial), updates(&stamped), "the seed decides the operations");

    let table = cli.ok(&words("bench C,a --records 10 --duration 100ms"));
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace().take(2)).join(" "));
    assert_eq!(Vec::from_iter(rows)[..2], ["WORKLOAD OPERATION", "C read"]);
    assert_eq!(namespaces(&cluster.admin).await, ["notes", "stock"]);
}

#[tokio::test]
async fn on_an_edge_it_works_within_a_scope_and_leaves_the_data_there_alone() {
    let cluster = cluster(&[]).await;
    let ttl = Rule::Ttl(Some(Duration::from_millis(1)));
    put(&cluster.admin, "stock", "shop/tea", 1).await;
    put(&cluster.admin, "notes", "shop/bench-", 2).await;
    cluster.admin.alter_namespace("stock", vec![ttl]).await.unwrap();
    let scopes = "stock/shop/ notes/shop/";
    let (edge, db) = synced_edge(&cluster, "shop", grant(scopes, scopes), &[]).await;
    edge.cli().run(&["bench"]).fails(6, "--scope");

    for (flags, is_queued) in [
        ("--scope stock/shop/", false),
        ("--scope notes/shop/", true),
        ("--scope notes/shop/ --read latest", true),
        ("--scope notes/shop/ --wait", false),
    ] {
        let a = &run_all(&edge.cli(), flags)[0];
        let queued = if is_queued { number(a, "/operations/update/count") } else { 0 };
        assert_eq!(number(a, "/queued"), queued, "{flags}");
    }
    for node in [&cluster.admin, &db] {
        assert_eq!(ids(node, "stock/shop/").await, ["shop/tea"]);
        assert_eq!(ids(node, "notes/shop/").await, ["shop/bench-"]);
        assert_eq!(value(node, "stock", "shop/tea").await.unwrap(), "1");
    }
}

#[tokio::test]
async fn read_modify_writes_that_collide_are_tried_again() {
    let cluster = cluster(&[]).await;
    let run = &cluster.core.cli().json(&words("bench f --records 1 --operations 60"))[0];
    assert!(number(run, "/conflicts") > 0, "{run}");
    assert_eq!([number(run, "/count"), number(run, "/errors")], [60, 0]);
}

#[tokio::test]
async fn at_a_fixed_rate_all_that_was_due_is_accounted_for() {
    let cluster = cluster(&[]).await;
    for (rate, due) in [(100, 20), (10_000_000, 2_000_000)] {
        let line = format!("bench c --records 10 --in-flight 1 --duration 200ms --rate {rate}");
        let run = &cluster.core.cli().json(&words(&line))[0];
        assert_eq!(number(run, "/count") + number(run, "/unfinished"), due, "{run}");
    }
}

#[tokio::test]
async fn an_interrupt_removes_the_data_while_loading_or_running() {
    let cluster = cluster(&[]).await;
    for (flags, stage) in [
        ("a --records 50", "running A"),
        ("d --records 50 --scope notes", "running D"),
        ("a --records 100000000 --scope stock", "loading"),
    ] {
        let running = Running::start(&cluster, &cluster.core.cli(), flags).await;
        running.says(stage).await;
        running.interrupt().await.fails(1, "interrupted");
        assert_eq!(namespaces(&cluster.admin).await, ["notes", "stock"]);
        assert_eq!(items(&cluster.admin, "notes").await, []);
        assert_eq!(items(&cluster.admin, "stock").await, []);
    }
}

#[tokio::test]
async fn a_second_interrupt_ends_it_at_once_and_says_what_is_left() {
    let cluster = cluster(&[]).await;
    let running = Running::start(&cluster, &cluster.core.cli(), "c --records 5 --timeout 1h").await;
    cluster.core.pause();
    running.signal();
    running.says("cleaning up").await;
    running.interrupt().await.fails(1, "`foreshore ns drop bench-");
}

#[tokio::test]
async fn a_value_that_it_did_not_write_fails_the_run() {
    let cluster = cluster(&[]).await;
    let running =
        Running::start(&cluster, &cluster.core.cli(), "c --records 1 --scope stock").await;
    running.says("running C").await;
    let item = items(&cluster.admin, "stock").await.remove(0);
    assert_eq!(item.value.len(), 100);
    cluster.admin.write(Put::new("stock", item.id, "0").key(item.key)).await.unwrap();
    running.says("wrong read").await;

    let output = running.interrupt().await;
    output.fails(1, "of the operations failed: wrong read");
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(run["failures"][0]["kind"], "wrong_read");
    assert_eq!(number(&run, "/failures/0/count"), number(&run, "/operations/read/errors"));
}

#[tokio::test]
async fn refusals_are_counted_and_data_that_cannot_be_removed_is_named() {
    let cluster = cluster(&[]).await;
    cluster.client("ann", grant("stock", "stock"), None).await;
    let ann = Cli::new(cluster.path("ann"));
    let running = Running::start(&cluster, &ann, "a --records 20 --scope stock").await;
    running.says("running A").await;
    cluster.admin.set_grant("ann", grant("stock", "")).await.unwrap();
    running.says("update failed").await;

    let output = running.interrupt().await;
    let left = ids(&cluster.admin, "stock").await;
    output.fails(6, &format!("`foreshore delete stock '{}' --all`", left[0]));
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(run["failures"][0]["kind"], "denied");
    assert_eq!(number(&run, "/operations/update/errors"), number(&run, "/errors"));

    let refused = ann.run(&words("bench --scope stock"));
    refused.fails(6, "cannot load");
    assert!(!refused.stderr.contains("what is left"), "{}", refused.stderr);
}

#[tokio::test]
async fn bad_flags_and_unfit_scopes_are_refused() {
    let cluster = cluster(&[]).await;
    cluster.admin.alter_namespace("notes", vec![Rule::RequireTimestamp(true)]).await.unwrap();
    for (flags, code, cause) in [
        ("g", 2, "possible values: a, b, c, d, e, f"),
        ("--records 0", 2, "--records"),
        ("--in-flight 0", 2, "--in-flight"),
        ("--rate 0", 2, "--rate"),
        ("--value-size 8", 2, "from 32B to 1MiB"),
        ("--value-size 2MiB", 2, "from 32B to 1MiB"),
        ("--duration 0s", 2, "above zero"),
        ("--duration 1s --operations 5", 2, "cannot be used with"),
        ("--scope stock --mode timestamp", 2, "cannot be used with"),
        ("--scope *", 2, "one namespace"),
        ("--scope notes", 2, "bring a timestamp"),
        ("--scope nowhere", 3, "nowhere"),
    ] {
        cluster.core.cli().run(&words(&format!("bench {flags}"))).fails(code, cause);
    }
    let follow = ["--follow", "stock/shop/"];
    let (edge, _) = synced_edge(&cluster, "shop", grant("stock", "stock"), &follow).await;
    edge.cli().run(&words("bench --scope stock")).fails(2, "a part of stock/shop/");
}
