//! Queries through an index of a field, in a small namespace and in one a hundred times its size.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use foreshore::{Db, Mode, Put, Query, Scope};
use foreshore_tests::Cluster;

use crate::items::{ordered_id, write_all};
use crate::load::throughput;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

/// How many items share each value of the field.
const MATCHES: u64 = 10;
/// A prime, so that the items of one value lie far apart.
const STRIDE: u64 = 1_000_003;
const WAIT_LIMIT: Duration = Duration::from_hours(1);

pub async fn run(bench: &Bench) {
    bench.note("Each finds ten scattered items of 100 bytes, at a core, over QUIC, one at a time.");
    let counts = [bench.scale(100_000, 1_000), bench.scale(10_000_000, 100_000)];
    let sites = [load(bench, counts[0]).await, load(bench, counts[1]).await];
    type Filter = fn(u64) -> String;
    let kinds: [(_, Filter); 2] = [
        ("equality", |n| format!("group = {n}")),
        ("a range", |n| format!("group >= {n} and group < {n}.5")),
    ];
    for (is_warm, (kind, filter)) in [false, true].into_iter().flat_map(|it| kinds.map(|k| (it, k)))
    {
        let mut times: [Series; 2] = Series::several();
        for _ in bench.rounds() {
            for ((site, count), times) in sites.iter().zip(counts).zip(&mut times) {
                if is_warm {
                    read_through(&site.path("core"));
                }
                let query = async || {
                    find(&site.admin, filter(rand::random_range(0..count / MATCHES))).await
                };
                times
                    .measure(bench, async { 1.0 / throughput(1, bench.seconds(3), query).await })
                    .await;
            }
        }
        let [small, large] = times;
        let files = if is_warm { "just read" } else { "as left" };
        let label = format!("{kind}, among {} items, files {files}", counts[1]);
        let figure = Figure::new(label, large, Unit::Seconds);
        bench.show(
            figure.against("among a hundredth of them", small).target(Target::RatioAtMost(2.0)),
        );
    }
}

async fn load(bench: &Bench, count: u64) -> Cluster {
    let mut cluster = Cluster::start().await;
    cluster.admin = cluster.admin.with_timeout(WAIT_LIMIT);
    cluster.namespace("items", Mode::Serial).await;
    let item = |n: u64| {
        let (group, pad) = (n * STRIDE % count / MATCHES, rand::random::<[u128; 2]>());
        Put::new(
            "items",
            ordered_id(n),
            format!(r#"{{"group":{group:7},"pad":"{:037x}{:037x}"}}"#, pad[0], pad[1]),
        )
    };
    write_all(&cluster.admin, count, item).await;
    let (started, field) = (Instant::now(), "group".parse().expect("a path"));
    cluster.admin.create_field_index("items", "group", field).await.expect("it is created");
    cluster.admin.wait_for_indexes("items", None, |_| ()).await.expect("it is built");
    bench.show(Figure::time(format!("building it on {count} items"), started.elapsed()));
    cluster
}

/// Some kernels drop idle files from the page cache though memory is free, and then the larger store
/// alone waits for the disk. A file that the core deletes meanwhile does not matter.
fn read_through(path: &Path) {
    match fs::read_dir(path) {
        Ok(inside) => inside.flatten().for_each(|entry| read_through(&entry.path())),
        Err(_) => drop(fs::File::open(path).and_then(|mut it| io::copy(&mut it, &mut io::sink()))),
    }
}

async fn find(db: &Db, filter: String) {
    let query = Query::scope(Scope::new("items", "")).filter(filter.parse().expect("a filter"));
    let page = db.page(query).await.expect("it is answered");
    assert!(page.index.is_some() && page.items.len() as u64 == MATCHES, "{filter} went wrong");
}
