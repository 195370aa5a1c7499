//! The ten best matches of a text on an embedded edge, against SQLite's FTS5.

use std::collections::HashMap;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use foreshore::{Hit, Mode, Put, Scope, Search, TextIndex};
use foreshore_tests::{Cluster, grant};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rusqlite::Connection;

use crate::items::{ordered_id, write_all};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const NS: &str = "texts";
const VOCABULARY: f64 = 50_000.0;
const QUERIES: u64 = 6;
const WAIT_LIMIT: Duration = Duration::from_mins(10);
const TOP_TEN: &str = "SELECT rowid, text FROM t WHERE t MATCH ? ORDER BY rank LIMIT 10";

/// The clauses of the query with this number.
type Clauses = fn(u64) -> Vec<String>;

const KINDS: [(&str, Clauses); 5] = [
    ("a rare word", |n| vec![word(10_000 + 977 * n)]),
    ("a common word", |n| vec![word(30 + 7 * n)]),
    ("three words", |n| vec![word(15 + n), word(200 + 31 * n), word(3_000 + 101 * n)]),
    ("a phrase", |n| vec![format!("\"{} {}\"", word(5 + n), word(40 + n))]),
    ("a prefix of two letters", |n| vec![format!("{}*", &word(500 + n)[..2])]),
];

/// Six letters, for the word with this rank by frequency.
fn word(rank: u64) -> String {
    let hash = rank.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
    (0..6).map(|at| char::from(b'a' + (hash / 26u64.pow(at) % 26) as u8)).collect()
}

/// From 4 to 20 words, whose frequencies follow Zipf's law.
fn text(n: u64) -> String {
    let mut random = SmallRng::seed_from_u64(n);
    let count = random.random_range(4..=20);
    let any_word = |_| word(VOCABULARY.powf(random.random::<f64>()) as u64);
    Vec::from_iter((0..count).map(any_word)).join(" ")
}

pub async fn run(bench: &Bench) {
    bench.note(
        "Generated texts of 4 to 20 words. Neither side stems or has an index of prefixes, and both \
         return the texts. FTS5's index is merged into one segment first.",
    );
    let (mut cluster, count) = (Cluster::start().await, bench.items());
    cluster.namespace(NS, Mode::Serial).await;
    let item = |n| Put::new(NS, ordered_id(n), format!(r#"{{"text":"{}"}}"#, text(n)));
    write_all(&cluster.admin, count, item).await;
    let edge = cluster.embedded("edge", grant("*", "")).await.with_timeout(WAIT_LIMIT);
    let (started, index) =
        (Instant::now(), TextIndex::new("words", ["text".parse().expect("a path")]));
    cluster.admin.create_text_index(NS, index).await.expect("it is created");
    edge.sync().await.expect("the edge syncs");
    // Or it would be building its own index on the same processors.
    cluster.core.kill();
    edge.wait_for_indexes(NS, None, |_| ()).await.expect("it is built");
    bench.show(Figure::time(format!("indexing {count} items"), started.elapsed()));
    let sqlite = load_sqlite(&cluster.path("peer.sqlite"), count).expect("SQLite works");
    let mut top_ten = sqlite.prepare(TOP_TEN).expect("SQLite works");

    let ours = |clauses: &[String]| {
        // A view for each query, as SQLite starts a transaction for each.
        let view = edge.local().expect("it is embedded");
        let search = Search::keywords(Scope::new(NS, ""), clauses.join(" "));
        view.search(&search).expect("it is answered").hits.remove(0)
    };
    let mut theirs = |clauses: &[String]| -> rusqlite::Result<Vec<(i64, String)>> {
        top_ten.query_map([clauses.join(" OR ")], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    };
    for (kind, clauses) in KINDS {
        let queries = Vec::from_iter((0..QUERIES).map(clauses));
        for query in &queries {
            check(&sqlite, count, query, &ours(query)).expect("SQLite works");
        }
        let [mut on_edge, mut on_sqlite] = Series::several();
        let turn = bench.seconds(1) / 5;
        for _ in bench.rounds() {
            let timing = async { mean_time(turn, &queries, |it| drop(black_box(ours(it)))) };
            on_edge.measure(bench, timing).await;
            let timing = async {
                mean_time(turn, &queries, |it| drop(black_box(theirs(it).expect("SQLite works"))))
            };
            on_sqlite.measure(bench, timing).await;
        }
        let figure = Figure::new(kind, on_edge, Unit::Seconds);
        bench.show(figure.against("SQLite FTS5", on_sqlite).target(Target::RatioAtMost(1.0)));
    }
    edge.close().await;
}

fn load_sqlite(path: &Path, count: u64) -> rusqlite::Result<Connection> {
    let sqlite = Connection::open(path)?;
    sqlite.execute_batch(
        "PRAGMA cache_size = -262144; CREATE VIRTUAL TABLE t USING fts5(text);
         INSERT INTO t(t, rank) VALUES ('hashsize', 67108864); BEGIN",
    )?;
    let mut insert = sqlite.prepare("INSERT INTO t(rowid, text) VALUES (?, ?)")?;
    (0..count).try_for_each(|n| insert.execute((n as i64, text(n))).map(drop))?;
    drop(insert);
    sqlite.execute_batch("COMMIT; INSERT INTO t(t) VALUES ('optimize')")?;
    Ok(sqlite)
}

/// Runs all the queries in turn, for at least this long.
fn mean_time(turn: Duration, queries: &[Vec<String>], mut run: impl FnMut(&[String])) -> f64 {
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed() < turn {
        for query in queries {
            run(query);
        }
        count += queries.len();
    }
    started.elapsed().as_secs_f64() / count as f64
}

/// Checks that each hit has, by FTS5's scores, the score of FTS5's own hit at that rank.
///
/// Where Foreshore weighs a clause by `ln(1 + x)`, FTS5 uses `ln(x)`. That cannot change the order
/// for one clause. For several, it moves a score by at most `k1 + 1` times the differences.
fn check(
    sqlite: &Connection,
    count: u64,
    clauses: &[String],
    hits: &[Hit],
) -> rusqlite::Result<()> {
    let mut select = sqlite.prepare("SELECT rowid, -rank FROM t WHERE t MATCH ?")?;
    let rows = select.query_map([clauses.join(" OR ")], |row| Ok((row.get(0)?, row.get(1)?)))?;
    let scores: HashMap<i64, f64> = rows.collect::<rusqlite::Result<_>>()?;
    let mut tolerance = 1e-6;
    for clause in clauses.iter().filter(|_| clauses.len() > 1) {
        let counting = "SELECT count(*) FROM t WHERE t MATCH ?";
        let having: f64 = sqlite.query_row(counting, [clause], |row| row.get(0))?;
        let x = (count as f64 - having + 0.5) / (having + 0.5);
        tolerance += 2.2 * (x.ln_1p() - x.ln().max(0.0));
    }
    let mut best = Vec::from_iter(scores.values().copied());
    best.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(hits.len(), best.len().min(10), "{clauses:?}");
    for (hit, best) in hits.iter().zip(best) {
        let own = scores[&hit.item.id.parse::<i64>().expect("a number")];
        assert!((own - best).abs() <= tolerance, "{clauses:?}: {own}, where FTS5 has {best}");
    }
    Ok(())
}
