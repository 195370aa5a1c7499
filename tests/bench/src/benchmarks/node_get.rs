//! The JavaScript package's gets against `better-sqlite3`'s, in one Node.js process.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use foreshore::Put;
use foreshore::admin::NewNamespace;
use foreshore_tests::{Cluster, grant};
use serde_json::{Value, json};

use crate::items::{Items, ordered_id, scattered_id, write_all};
use crate::peers::script;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    bench.note("The peer has WAL, mmap, a cache that holds everything and a prepared statement.");
    bench.note("Each of Foreshore's gets is awaited before the next. The peer's are synchronous.");

    let cluster = Cluster::start().await;
    Items::loaded(&cluster.admin, bench.items()).await;
    compare(bench, cluster, "bytes", "db.get, and its bytes").await;

    let cluster = Cluster::start().await;
    cluster.admin.create_namespace(NewNamespace::new("items")).await.expect("it is created");
    write_all(&cluster.admin, bench.items(), document).await;
    compare(bench, cluster, "json", "db.get, and its parsed JSON").await;
}

/// About 100 bytes.
fn document(n: u64) -> Put {
    let (name, sku) = (format!("product {n}"), format!("x{}", scattered_id(n)));
    let value = json!({"name": name, "sku": sku, "pence": n % 10_000, "tags": ["tea", "new"]});
    Put::new("items", ordered_id(n), value.to_string())
}

/// Has the script open a copy of the cluster's data, with the core stopped.
async fn compare(bench: &Bench, mut cluster: Cluster, form: &str, label: &str) {
    cluster.embedded("edge", grant("*", "")).await.close().await;
    cluster.core.stop();
    let output = Command::new("node")
        .arg(script("node/gets.js"))
        .arg(cluster.path("edge"))
        .arg(form)
        .arg(bench.rounds().count().to_string())
        .arg(bench.seconds(2).as_secs_f64().to_string())
        .stderr(Stdio::inherit())
        .output()
        .expect("Node.js starts");
    assert!(output.status.success(), "gets.js failed");
    let mut speeds = HashMap::<String, Series>::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let line: Value = line.parse().expect("it prints JSON");
        let name = line["name"].as_str().expect("a name").to_owned();
        speeds.entry(name).or_default().push(line["speed"].as_f64().expect("a speed"));
    }
    let figure = Figure::new(label, &speeds["Foreshore"], Unit::PerSecond);
    bench.show(
        figure
            .against("better-sqlite3", &speeds["better-sqlite3"])
            .target(Target::RatioAtLeast(1.0)),
    );
}
