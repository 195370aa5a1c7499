//! The same work on the usual store and on one ten times its size, in turn.

use std::path::Path;
use std::time::Instant;
use std::{fs, io};

use foreshore::{Db, EdgeOptions};
use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::load::throughput;
use crate::peers::{Lmdb, Sqlite};
use crate::reads::Reads;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};
use crate::usage;

const IN_FLIGHT: usize = 256;

struct Store {
    cluster: Cluster,
    items: Items,
    reads: Reads,
}

impl Store {
    async fn loaded(count: u64) -> Self {
        let cluster = Cluster::start().await;
        let items = Items::loaded(&cluster.admin, count).await;
        Self { cluster, items, reads: Reads::among(count) }
    }

    async fn gets(&self, bench: &Bench, db: &Db) -> f64 {
        let get = async || self.reads.next().from(db, self.items.ns).await;
        throughput(IN_FLIGHT, bench.seconds(2), get).await
    }

    fn per_item(&self, bytes: f64) -> f64 {
        bytes / self.items.written() as f64
    }
}

/// The small store and the large one, each known by its place.
struct Pair<'a> {
    bench: &'a Bench,
    stores: [Store; 2],
}

impl Pair<'_> {
    async fn alternate(&self, label: &str, unit: Unit, turn: impl AsyncFn(usize, &Store) -> f64) {
        let mut series = Series::several();
        for _ in self.bench.rounds() {
            for (place, series) in series.iter_mut().enumerate() {
                series.measure(self.bench, turn(place, &self.stores[place])).await;
            }
        }
        self.show(label, unit, series);
    }

    fn show_bytes(&self, label: &str, bytes: impl Fn(usize, &Store) -> f64) {
        self.show(label, Unit::Bytes, [0, 1].map(|at| bytes(at, &self.stores[at]).into()));
    }

    fn show(&self, label: &str, unit: Unit, series: [Series; 2]) {
        self.show_judged(label, unit, series, |figure| figure);
    }

    /// `judge` gives the large store's figure its targets.
    fn show_judged(
        &self,
        label: &str,
        unit: Unit,
        [small, large]: [Series; 2],
        judge: fn(Figure) -> Figure,
    ) {
        let figure = |series, at: usize| {
            Figure::new(label, series, unit).with(self.stores[at].items.written(), "items")
        };
        self.bench.show(figure(small.clone(), 0));
        self.bench.show(judge(figure(large, 1).against("a tenth as many", small)));
    }

    /// From starting the process until it has answered a get.
    async fn restart(&self, label: &str, edges: &mut [Edge], end: fn(&mut Edge)) {
        let mut times = Series::several();
        for _ in self.bench.rounds() {
            for ((store, edge), times) in self.stores.iter().zip(&mut *edges).zip(&mut times) {
                end(edge);
                let restart = async {
                    let started = Instant::now();
                    edge.process.start();
                    store.reads.next().from(&edge.process.db().await, store.items.ns).await;
                    started.elapsed().as_secs_f64()
                };
                times.measure(self.bench, restart).await;
            }
        }
        self.show_judged(label, Unit::Seconds, times, |figure| {
            figure.target(Target::RatioAtMost(2.0)).aim(Target::RatioAtMost(1.0))
        });
    }

    /// Gets from the large store's embedded edge, whose files are in `dir`, against other stores.
    async fn compare_gets(&self, edge: &Db, dir: &Path) {
        let (bench, Store { cluster, items, reads }) = (self.bench, &self.stores[1]);
        let (count, turn) = (items.written(), bench.seconds(2));
        let [sqlite_path, lmdb_path] = ["peer.sqlite", "peer.lmdb"].map(|it| cluster.path(it));
        let sqlite = Sqlite::loaded(&sqlite_path, count)
            .and_then(|sqlite| sqlite.within(EdgeOptions::new(dir).memory_budget))
            .expect("SQLite works");
        let lmdb = Lmdb::loaded(&lmdb_path, count);
        // Which leaves in its cache what random gets would.
        sqlite.get_time(2 * turn, reads).await;

        let [mut ours, mut on_sqlite, mut on_lmdb] = Series::several();
        for _ in bench.rounds() {
            read_through(dir);
            ours.measure(bench, reads.time(turn, async |it| it.from(edge, items.ns).await)).await;
            read_through(&sqlite_path);
            on_sqlite.measure(bench, sqlite.get_time(turn, reads)).await;
            read_through(&lmdb_path);
            on_lmdb.measure(bench, lmdb.get_time(turn, reads)).await;
        }
        let figure = Figure::new("Db::get", ours, Unit::Seconds).with(count, "items");
        let figure = figure.against("SQLite", on_sqlite).target(Target::RatioAtMost(0.5));
        bench.show(figure.against("LMDB", on_lmdb).aim(Target::RatioAtMost(1.0)));
    }

    /// Returns the edges of the last round.
    async fn copy(&self) -> Vec<Edge> {
        let (mut times, mut edges) = (Series::several(), Vec::<Edge>::new());
        for round in self.bench.rounds() {
            for mut edge in edges.drain(..) {
                edge.process.kill();
                fs::remove_dir_all(&edge.process.dir).expect("its folder is removed");
            }
            for (Store { cluster, items, .. }, times) in self.stores.iter().zip(&mut times) {
                let name = format!("edge-{round}");
                let (edge, time) = Edge::copy(self.bench, cluster, &name, items).await;
                times.push(time);
                edges.push(edge);
            }
        }
        self.show("first copy", Unit::Seconds, times);
        edges
    }
}

/// Brings a file or a folder into the system's cache, which may have dropped it while it was idle.
fn read_through(path: &Path) {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().for_each(|entry| read_through(&entry.path())),
        Err(_) => drop(fs::File::open(path).and_then(|mut it| io::copy(&mut it, &mut io::sink()))),
    }
}

pub async fn run(bench: &Bench) {
    bench.note(
        "SQLite has the edge's whole memory budget for its cache, and no mmap. LMDB maps all of its \
         file. Each side's files are in the system's cache.",
    );
    bench.note(
        "Every node has its default memory budget. Memory is read after the gets. An item is 116 \
         bytes with its id, and the core's folder also holds its log of commits.",
    );
    let stores = [Store::loaded(bench.items()).await, Store::loaded(10 * bench.items()).await];
    let pair = Pair { bench, stores };
    let mut edges = pair.copy().await;
    for (store, edge) in pair.stores.iter().zip(&edges) {
        let edge = edge.synced().await;
        store.items.check(edge).await;
        store.reads.warm(edge, store.items.ns).await;
    }
    let on_edge =
        async |at: usize, store: &Store| store.gets(bench, edges[at].synced().await).await;
    pair.alternate("gets from an edge, 256 in flight", Unit::PerSecond, on_edge).await;
    let on_core = async |_, store: &Store| store.gets(bench, &store.cluster.admin).await;
    pair.alternate("gets from the core, 256 in flight", Unit::PerSecond, on_core).await;

    settle(bench).await;
    let cores = pair.stores.each_ref().map(|store| &store.cluster.core);
    for (node, processes) in [("core", cores), ("edge", [0, 1].map(|at| &edges[at].process))] {
        let resident = |at: usize| usage::resident(processes[at].pid());
        pair.show_bytes(&format!("{node}, resident"), |at, _| resident(at));
        pair.show_bytes(&format!("{node}, resident per item"), |at, it| it.per_item(resident(at)));
        let on_disk = |at: usize, it: &Store| it.per_item(usage::on_disk(&processes[at].dir));
        pair.show_bytes(&format!("{node}, on disk per item"), on_disk);
    }

    pair.restart("an edge's restart", &mut edges, Edge::stop).await;
    pair.restart("an edge's restart after a kill", &mut edges, Edge::kill).await;

    let mut embedded = Vec::new();
    for (store, edge) in pair.stores.iter().zip(&mut edges) {
        edge.stop();
        let db = Db::open(EdgeOptions::new(&edge.process.dir)).await.expect("the edge opens");
        store.reads.warm(&db, store.items.ns).await;
        embedded.push(db);
    }
    let get = async |at: usize, Store { items, reads, .. }: &Store| {
        reads.time(bench.seconds(1), async |read| read.from(&embedded[at], items.ns).await).await
    };
    pair.alternate("get on an embedded edge", Unit::Seconds, get).await;
    pair.compare_gets(&embedded[1], &edges[1].process.dir).await;
    for db in embedded {
        db.close().await;
    }

    let puts = async |_, Store { cluster, items, .. }: &Store| {
        let put = async || items.overwrite(&cluster.admin, 1).await;
        throughput(IN_FLIGHT, bench.seconds(2), put).await
    };
    pair.alternate("durable puts over items, 256 in flight", Unit::PerSecond, puts).await;
    for Store { cluster, items, .. } in &pair.stores {
        items.check_sample(&cluster.admin).await;
    }
}
