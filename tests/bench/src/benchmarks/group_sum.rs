//! Grouping and summing every item on an embedded edge, against SQLite on the same JSON.

use std::path::Path;
use std::time::{Duration, Instant};

use foreshore::{Aggregate, Db, Mode, Put, Query, Scope, Statistic, Timestamp};
use foreshore_tests::{Cluster, grant};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rusqlite::Connection;

use crate::items::{ordered_id, write_all};
use crate::peers::Sqlite;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

/// What to group by, as each side writes it.
const GROUPINGS: [(&str, &str); 2] =
    [("shop", "value ->> 'shop'"), ("day(sold_at)", "date(value ->> 'sold_at')")];
/// The start of 2026.
const FIRST_SECOND: i64 = 1_767_225_600;

/// Each group's name, and its sum in cents.
type Totals = Vec<(String, i64)>;

pub async fn run(bench: &Bench) {
    bench.note(
        "Sales of about 100 bytes, from 100 shops over 365 days. Neither side has an index. SQLite \
         has its whole file mapped, and sorts in memory.",
    );
    let (cluster, count) = (Cluster::start().await, bench.items());
    cluster.namespace("sales", Mode::Serial).await;
    write_all(&cluster.admin, count, |n| Put::new("sales", ordered_id(n), sale(n))).await;
    let edge = cluster.embedded("edge", grant("*", "")).await;
    let patient = edge.with_timeout(Duration::from_mins(1));
    let sqlite = load(&cluster.path("peer.sqlite"), count).expect("SQLite works");
    for (terms, expression) in GROUPINGS {
        let expected = on_sqlite(&sqlite, expression).expect("SQLite works");
        assert!(on_edge(&patient, terms).await == expected, "the sums by {terms} differ");
        let [mut ours, mut theirs] = Series::several();
        for _ in bench.rounds() {
            ours.measure(bench, seconds(on_edge(&patient, terms))).await;
            let peer = async { on_sqlite(&sqlite, expression).expect("SQLite works") };
            theirs.measure(bench, seconds(peer)).await;
        }
        let figure = Figure::new(format!("a sum of {count} items by {terms}"), ours, Unit::Seconds);
        let figure = figure.against("SQLite", theirs).target(Target::RatioAtMost(1.0));
        bench.show(figure.aim(Target::RatioAtMost(0.3)));
    }
    edge.close().await;
}

async fn seconds(work: impl Future<Output = Totals>) -> f64 {
    let started = Instant::now();
    work.await;
    started.elapsed().as_secs_f64()
}

fn sale(n: u64) -> String {
    let mut random = SmallRng::seed_from_u64(n);
    let [shop, sku, qty, cents, second]: [i64; 5] =
        [100, 10_000, 10, 20_000, 365 * 86_400].map(|end| random.random_range(0..end));
    let sold_at = Timestamp::from_micros((FIRST_SECOND + second) * 1_000_000);
    let total = format!("{}.{:02}", cents / 100, cents % 100);
    format!(
        r#"{{"sku":"sku-{sku:04}","qty":{qty},"shop":"shop-{shop:02}","sold_at":"{sold_at}","total":{total},"paid":true}}"#
    )
}

fn in_cents((name, total): (String, f64)) -> (String, i64) {
    (name, (total * 100.0).round() as i64)
}

async fn on_edge(edge: &Db, terms: &str) -> Totals {
    let (sales, total) = (Query::scope(Scope::new("sales", "")), "total".parse().expect("a path"));
    let sum = Aggregate::new(sales, Statistic::Sum, Some(total));
    let done = edge.aggregate(sum.group_by(terms.parse().expect("they are terms"))).await;
    let groups = done.expect("it is answered").groups;
    let parsed = groups.iter().map(|group| group.json::<(String,), f64>().expect("it is a sum"));
    parsed.map(|((name,), total)| in_cents((name, total))).collect()
}

fn load(path: &Path, count: u64) -> rusqlite::Result<Connection> {
    let db = Sqlite::connect(path)?;
    db.execute_batch(
        "PRAGMA temp_store = MEMORY;
         CREATE TABLE sales (id TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID; BEGIN",
    )?;
    let mut insert = db.prepare("INSERT INTO sales VALUES (?, ?)")?;
    for n in 0..count {
        insert.execute((ordered_id(n), sale(n)))?;
    }
    drop(insert);
    db.execute_batch("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)")?;
    Ok(db)
}

fn on_sqlite(db: &Connection, expression: &str) -> rusqlite::Result<Totals> {
    let sql =
        format!("SELECT {expression}, sum(value ->> 'total') FROM sales GROUP BY 1 ORDER BY 1");
    let mut statement = db.prepare(&sql)?;
    statement.query_map([], |row| Ok(in_cents((row.get(0)?, row.get(1)?))))?.collect()
}
