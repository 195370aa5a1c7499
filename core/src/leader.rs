//! What the leader's standing duties need of their node, so that they also run in the simulation.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Position, Result, Timestamp};
use foreshore_server::{Lane, Node, blocking, wait_for};
use foreshore_state::{Snapshot, View};
use tokio::time::Instant;

use crate::node::{CoreNode, OWN_PATIENCE};
use crate::rocks::RocksSnapshot;
use crate::sequencer::Sequencer;

pub trait Leader {
    type Snapshot: Snapshot + Send + Sync + 'static;

    fn latest(&self) -> Arc<View<Self::Snapshot>>;

    fn clock(&self) -> Timestamp;

    /// Has the sequencer run `work`, and gives its outcome once that has committed.
    fn commit<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Sequencer<Self::Snapshot>) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>>;

    /// Runs `work` on the latest view, where it may wait for the disk.
    fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Arc<View<Self::Snapshot>>) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>>;

    fn pause(&self, duration: Duration) -> impl Future<Output = ()>;

    /// Waits for a commit after `position`, for `longest` at most.
    fn await_commit(&self, position: Position, longest: Duration) -> impl Future<Output = ()>;
}

impl Leader for CoreNode {
    type Snapshot = RocksSnapshot;

    fn latest(&self) -> Arc<View<RocksSnapshot>> {
        self.view()
    }

    fn clock(&self) -> Timestamp {
        self.now()
    }

    async fn commit<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.inbox.run(lane, Instant::now() + OWN_PATIENCE, work).await
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Arc<View<RocksSnapshot>>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let view = self.view();
        blocking(move || work(view)).await
    }

    async fn pause(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    async fn await_commit(&self, position: Position, longest: Duration) {
        wait_for(self, Instant::now() + longest, |view| view.position() != position).await;
    }
}
