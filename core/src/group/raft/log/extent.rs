//! What the log knows without reading the disk: which entries it holds, where each lies, and the
//! most recent ones in full.
//!
//! An entry counts as [`ENTRY_OVERHEAD`] more than its size, so the log's limit in bytes also bounds
//! this index.

use std::collections::VecDeque;
use std::ops::{Bound, Range, RangeBounds};

use foreshore_model::{Error, Result};
use foreshore_storage::log::{Address, Reader};
use openraft::LogIdOptionExt;

use super::records::parse_entry;
use crate::group::raft::types::{ENTRY_OVERHEAD, Entry, LogId, Proposal, proposal, weight};

pub struct Extent {
    purged: Option<LogId>,
    last: Option<LogId>,
    /// Where each synced entry starts. The last one ends where `segments` does.
    addresses: VecDeque<Address>,
    segments: Reader,
    /// How many entries follow those. All are in `recent`.
    unsynced: usize,
    unsynced_bytes: u64,
    /// It ends with `last`.
    recent: VecDeque<Entry>,
    recent_bytes: u64,
}

/// Consecutive entries: some on the disk, and then some in memory.
pub struct Located {
    stored: Option<(Reader, Address)>,
    recent: Vec<Entry>,
}

impl Located {
    pub fn needs_disk(&self) -> bool {
        self.stored.is_some()
    }

    pub fn read(self) -> Result<Vec<Entry>> {
        let Some((segments, from)) = self.stored else { return Ok(self.recent) };
        let records = segments.scan(from, (segments.end() - from) as usize);
        let stored = records.filter_map(|it| it.and_then(|it| parse_entry(&it)).transpose());
        stored.chain(self.recent.into_iter().map(Ok)).collect()
    }
}

impl Extent {
    pub fn new(
        purged: Option<LogId>,
        last: Option<LogId>,
        addresses: VecDeque<Address>,
        segments: Reader,
    ) -> Self {
        let (unsynced, unsynced_bytes, recent, recent_bytes) = Default::default();
        Self { purged, last, addresses, segments, unsynced, unsynced_bytes, recent, recent_bytes }
    }

    pub fn purged(&self) -> Option<LogId> {
        self.purged
    }

    /// The last entry, or the last one purged if none is left.
    pub fn last(&self) -> Option<LogId> {
        self.last
    }

    pub fn segments(&self) -> &Reader {
        &self.segments
    }

    pub fn set_segments(&mut self, segments: Reader) {
        self.segments = segments;
    }

    /// The weight of the synced entries.
    pub fn bytes(&self) -> u64 {
        self.weight_of(self.synced())
    }

    pub fn unsynced_bytes(&self) -> u64 {
        self.unsynced_bytes
    }

    fn indexes(&self) -> Range<u64> {
        self.synced().start..self.last.next_index()
    }

    pub fn synced(&self) -> Range<u64> {
        let end = self.last.next_index() - self.unsynced as u64;
        end - self.addresses.len() as u64..end
    }

    /// Where entry `index` starts, or would if it were the next to be synced.
    pub fn address(&self, index: u64) -> Address {
        let offset = index.saturating_sub(self.synced().start) as usize;
        self.addresses.get(offset).copied().unwrap_or(self.segments.end())
    }

    fn weight_of(&self, synced: Range<u64>) -> u64 {
        let overhead = (synced.end - synced.start) * ENTRY_OVERHEAD;
        self.address(synced.end) - self.address(synced.start) + overhead
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let (index, held) = (entry.log_id.index, self.indexes());
        if !held.is_empty() && index != held.end {
            let expected = held.end;
            return Err(Error::internal(format!(
                "the Raft log has entry {index} where entry {expected} belongs"
            )));
        }
        self.last = Some(entry.log_id);
        self.unsynced += 1;
        self.unsynced_bytes += weight(&entry);
        self.recent_bytes += weight(&entry);
        self.recent.push_back(entry);
        Ok(())
    }

    pub fn unsynced(&self) -> Vec<Entry> {
        self.recent.range(self.recent.len() - self.unsynced..).cloned().collect()
    }

    /// The oldest of the unsynced entries now lie at `addresses` of `segments`.
    pub fn note_synced(&mut self, addresses: Vec<Address>, segments: Reader) {
        let synced = self.recent.range(self.recent.len() - self.unsynced..).take(addresses.len());
        self.unsynced_bytes -= synced.map(weight).sum::<u64>();
        self.unsynced -= addresses.len();
        self.addresses.extend(addresses);
        self.segments = segments;
    }

    /// All the synced entries have been copied to `addresses` of other `segments`.
    pub fn note_moved(&mut self, addresses: Vec<Address>, segments: Reader) {
        assert_eq!(addresses.len(), self.addresses.len());
        (self.addresses, self.segments) = (addresses.into(), segments);
    }

    /// Lets go of the oldest recent entries until the rest weigh `bytes` at most. It stops short at
    /// a proposal in flight, which is about to be read and has a bound of its own.
    pub fn shrink_recent(&mut self, bytes: u64) {
        while self.recent_bytes > bytes
            && self.recent.len() > self.unsynced
            && let Some(oldest) =
                self.recent.pop_front_if(|it| !proposal(it).is_some_and(Proposal::is_in_flight))
        {
            self.recent_bytes -= weight(&oldest);
        }
    }

    /// All must be synced. Returns the address of the first entry that went.
    pub fn truncate_after(&mut self, last: Option<LogId>) -> Option<Address> {
        let gone = Some(self.clamp(last.next_index()..)).filter(|gone| !gone.is_empty())?;
        let address = self.address(gone.start);
        for _ in gone {
            self.addresses.pop_back();
            self.recent_bytes -= self.recent.pop_back().as_ref().map_or(0, weight);
        }
        self.last = if self.addresses.is_empty() { self.purged } else { last };
        self.segments = self.segments.clone().until(address);
        Some(address)
    }

    /// The entries that go must be synced.
    pub fn purge_through(&mut self, last: LogId) {
        let gone = self.clamp(..=last.index);
        self.addresses.drain(..(gone.end - gone.start) as usize);
        let held = self.addresses.len() + self.unsynced;
        let stale = self.recent.len().saturating_sub(held);
        self.recent_bytes -= self.recent.drain(..stale).map(|entry| weight(&entry)).sum::<u64>();
        self.purged = Some(last);
        if held == 0 {
            self.last = Some(last);
        }
    }

    /// The index to purge through so that `bytes` at most remain.
    pub fn last_beyond(&self, bytes: u64) -> Option<u64> {
        let end = self.synced().end;
        self.synced().rfind(|index| self.weight_of(*index..end) > bytes)
    }

    /// The part of `range` that the log holds.
    pub fn clamp(&self, range: impl RangeBounds<u64>) -> Range<u64> {
        let held = self.indexes();
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        let start = start.clamp(held.start, held.end);
        start..end.clamp(start, held.end)
    }

    /// The start of `range`, up to the entry that takes it to `bytes`.
    pub fn locate(&self, range: impl RangeBounds<u64>, bytes: u64) -> Located {
        let wanted = self.clamp(range);
        let first_recent = self.last.next_index() - self.recent.len() as u64;
        let (mut next, mut taken, mut recent) = (wanted.start, 0, Vec::new());
        while next < wanted.end.min(first_recent) && taken < bytes {
            taken += self.weight_of(next..next + 1);
            next += 1;
        }
        let stored = (next > wanted.start)
            .then(|| (self.segments.clone().until(self.address(next)), self.address(wanted.start)));
        while next < wanted.end && taken < bytes {
            let entry = &self.recent[(next - first_recent) as usize];
            taken += weight(entry);
            recent.push(entry.clone());
            next += 1;
        }
        Located { stored, recent }
    }
}
