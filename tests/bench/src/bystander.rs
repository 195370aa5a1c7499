//! Timing ordinary writes while the core is busy with something else.

use std::mem::take;
use std::time::Duration;

use foreshore_tests::{Cluster, grant};

use crate::items::{Items, scattered_id};
use crate::load::{Schedule, paced};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::{Series, settle};

const INTERVAL: Duration = Duration::from_millis(1);

/// A client that has nothing to do with that, and puts 1,000 items a second.
pub struct Bystander {
    db: foreshore::Db,
    items: Items,
    alone: Series,
    beside: Series,
}

impl Bystander {
    pub async fn join(cluster: &Cluster) -> Self {
        let items = Items::create(&cluster.admin, "ordinary", scattered_id).await;
        let db = cluster.client("bystander", grant(items.ns, items.ns), None).await;
        Self { db, items, alone: Series::default(), beside: Series::default() }
    }

    /// One round: its puts with the core at rest, and then during `work`.
    pub async fn write_beside(&mut self, bench: &Bench, work: impl Future) {
        settle(bench).await;
        let alone = self.p99_during(tokio::time::sleep(bench.seconds(6))).await;
        let beside = self.p99_during(work).await;
        self.alone.push(alone);
        self.beside.push(beside);
    }

    async fn p99_during(&self, work: impl Future) -> f64 {
        paced(Schedule::every(INTERVAL), work, async |_| self.items.put(&self.db).await).await.p99()
    }

    /// Shows the rounds since the last time, in which the p99 may grow by `bound` at most.
    pub async fn show(&mut self, bench: &Bench, label: &str, bound: f64) {
        self.items.check(&self.db).await;
        let figure = Figure::new(label, take(&mut self.beside), Unit::Seconds);
        bench.show(
            figure.against("alone", take(&mut self.alone)).target(Target::RatioAtMost(bound)),
        );
    }
}
