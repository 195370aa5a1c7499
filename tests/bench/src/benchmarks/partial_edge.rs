//! One shop's edge among a hundred shops' data, against an edge that follows it all.

use foreshore::Scope;
use foreshore_tests::{Cluster, Conditions};

use crate::edges::Edge;
use crate::items::{Items, count};
use crate::load::repeat;
use crate::report::{Bench, Figure, Target, Unit};

const SHOPS: u64 = 100;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let in_shops = |n| format!("shop-{}/{n:016}", n % SHOPS);
    let items = Items::create(&cluster.admin, "items", in_shops).await;
    items.load(&cluster.admin, bench.scale(500_000, 5_000)).await;
    let perfect = Conditions::default();
    let (all, to_all) = Edge::behind(&cluster, "all", perfect, &[]).await;
    let (one, to_one) =
        Edge::behind(&cluster, "one", perfect, &["--follow", "items/shop-7/"]).await;

    let mut counted = [0, 0];
    let mut show = async |label: &str| {
        let (all, one) = (all.synced().await, one.synced().await);
        let total = [to_one.bytes_down(), to_all.bytes_down()];
        let [some, every] = [0, 1].map(|edge| (total[edge] - counted[edge]) as f64);
        items.check(all).await;
        assert_eq!(count(one, Scope::new(items.ns, "shop-7/")).await, items.written() / SHOPS);
        counted = [to_one.bytes_down(), to_all.bytes_down()];
        let figure = Figure::new(label, some, Unit::Bytes).against("a full edge", every);
        bench.show(figure.target(Target::RatioAtMost(0.02)));
    };
    show("the first copy").await;
    repeat(bench.scale(100_000, 1_000), 64, async |_| items.put(&cluster.admin).await).await;
    show("live puts, 64 in flight").await;
}
