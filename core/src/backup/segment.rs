//! A segment of the archived log. Its name says enough to plan a restore without reading it.

use std::fmt;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};

use super::layout::hash;

/// About how much log goes into one, before compression.
pub const SEGMENT_BYTES: usize = 4 << 20;

/// All its commits are of one epoch, so a position alone says whether it is among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub first_time: Timestamp,
    pub last_time: Timestamp,
    pub after: Position,
    pub through: Position,
    pub hash: String,
}

impl Segment {
    pub fn pack(batch: &Batch) -> Result<Vec<(Self, Bytes)>> {
        let mut after = batch.after;
        let epochs = batch.commits.chunk_by(|a, b| a.position.epoch == b.position.epoch);
        let segments = epochs.map(|commits| {
            let mut part = Batch::starting(after, batch.time);
            commits.iter().for_each(|commit| part.push(commit.clone()));
            after = part.through;
            let bytes = zstd::bulk::compress(&part.to_bytes(), 1).map_err(failed)?;
            let Batch { after, through, time: last_time, .. } = part;
            let first_time = commits[0].time;
            Ok((Self { first_time, last_time, after, through, hash: hash(&bytes) }, bytes.into()))
        });
        segments.collect()
    }

    pub fn unpack(&self, bytes: &[u8]) -> Result<Batch> {
        let batch = Batch::from_bytes(zstd::decode_all(bytes).map_err(failed)?.into())?;
        let first_time = batch.commits.first().map(|commit| commit.time);
        let named = (self.after, self.through, Some(self.first_time), self.last_time);
        if (batch.after, batch.through, first_time, batch.time) != named {
            return Err(Error::internal(format!("log/{self} does not hold what its name says")));
        }
        Ok(batch)
    }

    pub fn parse(name: &str) -> Option<Self> {
        let [first, last, after, through, hash] =
            Vec::from_iter(name.split('_')).try_into().ok()?;
        let time = |micros: &str| micros.parse().ok().map(Timestamp::from_micros);
        Some(Self {
            first_time: time(first)?,
            last_time: time(last)?,
            after: after.parse().ok()?,
            through: through.parse().ok()?,
            hash: hash.into(),
        })
    }

    pub fn holds(&self, commit: Position) -> bool {
        commit.epoch == self.through.epoch
            && self.after.seq < commit.seq
            && commit.seq <= self.through.seq
    }

    /// Whether it holds the commit that comes next after `position`.
    pub fn continues(&self, position: Position) -> bool {
        self.after == position || self.holds(position) && position != self.through
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (self.first_time.as_micros(), self.last_time.as_micros());
        write!(f, "{first}_{last}_{}_{}_{}", self.after, self.through, self.hash)
    }
}

fn failed(cause: std::io::Error) -> Error {
    Error::internal(format!("zstd failed on a segment of the log: {cause}"))
}
