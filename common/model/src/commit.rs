//! The contents of the log: effects, commits and batches.
//!
//! A commit is a list of plain changes to rows, with everything already decided. So a replica
//! applies it without knowing the rules that produced it.

use bytes::Bytes;
use smol_str::SmolStr;

use crate::codec::{Decode, Decoder, Encode, Encoder};
use crate::{Position, Priority, Result, Timestamp};

/// The first byte of every encoded [`Batch`].
const FORMAT: u8 = 1;

// The first byte of each kind of effect.
pub(crate) const ITEM: u8 = 0;
pub(crate) const RANGE_DELETED: u8 = 1;
pub(crate) const ROW: u8 = 2;
pub(crate) const MEMBER: u8 = 3;

/// The tag and the lengths of an effect seldom take more.
const EFFECT_FRAMING: usize = 12;
/// Nor do the positions, time and counts that open a commit or a batch.
const HEADER_FRAMING: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Sets or removes an item's row, and tells watchers. `previous` is the row they last saw.
    Item { key: Bytes, row: Option<Bytes>, previous: Option<Bytes> },
    /// Tells watchers of a range delete over the item rows `key..end`. It changes no row itself.
    RangeDeleted { key: Bytes, end: Bytes, timestamp: Timestamp },
    /// Sets or removes any row, unseen by watchers of data.
    Row { key: Bytes, row: Option<Bytes> },
    /// Sets or removes the entry of a member or a shared grant. `previous` decides which edges knew
    /// of the members that it concerns.
    ///
    /// With an item's key, it removes an item that the next range delete is about to hide. `previous` then
    /// decides which holders of row filters knew of the item. Other watchers hear only of the range.
    Member { key: Bytes, row: Option<Bytes>, previous: Option<Bytes> },
}

impl Effect {
    /// The key that decides which scopes the effect belongs to.
    pub fn key(&self) -> &Bytes {
        let (Self::Item { key, .. }
        | Self::RangeDeleted { key, .. }
        | Self::Row { key, .. }
        | Self::Member { key, .. }) = self;
        key
    }

    /// The key and its new row, or `None` for a removed one.
    pub fn write(&self) -> Option<(&Bytes, &Option<Bytes>)> {
        match self {
            Self::Item { key, row, .. }
            | Self::Row { key, row }
            | Self::Member { key, row, .. } => Some((key, row)),
            Self::RangeDeleted { .. } => None,
        }
    }

    pub fn weight(&self) -> usize {
        let len = |row: &Option<Bytes>| row.as_ref().map_or(0, Bytes::len);
        self.key().len()
            + match self {
                Self::Item { row, previous, .. } | Self::Member { row, previous, .. } => {
                    len(row) + len(previous)
                }
                Self::RangeDeleted { end, .. } => end.len(),
                Self::Row { row, .. } => len(row),
            }
    }
}

/// The effects of one request, which appear together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub position: Position,
    /// The core's time, which never goes back.
    pub time: Timestamp,
    /// Most names are short enough to need no allocation.
    pub author: SmolStr,
    pub priority: Priority,
    pub effects: Vec<Effect>,
}

impl Commit {
    pub fn weight(&self) -> usize {
        self.effects.iter().map(Effect::weight).sum::<usize>() + size_of::<Self>()
    }
}

/// Consecutive commits: one entry of the Raft log, one row of a commit log, or one message of a
/// feed.
///
/// After filtering for an edge it may lack some or all of its commits, and still advances the edge
/// from `after` to `through`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub after: Position,
    pub through: Position,
    /// The core's time at `through`.
    pub time: Timestamp,
    pub commits: Vec<Commit>,
}

impl Batch {
    /// An empty batch that starts and ends at `after`.
    pub fn starting(after: Position, time: Timestamp) -> Self {
        Self { after, through: after, time, commits: Vec::new() }
    }

    /// The positions and time of an encoded batch, without its commits.
    pub fn peek(encoded: &Bytes) -> Result<Self> {
        Self::decode_header(&mut Decoder::new(encoded.clone()))
    }

    pub(crate) fn encode_header<'a>(&self, out: &'a mut Encoder) -> &'a mut Encoder {
        out.put(&FORMAT).put(&self.after).put(&self.through).put(&self.time)
    }

    pub(crate) fn decode_header(input: &mut Decoder) -> Result<Self> {
        match input.take()? {
            FORMAT => Ok(Self {
                after: input.take()?,
                through: input.take()?,
                time: input.take()?,
                commits: Vec::new(),
            }),
            other => Err(Decoder::unknown("batch format", other)),
        }
    }

    /// Whether it starts exactly at `position`, and goes beyond it.
    pub fn extends(&self, position: Position) -> bool {
        self.after == position && self.through.seq > position.seq
    }

    pub fn push(&mut self, commit: Commit) {
        (self.through, self.time) = (commit.position, commit.time);
        self.commits.push(commit);
    }

    pub fn effects(&self) -> impl Iterator<Item = &Effect> {
        self.commits.iter().flat_map(|commit| &commit.effects)
    }

    pub fn weight(&self) -> usize {
        self.commits.iter().map(Commit::weight).sum::<usize>() + size_of::<Self>()
    }
}

impl Encode for Effect {
    fn size_hint(&self) -> usize {
        EFFECT_FRAMING + self.weight()
    }

    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Item { key, row, previous } => out.put(&ITEM).put(key).put(row).put(previous),
            Self::RangeDeleted { key, end, timestamp } => {
                out.put(&RANGE_DELETED).put(key).put(end).put(timestamp)
            }
            Self::Row { key, row } => out.put(&ROW).put(key).put(row),
            Self::Member { key, row, previous } => out.put(&MEMBER).put(key).put(row).put(previous),
        };
    }
}

impl Decode for Effect {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(match input.take::<u8>()? {
            ITEM => Self::Item { key: input.take()?, row: input.take()?, previous: input.take()? },
            RANGE_DELETED => Self::RangeDeleted {
                key: input.take()?,
                end: input.take()?,
                timestamp: input.take()?,
            },
            ROW => Self::Row { key: input.take()?, row: input.take()? },
            MEMBER => {
                Self::Member { key: input.take()?, row: input.take()?, previous: input.take()? }
            }
            tag => return Err(Decoder::unknown("effect", tag)),
        })
    }
}

impl Encode for Commit {
    fn size_hint(&self) -> usize {
        HEADER_FRAMING
            + self.author.len()
            + self.effects.iter().map(Effect::size_hint).sum::<usize>()
    }

    fn encode(&self, out: &mut Encoder) {
        let background = self.priority == Priority::Background;
        out.put(&self.position)
            .put(&self.time)
            .put(&self.author)
            .put(&background)
            .put(&self.effects);
    }
}

impl Decode for Commit {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self {
            position: input.take()?,
            time: input.take()?,
            author: input.take()?,
            priority: if input.take()? { Priority::Background } else { Priority::Foreground },
            effects: input.take()?,
        })
    }
}

impl Encode for Batch {
    fn size_hint(&self) -> usize {
        HEADER_FRAMING + self.commits.iter().map(Commit::size_hint).sum::<usize>()
    }

    fn encode(&self, out: &mut Encoder) {
        self.encode_header(out).put(&self.commits);
    }
}

impl Decode for Batch {
    fn decode(input: &mut Decoder) -> Result<Self> {
        let header = Self::decode_header(input)?;
        Ok(Self { commits: input.take()?, ..header })
    }
}
