//! A newcomer's way from nothing to a deployed plugin, in a folder outside the repository.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use foreshore_tests::{Cluster, Output, binary};

use super::{contents, file};

/// Where the projects share their dependencies, which would otherwise be compiled on every run.
fn target_dir() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("authoring")
}

/// Runs `foreshore` or `cargo` in a folder, with no node chosen.
fn run_in(dir: &Path, words: &[&str], rustc: Option<&Path>) -> Output {
    let program = if words[0] == "foreshore" { binary() } else { words[0].into() };
    let mut command = Command::new(program);
    command.args(&words[1..]).current_dir(dir).env("CARGO_TARGET_DIR", target_dir());
    let output = command.envs(rustc.map(|rustc| ("RUSTC", rustc))).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    Output { command: words.join(" "), code: output.status.code(), stdout: output.stdout, stderr }
}

fn run(dir: &Path, line: &str) -> Output {
    run_in(dir, &Vec::from_iter(line.split(' ')), None)
}

fn edit(path: PathBuf, old: &str, new: &str) {
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains(old), "{} lacks {old:?}", path.display());
    fs::write(path, text.replace(old, new)).unwrap();
}

/// Starts a project, runs both kinds of its tests, and returns the component that it builds.
fn start_and_test(cluster: &Cluster, name: &str, kind: &str) -> String {
    run(&cluster.path(""), &format!("foreshore plugin new {name} --kind {kind}")).ok();
    let project = cluster.path(name);
    let tested = run(&project, "cargo test");
    assert!(tested.ok().contains("1 passed") && !tested.stderr.contains("warning"), "{tested:?}");
    let cases = run(&project, "foreshore plugin test .");
    let passed = cases.ok().lines().filter(|line| line.starts_with("ok ")).count();
    assert_eq!(passed, if kind == "function" { 3 } else { 2 }, "{cases:?}");
    run(&project, "foreshore plugin build .").ok()
}

/// One test, since three would only wait for each other at cargo's lock.
#[tokio::test(flavor = "multi_thread")]
async fn a_new_plugin_of_each_kind_is_tested_built_and_deployed() {
    let cluster = Cluster::start().await;
    let (cli, shop) = (cluster.core.cli(), cluster.path("shop"));
    let component = start_and_test(&cluster, "shop", "function");
    let deploy = ["plugin", "deploy", "shop", &component, "--read", "stock", "--write", "stock"];
    cli.ok(&["ns", "create", "stock"]);
    cli.ok(&["put", "stock", "tea", "5"]);
    cli.ok(&deploy);
    assert_eq!(cli.ok(&["call", "shop", "sell", r#"{"sku":"tea","count":2}"#]), "3");
    cli.run(&["call", "shop", "sell", r#"{"sku":"tea"}"#]).fails(1, "missing field `count`");

    // A careless edit is caught by the cases, and its panic reaches a caller with its place.
    edit(
        shop.join("src/lib.rs"),
        r#".ok_or(format!("only {held} left"))?"#,
        r#".expect("oversold")"#,
    );
    edit(shop.join("src/lib.rs"), "functions!(", "functions!(config: Option<u32>; ");
    let cases = run(&shop, "foreshore plugin test .");
    cases.fails(1, "1 of 3 cases failed");
    assert!(String::from_utf8_lossy(&cases.stdout).contains("FAILED  an oversale"), "{cases:?}");
    cli.ok(&deploy);
    let oversale = cli.run(&["call", "shop", "sell", r#"{"sku":"tea","count":9}"#]);
    oversale.fails(1, "panicked at src/lib.rs:");
    oversale.fails(1, ": oversold");
    cli.run(&[&deploy[..], &["--config", "[]"]].concat()).fails(2, "expected u32");

    let component = start_and_test(&cluster, "thin-out", "policy");
    cli.ok(&["plugin", "deploy", "thin-out", &component, "--config", r#"{"step":5}"#]);
    cli.ok(&["ns", "create", "prices", "--policy", "thin-out"]);
    for (day, price) in [("1", "240"), ("2", "241"), ("3", "260")] {
        cli.ok(&["put", "prices", "tea", price, "--key", day]);
    }
    cli.ok(&["compact", "prices"]);
    assert_eq!(contents(&cluster.admin, "prices").await, ["tea/1=240", "tea/3=260"]);

    let component = start_and_test(&cluster, "capped", "metric");
    cli.ok(&["plugin", "deploy", "capped", &component, "--config", r#"{"cap":10}"#]);
    cli.run(&["call", "capped", "distances"]).fails(2, "--metric plugin:capped");
    cli.run(&["ns", "alter", "prices", "--policy", "capped"]).fails(2, "is no policy");
}

#[test]
fn the_cases_of_a_function_that_searches_define_its_index() {
    let dir = tempfile::tempdir().unwrap();
    let cases = r#"
        namespaces.n.text_indexes.words = { text = "name, note", language = "english" }
        [[case]]
        name = "a search is followed by a write"
        given = [{ ns = "n", id = "a", value = '{"note": "running"}' }]
        call = "search"
        argument = '{"ns": "n", "text": "runs", "into": "b"}'
        items = [
            { ns = "n", id = "a", value = '{"note": "running"}' },
            { ns = "n", id = "b", value = '{"name": "runs"}' },
        ]
        [[case]]
        name = "the index is there for each case"
        call = "search"
        argument = '{"ns": "n", "text": "runs", "index": "words"}'
        result = '[]'"#;
    fs::write(dir.path().join("cases.toml"), cases).unwrap();
    let words = ["foreshore", "plugin", "test", ".", "--component", &file("probe")];
    let tested = run_in(dir.path(), &words, None);
    assert_eq!(tested.ok().lines().filter(|line| line.starts_with("ok ")).count(), 2, "{tested:?}");
}

#[test]
fn the_cases_of_a_validator_write_over_what_they_are_given() {
    let dir = tempfile::tempdir().unwrap();
    let cases = r#"
        namespaces.n = { validator = "guard", schema = '{"type": "object"}' }
        [[case]]
        name = "a locked item stays"
        given = [{ ns = "n", id = "a", value = '{"locked": true}' }]
        write = [{ ns = "n", id = "a", delete = true }]
        error = "to nothing"
        [[case]]
        name = "any other may change"
        given = [{ ns = "n", id = "a", value = '{}' }]
        write = [{ ns = "n", id = "a", patch = '{"locked": true}' }]
        items = [{ ns = "n", id = "a", value = '{"locked": true}' }]
        [[case]]
        name = "the schema holds too"
        write = [{ ns = "n", id = "a", value = '1' }]
        error = "want object"
        [[case]]
        name = "a user is named"
        user = "ann"
        given = [{ ns = "n", id = "a", value = '{"locked": true}' }]
        write = [{ ns = "n", id = "a", delete = true }]
        error = "test:ann may not change"
        [[case]]
        name = "a claim unlocks"
        user = "ann"
        claims = '{"unlocks": true}'
        given = [{ ns = "n", id = "a", value = '{"locked": true}' }]
        write = [{ ns = "n", id = "a", delete = true }]
        items = []"#;
    fs::write(dir.path().join("cases.toml"), cases).unwrap();
    let words = ["foreshore", "plugin", "test", ".", "--component", &file("probe")];
    let tested = run_in(dir.path(), &words, None);
    assert_eq!(tested.ok().lines().filter(|line| line.starts_with("ok ")).count(), 5, "{tested:?}");
}

#[test]
fn a_toolchain_without_the_wasm_target_is_told_how_to_get_it() {
    let dir = tempfile::tempdir().unwrap();
    run(dir.path(), "foreshore plugin new shop").ok();
    // The real compiler, but for where it says that a target's libraries are.
    let rustc = dir.path().join("rustc");
    let script = "#!/bin/sh\n[ \"$2\" = target-libdir ] && echo /nowhere || exec rustc \"$@\"\n";
    fs::write(&rustc, script).unwrap();
    fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();
    run_in(dir.path(), &["foreshore", "plugin", "build", "shop"], Some(&rustc))
        .fails(1, "rustup target add wasm32-unknown-unknown");
}
