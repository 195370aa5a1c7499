//! The Python package against the modules that a Python program might embed instead.

use std::collections::HashMap;

use foreshore::Metric;
use foreshore_tests::{Cluster, grant};
use serde_json::Value;

use crate::items::Items;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;
use crate::vectors::{self, Corpus, peer_script, speed_at_recall};

pub mod python_get {
    use super::*;

    pub async fn run(bench: &Bench) {
        bench.note(
            "The peers have WAL, mmap, a cache that holds everything and a cached statement.",
        );
        let cluster = Cluster::start().await;
        Items::loaded(&cluster.admin, bench.items()).await;
        let args = [bench.rounds().count().to_string(), bench.seconds(2).as_secs_f64().to_string()];
        let speeds = measure(cluster, "get", &args, |it| it["speed"].as_f64()).await;
        let figure = Figure::new("Db.get, and its value", &speeds["Foreshore"], Unit::PerSecond);
        bench.show(["sqlite3", "libsql"].into_iter().fold(figure, |figure, peer| {
            figure.against(peer, &speeds[peer]).target(Target::RatioAtLeast(1.5))
        }));
    }
}

pub mod python_search {
    use super::*;

    pub async fn run(bench: &Bench) {
        bench.note("One query a call on both sides, for ids alone. Qdrant is given lists, made beforehand.");
        let corpus = Corpus::load("fashion", Metric::L2, bench.scale(usize::MAX, 10_000));
        let cluster = corpus.cluster().await;
        vectors::build(&cluster, corpus.index("near")).await;
        let args =
            [corpus.folder, corpus.base.len().to_string(), bench.rounds().count().to_string()];
        let at_recall = |line: &Value| {
            let curve: Vec<_> = serde_json::from_value(line["curve"].clone()).ok()?;
            Some(speed_at_recall(&curve))
        };
        let speeds = measure(cluster, "search", &args, at_recall).await;
        let figure =
            Figure::new("Db.search, at recall 0.98", &speeds["Foreshore"], Unit::PerSecond);
        bench.show(
            figure
                .against("qdrant-edge-py", &speeds["qdrant-edge-py"])
                .target(Target::RatioAtLeast(1.0)),
        );
    }
}

/// Has the script open a copy of the cluster's data, with the core stopped. Gives each side's speeds.
async fn measure(
    mut cluster: Cluster,
    what: &str,
    args: &[String],
    speed: impl Fn(&Value) -> Option<f64>,
) -> HashMap<String, Series> {
    cluster.embedded("edge", grant("*", "")).await.close().await;
    cluster.core.stop();
    let folder = cluster.path("edge").display().to_string();
    let args = Vec::from_iter([what, &folder].into_iter().chain(args.iter().map(String::as_str)));
    let mut speeds = HashMap::<_, Series>::new();
    for line in peer_script("from_python.py", &args).lines() {
        let line: Value = line.parse().expect("it prints JSON");
        let name = line["name"].as_str().expect("a name").to_owned();
        speeds.entry(name).or_default().push(speed(&line).expect("a speed"));
    }
    speeds
}
