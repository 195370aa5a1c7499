//! Keeps the Raft log within its limit in bytes. openraft's own policy counts entries, and an entry
//! may be a hundred bytes or many megabytes.

use std::convert::Infallible;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::metrics::WaitError;
use openraft::{LogIdOptionExt, RaftMetrics};
use tokio_util::task::TaskTracker;

use super::log::LogReader;
use super::machine::Raft;
use super::types::{LogId, Types};

/// openraft drops a request for a snapshot while it builds another, so one may need repeating.
const SNAPSHOT_RETRY: Duration = Duration::from_secs(10);

const MOST_FOR_A_SNAPSHOT: u64 = 4 << 30;
const SNAPSHOT_POLL: Duration = Duration::from_secs(1);
const VOTER_POLL: Duration = Duration::from_millis(100);

type Progress = fn(&RaftMetrics<Types>) -> Option<LogId>;

/// Whether this core leads, and some voter lacks entry `index`.
fn has_voter_behind(raft: &Raft, index: u64) -> bool {
    let metrics = raft.metrics().borrow_watched().clone();
    let Some(matched) = &metrics.replication else { return false };
    let mut voters = metrics.membership_config.membership().voter_ids();
    voters.any(|id| id != metrics.id && matched.get(&id).and_then(|it| it.index()) < Some(index))
}

/// Runs until Raft stops or the future is dropped.
pub async fn run_purges(
    raft: Raft,
    log: LogReader,
    snapshots: TaskTracker,
) -> Result<Infallible, Fatal<Types>> {
    loop {
        log.over_limit().await;
        // A core that is sent a snapshot needs all the log since, or it will be sent another.
        while !snapshots.is_empty() && log.bytes() < MOST_FOR_A_SNAPSHOT {
            tokio::time::sleep(SNAPSHOT_POLL).await;
        }
        let index = log.over_limit().await;
        // A voter whose disk is as full as this one has no space for a snapshot.
        if log.is_within_normal_limit() && has_voter_behind(&raft, index) {
            tokio::time::sleep(VOTER_POLL).await;
            continue;
        }
        let reaches = async |progress: Progress, timeout| {
            let reached = |metrics: &RaftMetrics<Types>| progress(metrics).index() >= Some(index);
            match raft.wait(timeout).metrics(reached, "purging the log").await {
                Ok(_) => Ok(true),
                Err(WaitError::Timeout(..)) => Ok(false),
                Err(WaitError::ShuttingDown) => Err(Fatal::Stopped),
            }
        };
        reaches(|metrics| metrics.last_applied, None).await?;
        raft.trigger().snapshot().await?;
        if reaches(|metrics| metrics.snapshot, Some(SNAPSHOT_RETRY)).await? {
            raft.trigger().purge_log(index).await?;
            reaches(|metrics| metrics.purged, None).await?;
        }
    }
}
