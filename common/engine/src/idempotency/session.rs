//! A session's row: the outcomes that its client has yet to hear.
//!
//! The row is rewritten for every batch, so it is kept small. Positions and times are stored as
//! differences from the slot before, and a large outcome is stored apart, in a row that is written
//! once.
//!
//! The row is an effect of the commit of its newest outcome. A batch is applied whole, so the
//! earlier commits never show without it, except to a restore: see [`forget_lost_commits`].

use std::collections::VecDeque;

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::session::WINDOW;
use foreshore_model::{CallResult, Error, Outcome, Position, Receipt, Result, Timestamp, Version};
use foreshore_state::outcomes;

use super::StoredOutcome;

/// A larger outcome is stored apart.
const INLINE_BYTES: usize = 64;
/// Upper bounds on the key and header of a row, and on a slot without its content.
const ROW_OVERHEAD: u64 = 128;
const SLOT_OVERHEAD: u64 = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Session {
    /// Every request with a lower number has been answered, and its outcome dropped.
    pub heard: u32,
    /// By number, from `heard` on. There are [`WINDOW`] at most.
    slots: VecDeque<Option<Slot>>,
    /// The sum of the slots' weights.
    weight: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    /// Of the commit that decided the request.
    position: Position,
    content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    /// The receipt of one operation that changed an item.
    Applied(Timestamp),
    /// A call's result.
    Returned(Bytes),
    /// Any other outcome, encoded.
    Encoded(Bytes),
    /// The length of an outcome that is stored apart.
    Apart(u64),
}

impl Slot {
    /// The slot for an outcome that is decided at `position`, and the row to store apart, if any.
    pub fn new(position: Position, outcome: &StoredOutcome) -> (Self, Option<Bytes>) {
        let slot = |content| Self { position, content };
        if let StoredOutcome::Receipt(receipt) = outcome
            && let [Outcome::Applied(time)] = receipt.outcomes[..]
            && (receipt.position, receipt.entry) == (position, None)
            && receipt.version == Some(Version(position))
        {
            return (slot(Content::Applied(time)), None);
        }
        if let StoredOutcome::Result(result) = outcome
            && (result.position, result.entry) == (position, None)
            && result.value.len() <= INLINE_BYTES
        {
            // A copy, since the value may be a slice of a much larger buffer.
            return (slot(Content::Returned(Bytes::copy_from_slice(&result.value))), None);
        }
        match outcome.to_bytes() {
            row if row.len() <= INLINE_BYTES => (slot(Content::Encoded(row)), None),
            row => (slot(Content::Apart(row.len() as u64)), Some(row)),
        }
    }

    /// `apart` reads the row of an outcome that is stored apart.
    pub fn outcome(&self, apart: impl FnOnce() -> Result<Bytes>) -> Result<StoredOutcome> {
        let position = self.position;
        match &self.content {
            Content::Applied(time) => Ok(StoredOutcome::Receipt(Receipt {
                position,
                version: Some(Version(position)),
                outcomes: vec![Outcome::Applied(*time)],
                entry: None,
            })),
            Content::Returned(value) => Ok(StoredOutcome::Result(CallResult {
                position,
                value: value.clone(),
                entry: None,
            })),
            Content::Encoded(row) => StoredOutcome::from_bytes(row.clone()),
            Content::Apart(_) => StoredOutcome::from_bytes(apart()?),
        }
    }

    fn weight(&self) -> u64 {
        SLOT_OVERHEAD
            + match &self.content {
                Content::Applied(_) => 0,
                Content::Returned(bytes) | Content::Encoded(bytes) => bytes.len() as u64,
                Content::Apart(len) => ROW_OVERHEAD + len,
            }
    }
}

impl Session {
    pub fn slot(&self, number: u32) -> Option<&Slot> {
        self.slots.get(number.checked_sub(self.heard)? as usize)?.as_ref()
    }

    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Whether request `number` would have a slot, once the session has taken its `heard`.
    pub fn has_slot_for(&self, number: u32, heard: u32) -> bool {
        number.checked_sub(self.heard.max(heard)).is_some_and(|index| (index as usize) < WINDOW)
    }

    /// An upper bound on what the session stores, apart or not. Zero until it has a row.
    pub fn bytes(&self) -> u64 {
        if self.slots.is_empty() { 0 } else { ROW_OVERHEAD + self.slots.len() as u64 + self.weight }
    }

    /// An upper bound on the size of its row.
    pub fn row_bytes(&self) -> usize {
        let slots = self.slots.len() as u64 * (SLOT_OVERHEAD + INLINE_BYTES as u64);
        self.bytes().min(ROW_OVERHEAD + slots) as usize
    }

    /// The numbers below `heard` whose outcomes are stored apart.
    pub fn apart_below(&self, heard: u32) -> impl Iterator<Item = u32> {
        let is_apart = |slot: &Slot| matches!(slot.content, Content::Apart(_));
        let slots = (self.heard..heard).zip(&self.slots);
        slots.filter(move |(_, slot)| slot.as_ref().is_some_and(is_apart)).map(|(number, _)| number)
    }

    /// Drops the outcomes below `heard`, and adds that of `number`, which must have a slot.
    pub fn insert(&mut self, number: u32, heard: u32, slot: Slot) {
        for _ in 0..self.slots.len().min(heard.saturating_sub(self.heard) as usize) {
            self.weight -= self.slots.pop_front().flatten().map_or(0, |it| it.weight());
        }
        self.heard = self.heard.max(heard);
        let index = (number - self.heard) as usize;
        while self.slots.len() <= index {
            self.slots.push_back(None);
        }
        self.weight += slot.weight();
        self.weight -= self.slots[index].replace(slot).map_or(0, |it| it.weight());
    }
}

/// Prepares `batch` for a restore that leaves out the commits for which `is_lost` is true. Their
/// outcomes are removed from the sessions' rows. A row whose own commit is lost moves to the commit
/// of the newest outcome that is left in it, so that no request is restored without its outcome.
pub fn forget_lost_commits(batch: &mut Batch, is_lost: impl Fn(Position) -> bool) -> Result<()> {
    let mut moved = Vec::new();
    for commit in &mut batch.commits {
        for effect in &mut commit.effects {
            let Effect::Row { key, row: Some(row) } = effect else { continue };
            if !outcomes::is_session_key(key) {
                continue;
            }
            let mut session = Session::from_bytes(row.clone())?;
            for slot in &mut session.slots {
                slot.take_if(|slot| is_lost(slot.position));
            }
            *row = session.to_bytes();
            let left = session.slots.iter().flatten().map(|slot| slot.position);
            if let Some(newest) = left.max_by_key(|at| at.seq).filter(|_| is_lost(commit.position))
            {
                moved.push((newest, effect.clone()));
            }
        }
    }
    for (position, effect) in moved {
        if let Ok(index) = batch.commits.binary_search_by_key(&position.seq, |it| it.position.seq) {
            batch.commits[index].effects.push(effect);
        }
    }
    Ok(())
}

// A slot opens with one of these tags.
const EMPTY: u8 = 0;
const APPLIED: u8 = 1;
const RETURNED: u8 = 2;
const ENCODED: u8 = 3;
const APART: u8 = 4;
/// Added to the tag if a whole position follows, and not a difference.
const NEW_EPOCH: u8 = 0x80;

/// The zigzag encoding of `to - from`, which is short for a small difference of either sign.
fn difference(from: u64, to: u64) -> u64 {
    let signed = to.wrapping_sub(from).cast_signed();
    ((signed << 1) ^ (signed >> 63)).cast_unsigned()
}

fn add_difference(from: u64, difference: u64) -> u64 {
    from.wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg())
}

impl Encode for Session {
    fn size_hint(&self) -> usize {
        40 + 6 * self.slots.len()
    }

    fn encode(&self, out: &mut Encoder) {
        out.put(&u64::from(self.heard)).put(&(self.slots.len() as u64));
        let (mut last, mut last_time) = (Position::ORIGIN, 0);
        for slot in &self.slots {
            let Some(Slot { position, content }) = slot else {
                out.put(&EMPTY);
                continue;
            };
            let tag = match content {
                Content::Applied(_) => APPLIED,
                Content::Returned(_) => RETURNED,
                Content::Encoded(_) => ENCODED,
                Content::Apart(_) => APART,
            };
            match position.epoch == last.epoch {
                true => out.put(&tag).put(&difference(last.seq, position.seq)),
                false => out.put(&(tag | NEW_EPOCH)).put(position),
            };
            last = *position;
            match content {
                Content::Applied(time) => {
                    let time = time.as_micros().cast_unsigned();
                    out.put(&difference(std::mem::replace(&mut last_time, time), time))
                }
                Content::Returned(bytes) | Content::Encoded(bytes) => out.put(bytes),
                Content::Apart(len) => out.put(len),
            };
        }
    }
}

impl Decode for Session {
    fn decode(input: &mut Decoder) -> Result<Self> {
        let (heard, count) = (input.take::<u64>()?, input.take::<u64>()?);
        let heard = u32::try_from(heard).ok().filter(|_| count <= WINDOW as u64);
        let heard = heard.ok_or_else(|| Error::internal("a session's row is damaged"))?;
        let mut session = Self { heard, ..Self::default() };
        let (mut position, mut time) = (Position::ORIGIN, 0);
        for _ in 0..count {
            let tag: u8 = input.take()?;
            if tag == EMPTY {
                session.slots.push_back(None);
                continue;
            }
            match tag & NEW_EPOCH {
                0 => position.seq = add_difference(position.seq, input.take()?),
                _ => position = input.take()?,
            }
            let content = match tag & !NEW_EPOCH {
                APPLIED => {
                    time = add_difference(time, input.take()?);
                    Content::Applied(Timestamp::from_micros(time.cast_signed()))
                }
                RETURNED => Content::Returned(input.take()?),
                ENCODED => Content::Encoded(input.take()?),
                APART => Content::Apart(input.take()?),
                _ => return Err(Decoder::unknown("slot of a session", tag)),
            };
            let slot = Slot { position, content };
            session.weight += slot.weight();
            session.slots.push_back(Some(slot));
        }
        Ok(session)
    }
}
