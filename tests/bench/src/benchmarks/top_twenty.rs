//! The first page of an order under an equality, on an embedded edge, against SQLite with the same index.

use std::path::Path;
use std::time::{Duration, Instant};

use foreshore::{Db, Mode, Put, Query, Scope, Sort};
use foreshore_tests::{Cluster, grant};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rusqlite::{Connection, Statement};

use crate::items::{ordered_id, write_all};
use crate::peers::Sqlite;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const TOP: u64 = 20;
const ITEMS_A_CATEGORY: u64 = 1_000;
const LONGEST_COPY: Duration = Duration::from_mins(20);

pub async fn run(bench: &Bench) {
    bench.note(
        "Products of about 100 bytes, 1,000 in each category, with an index on the category and the \
         price. Each side has its queries prepared, takes the categories in turn, and returns copies \
         of the ids and values. SQLite has its whole file mapped.",
    );
    let (cluster, count) = (Cluster::start().await, bench.items());
    let categories = count / ITEMS_A_CATEGORY;
    cluster.namespace("products", Mode::Serial).await;
    let (admin, fields) = (&cluster.admin, "category, price".parse().expect("they are fields"));
    admin.create_compound_index("products", "by-price", fields).await.expect("it is created");
    write_all(admin, count, |n| Put::new("products", ordered_id(n), product(n, categories))).await;
    let edge = Db::open(cluster.edge_options("edge", grant("*", "")).await).await;
    let edge = edge.expect("the edge opens").with_timeout(LONGEST_COPY);
    edge.sync().await.expect("the edge syncs");
    let sqlite = load(&cluster.path("peer.sqlite"), count, categories).expect("SQLite works");

    let names = Vec::from_iter((0..categories).map(category));
    for (label, way) in [("cheapest", "asc"), ("dearest", "desc")] {
        let sql = format!(
            "SELECT id, value FROM products WHERE value ->> 'category' = ?
             ORDER BY value ->> 'price' {way}, id LIMIT {TOP}"
        );
        let mut statement = sqlite.prepare(&sql).expect("it is SQL");
        let queries = Vec::from_iter(names.iter().map(|name| query(name, way)));
        for (name, query) in names.iter().zip(&queries) {
            let page = edge.page(query.clone()).await.expect("it is answered");
            assert_eq!(page.sort, Some(Sort::Index));
            let ours = page.items.into_iter().map(|item| (item.id, item.value.to_vec()));
            assert!(ours.eq(on_sqlite(&mut statement, name)), "the {label} of {name} differ");
        }
        let [mut ours, mut theirs] = Series::several();
        for _ in bench.rounds() {
            let on_edge = async |at: usize| {
                edge.page(queries[at].clone()).await.expect("it is answered").items.len()
            };
            ours.measure(bench, time_each(bench, names.len(), on_edge)).await;
            let peer = async |at: usize| on_sqlite(&mut statement, &names[at]).len();
            theirs.measure(bench, time_each(bench, names.len(), peer)).await;
        }
        let label = format!("the {TOP} {label} of a category, among {count} items");
        let figure = Figure::new(label, ours, Unit::Seconds).against("SQLite", theirs);
        bench.show(figure.target(Target::RatioAtMost(2.0)).aim(Target::RatioAtMost(1.0)));
    }
    edge.close().await;
}

/// Seconds a query. `find` is given a category, and returns how many items it found.
async fn time_each(
    bench: &Bench,
    categories: usize,
    mut find: impl AsyncFnMut(usize) -> usize,
) -> f64 {
    let (started, mut done) = (Instant::now(), 0);
    while started.elapsed() < bench.seconds(1) / 2 {
        assert_eq!(find(done % categories).await as u64, TOP);
        done += 1;
    }
    started.elapsed().as_secs_f64() / done as f64
}

fn category(number: u64) -> String {
    format!("category-{number:04}")
}

fn product(n: u64, categories: u64) -> String {
    let mut random = SmallRng::seed_from_u64(n);
    let [kind, cents, stock] = [categories, 100_000, 500].map(|end| random.random_range(0..end));
    let (category, price) = (category(kind), format!("{}.{:02}", cents / 100, cents % 100));
    format!(
        r#"{{"name":"product number {n:07}","category":"{category}","price":{price},"stock":{stock},"sold":true}}"#
    )
}

fn query(category: &str, way: &str) -> Query {
    Query::scope(Scope::new("products", ""))
        .filter(format!("category = '{category}'").parse().expect("a filter"))
        .order_by(format!("price {way}").parse().expect("an order"))
        .limit(TOP)
}

fn load(path: &Path, count: u64, categories: u64) -> rusqlite::Result<Connection> {
    let db = Sqlite::connect(path)?;
    db.execute_batch(
        "CREATE TABLE products (id TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID; BEGIN",
    )?;
    let mut insert = db.prepare("INSERT INTO products VALUES (?, ?)")?;
    for n in 0..count {
        insert.execute((ordered_id(n), product(n, categories)))?;
    }
    drop(insert);
    db.execute_batch(
        "CREATE INDEX by_price ON products (value ->> 'category', value ->> 'price');
         COMMIT; PRAGMA wal_checkpoint(TRUNCATE)",
    )?;
    Ok(db)
}

fn on_sqlite(statement: &mut Statement, category: &str) -> Vec<(String, Vec<u8>)> {
    let rows = statement.query_map([category], |row| {
        Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?.into_bytes()))
    });
    rows.and_then(Iterator::collect).expect("SQLite works")
}
