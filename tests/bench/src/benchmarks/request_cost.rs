//! What one request takes of a node, in counts that a busy machine does not disturb.

use std::time::Duration;

use foreshore::{Db, Role};
use foreshore_tests::{Cluster, grant};

use crate::callgrind::{Cost, Counted};
use crate::items::Items;
use crate::load::repeat;
use crate::peers::is_installed;
use crate::reads::Reads;
use crate::report::{Bench, Figure, Unit};

/// Callgrind makes a node tens of times slower.
const WAIT_LIMIT: Duration = Duration::from_mins(5);

pub async fn run(bench: &Bench) {
    if !is_installed("valgrind") {
        return;
    }
    bench.note("The node alone, outside the kernel. Being slowed, it forms the largest batches.");
    let (count, requests) = (bench.scale(100_000, 1_000), bench.scale(20_000, 2_000));
    let mut cluster = Cluster::start().await;
    let (items, reads) = (Items::loaded(&cluster.admin, count).await, Reads::among(count));
    let show = |what: &str, cost: Cost, requests: u64| {
        for (name, all) in [("instructions", cost.instructions), ("allocations", cost.allocations)]
        {
            let each = all as f64 / requests as f64;
            bench.show(Figure::new(format!("{what}: {name}"), each, Unit::Count));
        }
    };
    let gets = async |node: &Counted, db: &Db, in_flight, requests| {
        node.cost(repeat(requests, in_flight, async |_| reads.next().from(db, items.ns).await))
            .await
    };

    let ticket = cluster.ticket("edge", Role::Edge, grant("*", "")).await;
    let edge = Counted::start("edge", &cluster.path("edge"), &["--join", &ticket]);
    let db = edge.process.db().await.with_timeout(WAIT_LIMIT);
    db.sync().await.expect("the edge syncs");
    reads.warm(&db, items.ns).await;
    for (in_flight, requests) in [(256, requests), (1, requests / 10)] {
        let cost = gets(&edge, &db, in_flight, requests).await;
        show(&format!("a get from an edge, {in_flight} in flight"), cost, requests);
    }
    let applying = async {
        repeat(requests, 256, async |_| items.put(&cluster.admin).await).await;
        db.sync().await.expect("the edge syncs");
    };
    show("a commit that an edge applies", edge.cost(applying).await, requests);
    items.check_sample(&db).await;
    drop(edge);

    cluster.core.stop();
    let core = Counted::start("core", &cluster.core.dir, &[]);
    let db = core.process.db().await.with_timeout(WAIT_LIMIT);
    items.check(&db).await;
    show("a get from a core, 256 in flight", gets(&core, &db, 256, requests).await, requests);
    for (in_flight, requests) in [(256, requests), (1, requests / 20)] {
        let cost = core.cost(repeat(requests, in_flight, async |_| items.put(&db).await)).await;
        show(&format!("a put, {in_flight} in flight"), cost, requests);
    }
    items.check_sample(&db).await;
}
