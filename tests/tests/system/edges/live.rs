//! Live queries on real nodes, checked against running each query again.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use foreshore::{
    Call, Delete, DeleteRange, Error, ErrorKind, Item, LiveChange, LiveResult, Op, Patch, Query,
    limits,
};
use foreshore_tests::{WAIT_LIMIT, grant};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::*;

/// A live query, and the list that a user interface would make from its changes alone.
struct Followed {
    db: Db,
    query: Query,
    results: BoxStream<'static, Result<LiveResult>>,
    items: Vec<Item>,
}

impl Followed {
    async fn open(db: &Db, query: Query) -> Self {
        let results = db.live(query.clone()).await.unwrap();
        let mut followed = Self { db: db.clone(), query, results, items: Vec::new() };
        followed.next().await.unwrap();
        followed
    }

    async fn next(&mut self) -> Result<LiveResult> {
        let result = timeout(WAIT_LIMIT, self.results.try_next()).await.unwrap()?.unwrap();
        for change in result.changes.clone() {
            match change {
                LiveChange::Insert { index, item } => self.items.insert(index, item),
                LiveChange::Update { index, item } => self.items[index] = item,
                LiveChange::Move { from, index, item } => {
                    assert_eq!(self.items.remove(from).id, item.id);
                    self.items.insert(index, item);
                }
                LiveChange::Remove { index, id, .. } => assert_eq!(self.items.remove(index).id, id),
            }
        }
        assert!(self.items == *result.items);
        Ok(result)
    }

    /// Reads on until it has what the query gives, and returns the ids.
    async fn catch_up(&mut self) -> String {
        let started = std::time::Instant::now();
        loop {
            let expected: Vec<Item> = self.db.scan(self.query.clone()).try_collect().await.unwrap();
            if self.items == expected {
                return Vec::from_iter(expected.iter().map(|item| &*item.id)).join(" ");
            }
            let (query, items) = (&self.query, &self.items);
            assert!(started.elapsed() < WAIT_LIMIT, "{query:?}\nhas {items:?}\nfor {expected:?}");
            // The answer may change again, back to what it has.
            if let Ok(next) = timeout(Duration::from_millis(100), self.next()).await {
                next.unwrap();
            }
        }
    }

    async fn error(&mut self) -> Error {
        loop {
            if let Err(error) = self.next().await {
                return error;
            }
        }
    }
}

fn all(scope: &str) -> Query {
    Query::scope(scope.parse().unwrap())
}

fn cheapest(scope: &str, filter: &str, limit: u64) -> Query {
    all(scope).filter(filter.parse().unwrap()).order_by("price".parse().unwrap()).limit(limit)
}

fn product(shop: u8, price: u8) -> String {
    json!({"shop": shop, "price": price}).to_string()
}

/// A write that an edge can queue in `notes`, or with `is_patch` in `stock` too.
fn random_op(rng: &mut StdRng, ns: &str, is_patch: bool) -> Op {
    let id = format!("{}/{}", rng.random_range(0..2), rng.random_range(0..20));
    let key = if rng.random_bool(0.5) { "" } else { "other" };
    let (shop, price) = (rng.random_range(0..3u8), rng.random_range(0..30u8));
    let patch = Patch::new(ns, id.clone()).key(key).queued();
    match rng.random_range(0..if is_patch { 3 } else { 10 }) {
        0 => patch.merge(json!({"shop": shop}).to_string()).into(),
        1 => patch.add("shop", 1).into(),
        2 => patch.add("price", -7).into(),
        3 => Delete::new(ns, id).key(key).into(),
        4 => DeleteRange::record(ns, id).into(),
        _ => Put::new(ns, id, product(shop, price)).key(key).into(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn live_queries_give_what_scans_give_as_writes_are_queued_committed_and_rejected() {
    let seed = std::env::var("FORESHORE_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("FORESHORE_SEED={seed}");
    let (mut rng, cluster) = (StdRng::seed_from_u64(seed), cluster(&[]).await);
    cluster.core.cli().ok(&["index", "create", "notes", "by-shop", "--field", "shop,price"]);
    for ns in ["stock", "notes"] {
        let put = |n: u8| Put::new(ns, format!("{}/{}", n % 2, n / 2), product(n % 3, n % 30));
        cluster.admin.write(Write::from_iter((0..40).map(put))).await.unwrap();
    }
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    let mut followed = Vec::new();
    for ns in ["stock", "notes"] {
        let queries = [
            cheapest(ns, "shop = 1", 3),
            cheapest(ns, "shop in (0, 2) and price > 3", 4).select("shop".parse().unwrap()),
            cheapest(&format!("{ns}/1/"), "price < 20", 2).reverse(),
            all(ns).filter("shop = 2".parse().unwrap()),
        ];
        followed.push(Followed::open(&cluster.admin, queries[0].clone()).await);
        for query in queries {
            followed.push(Followed::open(&db, query).await);
        }
    }

    for step in 0..60 {
        // While the edge is cut off, others delete what it patches, and overwrite what it puts.
        match step {
            20 => proxy.partition(true),
            40 => proxy.partition(false),
            _ => {}
        }
        for ns in ["stock", "notes"] {
            db.write(random_op(&mut rng, ns, ns == "stock")).await.unwrap();
            for _ in 0..2 {
                cluster.admin.write(random_op(&mut rng, ns, false)).await.unwrap();
            }
        }
        if step == 40 || step == 59 {
            db.with_timeout(WAIT_LIMIT).sync().await.unwrap();
        }
        for one in &mut followed {
            one.catch_up().await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_shows_its_writes_patches_and_calls_and_drops_what_expires() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    put(&cluster.admin, "notes", "tea", product(1, 5)).await;
    let db = cluster.embedded("edge", Grant::everything()).await;
    db.sync().await.unwrap();
    let mut shop = Followed::open(&db, cheapest("notes", "shop = 1", 2)).await;
    let mut counters = Followed::open(&db, all("stock").filter("$ = 1".parse().unwrap())).await;
    go_offline(&mut cluster, &db).await;

    let ttl = Duration::from_secs(2);
    db.write(Put::new("notes", "offer", product(1, 1)).ttl(ttl)).await.unwrap();
    assert!(shop.next().await.unwrap().items[0].pending);
    let expired = shop.next().await.unwrap().changes;
    assert!(matches!(&expired[..], [LiveChange::Remove { index: 0, id, .. }] if id == "offer"));

    db.write(Patch::new("notes", "tea").merge(r#"{"shop":2}"#)).await.unwrap();
    db.write(Put::new("notes", "cake", product(1, 9))).await.unwrap();
    assert_eq!(shop.catch_up().await, "cake");
    let argument = json!({"ns": "stock", "id": "visits", "by": 1}).to_string();
    db.call(Call::new("counter", "add", argument).queued()).await.unwrap();
    assert_eq!(counters.catch_up().await, "visits");

    db.close().await;
    assert!(shop.error().await.is_transient());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_write_leaves_the_list_and_what_it_hid_comes_back() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "notes", "tea", product(1, 5)).await;
    put(&cluster.admin, "notes", "jam", product(1, 7)).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    let mut shop = Followed::open(&db, cheapest("notes", "shop = 1", 5)).await;
    proxy.partition(true);
    put(&db, "notes", "tea", product(2, 5)).await;
    put(&db, "notes", "cake", product(1, 1)).await;
    db.write(DeleteRange::record("notes", "jam")).await.unwrap();
    assert_eq!(shop.catch_up().await, "cake");

    cluster.admin.set_grant("edge", grant("*", "")).await.unwrap();
    proxy.partition(false);
    status_when(&db, "all three are rejected", |status| status.rejected == 3).await;
    assert_eq!(shop.catch_up().await, "tea jam");
}

#[tokio::test(flavor = "multi_thread")]
async fn it_outlives_a_restart_and_a_restore_and_ends_with_its_namespace() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "kept", product(1, 5)).await;
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let mut on_edge = Followed::open(&db, cheapest("stock", "shop = 1", 5)).await;
    let patient = cluster.admin.with_timeout(WAIT_LIMIT);
    let mut on_core = Followed::open(&patient, on_edge.query.clone()).await;
    cluster.core.stop();
    copy_folder(&cluster.core.dir, &cluster.path("backup"));
    cluster.core.start();
    put(&patient, "stock", "lost", product(1, 9)).await;
    assert_eq!(on_core.catch_up().await, "kept lost");
    assert_eq!(on_edge.next().await.unwrap().items.len(), 2);
    drop(on_core);

    go_offline(&mut cluster, &db).await;
    copy_folder(&cluster.path("backup"), &cluster.core.dir);
    cluster.core.start();
    let core = cluster.core.db().await;
    put(&core, "stock", "new", product(1, 1)).await;
    while !on_edge.items.iter().map(|item| &*item.id).eq(["new", "kept"]) {
        on_edge.next().await.unwrap();
    }

    core.drop_namespace("stock").await.unwrap();
    assert_eq!(on_edge.error().await.kind(), ErrorKind::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_narrowed_grant_ends_it_on_every_node_before_any_later_write_shows() {
    let cluster = cluster(&[]).await;
    let (whole, _) = synced_edge(&cluster, "whole", Grant::everything(), &[]).await;
    let (part, _) =
        synced_edge(&cluster, "part", Grant::everything(), &["--follow", "notes"]).await;
    let addresses = [cluster.core.address, whole.address, part.address];
    for (number, address) in addresses.into_iter().enumerate() {
        let (name, address) = (format!("app{number}"), address.to_string());
        let app = cluster.client(&name, grant("stock", ""), Some(&address)).await;
        let mut shop =
            Followed::open(&app, cheapest("stock", &format!("shop = {number}"), 5)).await;
        put(&cluster.admin, "stock", "open", product(number as u8, 2)).await;
        assert_eq!(shop.next().await.unwrap().items[0].id, "open");
        cluster.admin.set_grant(&name, grant("stock/mine/", "")).await.unwrap();
        put(&cluster.admin, "stock", "secret", product(number as u8, 1)).await;
        assert_eq!(shop.next().await.unwrap_err().kind(), ErrorKind::Denied);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_has_stopped_gets_the_latest_result_and_large_values_come_whole() {
    let cluster = cluster(&[]).await;
    let db = cluster.embedded("edge", Grant::everything()).await;
    let mut shop = Followed::open(&db, cheapest("stock", "shop = 1", 1)).await;
    // More than its mailbox holds.
    for price in (2..5).rev() {
        let put = |n: u32| Put::new("stock", format!("{n:0200}"), product(1, price));
        cluster.admin.write(Write::from_iter((0..2_000).map(put))).await.unwrap();
    }
    db.sync().await.unwrap();
    let latest = shop.next().await.unwrap();
    assert_eq!((latest.changes.len(), &latest.items[0].value[..]), (1, product(1, 2).as_bytes()));

    let large = json!({"shop": 1, "price": 1, "text": "x".repeat(limits::CHUNK.max)}).to_string();
    put(&cluster.admin, "stock", "large", &large).await;
    assert!(shop.next().await.unwrap().items[0].value == large);
    db.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_opens_all_the_live_queries_it_can_leaves_room_for_another() {
    let cluster = cluster(&[]).await;
    for (id, bytes) in [("large", 1_000_000), ("small", 250_000)] {
        put(&cluster.admin, "stock", id, json!("x".repeat(bytes))).await;
    }
    let flags = ["--memory-budget", "64MiB"];
    let (edge, _) = synced_edge(&cluster, "edge", Grant::everything(), &flags).await;
    let address = edge.address.to_string();
    let greedy = cluster.client("greedy", grant("stock", ""), Some(&address)).await;
    let other = cluster.client("other", grant("stock", ""), Some(&address)).await;

    // The client repeats a refused query until its timeout.
    let (hasty, mut open) = (greedy.with_timeout(Duration::from_secs(2)), Vec::new());
    for scope in ["stock/large", "stock/small"] {
        for attempt in 1.. {
            match hasty.live(all(scope)).await {
                Ok(results) => open.push(results),
                Err(error) if error.message().contains("live queries") => break,
                Err(error) => assert!(error.is_transient(), "{error}"),
            }
            assert!(attempt < 64, "nothing was refused");
        }
    }
    assert!(open.len() >= 20, "only {} were opened", open.len());
    let mut small = Followed::open(&other, all("stock/small*")).await;
    put(&cluster.admin, "stock", "smaller", 1).await;
    assert_eq!(small.catch_up().await, "small smaller");

    drop(open);
    Followed::open(&greedy, all("stock/large")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_prints_the_result_and_then_each_change() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", product(1, 5)).await;
    let (cli, scan) = (cluster.core.cli(), ["scan", "stock", "--live", "--order-by", "price"]);
    let mut command = cli.command(&[&scan[..], &["--limit", "2", "--json"]].concat());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut next = || lines.next().unwrap().unwrap().parse::<Value>().unwrap();
    let first = next();
    assert_eq!(json!([first["event"], first["items"][0]["id"]]), json!(["result", "tea"]));
    put(&cluster.admin, "stock", "jam", product(1, 1)).await;
    let second = next();
    let change = &second["changes"][0];
    assert_eq!(
        json!([change["op"], change["index"], change["item"]["id"], second["items"][1]["id"]]),
        json!(["insert", 0, "jam", "tea"])
    );
    cluster.admin.drop_namespace("stock").await.unwrap();
    assert!(!child.wait().unwrap().success());
    cli.run(&["scan", "notes", "--live", "--limit", "10001"]).fails(2, "10000 items");
}
