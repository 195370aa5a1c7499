//! Vector search on cores and edges, held to brute force over what a scan returns.

mod command;
mod edges;
mod freshness;
mod keywords;
mod metrics;
mod recovery;

use foreshore::{Db, Hit, IndexStatus, Item, Metric, Mode, Put, Query, Search, VectorIndex, Write};
use foreshore_tests::Cluster;
use futures::TryStreamExt;
use rand::prelude::*;

const NS: &str = "things";
/// Enough for codes to be used.
const DIM: usize = 32;

/// Vectors that vary in a few directions, as real ones do. The same seed gives the same one.
fn vector(seed: u64) -> Vec<f32> {
    let place: [f32; 4] = StdRng::seed_from_u64(seed).random();
    let component =
        |at: usize| (0..4).map(|axis| (place[axis] - 0.5) * ((at * (axis + 1)) as f32).cos()).sum();
    (0..DIM).map(component).collect()
}

/// In shop `number % 3`, with its number as a field.
fn thing(number: u64, seed: u64) -> Put {
    Put::new(NS, format!("shop{}/{number:05}", number % 3), format!(r#"{{"n":{number}}}"#))
        .vector(&vector(seed))
}

async fn load(db: &Db, things: impl Iterator<Item = Put>) {
    for some in Vec::from_iter(things).chunks(500) {
        db.write(Write::from_iter(some.iter().cloned())).await.unwrap();
    }
}

/// A core with `count` things in a timestamp namespace, and no index yet.
async fn cluster(count: u64) -> Cluster {
    let cluster = Cluster::start().await;
    cluster.namespace(NS, Mode::Timestamp).await;
    load(&cluster.admin, (0..count).map(|number| thing(number, number))).await;
    cluster
}

async fn create_index(cluster: &Cluster, name: &str, metric: Metric) {
    cluster
        .admin
        .create_vector_index(NS, VectorIndex::new(name, DIM as u32, metric))
        .await
        .unwrap();
}

async fn built(db: &Db) -> IndexStatus {
    db.wait_for_indexes(NS, None, |_| ()).await.unwrap().remove(0)
}

fn near(scope: &str, seed: u64) -> Search {
    Search::new(scope.parse().unwrap(), &vector(seed))
}

async fn hits(db: &Db, search: Search) -> Vec<Hit> {
    db.search(search).await.unwrap().hits.remove(0)
}

async fn nearest_id(db: &Db, seed: u64) -> String {
    hits(db, near(NS, seed).k(1)).await.remove(0).item.id
}

fn euclidean(a: &[f32], b: &Item) -> f32 {
    a.iter()
        .zip(b.vector.as_ref().unwrap().components())
        .map(|(a, b)| (a - b).powi(2))
        .sum::<f32>()
        .sqrt()
}

/// Searches `scope` under the Euclidean distance, and compares with the items that a scan finds.
async fn assert_like_brute_force(db: &Db, scope: &str, filter: Option<&str>) {
    let filter = filter.map(|filter| filter.parse().unwrap());
    let query = Query { filter: filter.clone(), ..Query::scope(scope.parse().unwrap()) };
    let mut items: Vec<Item> = db.scan(query).try_collect().await.unwrap();
    items
        .retain(|item| item.vector.as_ref().is_some_and(|vector| vector.components().len() == DIM));
    let queries: Vec<_> = (0..5).map(|seed| vector(1_000_000 + seed)).collect();
    let mut search =
        Search::many(scope.parse().unwrap(), queries.iter().map(|query| query[..].into()));
    search.filter = filter;
    for (search, may_miss) in [(search.clone(), 1), (search.exact(), 0)] {
        let mut missed = 0;
        for (query, hits) in queries.iter().zip(db.search(search).await.unwrap().hits) {
            let mut ranked: Vec<_> =
                items.iter().map(|item| (euclidean(query, item), item)).collect();
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            assert_eq!(hits.len(), ranked.len().min(10));
            assert!(hits.is_sorted_by(|a, b| a.distance <= b.distance));
            for Hit { item, distance, .. } in &hits {
                let (truth, _) =
                    ranked.iter().find(|(_, real)| *real == item).expect("a hit is no item");
                assert!((distance - truth).abs() < 1e-4, "{distance} for {truth}");
                missed += usize::from(*truth > ranked[hits.len() - 1].0 + 1e-5);
            }
        }
        assert!(missed <= may_miss, "{missed} of the nearest were missed in {scope}");
    }
}

/// Every file of every index of a node.
fn index_files(node: &std::path::Path) -> Vec<std::path::PathBuf> {
    let within =
        |dir| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = within(node.join("indexes")).flat_map(within).collect();
    files.sort();
    files
}
