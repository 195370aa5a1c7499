//! Opening the segments beside a state.
//!
//! One pass over them builds two indexes: of the entries that are not purged, and of the batches that
//! the state has applied. Each keeps only its last unbroken run.

use std::collections::VecDeque;
use std::path::Path;

use foreshore_model::commit::Batch;
use foreshore_model::{Error, Result};
use foreshore_state::{BatchRecord, CommitLog, Replica, Retention};
use foreshore_storage::log::{Address, Config, Found, Log, NativeDir};
use openraft::LogIdOptionExt;

use super::extent::Extent;
use super::hard_state::REMEDY;
use super::records::parse_entry;
use crate::files;
use crate::group::raft::types::{Entry, LogId};

const MOST_SEGMENT_BYTES: u64 = 64 << 20;

/// How much of the log to keep for each of its uses.
#[derive(Clone, Copy, Debug)]
pub struct LogLimits {
    pub retention: Retention,
    /// The size at which Raft's entries are purged, and so about the most that a restart replays.
    pub raft_bytes: u64,
}

impl LogLimits {
    pub fn new(retention: Retention) -> Self {
        Self { retention, raft_bytes: 128 << 20 }
    }

    /// Space is freed a segment at a time, and each segment is an open file.
    pub fn config(&self) -> Config {
        let bytes = (self.retention.bytes / 256).max(self.raft_bytes / 16);
        Config { segment_bytes: bytes.min(MOST_SEGMENT_BYTES), salt: rand::random() }
    }
}

/// A log that has been opened beside a state.
pub struct Scan {
    pub log: Log,
    /// It ends at the state's position.
    pub commits: CommitLog,
    /// No record before this is damaged or waits to be applied, and none after it is damaged.
    pub unapplied_from: Address,
    entries: VecDeque<Address>,
    last: Option<LogId>,
    /// Unless a later record shows that the state has all that it held.
    damage: Option<Error>,
}

impl Scan {
    /// `replica` and `applied` say where the state stands. Entries before `first_index` are purged.
    pub fn open(
        dir: &Path,
        limits: LogLimits,
        (replica, applied): (&Replica, Option<LogId>),
        first_index: u64,
    ) -> Result<Self> {
        files::create(dir)?;
        let empty = |position| CommitLog::after(position, limits.retention);
        let (mut commits, mut unapplied_from) = (None::<CommitLog>, 0);
        let (mut entries, mut last, mut damage) = (VecDeque::new(), None, None);
        let log = Log::open(NativeDir::open(dir)?, limits.config(), |found| {
            let record = match found {
                Found::Record(record) => record,
                Found::Damage(found) => {
                    tracing::warn!("{}, so the commit log starts after it", found.error);
                    (commits, unapplied_from, damage) = (None, found.span.end, Some(found.error));
                    entries.clear();
                    return Ok(());
                }
            };
            if let Some(Entry { log_id, .. }) = parse_entry(&record)? {
                damage.take_if(|_| log_id.index <= applied.next_index());
                if log_id.index >= first_index {
                    if log_id.index != last.next_index() {
                        entries.clear();
                    }
                    entries.push_back(record.span.start);
                    last = Some(log_id);
                }
            }
            let batch = BatchRecord::parse(&record).map(|it| Batch::peek(&it.encoded));
            // One that was fenced, or is yet to be applied, ends outside the state's history.
            if let Some(batch) = batch.transpose()?.filter(|it| replica.has_reached(it.through)) {
                commits.take_if(|commits| commits.through().seq < batch.after.seq);
                let commits = commits.get_or_insert_with(|| empty(batch.after));
                if commits.index(record.span.clone(), &batch) {
                    (unapplied_from, damage) = (record.span.end, None);
                }
            }
            Ok(())
        })?;
        let commits = commits.filter(|commits| commits.through() == replica.position);
        let mut commits = commits.unwrap_or_else(|| empty(replica.position));
        commits.set_reader(log.reader().clone());
        let unapplied_from = unapplied_from.max(log.reader().start());
        Ok(Self { log, commits, unapplied_from, entries, last, damage })
    }

    /// Opens the log that came with a checkpoint, and keeps only the history of that state.
    pub fn import(dir: &Path, limits: LogLimits, replica: &Replica) -> Result<Self> {
        let open = || Self::open(dir, limits, (replica, None), u64::MAX);
        let mut scan = open()?;
        let Some(span) = scan.commits.span() else {
            return files::remove(dir).and_then(|()| open());
        };
        scan.log.truncate(span.end)?;
        // The core that it came from goes on writing other bytes under the last segment's name.
        scan.log.start_segment()?;
        scan.commits.set_reader(scan.log.reader().clone());
        Ok(scan)
    }

    /// The entries that Raft goes on from. None if some that the state lacks are missing.
    pub fn take_extent(
        &mut self,
        applied: Option<LogId>,
        purged: Option<LogId>,
    ) -> Result<Option<Extent>> {
        if let Some(damage) = &self.damage {
            return Err(Error::internal(format!("{}; {REMEDY}", damage.message())));
        }
        let entries = std::mem::take(&mut self.entries);
        let last = self.last.filter(|_| !entries.is_empty()).or(purged);
        let first = last.next_index() - entries.len() as u64;
        if first > applied.next_index() {
            return Ok(None);
        }
        let mut extent = Extent::new(purged, last, entries, self.log.reader().clone());
        // Damage leaves such a gap, and so does a crash between a snapshot and its purge.
        let has_gap = first > purged.next_index() || last.index() < applied.index();
        if let Some(applied) = applied.filter(|_| has_gap) {
            extent.purge_through(applied);
        }
        Ok(Some(extent))
    }
}
