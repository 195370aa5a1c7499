//! The time until an edge shows a write that was made as soon as its link could work again.

use std::time::Duration;

use foreshore_tests::{Cluster, Conditions, eventually};

use crate::edges::{Edge, LONG_DELAY};
use crate::items::Items;
use crate::load::timed;
use crate::report::{Bench, Figure, Target};

pub async fn run(bench: &Bench) {
    let mut cluster = Cluster::start().await;
    let items = Items::loaded(&cluster.admin, 10).await;
    let near = Edge::start(&cluster, "near", &[]).await;
    let long = Conditions { delay: LONG_DELAY, ..Conditions::default() };
    let (far, link) = Edge::behind(&cluster, "far", long, &[]).await;
    let (near, far) = (near.synced().await, far.synced().await);
    // By the status, since a read or a sync could itself make the edge look for its core.
    let catch_up = async |edge: &foreshore::Db, position: foreshore::Position| {
        let has_it =
            async || edge.status().await.ok()?.position.filter(|at| at.seq >= position.seq);
        eventually("the edge is fed again", has_it).await;
    };
    let recover = async |cluster: &Cluster| {
        let write = async {
            let core = cluster.core.db().await;
            items.put(&core).await;
            core.position().expect("it has written")
        };
        let write = futures::FutureExt::shared(write);
        let time = async |edge| timed(async { catch_up(edge, write.clone().await).await }).await;
        tokio::join!(time(near), time(far))
    };

    let mut slowest = [Duration::ZERO; 3];
    // The longest outlasts the connections, so that the edges are dialling when the core returns.
    for outage in [0, 4, 13] {
        cluster.core.kill();
        tokio::time::sleep(bench.seconds(outage)).await;
        cluster.core.start();
        let (near, far) = recover(&cluster).await;
        tokio::time::sleep(bench.seconds(1)).await;
        link.rebind();
        let (_, moved) = recover(&cluster).await;
        slowest = [slowest[0].max(near), slowest[1].max(far), slowest[2].max(moved)];
    }
    items.check(near).await;
    items.check(far).await;
    let labels = ["a core restarts", "  115 ms away", "the edge's address changes, 115 ms away"];
    for (label, time) in labels.into_iter().zip(slowest) {
        bench.show(Figure::time(label, time).target(Target::AtMost(2.0)));
    }
}
