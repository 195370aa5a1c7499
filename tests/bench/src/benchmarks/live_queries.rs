//! An embedded edge's commits, beside live queries that they do not touch.

use std::cell::Cell;
use std::fmt::Write;
use std::time::Duration;

use foreshore::{Db, Filter, LiveResult, Mode, Put, Query, Scope};
use foreshore_tests::{Cluster, WAIT_LIMIT, grant};
use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::child::Child;
use crate::edges::LONGEST_COPY;
use crate::items::write_all;
use crate::load::{Schedule, paced};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};
use crate::usage;

const NS: &str = "products";
const INTERVAL: Duration = Duration::from_millis(1);
/// The shops that no query follows, and that all the measured writes are to.
const BUSY_SHOPS: u64 = 24;

/// Makes the query of one shop's items.
type OfShop = fn(u64) -> Query;

const KINDS: [(&str, OfShop); 2] = [("a prefix of ids", by_prefix), ("shop = :shop", by_equality)];

pub async fn run(bench: &Bench) {
    bench.note(
        "Each live query is the 20 cheapest products of one shop, and has a reader waiting. The edge \
         replaces products of other shops. Each write is pending, is committed, and comes back in \
         the feed, and the processor time is that of the edge's process for all three. A lone \
         commit's syncs and packets could hide the queries' cost, so another process also imports \
         those products at the core, in batches.",
    );
    let (cluster, count, followed) =
        (Cluster::start().await, bench.items(), bench.scale(1_000, 20));
    let shops = followed + BUSY_SHOPS;
    cluster.namespace(NS, Mode::Timestamp).await;
    let fields = "shop, price".parse().expect("they are fields");
    cluster.admin.create_compound_index(NS, "by-shop", fields).await.expect("it is created");
    write_all(&cluster.admin, count, |n| product(n % shops, n / shops, price(n))).await;
    let edge = Db::open(cluster.edge_options("edge", grant("*", "*")).await).await;
    let edge = edge.expect("the edge opens").with_timeout(LONGEST_COPY);
    edge.sync().await.expect("the edge syncs");

    let written = Cell::new(0);
    let place = |n: u64| (followed + n % BUSY_SHOPS, n / BUSY_SHOPS % (count / shops));
    let turn = async |[cost, wait, fed]: &mut [Series; 3]| {
        settle(bench).await;
        let (before, used) = (written.get(), usage::processor_time(std::process::id()));
        let put = async |_: u32| {
            let n: u64 = written.replace(written.get() + 1);
            let (shop, number) = place(n);
            edge.write(product(shop, number, price(n))).await.expect("the put is queued");
        };
        wait.push(paced(Schedule::every(INTERVAL), sleep(bench.seconds(1)), put).await.median());
        edge.sync().await.expect("the puts are committed");
        let used = usage::processor_time(std::process::id()) - used;
        cost.push(used / (written.get() - before) as f64);

        settle(bench).await;
        let rows = BUSY_SHOPS * (count / shops);
        let first = written.replace(written.get() + rows);
        let products = (first..first + rows).map(|n| (place(n), price(n)));
        fed.push(cost_of_import(&cluster, &edge, products.collect()).await);
    };

    let (mut alone, mut beside) = (Series::several(), [Series::several(), Series::several()]);
    let mut least_price = 0;
    for round in bench.rounds() {
        // The edge flushes after every few turns, which must not always fall to the same side.
        for side in (0..=KINDS.len()).map(|it| (it + round as usize) % (KINDS.len() + 1)) {
            let (Some((_, of_shop)), Some(beside)) = (KINDS.get(side), beside.get_mut(side)) else {
                turn(&mut alone).await;
                continue;
            };
            let mut readers = Vec::new();
            for shop in 0..followed {
                readers.push(follow(&edge, of_shop(shop)).await);
            }
            turn(beside).await;
            least_price -= 1;
            let checking = check(&edge, readers, least_price);
            timeout(WAIT_LIMIT, checking).await.expect("every query hears of its put");
        }
    }
    edge.close().await;

    for ((kind, _), beside) in KINDS.into_iter().zip(beside) {
        let labels = [
            "processor time for a commit, at 1,000 a second",
            "its put's latency, median",
            "processor time for an item of others' commits",
        ];
        for ((label, beside), alone) in labels.into_iter().zip(beside).zip(&alone) {
            let label = format!("{label}, beside {followed} live queries by {kind}");
            let figure = Figure::new(label, beside, Unit::Seconds).against("with none", alone);
            bench.show(figure.target(Target::RatioAtMost(1.5)).aim(Target::RatioAtMost(1.1)));
        }
    }
}

/// The edge's processor time for each of these shops and numbers, as the core takes their new prices.
async fn cost_of_import(cluster: &Cluster, edge: &Db, products: Vec<((u64, u64), i64)>) -> f64 {
    let (file, mut text) = (cluster.path("products.csv"), "id,name,price,shop\n".to_owned());
    for &((shop, number), price) in &products {
        let (id, name) = (id(shop, number), format!("product {number} with a name of some length"));
        writeln!(text, "{id},{name},{price},shop-{shop:04}").expect("it is a string");
    }
    std::fs::write(&file, text).expect("the file is written");
    let args = ["import", NS, &file.to_string_lossy(), "--id", "id", "--number", "price"];
    let importer = Child::foreshore(&cluster.core.cli(), &args);
    let used = usage::processor_time_during(std::process::id(), async {
        importer.finish().await;
        edge.sync().await.expect("the edge syncs");
    });
    let used = used.await;
    let ((shop, number), price) = products[products.len() - 1];
    let last = edge.get(NS, &id(shop, number), "").await.expect("it is answered");
    let last: Value = last.expect("it is there").json().expect("it is JSON");
    assert_eq!(last["price"], price);
    used / products.len() as f64
}

fn id(shop: u64, number: u64) -> String {
    format!("shop-{shop:04}/{number:06}")
}

fn price(n: u64) -> i64 {
    (n * 7_919 % 20_011) as i64
}

fn product(shop: u64, number: u64, price: i64) -> Put {
    let name = format!("product {number} of a shop, with a name of the usual length");
    let value = json!({"name": name, "price": price, "shop": format!("shop-{shop:04}")});
    Put::new(NS, id(shop, number), value.to_string())
}

fn by_prefix(shop: u64) -> Query {
    Query::scope(Scope::new(NS, format!("shop-{shop:04}/")))
}

fn by_equality(shop: u64) -> Query {
    let filter = Filter::with_params("shop = :shop", &json!({"shop": format!("shop-{shop:04}")}));
    Query::scope(Scope::new(NS, "")).filter(filter.expect("it is a filter"))
}

/// Opens a live query, and gives the first result after the one that it starts with.
async fn follow(edge: &Db, query: Query) -> JoinHandle<LiveResult> {
    let query = query.order_by("price".parse().expect("it is an order")).limit(20);
    let mut results = edge.live(query.clone()).await.expect("the live query opens");
    let first = results.try_next().await.expect("it goes on").expect("it has no end");
    assert!(*first.items == edge.page(query).await.expect("it is answered").items);
    tokio::spawn(
        async move { results.try_next().await.expect("it goes on").expect("it has no end") },
    )
}

/// Gives each shop a new cheapest product. That must be the first change that its reader gets.
async fn check(edge: &Db, readers: Vec<JoinHandle<LiveResult>>, price: i64) {
    write_all(edge, readers.len() as u64, |shop| product(shop, 0, price)).await;
    for (shop, reader) in readers.into_iter().enumerate() {
        let result = reader.await.expect("the reader ends");
        let cheapest: Value = result.items[0].json().expect("it is JSON");
        assert!(cheapest["price"] == price && cheapest["shop"] == format!("shop-{shop:04}"));
    }
    edge.sync().await.expect("the puts are committed");
}
