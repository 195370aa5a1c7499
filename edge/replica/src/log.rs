//! The edge's log: the commits that it has applied and its own rows, in one segment log.
//!
//! The *own rows* are those that exist only on this edge: the outbox, the rejected and undone
//! entries, and recent outcomes. They are a small log-structured store. Each edit is a record, and
//! an index in memory says where each live row lies. Every write ends with a *checkpoint* of the
//! position and the counters. So one sync makes a turn durable, and a crash keeps all of it or none.
//!
//! Space is freed a segment at a time, from the start. The first segment can go once the commit log
//! has been trimmed past it, and its live rows have been *carried forward*: appended again. That is
//! put off until there is as much garbage as there are live rows. So carrying writes no more than
//! it frees, and the files take the retention, twice the live rows, and two segments at most.

mod own_rows;
mod records;
mod recovery;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytes::Bytes;
use foreshore_model::commit::Batch;
use foreshore_model::{Position, Result, Timestamp};
use foreshore_state::{CommitLog, Direction, Edit, KeyRange, Retention, Row, Snapshot, Table};
use foreshore_storage::log::{Address, Log};

pub(crate) use self::own_rows::OwnRows;
use self::records::{Checkpoint, Payload};
pub(crate) use self::records::{LoggedBatch, Meta};
pub(crate) use self::recovery::Losses;
use crate::overlay::{RowReader, within};

/// The log's folder, within the edge's.
pub(crate) const FOLDER: &str = "log";
/// How much is appended before a sync, unless one batch is larger.
const WRITE_BYTES: u64 = 4 << 20;

/// The log's limits.
#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub retention: Retention,
    pub segment_bytes: u64,
    /// How much of the newest records to keep in memory once they are synced.
    pub recent_bytes: usize,
    /// A random number, for the log's checksums.
    pub salt: u32,
}

pub(crate) struct EdgeLog {
    log: Log,
    config: Config,
    /// Stored by each sync.
    pub meta: Meta,
    commits: CommitLog,
    /// The core's time at the end of `commits`.
    time: Timestamp,
    own: OwnRows,
    reader: RowReader,
    /// Nothing before this is needed.
    start: Address,
    /// What lies before this is removed as soon as possible.
    purge_before: Address,
    /// What the opening could not read.
    damaged: Vec<Range<Address>>,
}

impl EdgeLog {
    /// The position after the last batch, synced or not.
    pub fn position(&self) -> Position {
        self.commits.through()
    }

    /// The core's time at that position.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// Where the next record will go.
    pub fn end(&self) -> Address {
        self.log.end()
    }

    pub fn commits(&self) -> &CommitLog {
        &self.commits
    }

    pub fn own(&self) -> &OwnRows {
        &self.own
    }

    pub fn reader(&self) -> &RowReader {
        &self.reader
    }

    /// Whether any thread has met damage in a segment that the log still has.
    pub fn is_damaged(&self) -> bool {
        self.log.reader().has_met_damage()
    }

    fn unsynced_bytes(&self) -> u64 {
        self.log.end() - self.log.reader().end()
    }

    pub fn has_unsynced(&self) -> bool {
        self.unsynced_bytes() > 0
    }

    /// Whether to sync before appending more.
    pub fn is_write_full(&self) -> bool {
        self.unsynced_bytes() >= WRITE_BYTES
    }

    /// Appends a batch that extends the log, and returns the address of `encoded`. That is kept in
    /// memory, so it must not be a slice of a larger buffer.
    pub fn append_batch(&mut self, batch: &Batch, encoded: &Bytes) -> Address {
        let span = Payload::Batch(encoded.clone()).append_to(&mut self.log);
        let address = span.end - encoded.len() as u64;
        assert!(self.commits.push(span, batch, encoded.clone()), "the batch is out of order");
        self.time = batch.time;
        self.keep_in_memory(address, encoded.clone());
        address
    }

    /// Changes the own rows. Reads see the change at once.
    pub fn edit(&mut self, edit: Edit) {
        if matches!(&edit, Edit::Clear(range) if within(&self.own.index, range).next().is_none()) {
            return;
        }
        let end = Payload::Edit(edit.clone()).append_to(&mut self.log).end;
        self.own.apply(&edit, end);
        if let Edit::Put(_, row) = edit {
            self.keep_in_memory(end - row.len() as u64, Bytes::copy_from_slice(&row));
        }
    }

    fn keep_in_memory(&mut self, address: Address, bytes: Bytes) {
        self.reader.recent.write().push(address, bytes);
    }

    /// Frees the memory of the newest records, if all are synced.
    pub fn release_memory(&mut self) {
        if !self.has_unsynced() {
            // Taken out first, so that no reader waits while they are freed.
            let _released = std::mem::take(&mut *self.reader.recent.write());
        }
    }

    /// Makes all that has been appended durable, and `meta` with it.
    pub fn sync(&mut self) -> Result<()> {
        let first_waiting = self.own.entries(Table::Outbox).next();
        let checkpoint = Checkpoint {
            meta: self.meta,
            position: self.position(),
            time: self.time,
            has_commits: self.commits.start().is_some(),
            start: self.start,
            first_waiting: first_waiting.unwrap_or(self.meta.last_entry + 1),
            waiting: self.own.usage(Table::Outbox).rows,
            rejected: self.own.usage(Table::Rejected).rows,
            rejected_digest: self.own.usage(Table::Rejected).digest,
        };
        Payload::Checkpoint(checkpoint).append_to(&mut self.log);
        self.log.sync()?;
        self.renew_readers();
        let recent = &self.reader.recent;
        while recent.read().bytes() > self.config.recent_bytes {
            let _oldest = recent.write().pop_oldest();
        }
        Ok(())
    }

    fn renew_readers(&mut self) {
        self.reader.synced = self.log.reader().clone();
        self.commits.set_reader(self.log.reader().clone());
    }

    /// Empties the commit log, moves it to `position`, and syncs. The next [`EdgeLog::reclaim`]
    /// removes the old commits from the disk, since the edge may have lost the right to them.
    pub fn restart(&mut self, position: Position, time: Timestamp) -> Result<()> {
        (self.commits, self.time) = (CommitLog::after(position, self.config.retention), time);
        self.sync()?;
        self.purge_before = self.log.end();
        self.log.start_segment()
    }

    /// Trims the commit log, but not past `flushed`, and removes the segments that are due to go.
    /// Returns whether it changed anything. Nothing may be waiting for a sync.
    pub fn reclaim(&mut self, flushed: Position) -> Result<bool> {
        let (end, own_bytes) = (self.log.end(), 2 * self.own.bytes());
        // Garbage can lie among the commits or after them, and only trimming frees that.
        let allowed = own_bytes + self.config.segment_bytes;
        let allowed = allowed.saturating_add(self.config.retention.bytes);
        let after_commits = self.commits.start().map_or(0, |at| end - at - self.commits.bytes());
        let mut has_changed =
            self.commits.trim(self.time, allowed.saturating_sub(after_commits), flushed);

        let needed_from = self.commits.start().unwrap_or(end);
        while let Some(boundary) = self.log.reader().first_segment_end()
            && boundary <= needed_from
        {
            let start = self.log.reader().start();
            let is_wasteful = self.log.end() - start > self.commits.batch_bytes() + own_bytes;
            if !is_wasteful && start >= self.purge_before {
                break;
            }
            self.remove_before(boundary)?;
            has_changed = true;
        }
        Ok(has_changed)
    }

    fn remove_before(&mut self, boundary: Address) -> Result<()> {
        // A row follows its record's header, so only an empty one can lie at the boundary itself.
        let live = self.own.iter().filter(|(_, location)| location.address() <= boundary);
        for (key, location) in Vec::from_iter(live.map(|(key, at)| (key.to_bytes(), at))) {
            let row = self.reader.read(location)?;
            self.edit(Edit::Put(key, row));
        }
        self.start = boundary;
        self.sync()?;
        self.log.remove_before(boundary)?;
        self.renew_readers();
        Ok(())
    }
}

/// The own rows, synced or not.
impl Snapshot for EdgeLog {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.own.index.get(key).map_or(Ok(None), |entry| self.reader.read_entry(*entry))
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.reader.scan_over(&self.own.index, std::iter::empty(), range, direction)
    }
}
