//! What earlier releases stored and said, from `tests/fixtures`. Those files never change.

use std::fs;
use std::path::Path;
use std::process::Command;

use foreshore_model::{Position, Timestamp, msgpack};
use foreshore_net::Client;
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::{Cli, Process, WAIT_LIMIT};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::scene::files_in;

fn releases() -> impl Iterator<Item = TempDir> {
    let archives = files_in(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures"));
    assert!(!archives.is_empty());
    archives.into_iter().map(|archive| {
        let dir = tempfile::tempdir().unwrap();
        assert!(
            Command::new("tar")
                .arg("-xzf")
                .arg(archive)
                .current_dir(&dir)
                .status()
                .unwrap()
                .success()
        );
        dir
    })
}

/// Later releases may show more of an item, and never less.
fn assert_is_whole(cli: &Cli, release: &TempDir) {
    let found = cli.json(&["scan", "stock"]);
    for line in fs::read_to_string(release.path().join("scan.jsonl")).unwrap().lines() {
        let fields: serde_json::Map<String, Value> = serde_json::from_str(line).unwrap();
        assert!(
            found.iter().any(|item| fields.iter().all(|(name, value)| item[name] == *value)),
            "{line:.200}"
        );
    }
    assert_eq!(cli.ok(&["get", "stock", "large"]), format!("{:?}", "large ".repeat(300_000)));
    assert_eq!(cli.ok(&["get", "notes", "kept"]), "1");
    cli.ok(&["index", "wait", "stock", "near"]);
    assert_eq!(cli.json(&["search", "stock", "--vector", "[1,0]"])[0]["key"], "green");
    let cheap = ["scan", "stock", "--where", "price < 4"];
    assert_eq!(cli.ok(&[&cheap[..], &["--explain"]].concat()), "uses index by-price");
    assert_eq!(cli.json(&cheap)[0]["key"], "green");
    assert_eq!(cli.json(&["events", "read", "visits", "door"])[0]["id"], "a");
}

fn assert_takes_writes(cli: &Cli) {
    assert_eq!(cli.json(&["delayed", "list"])[0]["ops"][0]["id"], "later");
    assert_eq!(cli.json(&["sink", "list"])[0]["name"], "out");
    assert_eq!(cli.ok(&["call", "counter", "add", r#"{"ns":"stock","id":"count","by":1}"#]), "2");
    let late = cli.json(&["put", "notes", "deleted", "1", "--timestamp", "2026-01-01T00:00:00Z"]);
    assert_eq!(late[0]["outcome"], "superseded");
}

#[test]
fn folders_open_whole_and_an_outbox_is_delivered() {
    for release in releases() {
        let core = Process::core(release.path().join("core"), &[]);
        assert_is_whole(&core.cli(), &release);
        core.pause();
        let edge =
            Process::edge(release.path().join("edge"), &["--upstream", &core.address.to_string()]);
        assert_is_whole(&edge.cli(), &release);
        assert_eq!(edge.cli().json(&["status"])[0]["pending"], 1);
        core.resume();
        edge.cli().ok(&["sync"]);
        edge.cli().ok(&["verify"]);
        assert_eq!(core.cli().ok(&["get", "notes", "pending"]), "2");
        // So that the release which made them no longer opens them.
        for node in [&core, &edge] {
            let label = fs::read(node.dir.join("folder.json")).unwrap();
            assert_eq!(serde_json::from_slice::<Value>(&label).unwrap()["format"], 2);
        }

        let component = release.path().join("counter.wasm");
        core.cli().ok(&[
            "plugin",
            "deploy",
            "again",
            component.to_str().unwrap(),
            "--read",
            "stock",
            "--write",
            "stock",
        ]);
        assert_eq!(
            core.cli().ok(&["call", "again", "add", r#"{"ns":"stock","id":"new","by":5}"#]),
            "5"
        );
        assert_takes_writes(&core.cli());
    }
}

#[test]
fn a_core_that_is_killed_again_and_again_as_it_upgrades_keeps_its_data_and_history() {
    let release = releases().next().unwrap();
    let dir = release.path().join("core");
    let has = |part| dir.join(part).exists();
    let stages: [&dyn Fn() -> bool; 4] =
        [&|| has("log"), &|| has("log/0"), &|| has("log/raft"), &|| !has("raft")];
    for has_reached in stages {
        let mut command = Cli::new(&dir).command(&["core", "--listen", "127.0.0.1:0", "--data"]);
        let mut core = command.arg(&dir).spawn().unwrap();
        while !has_reached() {
            assert_eq!(core.try_wait().unwrap(), None);
            std::thread::yield_now();
        }
        core.kill().unwrap();
        core.wait().unwrap();
    }
    let core = Process::core(&dir, &[]);
    assert_is_whole(&core.cli(), &release);
    assert!(core.cli().ok(&["log", "--scope", "notes"]).contains("kept"));
}

#[test]
fn backups_and_their_log_restore_whole() {
    for release in releases() {
        let [backups, latest, replayed] = ["backups", "latest", "replayed"]
            .map(|it| release.path().join(it).display().to_string());
        let cli = Cli::new(&latest).with_env("FORESHORE_BACKUP_PASSPHRASE", "fixture");
        cli.ok(&["backup", "verify", &backups]);
        let first = cli.json(&["backup", "list", &backups]).remove(0);
        for (dir, from) in
            [(latest, &[][..]), (replayed, &["--from", first["name"].as_str().unwrap()])]
        {
            cli.ok(&[&["restore", &backups, "--data", &dir], from].concat());
            let core = Process::core(dir, &[]);
            assert_is_whole(&core.cli(), &release);
            assert_takes_writes(&core.cli());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_are_understood_both_ways() {
    for release in releases() {
        let core = Process::core(release.path().join("core"), &[]);
        let profile = foreshore_net::Profile::load(release.path().join("client")).unwrap();
        let client = Client::new(&profile, vec![core.address.to_string()]);
        client.request(Request::Status, Context::default(), WAIT_LIMIT).await.unwrap();

        let admin = Client::for_folder(&core.dir).unwrap();
        for file in files_in(release.path().join("wire")) {
            let bytes = fs::read(&file).unwrap();
            let mut rest = &bytes[..];
            let _: IgnoredAny = rmp_serde::from_read(&mut rest).unwrap();
            let request: Request = msgpack::from_slice(&bytes).unwrap();
            // An old node refuses a field that it does not know.
            assert_eq!(msgpack::to_vec(&request).unwrap(), bytes[..bytes.len() - rest.len()]);
            let then: Reply = msgpack::from_slice(rest).unwrap();
            let now = admin.request(request, Context::default(), WAIT_LIMIT).await.unwrap();
            assert_eq!(
                std::mem::discriminant(&now),
                std::mem::discriminant(&then),
                "{}",
                file.display()
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_heartbeat_of_format_1_is_refused_and_shows_as_a_problem() {
    let dir = tempfile::tempdir().unwrap();
    let core = Process::core(dir.path().join("core"), &[]);
    let heartbeat = json!({
        "id": 7, "address": "127.0.0.1:1", "time": Timestamp::from_micros(0),
        "position": Position::ORIGIN, "version": "0.1.0", "problem": null, "serving": [],
    });
    let heartbeat = Request::Heartbeat(serde_json::from_str(&heartbeat.to_string()).unwrap());

    let client = Client::for_folder(&core.dir).unwrap();
    let refusal = client.request(heartbeat, Context::default(), WAIT_LIMIT).await.unwrap_err();
    assert!(refusal.message().contains("stop all the cores"), "{refusal}");
    let reply = client.request(Request::Status, Context::default(), WAIT_LIMIT).await.unwrap();
    let Reply::Status(status) = reply else { panic!("{reply:?}") };
    assert!(status.into_inner().problem.unwrap().contains(refusal.message()));
}

#[test]
fn a_folder_of_a_later_format_is_refused_untouched() {
    let release = releases().next().unwrap();
    for kind in ["core", "edge"] {
        let dir = release.path().join(kind);
        fs::write(dir.join("folder.json"), r#"{"format":1000,"layout":"unheard of"}"#).unwrap();
        let contents = || {
            Vec::from_iter(files_in(&dir).into_iter().map(|file| (fs::read(&file).unwrap(), file)))
        };
        let (before, data) = (contents(), dir.to_str().unwrap());
        Cli::new(&dir).run(&[kind, "--data", data, "--listen", "127.0.0.1:0"]).fails(2, "1000");
        Cli::new(&dir).run(&["recover", "--data", data]).fails(2, "");
        assert!(contents() == before);
    }
}
