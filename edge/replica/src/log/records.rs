//! The kinds of record in an edge's log, and their bytes.

use std::ops::Range;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::{Position, Result, Timestamp};
use foreshore_state::{BatchRecord, Edit};
use foreshore_storage::log::{Address, Log, Record};

use crate::overlay::Location;

// Kind 1 is a batch.
const PUT: u8 = 2;
const DELETE: u8 = 3;
const CLEAR: u8 = 4;
const CHECKPOINT: u8 = 5;

/// A record's payload, decoded. A batch or a row is the last thing in its record.
pub(super) enum Payload {
    Batch(Bytes),
    /// A change to the edge's own rows.
    Edit(Edit),
    Checkpoint(Checkpoint),
}

impl Payload {
    pub fn append_to(&self, log: &mut Log) -> Range<Address> {
        match self {
            Self::Batch(encoded) => BatchRecord::append(log, &[], encoded),
            Self::Edit(Edit::Put(key, row)) => log.append(PUT, &[&key.to_bytes(), row]),
            Self::Edit(Edit::Delete(key)) => log.append(DELETE, &[key]),
            Self::Edit(Edit::Clear(range)) => log.append(CLEAR, &[&range.to_bytes()]),
            Self::Checkpoint(checkpoint) => log.append(CHECKPOINT, &[&checkpoint.to_bytes()]),
        }
    }

    pub fn parse(record: &Record) -> Result<Self> {
        let payload = record.payload.clone();
        Ok(match record.kind {
            PUT => {
                let key: Bytes = Decoder::new(payload.clone()).take()?;
                let row = payload.slice(key.to_bytes().len()..);
                Self::Edit(Edit::Put(key, row))
            }
            DELETE => Self::Edit(Edit::Delete(payload)),
            CLEAR => Self::Edit(Edit::Clear(Decode::from_bytes(payload)?)),
            CHECKPOINT => Self::Checkpoint(Decode::from_bytes(payload)?),
            kind => match BatchRecord::parse(record) {
                Some(batch) => Self::Batch(batch.encoded),
                None => return Err(Decoder::unknown("kind of record", kind)),
            },
        })
    }
}

/// A batch, and where its encoding lies in the log.
pub(crate) struct LoggedBatch {
    /// Decoded from `encoded`, so its rows are slices of that.
    pub batch: Batch,
    pub encoded: Bytes,
    pub address: Address,
}

impl LoggedBatch {
    pub fn span(&self) -> Range<Address> {
        self.address..self.address + self.encoded.len() as u64
    }

    /// The key of each row that it writes, with the row's location, or `None` for a removed one.
    pub fn writes(&self) -> impl Iterator<Item = (&Bytes, Option<Location>)> {
        let locate = |row: &Bytes| {
            let offset = match row.is_empty() {
                true => 0,
                false => row.as_ptr().addr() - self.encoded.as_ptr().addr(),
            };
            Location::new(self.address + offset as u64, row)
        };
        let writes = self.batch.effects().filter_map(Effect::write);
        writes.map(move |(key, row)| (key, row.as_ref().map(locate)))
    }
}

/// The replica's counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Meta {
    /// Which state file is current. A copy is built in the next.
    pub generation: u64,
    pub last_entry: u64,
    pub clock_correction: i64,
    /// The edge's own time.
    pub now: Timestamp,
    pub has_outcome_file: bool,
    /// When the newest generated id that has a stored outcome was made.
    pub newest_request: Timestamp,
    /// Damage may have taken the outcomes of the generated ids that were made up to this time.
    pub outcomes_lost_through: Option<Timestamp>,
    /// Damage has taken the end of the log, and with it the last position that the edge showed.
    pub is_position_lost: bool,
}

/// The last record of every write. It also says what the log holds, so that after damage the edge
/// can tell what is missing.
#[derive(Clone, Copy, Default)]
pub(super) struct Checkpoint {
    pub meta: Meta,
    pub position: Position,
    /// The core's time at `position`.
    pub time: Timestamp,
    /// If not, the commit log starts again here.
    pub has_commits: bool,
    /// Nothing before this is needed.
    pub start: Address,
    /// Every earlier entry has left the outbox.
    pub first_waiting: u64,
    pub waiting: u64,
    pub rejected: u64,
    /// Of the rejected entries' keys, since damage can lose one entry and bring back another.
    pub rejected_digest: u64,
}

impl Encode for Checkpoint {
    fn encode(&self, out: &mut Encoder) {
        let meta = &self.meta;
        out.put(&meta.generation).put(&meta.last_entry);
        out.put(&meta.clock_correction.cast_unsigned()).put(&meta.now);
        out.put(&meta.has_outcome_file).put(&meta.newest_request).put(&meta.outcomes_lost_through);
        out.put(&meta.is_position_lost).put(&self.position).put(&self.time);
        out.put(&self.has_commits).put(&self.start);
        out.put(&self.first_waiting).put(&self.waiting).put(&self.rejected);
        out.put(&self.rejected_digest);
    }
}

impl Decode for Checkpoint {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self {
            meta: Meta {
                generation: input.take()?,
                last_entry: input.take()?,
                clock_correction: input.take::<u64>()?.cast_signed(),
                now: input.take()?,
                has_outcome_file: input.take()?,
                newest_request: input.take()?,
                outcomes_lost_through: input.take()?,
                is_position_lost: input.take()?,
            },
            position: input.take()?,
            time: input.take()?,
            has_commits: input.take()?,
            start: input.take()?,
            first_waiting: input.take()?,
            waiting: input.take()?,
            rejected: input.take()?,
            rejected_digest: input.take()?,
        })
    }
}
