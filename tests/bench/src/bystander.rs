//! Timing ordinary writes while the core is busy with something else.

use std::time::Duration;

use foreshore_tests::{Cluster, grant};

use crate::items::{Items, scattered_id};
use crate::load::{Times, paced};
use crate::report::{Bench, Figure, Target, Unit};

const INTERVAL: Duration = Duration::from_millis(1);

/// A client that has nothing to do with that, and puts 1,000 items a second.
pub struct Bystander {
    db: foreshore::Db,
    items: Items,
    /// The most that its p99 may grow by.
    pub bound: f64,
}

impl Bystander {
    pub async fn join(cluster: &Cluster) -> Self {
        let items = Items::create(&cluster.admin, "ordinary", scattered_id).await;
        Self {
            db: cluster.client("bystander", grant(items.ns, items.ns), None).await,
            items,
            bound: 2.0,
        }
    }

    async fn write_during(&self, work: impl Future) -> Times {
        paced(INTERVAL, work, async || self.items.put(&self.db).await).await
    }

    /// Shows the p99 of its puts during `work`, against the better of that before and after, since
    /// either may be marred by what the core was doing just then.
    pub async fn compare(&self, bench: &Bench, label: &str, work: impl Future) {
        let quiet = async || self.write_during(tokio::time::sleep(bench.seconds(3))).await;
        let before = quiet().await.p99();
        let beside = self.write_during(work).await;
        let alone = quiet().await.p99().min(before);
        self.items.check(&self.db).await;
        let figure = Figure::new(label, beside.p99(), Unit::Seconds).against("alone", alone);
        bench.show(figure.target(Target::RatioAtMost(self.bound)));
    }
}
