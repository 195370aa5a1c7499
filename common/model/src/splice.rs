//! Building one batch from parts of others, without decoding them.
//!
//! A feed sends each edge only some effects of the log's batches. An effect's encoding does not
//! depend on its neighbours, so the chosen ones are copied as they are stored, and only the counts
//! and the batch's header are written anew. An [`Outline`] finds the effects once, and any number of
//! batches can then be spliced from them, each at the cost of its own size.

use std::ops::Range;
use std::ptr;

use bytes::Bytes;
use smol_str::SmolStr;

use crate::codec::{Decode, Decoder, Encoder};
use crate::commit::{Batch, Effect, ITEM, MEMBER, RANGE_DELETED, ROW};
use crate::{Position, Result, Timestamp};

/// An effect as it lies in an encoded batch.
pub struct StoredEffect<'a> {
    /// Of its commit.
    pub position: Position,
    pub key: &'a [u8],
    /// The length of the previous row, or zero.
    pub previous_len: usize,
    encoded: &'a [u8],
    /// Its commit, up to the list of effects.
    commit_header: &'a [u8],
    batch: &'a Bytes,
}

impl StoredEffect<'_> {
    pub fn decode(&self) -> Result<Effect> {
        Effect::from_bytes(self.batch.slice_ref(self.encoded))
    }

    /// Of its commit.
    pub fn author(&self) -> Result<String> {
        let mut header = Decoder::new(self.batch.slice_ref(self.commit_header));
        let (_, _): (Position, Timestamp) = (header.take()?, header.take()?);
        header.take::<SmolStr>().map(String::from)
    }

    /// Its encoded size.
    pub fn size(&self) -> usize {
        self.encoded.len()
    }
}

/// Where the effects of some encoded batches lie. They are numbered in order, from zero.
pub struct Outline {
    batches: Vec<Bytes>,
    commits: Vec<CommitPlace>,
    effects: Vec<EffectPlace>,
}

/// Offsets in one batch, which is far smaller than 4 GiB.
type Span = Range<u32>;

struct CommitPlace {
    position: Position,
    batch: u32,
    header: Span,
}

struct EffectPlace {
    commit: u32,
    previous_len: u32,
    key: Span,
    encoded: Span,
}

impl Outline {
    /// Of those commits that come after `after`.
    pub fn new(batches: Vec<Bytes>, after: Position) -> Result<Self> {
        let (mut commits, mut effects) = (Vec::new(), Vec::new());
        for (batch, encoded) in (0..).zip(&batches) {
            let mut scanner = Scanner { len: encoded.len(), input: Decoder::new(encoded.clone()) };
            Batch::decode_header(&mut scanner.input)?;
            for _ in 0..scanner.input.count()? {
                let (position, header) = scanner.commit_header()?;
                for _ in 0..scanner.input.count()? {
                    let effect = scanner.effect(commits.len() as u32)?;
                    if position.seq > after.seq {
                        effects.push(effect);
                    }
                }
                commits.push(CommitPlace { position, batch, header });
            }
            scanner.input.finish()?;
        }
        Ok(Self { batches, commits, effects })
    }

    #[inline]
    pub fn effect(&self, number: u32) -> StoredEffect<'_> {
        let effect = &self.effects[number as usize];
        let commit = &self.commits[effect.commit as usize];
        let batch = &self.batches[commit.batch as usize];
        let part = |span: &Span| &batch[span.start as usize..span.end as usize];
        StoredEffect {
            position: commit.position,
            key: part(&effect.key),
            previous_len: effect.previous_len as usize,
            encoded: part(&effect.encoded),
            commit_header: part(&commit.header),
            batch,
        }
    }

    pub fn effects(&self) -> impl Iterator<Item = StoredEffect<'_>> {
        (0..self.effects.len() as u32).map(|number| self.effect(number))
    }

    /// About the memory that it keeps alive.
    pub fn weight(&self) -> usize {
        let tables = size_of_val(&self.commits[..]) + size_of_val(&self.effects[..]);
        self.batches.iter().map(Bytes::len).sum::<usize>() + tables
    }
}

/// What becomes of one effect.
pub enum Choice {
    Skip,
    Keep,
    Replace(Effect),
    /// Any number of others take its place.
    Expand(Vec<Effect>),
}

/// The chosen ones of `effects`, which are in order, as one encoded batch with the positions and time
/// of `header`. A commit with no effect left is left out. None if nothing was chosen.
pub fn splice(
    effects: &[StoredEffect],
    header: &Batch,
    mut choose: impl FnMut(&StoredEffect) -> Result<Choice>,
) -> Result<Option<Bytes>> {
    // Room for just one, since nearly all may be skipped, and the buffer is kept with the result.
    let capacity = effects.first().map_or(0, |first| first.commit_header.len() + 1 + first.size());
    let (mut out, mut commits) = (Encoder::with_headroom(capacity), 0u64);
    for commit in effects.chunk_by(|a, b| ptr::eq(a.commit_header, b.commit_header)) {
        let (start, mut kept) = (out.offset(), 0);
        let count_at = out.raw(commit[0].commit_header).defer_number();
        for effect in commit {
            match choose(effect)? {
                Choice::Skip => continue,
                Choice::Keep => out.raw(effect.encoded),
                Choice::Replace(other) => out.put(&other),
                Choice::Expand(others) => {
                    others.iter().for_each(|other| _ = out.put(other));
                    kept += others.len() as u64;
                    continue;
                }
            };
            kept += 1;
        }
        if kept == 0 {
            out.truncate(start);
        } else {
            out.set_number(count_at, kept);
            commits += 1;
        }
    }
    Ok((commits > 0).then(|| out.finish_after(|out| _ = header.encode_header(out).put(&commits))))
}

/// An encoded batch with the same commits and the same end, which starts after `after`.
pub fn starting_after(batch: &Bytes, after: Position) -> Result<Bytes> {
    let mut input = Decoder::new(batch.clone());
    let header = Batch { after, ..Batch::decode_header(&mut input)? };
    let mut out = Encoder::with_headroom(input.remaining());
    out.raw(&batch[batch.len() - input.remaining()..]);
    Ok(out.finish_after(|out| _ = header.encode_header(out)))
}

/// Finds the boundaries in an encoded batch.
struct Scanner {
    len: usize,
    input: Decoder,
}

impl Scanner {
    fn offset(&self) -> u32 {
        (self.len - self.input.remaining()) as u32
    }

    fn bytes(&mut self) -> Result<Span> {
        let len = self.input.skip_bytes()? as u32;
        Ok(self.offset() - len..self.offset())
    }

    /// Passes an optional row, and returns its length.
    fn row(&mut self) -> Result<usize> {
        if self.input.take()? { self.input.skip_bytes() } else { Ok(0) }
    }

    /// A commit's position, and where it lies up to the list of effects.
    fn commit_header(&mut self) -> Result<(Position, Span)> {
        let (start, position) = (self.offset(), self.input.take()?);
        let _time: Timestamp = self.input.take()?;
        let _author = self.bytes()?;
        let _is_background: bool = self.input.take()?;
        Ok((position, start..self.offset()))
    }

    fn effect(&mut self, commit: u32) -> Result<EffectPlace> {
        let (start, tag, key) = (self.offset(), self.input.take()?, self.bytes()?);
        let previous_len = match tag {
            ITEM | MEMBER => self.row().and_then(|_| self.row())?,
            ROW => self.row().map(|_| 0)?,
            RANGE_DELETED => {
                self.bytes().and_then(|_| self.input.take::<Timestamp>()).map(|_| 0)?
            }
            unknown => return Err(Decoder::unknown("effect", unknown)),
        };
        let (previous_len, encoded) = (previous_len as u32, start..self.offset());
        Ok(EffectPlace { commit, previous_len, key, encoded })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Priority;
    use crate::codec::Encode;
    use crate::commit::Commit;

    fn at(seq: u64) -> Position {
        Position { seq, ..Position::ORIGIN }
    }

    /// Commit `seq` has `seq` effects, of every kind, so counts take both one byte and two.
    fn batch(commits: std::ops::Range<u64>) -> Batch {
        let effect = |n: u64| {
            let key = Bytes::from(vec![n as u8; 1 + n as usize % 3]);
            let [row, previous] =
                [5, 7].map(|step| (!n.is_multiple_of(step)).then(|| vec![9; n as usize].into()));
            match n % 4 {
                0 => Effect::Item { key, row, previous },
                1 => Effect::RangeDeleted { end: key.clone(), key, timestamp: Timestamp::MAX },
                2 => Effect::Row { key, row },
                _ => Effect::Member { key, row, previous },
            }
        };
        let mut batch = Batch::starting(at(commits.start - 1), Timestamp::MIN);
        for seq in commits {
            let (time, effects) =
                (Timestamp::from_micros(seq as i64), (0..seq).map(effect).collect());
            let (author, priority) = (seq.to_string().into(), Priority::Background);
            batch.push(Commit { position: at(seq), time, author, priority, effects });
        }
        batch
    }

    #[test]
    fn splicing_gives_the_bytes_that_decoding_filtering_and_encoding_would() {
        let renamed = || Effect::Row { key: "renamed".into(), row: None };
        let stored = vec![batch(1..100).to_bytes(), batch(100..250).to_bytes()];
        let outline = Outline::new(stored, at(20)).unwrap();
        for least_key in [0, 60, 200, 255] {
            let choose = |effect: &StoredEffect| {
                assert_eq!(effect.decode()?.key(), effect.key);
                Ok(match effect.key[0] {
                    key if key < least_key => Choice::Skip,
                    key if key % 11 == 0 => Choice::Replace(renamed()),
                    _ => Choice::Keep,
                })
            };
            let mut expected = batch(21..250);
            for Commit { effects, .. } in &mut expected.commits {
                effects.retain(|effect| effect.key()[0] >= least_key);
                effects
                    .iter_mut()
                    .filter(|it| it.key()[0] % 11 == 0)
                    .for_each(|it| *it = renamed());
            }
            expected.commits.retain(|commit| !commit.effects.is_empty());
            let encoded = (least_key < 255).then(|| expected.to_bytes());
            assert_eq!(splice(&Vec::from_iter(outline.effects()), &expected, choose), Ok(encoded));
        }
    }

    #[test]
    fn a_batch_can_be_given_an_earlier_start_of_another_length() {
        let (stored, after) = (batch(200..203), at(7));
        let moved = starting_after(&stored.to_bytes(), after);
        assert_eq!(moved, Ok(Batch { after, ..stored }.to_bytes()));
    }

    #[test]
    fn a_batch_that_is_cut_short_or_runs_on_is_refused() {
        let whole = batch(1..9).to_bytes();
        let longer = Bytes::from([&whole[..], &[0]].concat());
        for damaged in (0..whole.len()).map(|len| whole.slice(..len)).chain([longer]) {
            assert!(Outline::new(vec![damaged], at(0)).is_err());
        }
    }
}
