//! The commit log: the batches that a node has applied, bounded by size and age.
//!
//! The batches are records of the node's [segment log](foreshore_storage::log), among records of
//! other kinds. A [`CommitLog`] is a sparse index of them, which the log's owner builds as it opens
//! the log and extends as it applies. The newest batches are also kept in memory.
//!
//! Feeds and watches are cursors over it. They never stop it from being trimmed, so a slow reader
//! costs the node nothing, and gets a `history_lost` error if it falls behind.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_storage::log::{Address, Log, Reader, Record};
use parking_lot::Mutex;

/// The kind of a record that holds a batch. The log's owner defines the others.
const BATCH_RECORD: u8 = 1;
/// A read looks through about this much at most to find its first batch.
const EXTENT_BYTES: u64 = 32 << 10;
/// The log is trimmed an extent at a time, so an extent is at most this part of the retention.
const EXTENTS_RETAINED: u32 = 64;
const TAIL_BYTES: usize = 2 << 20;
const TAIL_BATCHES: usize = 1024;

/// How much of the commit log to keep. Whichever bound is reached first holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub bytes: u64,
    pub age: Duration,
}

/// A record that holds a batch.
#[derive(Debug)]
pub struct BatchRecord {
    /// Under 256 bytes, for the log's owner. A core puts the Raft entry's id here.
    pub label: Bytes,
    pub encoded: Bytes,
}

impl BatchRecord {
    pub fn append(log: &mut Log, label: &[u8], encoded: &[u8]) -> Range<Address> {
        let length = u8::try_from(label.len()).expect("a label is under 256 bytes");
        log.append(BATCH_RECORD, &[&[length], label, encoded])
    }

    /// None for a record of another kind.
    pub fn parse(record: &Record) -> Option<Self> {
        let payload = &record.payload;
        let label_end = 1 + usize::from(*payload.first()?);
        (record.kind == BATCH_RECORD && label_end <= payload.len()).then(|| Self {
            label: payload.slice(1..label_end),
            encoded: payload.slice(label_end..),
        })
    }
}

/// Consecutive batches that share one entry of the index.
#[derive(Clone, Copy, Debug)]
struct Extent {
    after: Position,
    address: Address,
    /// [`CommitLog::added_bytes`] before its first batch.
    added_before: u64,
    first_time: Timestamp,
    last_time: Timestamp,
}

/// The newest batches, each with the sequence number that it follows.
#[derive(Debug, Default)]
struct Tail {
    batches: VecDeque<(u64, Bytes)>,
    bytes: usize,
}

/// It is cloned in constant time, and a clone does not see later changes.
#[derive(Clone, Debug)]
pub struct CommitLog {
    reader: Reader,
    retention: Retention,
    closed: imbl::Vector<Extent>,
    /// Kept apart so that most batches leave `closed` shared with earlier clones.
    open: Option<Extent>,
    through: Position,
    /// The address after the last batch.
    end: Address,
    /// The size of all the batches that have been added, retained or not.
    added_bytes: u64,
    /// Shared by the clones, so that an old one keeps no batch in memory.
    tail: Arc<Mutex<Tail>>,
}

impl CommitLog {
    /// An empty log, whose first batch will follow `position`.
    pub fn after(position: Position, retention: Retention) -> Self {
        Self {
            reader: Reader::default(),
            retention,
            closed: imbl::Vector::new(),
            open: None,
            through: position,
            end: 0,
            added_bytes: 0,
            tail: Arc::default(),
        }
    }

    /// The position just before the oldest commit that is retained.
    pub fn floor(&self) -> Position {
        self.oldest().map_or(self.through, |oldest| oldest.after)
    }

    /// The position after the newest batch.
    pub fn through(&self) -> Position {
        self.through
    }

    /// Where the oldest retained batch lies. The segments before it are not needed for this log.
    pub fn start(&self) -> Option<Address> {
        self.oldest().map(|oldest| oldest.address)
    }

    /// Where the retained batches lie.
    pub fn span(&self) -> Option<Range<Address>> {
        self.start().map(|start| start..self.end)
    }

    /// The space that the retained batches take, with any other records between them.
    pub fn bytes(&self) -> u64 {
        self.start().map_or(0, |start| self.end - start)
    }

    /// The space that the retained batches take by themselves. The retention bounds this.
    pub fn batch_bytes(&self) -> u64 {
        self.oldest().map_or(0, |oldest| self.added_bytes - oldest.added_before)
    }

    /// Where to start looking for the batch that holds the commit after `after`. None if that is
    /// before the floor.
    pub fn address_of(&self, after: Position) -> Option<Address> {
        self.extent_of(after).map(|extent| extent.address)
    }

    fn extent_of(&self, after: Position) -> Option<&Extent> {
        self.open.as_ref().filter(|open| open.after.seq <= after.seq).or_else(|| {
            let found = self.closed.binary_search_by_key(&after.seq, |extent| extent.after.seq);
            self.closed.get(found.map_or_else(|later| later.checked_sub(1), Some)?)
        })
    }

    fn oldest(&self) -> Option<&Extent> {
        self.closed.front().or(self.open.as_ref())
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// Sets where batches are read from. Before a read, it must have all that have been added.
    pub fn set_reader(&mut self, reader: Reader) {
        self.reader = reader;
    }

    /// Adds the batch whose record lies at `span`. Only `batch`'s positions and time are read.
    /// Returns false, and adds nothing, if it does not extend the log: a read skips such a record.
    pub fn index(&mut self, span: Range<Address>, batch: &Batch) -> bool {
        if !batch.extends(self.through) {
            return false;
        }
        let Retention { bytes, age } = self.retention;
        let most_bytes = EXTENT_BYTES.min(bytes / u64::from(EXTENTS_RETAINED));
        let is_full = |open: &mut Extent| {
            span.end - open.address > most_bytes
                || batch.time.since(open.first_time) > age / EXTENTS_RETAINED
        };
        self.closed.extend(self.open.take_if(is_full));
        let (after, address, time) = (batch.after, span.start, batch.time);
        let added_before = self.added_bytes;
        let first = Extent { after, address, added_before, first_time: time, last_time: time };
        self.added_bytes += span.end - span.start;
        self.open.get_or_insert(first).last_time = time;
        (self.through, self.end) = (batch.through, span.end);
        true
    }

    /// As [`Self::index`], and keeps `encoded` in memory while it is among the newest. It should not
    /// be a slice of a much larger buffer.
    pub fn push(&mut self, span: Range<Address>, batch: &Batch, encoded: Bytes) -> bool {
        if !self.index(span, batch) {
            return false;
        }
        let tail = &mut *self.tail.lock();
        tail.bytes += encoded.len();
        tail.batches.push_back((batch.after.seq, encoded));
        while tail.bytes > TAIL_BYTES || tail.batches.len() > TAIL_BATCHES {
            tail.bytes -= tail.batches.pop_front().map_or(0, |(_, oldest)| oldest.len());
        }
        true
    }

    /// Drops the oldest batches until they are within the retention and [`Self::bytes`] is within
    /// `max_bytes`, but keeps all that comes after `limit`. Returns whether it dropped any.
    pub fn trim(&mut self, now: Timestamp, max_bytes: u64, limit: Position) -> bool {
        let (floor, too_old) = (self.floor(), now - self.retention.age);
        while let Some(oldest) = self.oldest()
            && (self.batch_bytes() > self.retention.bytes
                || self.bytes() > max_bytes
                || oldest.last_time < too_old)
        {
            let next =
                self.closed.get(1).or(self.open.as_ref().filter(|_| !self.closed.is_empty()));
            if next.map_or(self.through, |next| next.after).seq > limit.seq {
                break;
            }
            self.closed.pop_front().or_else(|| self.open.take());
        }
        self.floor() != floor
    }

    /// About `max_bytes` of encoded batches, and at least one unless `after` is the end. The first
    /// is the one that holds the commit after `after`, so it may start with earlier ones.
    pub fn read(&self, after: Position, max_bytes: usize) -> Result<Vec<Bytes>> {
        if after.seq >= self.through.seq {
            return Ok(Vec::new());
        }
        if after.seq < self.floor().seq {
            return Err(Error::history_lost(format!(
                "position {after} is too far behind: this node's log now starts after {}; \
                 start again from the current state",
                self.floor()
            )));
        }
        self.read_tail(after, max_bytes).map_or_else(|| self.read_segments(after, max_bytes), Ok)
    }

    /// Whether a read after this position would need no disk.
    pub fn is_in_memory(&self, after: Position) -> bool {
        self.tail.lock().batches.front().is_some_and(|(oldest, _)| *oldest <= after.seq)
    }

    fn read_tail(&self, after: Position, max_bytes: usize) -> Option<Vec<Bytes>> {
        let tail = &self.tail.lock().batches;
        let first = tail.partition_point(|(seq, _)| *seq <= after.seq).checked_sub(1)?;
        let (mut batches, mut bytes) = (Vec::new(), 0);
        for (_, encoded) in tail.range(first..).take_while(|(seq, _)| *seq < self.through.seq) {
            batches.push(encoded.clone());
            bytes += encoded.len();
            if bytes >= max_bytes {
                break;
            }
        }
        Some(batches)
    }

    fn read_segments(&self, after: Position, max_bytes: usize) -> Result<Vec<Bytes>> {
        let extent = self.extent_of(after).expect("it is above the floor");
        let Extent { after: mut position, address, .. } = *extent;
        let wanted = (max_bytes as u64).saturating_add(EXTENT_BYTES).min(self.end - address);
        let (mut batches, mut bytes) = (Vec::new(), 0);
        // What follows the last batch may have been truncated since the reader was set.
        let reader = self.reader.clone().until(self.end);
        for record in reader.scan(address, wanted as usize) {
            let Some(BatchRecord { encoded, .. }) = BatchRecord::parse(&record?) else { continue };
            let batch = Batch::peek(&encoded)?;
            if !batch.extends(position) {
                continue;
            }
            position = batch.through;
            if position.seq > after.seq {
                bytes += encoded.len();
                batches.push(encoded);
                if bytes >= max_bytes || position == self.through {
                    return Ok(batches);
                }
            }
        }
        Err(Error::internal(format!("the commit log has a gap after {position}")))
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::ErrorKind;
    use foreshore_model::codec::Encode;
    use foreshore_storage::log::{Config, NativeDir};

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn at(seq: u64) -> Position {
        Position { seq, ..Position::ORIGIN }
    }

    fn seconds(seconds: u64) -> Timestamp {
        Timestamp::default() + Duration::from_secs(seconds)
    }

    /// Batches of three positions each, a second apart, among records that a read must skip.
    fn log_of(batches: u64, retention: Retention) -> (CommitLog, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        let config = Config { segment_bytes: 4 << 10, salt: 1 };
        let mut log = Log::open(NativeDir::open(dir.path()).unwrap(), config, |_| Ok(())).unwrap();
        let mut commits = CommitLog::after(at(0), retention);
        for n in 0..batches {
            let batch = Batch { through: at(3 * n + 3), ..Batch::starting(at(3 * n), seconds(n)) };
            for is_first_copy in [true, false] {
                let span = BatchRecord::append(&mut log, b"label", &batch.to_bytes());
                assert_eq!(commits.push(span, &batch, batch.to_bytes()), is_first_copy);
            }
            log.append(2, &[&[0, 1, 2]]);
            if n % 100 == 99 {
                log.sync().unwrap();
            }
        }
        commits.set_reader(log.reader().clone());
        (commits, dir)
    }

    #[test]
    fn a_read_from_any_position_starts_with_the_batch_that_holds_the_next_commit() {
        let (commits, _dir) = log_of(1500, Retention { bytes: 1 << 20, age: DAY });
        let ends = |after, max_bytes| {
            let batches = commits.read(at(after), max_bytes).unwrap();
            Vec::from_iter(batches.iter().map(|it| Batch::peek(it).unwrap().through.seq))
        };
        for after in (0..4500).step_by(7) {
            assert_eq!(ends(after, 0), [after / 3 * 3 + 3]);
        }
        for after in [0, 1000, 4000, 4499, 4500] {
            assert!(ends(after, usize::MAX).into_iter().eq((after / 3 + 1..=1500).map(|n| 3 * n)));
        }
    }

    #[test]
    fn a_trim_meets_each_bound_unless_that_would_pass_its_limit() {
        let (whole, _dir) = log_of(1000, Retention { bytes: 32 << 10, age: DAY });
        let trimmed = |now, max_bytes, limit| {
            let mut commits = whole.clone();
            assert!(commits.trim(now, max_bytes, at(limit)));
            commits
        };
        assert!((31 << 10..=32 << 10).contains(&trimmed(seconds(0), u64::MAX, 3000).batch_bytes()));
        assert!((7 << 10..=8 << 10).contains(&trimmed(seconds(0), 8 << 10, 3000).bytes()));
        assert!((2670..=2700).contains(&trimmed(seconds(900) + DAY, u64::MAX, 3000).floor().seq));
        assert!((70..=100).contains(&trimmed(seconds(0), 0, 100).floor().seq));
        let empty = trimmed(seconds(0), 0, 3000);
        assert_eq!((empty.floor(), empty.start()), (at(3000), None));
        assert_eq!(empty.read(at(2999), 0).unwrap_err().kind(), ErrorKind::HistoryLost);
        assert_eq!(whole.read(at(0), 0).unwrap().len(), 1);
    }
}
