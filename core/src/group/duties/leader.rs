//! What a duty needs of its group, as a trait, so that the simulation can run the real duties.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Position, Result, Timestamp};
use foreshore_server::{Dispatcher, Lane, blocking};
use foreshore_state::{Snapshot, View};
use tokio::time::{Instant, timeout};

use crate::group::rocks::RocksSnapshot;
use crate::group::sequencer::Sequencer;
use crate::group::{Group, INTERNAL_TIMEOUT};

pub trait Leader {
    type Snapshot: Snapshot + Send + Sync + 'static;

    fn latest(&self) -> Arc<View<Self::Snapshot>>;

    fn dispatcher(&self) -> Arc<Dispatcher<Self::Snapshot>>;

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

impl Leader for Group {
    type Snapshot = RocksSnapshot;

    fn latest(&self) -> Arc<View<RocksSnapshot>> {
        self.view()
    }

    fn dispatcher(&self) -> Arc<Dispatcher<RocksSnapshot>> {
        self.dispatcher.clone()
    }

    fn clock(&self) -> Timestamp {
        self.now()
    }

    async fn commit<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Sequencer<RocksSnapshot>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(lane, Instant::now() + INTERNAL_TIMEOUT, work).await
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
        let mut views = self.views().clone();
        timeout(longest, views.wait_for(|view| view.position() != position)).await.ok();
    }
}

/// Runs its function when dropped. Duties clear their problems with it, so that a former leader
/// reports none.
pub(super) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
