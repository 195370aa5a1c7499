//! How much of a long link a copy fills, with and without random loss.
//!
//! Only useful bytes count: those that the same copy takes on a perfect link. The time runs from
//! the moment the daemon is ready, so it includes connecting and the slow start.

use foreshore_tests::{Cluster, Conditions};

use crate::edges::{Edge, LONG_DELAY};
use crate::items::{Items, ordered_id};
use crate::load::timed;
use crate::report::{Bench, Figure, Target, Unit};

const LINK: u64 = 100_000_000;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", ordered_id).await.with_values_of(300);
    items.load(&cluster.admin, bench.scale(1_000_000, 5_000)).await;
    let copy = async |name, conditions| {
        let (edge, link) = Edge::behind(&cluster, name, conditions, &[]).await;
        let time = timed(edge.synced()).await;
        let bytes = link.bytes_down();
        items.check(edge.synced().await).await;
        (bytes, time)
    };

    let (useful, _) = copy("near", Conditions::default()).await;
    bench.show(Figure::new("the size of the copy", useful as f64, Unit::Bytes));
    for (name, label, loss, share) in
        [("far", "no loss", 0.0, 0.8), ("lossy", "1% loss", 0.01, 0.4)]
    {
        let bits_per_second = Some(LINK);
        let link = Conditions { delay: LONG_DELAY, loss, bits_per_second, ..Conditions::default() };
        let (bytes, time) = copy(name, link).await;
        let rate = 8.0 * useful.min(bytes) as f64 / time.as_secs_f64();
        let figure = Figure::new(label, rate, Unit::BitsPerSecond).against("the link", LINK as f64);
        bench.show(figure.target(Target::RatioAtLeast(share)));
    }
}
