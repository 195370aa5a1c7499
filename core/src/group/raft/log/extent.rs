//! What the log knows without reading the disk: which entries it holds, what each weighs, and the
//! most recent ones in full.

use std::collections::VecDeque;
use std::ops::{Bound, Range, RangeBounds};

use foreshore_model::{Error, Result};

use crate::group::raft::types::{Entry, LogId, Proposal, proposal, weight};

#[derive(Default)]
pub struct Extent {
    purged: Option<LogId>,
    last: Option<LogId>,
    /// One for each entry, ending with `last`.
    weights: VecDeque<u64>,
    bytes: u64,
    /// Also ends with `last`.
    recent: VecDeque<Entry>,
    recent_bytes: u64,
}

impl Extent {
    pub fn after(purged: Option<LogId>) -> Self {
        Self { purged, last: purged, ..Self::default() }
    }

    pub fn purged(&self) -> Option<LogId> {
        self.purged
    }

    /// The last entry, or the last one purged if none is left.
    pub fn last(&self) -> Option<LogId> {
        self.last
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    fn indexes(&self) -> Range<u64> {
        let end = self.last.map_or(0, |last| last.index + 1);
        end - self.weights.len() as u64..end
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        let (index, held) = (entry.log_id.index, self.indexes());
        if !held.is_empty() && index != held.end {
            let expected = held.end;
            return Err(Error::internal(format!(
                "the Raft log has entry {index} where entry {expected} belongs"
            )));
        }
        let weight = weight(&entry);
        self.last = Some(entry.log_id);
        self.weights.push_back(weight);
        self.bytes += weight;
        self.recent.push_back(entry);
        self.recent_bytes += weight;
        Ok(())
    }

    /// Lets go of the oldest recent entries until the rest weigh `bytes` at most. It stops short at
    /// a proposal in flight, which is about to be read and has a bound of its own.
    pub fn shrink_recent(&mut self, bytes: u64) {
        let in_flight = |entry| proposal(entry).is_some_and(Proposal::is_in_flight);
        let mut count = 0;
        for entry in &self.recent {
            if self.recent_bytes <= bytes || in_flight(entry) {
                break;
            }
            self.recent_bytes -= weight(entry);
            count += 1;
        }
        self.recent.drain(..count);
    }

    /// Returns the indexes that went.
    pub fn truncate_after(&mut self, last: Option<LogId>) -> Range<u64> {
        let gone = self.clamp(last.map_or(0, |last| last.index + 1)..);
        for _ in gone.clone() {
            self.bytes -= self.weights.pop_back().unwrap_or(0);
            self.recent_bytes -= self.recent.pop_back().as_ref().map_or(0, weight);
        }
        if !gone.is_empty() {
            self.last = if self.weights.is_empty() { self.purged } else { last };
        }
        gone
    }

    /// Returns the indexes that went.
    pub fn purge_through(&mut self, last: LogId) -> Range<u64> {
        let gone = self.clamp(..=last.index);
        self.bytes -= self.weights.drain(..(gone.end - gone.start) as usize).sum::<u64>();
        let stale = self.recent.len().saturating_sub(self.weights.len());
        self.recent_bytes -= self.recent.drain(..stale).map(|entry| weight(&entry)).sum::<u64>();
        self.purged = Some(last);
        if self.weights.is_empty() {
            self.last = Some(last);
        }
        gone
    }

    /// The index to purge through so that `bytes` at most remain.
    pub fn last_beyond(&self, bytes: u64) -> Option<u64> {
        let mut kept = 0;
        let beyond = self.weights.iter().rposition(|weight| {
            kept += weight;
            kept > bytes
        });
        beyond.map(|offset| self.indexes().start + offset as u64)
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

    /// The start of `range`, up to the entry that takes it to `bytes`: the indexes to read from
    /// disk, and the recent entries that follow them.
    pub fn locate(&self, range: impl RangeBounds<u64>, bytes: u64) -> (Range<u64>, Vec<Entry>) {
        let (held, wanted) = (self.indexes(), self.clamp(range));
        let (mut end, mut taken) = (wanted.start, 0);
        while end < wanted.end && taken < bytes {
            taken += self.weights[(end - held.start) as usize];
            end += 1;
        }
        let first_recent = held.end - self.recent.len() as u64;
        let split = first_recent.clamp(wanted.start, end);
        let recent = (split..end).map(|index| self.recent[(index - first_recent) as usize].clone());
        (wanted.start..split, recent.collect())
    }
}
