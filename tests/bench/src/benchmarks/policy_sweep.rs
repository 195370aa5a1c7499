//! `keep-latest` goes through records of a hundred items, and drops nine in ten.

use std::time::Duration;

use foreshore::{Mode, Put, Scope};
use foreshore_tests::Cluster;

use crate::bystander::Bystander;
use crate::child::Child;
use crate::items::{count, ordered_id, write_all};
use crate::load::timed;
use crate::plugins::deploy;
use crate::report::{Bench, Figure};

pub async fn run(bench: &Bench) {
    let (cluster, items) = (Cluster::start().await, bench.scale(1_000_000, 5_000));
    cluster.namespace("readings", Mode::Serial).await;
    let reading =
        |n: u64| Put::new("readings", ordered_id(n / 100), n.to_string()).key(ordered_id(n));
    write_all(&cluster.admin, items, reading).await;
    deploy(&cluster, "keep-latest", &["--config", r#"{"count":10}"#]);

    let (cli, mut time) = (cluster.core.cli(), Duration::ZERO);
    let sweep = async {
        let alter = ["ns", "alter", "readings", "--policy", "keep-latest"];
        Child::foreshore(&cli, &alter).finish().await;
        time = timed(Child::foreshore(&cli, &["compact", "readings"]).finish()).await;
    };
    // One round, since a second sweep would find nothing to drop.
    let mut bystander = Bystander::join(&cluster).await;
    bystander.write_beside(bench, sweep).await;
    bystander.show(bench, "p99", 2.0).await;
    assert_eq!(count(&cluster.admin, Scope::new("readings", "")).await, items / 10);
    bench.show(Figure::time(format!("the sweep of {items} items"), time));
}
