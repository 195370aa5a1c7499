//! The edge inside an application: what it links, and the examples as their readers run them.

use std::io::{BufRead, BufReader, Write as _};
use std::process::{Child, Stdio};

use foreshore::Role;
use foreshore_tests::{binary, grant, plugin};

use std::process::Command;

use super::*;

fn dependencies(package: &str, flags: &[&str]) -> Vec<String> {
    let mut tree = Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--locked",
        "--offline",
        "--edges=normal,build",
        "--prefix=none",
        "-p",
        package,
    ]);
    let output = tree.args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let names =
        str::from_utf8(&output.stdout).unwrap().lines().filter_map(|line| line.split(' ').next());
    names.map(String::from).collect()
}

#[test]
fn an_application_links_no_rocksdb_and_can_leave_out_plugins_or_the_whole_edge() {
    let links = |package, flags: &[&str]| {
        let all = dependencies(package, flags);
        ["librocksdb-sys", "wasmtime", "redb"].map(|name| all.iter().any(|it| it == name))
    };
    assert_eq!(links("foreshore-cli", &[]), [true, true, true]);
    assert_eq!(links("foreshore", &[]), [false, true, true]);
    assert_eq!(
        links("foreshore", &["--no-default-features", "--features=edge"]),
        [false, false, true]
    );
    assert_eq!(links("foreshore", &["--no-default-features"]), [false, false, false]);
}

/// An example that is running. Each line typed gets one line back.
struct Example(Child, BufReader<std::process::ChildStdout>);

impl Example {
    async fn start(cluster: &Cluster, example: &str, name: &str, grant: Grant) -> Self {
        let mut command = Command::new(binary().with_file_name("examples").join(example));
        command.arg(cluster.path(name)).arg(cluster.ticket(name, Role::Edge, grant).await);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn ask(&mut self, line: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        let mut answer = String::new();
        self.1.read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_logbook_works_through_an_outage() {
    let mut cluster = Cluster::start().await;
    cluster.namespace("readings", Mode::Timestamp).await;
    put(&cluster.admin, "readings", "north", 4.5).await;
    let mut logbook =
        Example::start(&cluster, "logbook", "van", grant("readings", "readings")).await;
    assert_eq!(logbook.ask("list"), "north 4.5");

    cluster.core.stop();
    assert_eq!(logbook.ask("south 7.25"), "saved");
    assert_eq!(logbook.ask("list"), "north 4.5, south 7.25 (not sent yet)");
    cluster.core.start();
    assert_eq!(logbook.ask("sync"), "all sent");
    assert_eq!(value(&cluster.admin, "readings", "south").await.unwrap(), "7.25");
}

/// Waits until a till's live list is this.
async fn shows(till: &mut Example, list: &str) {
    let expected = format!("most requested: [{list}]");
    eventually(&expected, async || (till.ask("top") == expected).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_tills_sell_the_same_stock_offline_and_the_oversold_line_comes_back() {
    let mut cluster = cluster(&[]).await;
    let (core, till) = (cluster.core.cli(), plugin("till"));
    core.ok(&[
        "plugin",
        "deploy",
        "till",
        till.to_str().unwrap(),
        "--read",
        "stock",
        "--write",
        "stock",
        "--as-owner",
    ]);
    core.ok(&["put", "stock", "tea", "10"]);
    core.ok(&["ns", "create", "products"]);
    core.ok(&["put", "products", "tea", r#"{"pence":240,"requests":0}"#]);
    core.ok(&["put", "products", "cake", r#"{"pence":310,"requests":0}"#]);
    let selling = Grant { call: ["till".to_owned()].into(), ..grant("stock products", "products") };
    let mut north = Example::start(&cluster, "till", "north", selling.clone()).await;
    let mut south = Example::start(&cluster, "till", "south", selling).await;
    assert_eq!([north.ask("stock tea"), south.ask("stock tea")], ["10", "10"]);

    cluster.core.stop();
    assert_eq!(north.ask("sell tea 6"), "sold; 4 left, as far as this till knows");
    assert!(north.ask("sell tea 5").ends_with("only 4 tea left, so 5 cannot be sold"));
    assert_eq!(north.ask("sell tea 1"), "sold; 3 left, as far as this till knows");
    assert_eq!(south.ask("sell tea 6"), "sold; 4 left, as far as this till knows");
    assert_eq!(south.ask("stock tea"), "4 (pending)");
    assert_eq!(north.ask("price tea 260"), r#"{"pence":260,"requests":0} (pending)"#);
    assert_eq!(north.ask("request tea"), r#"{"pence":260,"requests":1} (pending)"#);
    assert_eq!(south.ask("request tea"), r#"{"pence":240,"requests":1} (pending)"#);
    shows(&mut north, "tea 1 (pending)").await;
    north.ask("request cake");
    shows(&mut north, "cake 1 (pending), tea 1 (pending)").await;

    // Either may be first back. The other's six are oversold, and north's one fits in both cases.
    cluster.core.start();
    let mut reports = [north.ask("sync"), south.ask("sync")];
    reports.sort();
    assert_eq!(reports[0], "all sales stand");
    assert!(
        reports[1].starts_with("oversold: ") && reports[1].ends_with("so 6 cannot be sold"),
        "{reports:?}"
    );
    assert_eq!(core.ok(&["get", "stock", "tea"]), "3");
    for till in [&mut north, &mut south] {
        assert_eq!([till.ask("sync"), till.ask("stock tea")], ["all sales stand", "3"]);
        assert_eq!(till.ask("show tea"), r#"{"pence":260,"requests":2}"#);
        shows(till, "tea 2, cake 1").await;
    }
}
