//! When each member was last connected, and each edge's last report.
//!
//! This changes too often to be committed. Each core keeps it in memory and in a file, and the cores
//! pass on their changes, so that an edge that is down still shows after a restart or a failover.
//!
//! The work follows events: a connection, a report, a change of the catalog or the end of a lease. A
//! member to which nothing happens costs nothing. What must visit every member (a summary, a
//! ranking, a rewrite of the file) is done more seldom as their number grows.
//!
//! - `records`: the state, and what each event does to it. It does no I/O, and is given the time.
//! - `leases`: when ephemeral members lapse.
//! - `session`: what a follower and the leader have yet to tell each other.
//! - `listing`: pages of members, and the summary of the fleet.
//! - `file`: the stored form.

mod file;
mod leases;
mod listing;
mod records;
mod session;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Result, Timestamp};
use foreshore_server::blocking;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use self::file::File;
pub(super) use self::listing::{Listings, MemberView};
pub use self::records::{Records, TICK};

/// How old the times in the file may be, in a small cluster and for each member of a large one.
const REWRITE_INTERVAL: Duration = Duration::from_secs(5);
const REWRITE_INTERVAL_PER_MEMBER: Duration = Duration::from_millis(6);
/// The least time between saves, for when many edges report at once.
const SAVE_PAUSE: Duration = Duration::from_millis(100);

type Name = Arc<str>;

/// `records` is locked last, after either of the others.
pub(super) struct LastSeen {
    records: Mutex<Records>,
    pub listings: Mutex<Listings>,
    file: Mutex<File>,
    has_urgent: Notify,
}

impl LastSeen {
    /// `own` is this core's name.
    pub fn open(dir: &Path, own: &str) -> Arc<Self> {
        let file = File::new(dir);
        Arc::new(Self {
            records: Mutex::new(Records::new(own, file.read())),
            listings: Mutex::default(),
            file: Mutex::new(file),
            has_urgent: Notify::new(),
        })
    }

    /// Gives `work` the records, and wakes the saver if it leaves something that cannot wait.
    pub fn with<T>(&self, work: impl FnOnce(&mut Records) -> T) -> T {
        let mut records = self.records.lock();
        let output = work(&mut records);
        if records.has_urgent() {
            self.has_urgent.notify_one();
        }
        output
    }

    /// For the core's status, if any edge has reported such writes.
    pub fn rejected_writes(&self) -> Option<String> {
        let count = self.records.lock().rejected();
        (count > 0)
            .then(|| format!("edges hold rejected writes ({count}); see `member list --rejected`"))
    }

    /// Keeps the file up to date. Never returns.
    pub async fn run_saver(self: &Arc<Self>, now: impl Fn() -> Timestamp) {
        loop {
            let members = u32::try_from(self.records.lock().count()).unwrap_or(u32::MAX);
            let due = Instant::now() + REWRITE_INTERVAL.max(REWRITE_INTERVAL_PER_MEMBER * members);
            while Instant::now() < due && timeout_at(due, self.has_urgent.notified()).await.is_ok()
            {
                self.save(Self::append, now()).await;
                sleep(SAVE_PAUSE).await;
            }
            self.save_all(now()).await;
        }
    }

    pub async fn save_all(self: &Arc<Self>, now: Timestamp) {
        self.save(Self::rewrite, now).await;
    }

    async fn save(self: &Arc<Self>, write: fn(&Self, Timestamp) -> Result<()>, now: Timestamp) {
        let this = self.clone();
        if let Err(error) = blocking(move || write(&this, now)).await {
            tracing::warn!("{error}");
        }
    }

    /// Blocks. A file that is missing or cannot be added to is replaced.
    fn append(&self, now: Timestamp) -> Result<()> {
        let file = self.file.lock();
        let urgent = self.records.lock().take_urgent(now);
        if urgent.is_empty() || file.append(&urgent).is_ok() {
            return Ok(());
        }
        drop(file);
        self.rewrite(now)
    }

    /// Blocks.
    fn rewrite(&self, now: Timestamp) -> Result<()> {
        let mut file = self.file.lock();
        let changed = self.records.lock().take_all(file.version(), now);
        changed.map_or(Ok(()), |(version, all)| file.replace(version, &all))
    }
}
