//! Building one batch from parts of others, without decoding them.
//!
//! A feed sends each edge only some effects of the log's batches. An effect's encoding does not
//! depend on its neighbours, so the chosen ones are copied as they are stored, and only the counts
//! and the batch's header are written anew.

use bytes::Bytes;

use crate::codec::{Decode, Decoder, Encoder};
use crate::commit::{Batch, Effect, ITEM, MEMBER, RANGE_DELETED, ROW};
use crate::{Position, Result, Timestamp};

/// An effect as it lies in an encoded batch.
pub struct StoredEffect<'a> {
    /// Of its commit.
    pub position: Position,
    pub key: &'a [u8],
    /// The length of an item's previous row, or zero.
    pub previous_len: usize,
    encoded: &'a [u8],
    batch: &'a Bytes,
}

impl StoredEffect<'_> {
    pub fn decode(&self) -> Result<Effect> {
        Effect::from_bytes(self.batch.slice_ref(self.encoded))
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

/// A batch under construction. A commit with no effect left is left out.
pub struct Splicer {
    out: Encoder,
    commits: u64,
}

impl Splicer {
    /// `capacity` is the size of the batches that will be added.
    pub fn new(capacity: usize) -> Self {
        Self { out: Encoder::with_headroom(capacity), commits: 0 }
    }

    /// Adds the chosen effects of those commits of `batch` that come after `after`.
    pub fn add(
        &mut self,
        batch: &Bytes,
        after: Position,
        mut choose: impl FnMut(&StoredEffect) -> Result<Choice>,
    ) -> Result<()> {
        let mut scanner = Scanner { batch, input: Decoder::new(batch.clone()) };
        Batch::decode_header(&mut scanner.input)?;
        for _ in 0..scanner.input.count()? {
            let (position, header) = scanner.commit_header()?;
            let (start, mut kept) = (self.out.offset(), 0);
            let count_at = self.out.raw(header).defer_number();
            for _ in 0..scanner.input.count()? {
                let effect = scanner.effect(position)?;
                let is_wanted = position.seq > after.seq;
                match if is_wanted { choose(&effect)? } else { Choice::Skip } {
                    Choice::Skip => continue,
                    Choice::Keep => self.out.raw(effect.encoded),
                    Choice::Replace(other) => self.out.put(&other),
                    Choice::Expand(others) => {
                        others.iter().for_each(|other| _ = self.out.put(other));
                        kept += others.len() as u64;
                        continue;
                    }
                };
                kept += 1;
            }
            if kept == 0 {
                self.out.truncate(start);
            } else {
                self.out.set_number(count_at, kept);
                self.commits += 1;
            }
        }
        scanner.input.finish()
    }

    /// The encoded batch, with the positions and time of `header`. None if nothing was chosen.
    pub fn finish(self, header: &Batch) -> Option<Bytes> {
        (self.commits > 0).then(|| {
            self.out.finish_after(|out| {
                header.encode_header(out).put(&self.commits);
            })
        })
    }
}

/// Finds the boundaries in an encoded batch.
struct Scanner<'a> {
    batch: &'a Bytes,
    input: Decoder,
}

impl<'a> Scanner<'a> {
    fn offset(&self) -> usize {
        self.batch.len() - self.input.remaining()
    }

    fn since(&self, start: usize) -> &'a [u8] {
        &self.batch[start..self.offset()]
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.input.skip_bytes()?;
        Ok(self.since(self.offset() - len))
    }

    /// Passes an optional row, and returns its length.
    fn row(&mut self) -> Result<usize> {
        if self.input.take()? { self.input.skip_bytes() } else { Ok(0) }
    }

    /// A commit's position, and its bytes up to the list of effects.
    fn commit_header(&mut self) -> Result<(Position, &'a [u8])> {
        let (start, position) = (self.offset(), self.input.take()?);
        let _time: Timestamp = self.input.take()?;
        let _author = self.bytes()?;
        let _is_background: bool = self.input.take()?;
        Ok((position, self.since(start)))
    }

    fn effect(&mut self, position: Position) -> Result<StoredEffect<'a>> {
        let (start, tag, key) = (self.offset(), self.input.take()?, self.bytes()?);
        let previous_len = match tag {
            ITEM => self.row().and_then(|_| self.row())?,
            MEMBER => self.row().and_then(|_| self.row()).map(|_| 0)?,
            ROW => self.row().map(|_| 0)?,
            RANGE_DELETED => {
                self.bytes().and_then(|_| self.input.take::<Timestamp>()).map(|_| 0)?
            }
            unknown => return Err(Decoder::unknown("effect", unknown)),
        };
        let (encoded, batch) = (self.since(start), self.batch);
        Ok(StoredEffect { position, key, previous_len, encoded, batch })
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
        for least_key in [0, 60, 200, 255] {
            let (after, mut splicer) = (at(20), Splicer::new(0));
            for stored in [batch(1..100), batch(100..250)] {
                let choose = |effect: &StoredEffect| {
                    assert_eq!(effect.decode()?.key(), effect.key);
                    Ok(match effect.key[0] {
                        key if key < least_key => Choice::Skip,
                        key if key % 11 == 0 => Choice::Replace(renamed()),
                        _ => Choice::Keep,
                    })
                };
                splicer.add(&stored.to_bytes(), after, choose).unwrap();
            }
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
            assert_eq!(splicer.finish(&expected), encoded);
        }
    }

    #[test]
    fn a_batch_that_is_cut_short_or_runs_on_is_refused() {
        let whole = batch(1..9).to_bytes();
        let longer = Bytes::from([&whole[..], &[0]].concat());
        for damaged in (0..whole.len()).map(|len| whole.slice(..len)).chain([longer]) {
            assert!(Splicer::new(0).add(&damaged, at(0), |_| Ok(Choice::Keep)).is_err());
        }
    }
}
