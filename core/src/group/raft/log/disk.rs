//! The log's files: the segments, and the hard state. Each change here is durable when it returns.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foreshore_model::Result;
use foreshore_storage::log::{Address, Log, Reader};

use super::hard_state::HardState;
use super::records::append_entry;
use crate::group::raft::types::{Entry, LogId, Vote};

/// A number that grows with each write of a log, across restarts too. Clones share it.
#[derive(Clone, Default)]
pub struct WriteCount(Arc<AtomicU64>);

impl WriteCount {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

pub struct Disk {
    segments: Log,
    hard: HardState,
    hard_path: PathBuf,
    writes: WriteCount,
}

impl Disk {
    /// Keeps `writes` up to date from here on.
    pub fn new(segments: Log, hard: HardState, hard_path: PathBuf, writes: WriteCount) -> Self {
        let disk = Self { segments, hard, hard_path, writes };
        disk.publish_count();
        disk
    }

    pub fn hard_state(&self) -> HardState {
        self.hard
    }

    pub fn reader(&self) -> Reader {
        self.segments.reader().clone()
    }

    /// Returns where each entry starts.
    pub fn append(&mut self, entries: &[Entry]) -> Result<Vec<Address>> {
        let addresses = append_all(&mut self.segments, entries)?;
        self.publish_count();
        Ok(addresses)
    }

    pub fn save_vote(&mut self, vote: Vote) -> Result<()> {
        self.save(HardState { vote: Some(vote), ..self.hard }, 1)?;
        self.publish_count();
        Ok(())
    }

    pub fn save_purged(&mut self, purged: LogId) -> Result<()> {
        self.save(HardState { purged: Some(purged), ..self.hard }, 0)
    }

    /// Adds to the count of writes, and changes nothing else.
    pub fn count_write(&mut self) -> Result<()> {
        self.save(self.hard, 1)?;
        self.publish_count();
        Ok(())
    }

    pub fn truncate(&mut self, from: Address) -> Result<()> {
        // First, so that a crash cannot leave the count lower than it was.
        self.save(self.hard, self.segments.end() - from + 1)?;
        self.segments.truncate(from)?;
        self.publish_count();
        Ok(())
    }

    /// Ends the last segment if it holds `least_bytes`.
    pub fn end_segment(&mut self, least_bytes: u64) -> Result<()> {
        if self.segments.last_segment_bytes() < least_bytes {
            return Ok(());
        }
        self.segments.start_segment()
    }

    pub fn remove_before(&mut self, address: Address) -> Result<()> {
        self.segments.remove_before(address)
    }

    /// Adds `entries` to `segments`, and goes on with those once `switch` has made them the ones that
    /// a start opens. Returns where each entry starts.
    pub fn replace(
        &mut self,
        mut segments: Log,
        entries: &[Entry],
        switch: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<Address>> {
        let addresses = append_all(&mut segments, entries)?;
        self.save(self.hard, self.segments.end() + 1)?;
        switch()?;
        self.segments = segments;
        self.publish_count();
        Ok(addresses)
    }

    fn save(&mut self, mut hard: HardState, writes: u64) -> Result<()> {
        hard.write_offset += writes;
        hard.save(&self.hard_path).map(|()| self.hard = hard)
    }

    fn publish_count(&self) {
        let count = self.hard.write_offset + self.segments.reader().end();
        self.writes.0.store(count, Ordering::Release);
    }
}

fn append_all(log: &mut Log, entries: &[Entry]) -> Result<Vec<Address>> {
    let addresses = entries.iter().map(|entry| append_entry(log, entry).start).collect();
    log.sync().map(|()| addresses)
}
