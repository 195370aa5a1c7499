//! Whether the voters' disks have room for more data.
//!
//! Free space is measured only now and then, and a fast writer fills a disk in between. So each
//! measurement is turned into an allowance of bytes that may be proposed before the next one.

use std::sync::atomic::{AtomicU64, Ordering};

use foreshore_model::units::format_size;
use foreshore_model::{Error, Op, Result, Write};
use parking_lot::Mutex;

/// A put is stored in the log and as a row, and a compaction needs room to write the row again.
const COPIES: u64 = 3;

pub struct DiskBudget {
    reserve: u64,
    proposed: AtomicU64,
    disks: Mutex<Disks>,
}

#[derive(Default)]
struct Disks {
    own_spare: Option<u64>,
    /// The counts of proposed bytes at which this disk, and the fullest of the others, is full.
    own_limit: Option<u64>,
    other_limit: Option<(u64, String)>,
    voters_are_current: bool,
}

impl DiskBudget {
    pub fn new(reserve: u64) -> Self {
        Self { reserve, proposed: AtomicU64::new(0), disks: Mutex::default() }
    }

    pub fn reserve(&self) -> u64 {
        self.reserve
    }

    /// The bytes that this core has proposed since it started.
    pub fn proposed(&self) -> u64 {
        self.proposed.load(Ordering::Relaxed)
    }

    pub fn note_proposed(&self, bytes: u64) {
        self.proposed.fetch_add(bytes, Ordering::Relaxed);
    }

    /// None if this core keeps no reserve.
    pub fn own_spare(&self) -> Option<u64> {
        self.disks.lock().own_spare
    }

    /// `proposed` is the count from before the measurement.
    pub fn set_own(&self, spare: Option<u64>, proposed: u64) {
        let mut disks = self.disks.lock();
        (disks.own_spare, disks.own_limit) = (spare, spare.map(|spare| proposed + spare / COPIES));
    }

    /// As [`Self::set_own`], for the other core that has the least to spare, with its name.
    pub fn set_fullest_other(&self, spare: Option<(u64, String)>, proposed: u64) {
        self.disks.lock().other_limit =
            spare.map(|(spare, core)| (proposed + spare / COPIES, core));
    }

    /// Whether the last heartbeats showed every voter answering and caught up. A follower asks too,
    /// since it may be the next leader.
    pub fn voters_are_current(&self) -> bool {
        self.disks.lock().voters_are_current
    }

    pub fn set_voters_are_current(&self, are_current: bool) {
        self.disks.lock().voters_are_current = are_current;
    }

    pub fn check(&self) -> Result<()> {
        let (disks, proposed) = (self.disks.lock(), self.proposed());
        let cause = if disks.own_limit.is_some_and(|limit| proposed >= limit) {
            format!("the core's disk is down to its reserve of {}", format_size(self.reserve))
        } else if let Some((_, core)) = disks.other_limit.as_ref().filter(|it| proposed >= it.0) {
            format!("the disk of core {core:?} is down to its reserve")
        } else {
            return Ok(());
        };
        Err(Error::unavailable(format!(
            "{cause}, so it takes no more data; deletes and drops still work"
        )))
    }
}

/// Whether a write needs room.
pub fn stores_data(write: &Write) -> bool {
    write.ops.iter().any(|op| matches!(op, Op::Put(_) | Op::Patch(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_runs_out_between_two_measurements() {
        let disk_budget = DiskBudget::new(1000);
        disk_budget.set_own(Some(300), disk_budget.proposed());
        disk_budget.set_fullest_other(Some((600, "west".into())), disk_budget.proposed());
        disk_budget.note_proposed(99);
        assert_eq!(disk_budget.check(), Ok(()));
        disk_budget.note_proposed(1);
        assert!(disk_budget.check().unwrap_err().message().starts_with("the core's disk"));

        disk_budget.set_own(Some(3000), disk_budget.proposed());
        assert_eq!(disk_budget.check(), Ok(()));
        disk_budget.note_proposed(100);
        assert!(disk_budget.check().unwrap_err().message().contains("\"west\""));
    }
}
