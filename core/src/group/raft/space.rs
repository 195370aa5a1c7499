//! Keeping the disk from filling, and giving space back.
//!
//! Each core looks after its own disk. Of the free space, some is set aside: rows
//! that have yet to be flushed, and the reserve, or what compactions need if that is more. The rest
//! is *spare*. As it runs out:
//!
//! 1. The commit log is trimmed below its retention.
//! 2. The Raft log is purged sooner, unless a voter still needs its entries.
//! 3. With none left, [`DiskBudget`] refuses puts.
//!
//! Meanwhile, segments that neither log needs are removed, ranges that deletes have emptied are
//! compacted, and blob files are collected while much of them is dead.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foreshore_model::Result;
use foreshore_server::blocking;
use foreshore_state::KeyRange;
use foreshore_storage::free_bytes;
use tokio::time::{Instant, sleep};

use super::folders::has_checkpoint;
use super::log::LogReader;
use super::machine::State;
use crate::group::disk_budget::DiskBudget;
use crate::group::rocks::{BlobLimits, Footprint, OUTCOMES, ROWS};

/// With this much free beyond the reserve and the room for blob files, nothing else needs to be counted.
const AMPLE_BYTES: u64 = 8 << 30;
/// Margins and the logs' least sizes are shares of the reserve, up to this reserve.
const FULL_SCALE: u64 = 256 << 20;
/// However little history is wanted, Raft keeps this much for a member that is a little behind.
const LEAST_RAFT_BYTES: u64 = 32 << 20;
const MEASURE_INTERVAL: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_secs(1);
/// Unless space is short, a round of compaction is followed by a rest four times as long, within these.
const REST: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(20));
/// How long a round waits for readers to let go of views in which the dead rows are still alive.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Space {
    pub dir: PathBuf,
    pub disk_budget: Arc<DiskBudget>,
    pub state: Arc<State>,
    pub log: LogReader,
    pub retention_bytes: u64,
    pub is_short: AtomicBool,
}

impl Space {
    pub async fn run(self: Arc<Self>) -> Infallible {
        let measuring = async {
            loop {
                if let Err(error) = self.free_log().await {
                    tracing::warn!("removing old segments will be tried again: {error}");
                }
                let is_ample = self.in_background(Self::measure).await;
                sleep(if is_ample == Ok(true) { TICK } else { MEASURE_INTERVAL }).await;
            }
        };
        let reclaiming = async {
            loop {
                let started = Instant::now();
                if let Err(error) = self.reclaim().await {
                    tracing::warn!("freeing disk space will be tried again: {error}");
                }
                let rested = Instant::now() + (started.elapsed() * 4).clamp(REST.0, REST.1);
                sleep(TICK / 4).await;
                while !self.is_short() && Instant::now() < rested {
                    sleep(TICK).await;
                }
            }
        };
        let collecting = async {
            loop {
                let is_collecting = self.in_background(Self::collect_blobs).await;
                if let Err(error) = &is_collecting {
                    tracing::warn!(
                        "freeing the space of large values will be tried again: {error}"
                    );
                }
                sleep(if is_collecting == Ok(true) { MEASURE_INTERVAL } else { TICK }).await;
            }
        };
        tokio::select! {
            never = measuring => never,
            never = collecting => never,
            never = reclaiming => never,
        }
    }

    /// Sets the budget for puts and the bounds of both logs. Returns whether space is ample.
    pub fn measure(&self) -> Result<bool> {
        let (reserve, proposed) = (self.disk_budget.reserve(), self.disk_budget.proposed());
        let free = free_bytes(&self.dir).filter(|_| reserve > 0);
        let for_blobs = self.state.store().bytes_to_collect_blobs()?;
        let set_aside = reserve.saturating_add(for_blobs);
        let Some(free) = free.filter(|free| free.saturating_sub(set_aside) < AMPLE_BYTES) else {
            self.disk_budget.set_own(free.map(|free| free - set_aside), proposed);
            self.set_bounds(false, u64::MAX, Some(u64::MAX));
            return Ok(true);
        };
        let all = self.footprints()?;
        let unflushed: u64 = all.iter().map(|it| it.unflushed).sum();
        let compaction = for_blobs + all.iter().map(Footprint::compaction_bytes).sum::<u64>();
        let scale = reserve.min(FULL_SCALE);
        let needed = reserve.max(compaction + scale / 8).saturating_add(unflushed);
        self.disk_budget.set_own(Some(free.saturating_sub(needed)), proposed);

        // The logs shrink a little earlier, so that puts are not refused for their sake.
        let wanted = needed.saturating_add(scale / 2);
        let segments = self.log.segments();
        let for_log = (free + segments.end() - segments.start()).saturating_sub(wanted);
        let least = (scale / 16).max(1 << 20);
        // A purge begins with a flush, which must fit.
        let for_raft = (free > unflushed).then_some(for_log.max(2 * least));
        self.set_bounds(free < wanted, for_log.max(least), for_raft);
        Ok(false)
    }

    /// `raft_log` is none if there is no room for a purge.
    fn set_bounds(&self, is_short: bool, commit_log: u64, raft_log: Option<u64>) {
        self.is_short.store(is_short, Ordering::Relaxed);
        self.state.limit_commit_log(commit_log);
        let raft_log = raft_log.filter(|_| self.disk_budget.voters_are_current());
        let retained = self.retention_bytes.max(LEAST_RAFT_BYTES);
        self.log.limit_to(raft_log.map_or(u64::MAX, |bytes| bytes.min(retained)));
    }

    fn is_short(&self) -> bool {
        self.is_short.load(Ordering::Relaxed)
    }

    fn footprints(&self) -> Result<[Footprint; 2]> {
        let store = self.state.store();
        let of = |family| store.footprint(family);
        Ok([of(ROWS)?, of(OUTCOMES)?])
    }

    /// Whether there is room to flush, and to compact a family of which `dead` bytes will go.
    fn can_compact(&self, family: Footprint, dead: u64) -> Result<bool> {
        let unflushed: u64 = self.footprints()?.iter().map(|it| it.unflushed).sum();
        let kept = (family.tables + family.blobs.live()).saturating_sub(dead);
        let output = family.compaction_bytes().min(kept);
        Ok(free_bytes(&self.dir).is_none_or(|free| free > unflushed + output))
    }

    /// Garbage is freed where it is at least one part in this many.
    fn garbage_parts(&self) -> u64 {
        if self.is_short() { 16 } else { 4 }
    }

    /// Returns whether blob files are being collected.
    fn collect_blobs(&self) -> Result<bool> {
        let [rows, outcomes] = self.footprints()?;
        let spare = self.disk_budget.own_spare();
        // Collecting may rewrite the tables too. However large the store, garbage that would end a
        // shortage is worth it, and any is while puts are refused.
        let share = (rows.tables + rows.blobs.bytes) / self.garbage_parts();
        let dead = match spare {
            Some(0) => 0,
            _ if self.is_short() => share.min(FULL_SCALE),
            _ => share,
        };

        // It has its own share of the disk, and may borrow some of what puts could use.
        let free = free_bytes(&self.dir).unwrap_or(u64::MAX);
        let left =
            free.saturating_sub(rows.unflushed + outcomes.unflushed + rows.compaction_bytes());
        let room = left.min(rows.blobs.reserved_bytes() + spare.unwrap_or(left) / 3);
        // A checkpoint keeps the old files, so collecting would free nothing and fill the disk.
        let room = if has_checkpoint(&self.dir) { 0 } else { room };
        self.state.store().collect_blobs(BlobLimits { dead, room })
    }

    async fn free_log(self: &Arc<Self>) -> Result<()> {
        let Some(removed) = self.in_background(|this| this.state.free_log()).await? else {
            return Ok(());
        };
        // Whoever closes a removed file last waits while its blocks are freed. The pause lets async
        // tasks move on to a newer view first.
        sleep(MEASURE_INTERVAL / 4).await;
        let close = move || {
            drop(removed);
            Ok(())
        };
        blocking(close).await
    }

    async fn reclaim(self: &Arc<Self>) -> Result<()> {
        let dense = self.in_background(|this| {
            let garbage = this.state.garbage().clone();
            garbage.dense_ranges(&this.state.store(), this.garbage_parts())
        });
        for range in dense.await? {
            if !self.compact_rows(range).await? {
                break;
            }
        }
        self.in_background(|this| this.state.save_garbage()).await
    }

    /// False if it has to wait for room or for readers.
    async fn compact_rows(self: &Arc<Self>, range: KeyRange) -> Result<bool> {
        let has_space = self.in_background(|this| {
            let dead = this.state.garbage().bytes();
            this.can_compact(this.state.store().footprint(ROWS)?, dead)
        });
        if !has_space.await? {
            return Ok(false);
        }
        let removed = self.state.garbage().remove(&range);
        let is_done = self.compact(range).await;
        if is_done != Ok(true) {
            self.state.garbage().add(removed);
        }
        is_done
    }

    /// Drops from `range` what has been deleted so far. False if a reader still sees it.
    async fn compact(self: &Arc<Self>, range: KeyRange) -> Result<bool> {
        // RocksDB learns of a reader only at a flush, so the wait that counts comes after one. The wait
        // before it keeps a slow reader from costing a small file at each attempt.
        if !self.readers_catch_up().await? {
            return Ok(false);
        }
        self.in_background(|this| this.state.store().flush()).await?;
        if !self.readers_catch_up().await? {
            return Ok(false);
        }
        let compact = move |this: &Self| this.state.store().database().compact(ROWS, &range);
        self.in_background(compact).await.map(|()| true)
    }

    /// Whether every reader soon sees all that RocksDB has now.
    async fn readers_catch_up(&self) -> Result<bool> {
        let writes = self.state.store().database().raw().latest_sequence_number();
        let deadline = Instant::now() + SNAPSHOT_TIMEOUT;
        while !self.state.store().database().snapshots_have_passed(writes)? {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            sleep(MEASURE_INTERVAL / 4).await;
        }
        Ok(true)
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        blocking(move || work(&this)).await
    }
}
