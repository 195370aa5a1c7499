//! The commit log as rows of a store. It goes once both kinds of node use [`crate::CommitLog`].

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};

use crate::{Direction, Edit, Retention, Snapshot, Table};

/// The most that one trim frees, so that lowering the retention does not stall writes.
const MAX_TRIM_BYTES: u64 = 64 << 20;
/// A trim goes this far below the bounds, so that it need not run for every batch.
const SLACK_BYTES: u64 = 2 << 20;
const SLACK_AGE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Log {
    pub floor: Position,
    bytes: u64,
    /// No retained batch is older.
    oldest: Timestamp,
}

/// A batch's key: its last sequence number, for order, then the position and time that trimming
/// needs.
fn key(batch: &Batch) -> Bytes {
    [Table::Log.numbered(batch.through.seq), (batch.through, batch.time).to_bytes()].concat().into()
}

fn end_of(key: &Bytes) -> Result<(Position, Timestamp)> {
    Decode::from_bytes(key.slice(key.len().min(1 + size_of::<u64>())..))
}

impl Log {
    pub fn restart(floor: Position) -> (Self, Edit) {
        (Self { floor, ..Self::default() }, Edit::Clear(Table::Log.range()))
    }

    pub fn append(&mut self, batch: &Batch, encoded: Bytes) -> Edit {
        let key = key(batch);
        self.bytes += (key.len() + encoded.len()) as u64;
        Edit::Put(key, encoded)
    }

    pub fn read(
        &self,
        snapshot: &impl Snapshot,
        after: Position,
        max_bytes: usize,
    ) -> Result<Vec<Bytes>> {
        if after.seq < self.floor.seq {
            return Err(Error::history_lost(format!(
                "position {after} is too far behind: this node's log now starts after {}; \
                 start again from the current state",
                self.floor
            )));
        }
        let (mut batches, mut bytes, mut through) = (Vec::new(), 0, after);
        for row in self.rows_after(snapshot, after) {
            let (_, row) = row?;
            let stored = Batch::peek(&row)?;
            if stored.after.seq > through.seq {
                break;
            }
            (bytes, through) = (bytes + row.len(), stored.through);
            batches.push(row);
            if bytes >= max_bytes {
                break;
            }
        }
        Ok(batches)
    }

    pub fn exceeds(&self, retention: Retention, now: Timestamp) -> bool {
        self.bytes > retention.bytes || self.oldest < now - retention.age - SLACK_AGE
    }

    /// Drops the oldest batches, up to `last_seq`. Returns whether it dropped any.
    pub fn trim(
        &mut self,
        snapshot: &impl Snapshot,
        retention: Retention,
        now: Timestamp,
        last_seq: u64,
        edits: &mut Vec<Edit>,
    ) -> Result<bool> {
        if !self.exceeds(retention, now) {
            return Ok(false);
        }
        let (before, too_old) = (self.bytes, now - retention.age);
        let target = retention.bytes - SLACK_BYTES.min(retention.bytes / 16);
        for row in self.rows_after(snapshot, self.floor) {
            let (key, row) = row?;
            let (through, time) = end_of(&key)?;
            self.oldest = time;
            let within_bounds = self.bytes <= target && time >= too_old;
            if within_bounds || through.seq > last_seq || before - self.bytes >= MAX_TRIM_BYTES {
                break;
            }
            self.bytes = self.bytes.saturating_sub((key.len() + row.len()) as u64);
            self.floor = through;
            edits.push(Edit::Delete(key));
        }
        Ok(self.bytes < before)
    }

    fn rows_after<'a, S: Snapshot>(
        &self,
        snapshot: &'a S,
        after: Position,
    ) -> impl Iterator<Item = Result<crate::Row>> + use<'a, S> {
        let start = Table::Log.numbered(after.seq.saturating_add(1));
        snapshot.scan(start..Table::Log.range().end, Direction::Forward)
    }
}

impl Encode for Log {
    fn encode(&self, out: &mut Encoder) {
        out.put(&self.floor).put(&self.bytes);
    }
}

impl Decode for Log {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self { floor: input.take()?, bytes: input.take()?, ..Self::default() })
    }
}
