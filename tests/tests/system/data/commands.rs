//! What scripts rely on: the command's exit codes, its JSON fields, and what goes to which stream.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use foreshore::Grant;
use foreshore_tests::{Cli, Process, grant};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{cluster, contents};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn one(cli: &Cli, line: &str) -> Value {
    let [object] = cli.json(&words(line)).try_into().unwrap();
    object
}

#[tokio::test(flavor = "multi_thread")]
async fn each_kind_of_failure_has_its_exit_code_and_prints_no_result() {
    let mut cluster = cluster().await;
    cluster.client("reader", grant("serial", ""), None).await;
    let (admin, reader) = (cluster.core.cli(), Cli::new(cluster.path("reader")));
    admin.ok(&words("put serial a 1"));
    let fails = |cli: &Cli, line, code, cause| {
        let output = cli.run(&words(line));
        output.fails(code, cause);
        assert_eq!(output.stdout, b"", "{line}");
    };

    fails(&admin, "watch serial --from 0000000000000001-1", 1, "history");
    fails(&admin, "put serial a", 2, "VALUE");
    fails(&admin, "put serial a 1 --ttl soon", 2, "not a duration");
    fails(&admin, "put serial a {name:tea}", 2, "single quotes");
    fails(&admin, "put serial a @no-such-file", 2, "no-such-file");
    fails(&admin, "ns create a/b", 2, "not a namespace name");
    fails(&admin, "get serial absent", 3, "no item");
    fails(&admin, "--json get absent a", 3, "no namespace");
    fails(&admin, "put serial a 2 --if-absent", 4, "exists");
    fails(&admin, "ns create serial", 4, "exists");
    fails(&reader, "put serial a 2", 6, "grant");
    cluster.core.stop();
    fails(&admin, "get serial a", 5, "no node is running");
    fails(&reader, "get serial a --timeout 200ms", 5, "UDP");
}

#[tokio::test(flavor = "multi_thread")]
async fn items_and_outcomes_have_their_json_fields() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let written =
        one(&cli, "put stamped a {\"n\":1.10} --key k --timestamp 20 --ttl 36500d --vector [0.5]");
    assert!(written["outcome"] == "applied" && written["position"].is_string(), "{written}");

    let item = json!({
        "id": "a", "key": "k", "value": {"n": 1.1}, "timestamp": 20, "version": written["version"],
        "expires_at": 36_500 * 86_400_000_000i64 + 20, "vector": [0.5],
    });
    assert!(item["version"].is_string());
    for read in ["get stamped a --key k", "scan stamped", "export stamped"] {
        assert_eq!(one(&cli, read), item, "{read}");
    }
    assert_eq!(cli.run(&words("get stamped a --key k")).stdout, b"{\"n\":1.10}\n");

    let late = one(&cli, "delete stamped a --key k --timestamp 10");
    assert_eq!(json!([late["outcome"], late["timestamp"]]), json!(["superseded", 20]));
    let status = one(&cli, "status");
    let fields = ["role", "connected", "pending", "rejected"].map(|name| &status[name]);
    assert_eq!(json!(fields), json!(["core", true, 0, 0]));
    assert!(status["position"].is_string());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_on_an_edge_is_queued_unless_it_waits() {
    let mut cluster = cluster().await;
    let edge = cluster.edge("edge", Grant::everything(), &[]).await;
    let cli = edge.cli();
    cli.ok(&["sync"]);
    let decided = one(&cli, "put stamped a 1 --wait");
    assert_eq!(decided["outcome"], "applied");
    let position = decided["position"].as_str().unwrap();
    for level in ["--read latest", "--max-stale 5s", &format!("--at-least {position}")] {
        assert_eq!(cli.ok(&words(&format!("get stamped a {level}"))), "1");
    }

    cluster.core.stop();
    assert_eq!(one(&cli, "put stamped a 2")["outcome"], "queued");
    assert_eq!(one(&cli, "get stamped a")["pending"], true);
    assert_eq!(one(&cli, "status")["pending"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_request_ids_and_ranges_work_from_a_shell() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let create = "put serial r 1 --key a --if-absent --request-id first";
    let created = one(&cli, create);
    let update =
        format!("put serial r 2 --key a --if-version {}", created["version"].as_str().unwrap());
    cli.ok(&words(&update));
    cli.run(&words(&update)).fails(4, "no longer at version");
    assert_eq!(one(&cli, create), created);

    for key in ["b", "c", "d"] {
        cli.ok(&["put", "serial", "r", "3", "--key", key]);
    }
    cli.ok(&words("delete serial r --from b --to d"));
    assert_eq!(contents(&cluster.admin, "serial").await, "r:a=2 r:d=3");
    assert_eq!(one(&cli, "scan serial --reverse --limit 1")["key"], "d");
    cli.ok(&words("delete serial r --all"));
    assert_eq!(cli.ok(&words("scan serial")), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_file_is_applied_whole_or_names_its_bad_line() {
    let cluster = cluster().await;
    let batch = |lines: &[&str]| {
        cluster.core.cli().run_with_input(&["batch", "-"], lines.join("\r\n").as_bytes())
    };
    let put = r#"{"ns":"serial","id":"a","value":1}"#;

    batch(&[put, "", r#"{"ns":"serial","id":"b"}"#]).fails(2, "line 3");
    batch(&[put, r#"{"ns":"serial","id":"a","value":2,"if_absent":true}"#]).fails(4, "operation 2");
    assert_eq!(contents(&cluster.admin, "serial").await, "");
    batch(&[put, r#"{"op":"delete","ns":"stamped","id":"b","all":true}"#]).ok();
    assert_eq!(contents(&cluster.admin, "serial").await, "a:=1");
}

#[test]
fn a_core_takes_its_settings_from_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("core.toml");
    std::fs::write(&config, "# full on purpose\r\ndisk_reserve = '1000000TiB'\r\n").unwrap();
    let core = Process::core(folder.path().join("core"), &["--config", config.to_str().unwrap()]);

    assert!(one(&core.cli(), "status")["problem"].as_str().unwrap().contains("1000000TiB"));
}

#[test]
fn dev_runs_a_core_and_an_edge_and_leaves_nothing_behind() {
    let mut dev =
        Cli::new("unused").command(&["dev", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(dev.stdout.take().unwrap()).lines().next();
    let tried = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let folders: Value = line.unwrap().unwrap().parse().unwrap();
        let [core, edge] = ["core", "edge"].map(|node| folders[node].as_str().unwrap().to_owned());
        Cli::new(&core).ok(&words("ns create stock --mode timestamp"));
        Cli::new(edge).ok(&words("put stock apples 12 --wait"));
        assert_eq!(Cli::new(&core).ok(&words("get stock apples")), "12");
        core
    }));
    kill_process(Pid::from_child(&dev), Signal::TERM).unwrap();
    assert!(dev.wait().unwrap().success());
    assert!(!Path::new(&tried.unwrap()).exists());
}
