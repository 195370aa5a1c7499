//! Edges that read everything they follow, and links that count their bytes.

use std::time::{Duration, Instant};

use foreshore::Db;
use foreshore_tests::{Cluster, Conditions, Process, Proxy, grant};

use crate::items::Items;
use crate::report::Bench;
use crate::rounds::settle;

/// Half of a 230 ms round trip.
pub const LONG_DELAY: Duration = Duration::from_millis(115);
pub const LONGEST_COPY: Duration = Duration::from_mins(20);

pub struct Edge {
    pub process: Process,
    ready: tokio::sync::OnceCell<Db>,
}

impl Edge {
    /// Does not wait for its copy.
    pub async fn start(cluster: &Cluster, name: &str, args: &[&str]) -> Self {
        Self { process: cluster.edge(name, grant("*", ""), args).await, ready: Default::default() }
    }

    /// One that reaches the core only through a link of its own.
    pub async fn behind(
        cluster: &Cluster,
        name: &str,
        conditions: Conditions,
        args: &[&str],
    ) -> (Self, Proxy) {
        let link = Proxy::start(cluster.core.address, conditions);
        let upstream = link.address().to_string();
        (Self::start(cluster, name, &[&["--upstream", &upstream], args].concat()).await, link)
    }

    /// A new one, and the seconds until its copy was on disk. It is then killed and restarted, to
    /// show that the copy was.
    pub async fn copy(bench: &Bench, cluster: &Cluster, name: &str, items: &Items) -> (Self, f64) {
        settle(bench).await;
        let started = Instant::now();
        let mut edge = Self::start(cluster, name, &[]).await;
        edge.synced().await;
        let time = started.elapsed();

        edge.kill();
        cluster.core.pause();
        edge.process.start();
        items.check_sample(&edge.process.db().await).await;
        cluster.core.resume();
        (edge, time.as_secs_f64())
    }

    /// Drops the connection too, so that no time goes on finding that it is dead.
    pub fn stop(&mut self) {
        self.ready.take();
        self.process.stop();
    }

    pub fn kill(&mut self) {
        self.process.kill();
        self.ready.take();
    }

    /// Waits until it has all that the core has now.
    pub async fn synced(&self) -> &Db {
        let connect = async || self.process.db().await.with_timeout(LONGEST_COPY);
        let db = self.ready.get_or_init(connect).await;
        db.sync().await.expect("the edge syncs");
        db
    }
}
