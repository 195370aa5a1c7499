//! An edge is stopped while the core commits as fast as it can, and is then started again.

use foreshore_tests::Cluster;

use crate::edges::Edge;
use crate::items::Items;
use crate::load::{repeat, timed};
use crate::peers::Replication;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const IN_FLIGHT: usize = 256;

pub async fn run(bench: &Bench) {
    bench.note(
        "The edge's time includes starting and connecting. PostgreSQL's runs only from the first row \
         of the backlog to the last, over a Unix socket, and its subscriber does not wait for syncs. \
         The edge has synced and shows all of the backlog, but may have yet to fold its last third.",
    );
    let (count, backlog) = (bench.items(), bench.scale(500_000, 2_000));
    let mut postgres = Replication::loaded(count).await;
    let cluster = Cluster::start().await;
    let items = Items::scattered(&cluster.admin, count).await;
    let mut edge = Edge::start(&cluster, "edge", &[]).await;
    edge.synced().await;

    let [mut committed, mut applied, mut on_postgres] = Series::several();
    for _ in bench.rounds() {
        edge.stop();
        let commit = repeat(backlog, IN_FLIGHT, async |_| items.put(&cluster.admin).await);
        committed.measure(bench, per_second(backlog, commit)).await;
        let catch_up = async {
            edge.process.start();
            edge.synced().await;
        };
        applied.measure(bench, per_second(backlog, catch_up)).await;
        items.check_sample(edge.synced().await).await;
        if let Some(postgres) = &mut postgres {
            on_postgres.measure(bench, postgres.catch_up(backlog)).await;
        }
    }
    items.check(edge.synced().await).await;
    let figure = Figure::new(format!("{backlog} commits"), applied, Unit::PerSecond);
    let figure = figure.against("PostgreSQL", on_postgres).target(Target::RatioAtLeast(1.5));
    let figure = figure.aim(Target::RatioAtLeast(3.0));
    bench.show(figure.against("the core's commits", committed).aim(Target::RatioAtLeast(1.0)));
}

async fn per_second(count: u64, work: impl Future) -> f64 {
    count as f64 / timed(work).await.as_secs_f64()
}
