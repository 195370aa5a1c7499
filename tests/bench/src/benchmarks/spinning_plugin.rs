//! One caller runs an endless loop, again and again, until its time limit stops it each time.

use foreshore::{Call, ErrorKind, Grant};
use foreshore_tests::Cluster;

use crate::bystander::Bystander;
use crate::load::repeat;
use crate::plugins::deploy;
use crate::report::Bench;

pub async fn run(bench: &Bench) {
    let cluster = Cluster::start().await;
    deploy(&cluster, "probe", &[]);
    let mut bystander = Bystander::join(&cluster).await;
    let caller = cluster.client("caller", Grant::everything(), None).await;
    let spin = async |_| {
        let error =
            caller.call(Call::new("probe", "spin", "null")).await.expect_err("it is endless");
        assert_eq!(error.kind(), ErrorKind::Plugin, "{error}");
    };
    for (label, at_once) in [("p99, beside one call at a time", 1), ("p99, beside four", 4)] {
        let calls = at_once as u64 * bench.scale(3, 1);
        for _ in bench.rounds() {
            bystander.write_beside(bench, repeat(calls, at_once, &spin)).await;
        }
        bystander.show(bench, label, 2.0).await;
    }
}
