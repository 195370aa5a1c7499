//! The same random items in Foreshore and in SQLite.
//!
//! Foreshore has them in the timestamp namespace [`NS`], at the empty key. SQLite has them in
//! `items (id TEXT PRIMARY KEY, value TEXT)`, where `value ->> 'price'` reads a field. A failing
//! test prints its seed, and `FORESHORE_SEED` runs it with another.

use foreshore::{Db, Delete, Grant, Mode, Op, Put, Query, Write};
use foreshore_tests::Cluster;
use futures::TryStreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rusqlite::Connection;
use rusqlite::types::Value as Sql;
use serde_json::{Map, Value, json};

pub const NS: &str = "items";
/// Items have the ids `i000` up to this number.
const IDS: usize = 300;

pub const SHOPS: &[&str] = &["north", "south", "east", "west"];
/// Texts that are prefixes of each other, differ only in case, or need quoting.
pub const WORDS: &[&str] = &[
    "", "t", "tea", "Tea", "TEA", "teapot", "tea pot", "cake", "Cake", "l'été", "été", "100%",
    "a_b", "a\"b\\", "茶", "茶碗", "7", "70",
];

pub struct Twins {
    pub cluster: Cluster,
    /// An embedded edge that follows everything.
    pub edge: Db,
    pub sqlite: Connection,
    pub rng: StdRng,
}

impl Twins {
    /// Starts with about 200 items.
    pub async fn start() -> Self {
        let seed = std::env::var("FORESHORE_SEED").map_or(1, |seed| seed.parse().unwrap());
        println!("FORESHORE_SEED={seed}");
        let cluster = Cluster::start().await;
        cluster.namespace(NS, Mode::Timestamp).await;
        let edge = cluster.embedded("edge", Grant::everything()).await;
        let sqlite = Connection::open_in_memory().unwrap();
        sqlite.execute_batch("CREATE TABLE items (id TEXT PRIMARY KEY, value TEXT)").unwrap();
        let mut twins = Self { cluster, edge, sqlite, rng: StdRng::seed_from_u64(seed) };
        twins.change(IDS * 3 / 4).await;
        twins.edge.sync().await.unwrap();
        twins
    }

    /// Puts or deletes `count` different items, in SQLite and through the edge. The core has them
    /// after `edge.sync()`. If it has been stopped, they stay pending.
    pub async fn change(&mut self, count: usize) {
        let mut ops: Vec<Op> = Vec::new();
        for number in rand::seq::index::sample(&mut self.rng, IDS, count) {
            let id = format!("i{number:03}");
            if self.rng.random_bool(0.1) {
                self.sqlite.execute("DELETE FROM items WHERE id = ?", [&id]).unwrap();
                ops.push(Delete::new(NS, id).into());
            } else {
                let value = self.item().to_string();
                self.sqlite.execute("REPLACE INTO items VALUES (?, ?)", [&id, &value]).unwrap();
                ops.push(Put::new(NS, id, value).into());
            }
        }
        self.edge.write(Write::from_iter(ops)).await.unwrap();
    }

    /// Each field is missing or null in some items, and otherwise has one type, except for `mixed`.
    /// Prices are multiples of a quarter, so that SQLite's sums are exact.
    fn item(&mut self) -> Value {
        let lines = Vec::from_iter((0..self.rng.random_range(0..3)).map(|_| {
            let (qty, sent) = (self.rng.random_range(0..5), self.rng.random_range(0..5));
            json!({"sku": self.pick(WORDS), "qty": qty, "sent": sent})
        }));
        let tags = Vec::from_iter((0..self.rng.random_range(0..3)).map(|_| self.pick(WORDS)));
        let fields = [
            ("shop", json!(self.pick(SHOPS))),
            ("name", json!(self.pick(WORDS))),
            ("qty", json!(self.rng.random_range(-3..12))),
            ("price", json!(f64::from(self.rng.random_range(-8..48_i32)) / 4.0)),
            ("open", json!(self.rng.random_bool(0.5))),
            ("mixed", self.scalar()),
            ("size", json!({"w": self.rng.random_range(0..6)})),
            ("lat", json!(self.rng.random_range(-90.0..90.0))),
            ("lon", json!(self.rng.random_range(-180.0..180.0))),
            ("tags", json!(tags)),
            ("lines", json!(lines)),
        ];
        let mut item = Map::new();
        for (name, value) in fields {
            match self.rng.random_range(0..12) {
                0 => None,
                1 => item.insert(name.into(), Value::Null),
                _ => item.insert(name.into(), value),
            };
        }
        item.into()
    }

    /// A value of any type but list and object, from the ranges that items use.
    pub fn scalar(&mut self) -> Value {
        match self.rng.random_range(0..10) {
            0 => Value::Null,
            1 => json!(self.rng.random_bool(0.5)),
            2..=3 => json!(self.rng.random_range(-3..12)),
            4..=5 => json!(f64::from(self.rng.random_range(-8..48_i32)) / 4.0),
            _ => json!(self.pick(WORDS)),
        }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.random_range(0..choices.len())].clone()
    }

    /// SQLite's answer. It gives true and false as 1 and 0.
    pub fn rows(&self, sql: &str) -> Vec<Vec<Value>> {
        let mut statement = self.sqlite.prepare(sql).unwrap_or_else(|why| panic!("{sql}: {why}"));
        let columns = statement.column_count();
        let to_json = |cell: Sql| match cell {
            Sql::Null => Value::Null,
            Sql::Integer(integer) => json!(integer),
            Sql::Real(float) => json!(float),
            Sql::Text(text) => json!(text),
            Sql::Blob(_) => panic!("{sql} gives a blob"),
        };
        let rows = statement.query_map([], |row| {
            (0..columns).map(|at| row.get(at).map(to_json)).collect::<rusqlite::Result<Vec<_>>>()
        });
        rows.unwrap().map(Result::unwrap).collect()
    }

    /// Checks that a scan finds, in order, the ids in the first column of SQLite's answer. Returns
    /// how many there are.
    pub async fn assert_same_ids(&self, db: &Db, query: Query, sql: &str) -> usize {
        let expected = Vec::from_iter(self.rows(sql).into_iter().map(|mut row| row.remove(0)));
        let ids = db.scan(query.clone()).map_ok(|item| Value::from(item.id));
        let found: Vec<Value> = ids.try_collect().await.unwrap();
        assert_eq!(found, expected, "\n{query:?}\n{sql}");
        found.len()
    }
}

/// Every item.
pub fn all() -> Query {
    Query::scope(NS.parse().unwrap())
}
