//! How a backup and a pruning learn of each other, with no lock to be had.
//!
//! Each writes its marker and then looks for the other's, so at least one of them sees the other.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use foreshore_model::{Error, Result, Timestamp};
use object_store::path::Path;

use super::layout::{Job, RUNNING, is_marker, path};
use super::repository::Repository;

const RENEWAL: Duration = Duration::from_secs(30);
/// A marker that has not been renewed for this long was left by a process that is gone.
const LIFE: Duration = Duration::from_mins(10);

pub struct Marker<'a> {
    repository: &'a Repository,
    name: String,
}

impl<'a> Marker<'a> {
    pub async fn place(repository: &'a Repository, job: Job, began: Timestamp) -> Result<Self> {
        let name = format!("{}{}_{:08x}", job.prefix(), began.as_micros(), rand::random::<u32>());
        let marker = Self { repository, name };
        repository.put(&marker.path(), Bytes::new()).await.map(|()| marker)
    }

    fn path(&self) -> Path {
        path(RUNNING, &self.name)
    }

    /// Whether another process is at `job`. Clears away the markers that have lapsed.
    pub async fn meets(&self, job: Job) -> Result<bool> {
        let mut all = self.repository.list(RUNNING).await?;
        all.retain(|name, _| is_marker(name));
        // The store's own clock dates them all.
        let Some(now) = all.get(&self.name).map(|own| own.last_modified) else {
            return Err(lapsed());
        };
        let (live, lapsed): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, it)| it.last_modified + LIFE > now);
        self.repository.delete(lapsed.into_iter().map(|(_, it)| it.location).collect()).await?;
        Ok(live.iter().any(|(name, _)| job.began(name).is_some()))
    }

    /// Runs `work` for as long as others are sure to heed the marker, and then removes it. If the
    /// work fails, it stays as a record of that.
    pub async fn during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let renewing = async {
            loop {
                // The wall clock, which also counts the time that a machine spends asleep.
                let last = SystemTime::now();
                tokio::time::sleep(RENEWAL).await;
                if last.elapsed().is_ok_and(|passed| passed > LIFE / 2) {
                    return Err(lapsed());
                }
                self.repository.put(&self.path(), Bytes::new()).await?;
            }
        };
        let done = tokio::select! {
            biased;
            failed = renewing => failed,
            done = work => done,
        }?;
        self.repository.delete(vec![self.path()]).await.map(|()| done)
    }
}

impl Repository {
    pub(super) async fn unfinished_backups(&self) -> Result<Vec<Timestamp>> {
        let began = |name: &String| Job::Backup.began(name);
        let mut times = Vec::from_iter(self.list(RUNNING).await?.keys().filter_map(began));
        times.sort();
        Ok(times)
    }
}

fn lapsed() -> Error {
    Error::unavailable(
        "the work stood still for so long that others may have taken it for dead; run it again",
    )
}
