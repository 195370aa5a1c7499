//! A shard's hash table, in which a lookup usually reads one cache line.
//!
//! A Swiss table keeps its tags apart from its values, which makes two. Here a bucket is one line:
//!
//! ```text
//! tags (1 each, 0 if the slot is empty), overflow (4), places (4 each)
//! ```
//!
//! A place whose bucket is full goes to the next that has room. Each bucket counts the places that
//! have passed it, so a lookup knows where to stop, and a removal leaves no tombstone.

use foreshore_model::prefetch;

use super::arena::{BLOCK_BYTES, Block};

const BUCKET_BYTES: usize = 64;
const BUCKETS_PER_BLOCK: usize = BLOCK_BYTES / BUCKET_BYTES;
const SLOTS: usize = 12;
/// The most places that a bucket has on average.
const MAX_LOAD: usize = 9;
const EMPTY: u8 = 0;

/// Which of a bucket's four-byte words these are.
const OVERFLOW: usize = 3;
const PLACES: usize = 4;

type Bucket = [u8; BUCKET_BYTES];

fn tag(hash: u64) -> u8 {
    ((hash >> 56) as u8).max(EMPTY + 1)
}

#[inline]
fn word(bucket: &Bucket, index: usize) -> u32 {
    u32::from_ne_bytes(bucket.as_chunks().0[index])
}

fn set_word(bucket: &mut Bucket, index: usize, word: u32) {
    bucket.as_chunks_mut().0[index] = word.to_ne_bytes();
}

/// The slots that have `tag`. All are compared at once, since a branch on each would be mispredicted.
#[inline]
fn slots_with(bucket: &Bucket, tag: u8) -> impl Iterator<Item = usize> + use<> {
    const LOW_BITS: u128 = u128::from_le_bytes([0x7f; 16]);
    let tags = u128::from_le_bytes(bucket.as_chunks().0[0]);
    let differences = tags ^ u128::from_le_bytes([tag; 16]);
    // The high bit of each byte that is zero.
    let zeros = !(((differences & LOW_BITS) + LOW_BITS) | differences | LOW_BITS);
    let mut matches = zeros & ((1 << (8 * SLOTS)) - 1);
    std::iter::from_fn(move || {
        let slot = (matches != 0).then(|| matches.trailing_zeros() as usize / 8)?;
        matches &= matches - 1;
        Some(slot)
    })
}

/// A multimap from hashes to places.
#[derive(Default)]
pub(super) struct Index {
    /// None, or a power of two of them.
    blocks: Vec<Block>,
    len: usize,
}

impl Index {
    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn is_full(&self) -> bool {
        self.len == self.buckets() * MAX_LOAD
    }

    /// Forgets every place, and takes as many blocks again as it has, or its first.
    pub fn clear_and_grow(&mut self, blocks: Vec<Block>) {
        self.blocks.extend(blocks);
        self.blocks.iter_mut().for_each(|block| block.fill(EMPTY));
        self.len = 0;
    }

    #[inline]
    fn buckets(&self) -> usize {
        self.blocks.len() * BUCKETS_PER_BLOCK
    }

    #[inline]
    fn bucket(&self, at: usize) -> &Bucket {
        &self.blocks[at / BUCKETS_PER_BLOCK].as_chunks().0[at % BUCKETS_PER_BLOCK]
    }

    fn bucket_mut(&mut self, at: usize) -> &mut Bucket {
        &mut self.blocks[at / BUCKETS_PER_BLOCK].as_chunks_mut().0[at % BUCKETS_PER_BLOCK]
    }

    /// The buckets that may have a place for `hash`, in order.
    #[inline]
    fn probe(&self, hash: u64) -> impl Iterator<Item = usize> + use<> {
        let buckets = self.buckets();
        (0..buckets).map(move |step| (hash as usize).wrapping_add(step) & (buckets - 1))
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        self.probe(hash).take(1).for_each(|at| prefetch(self.bucket(at)));
    }

    /// The first place for `hash` that `is_sought`. It may be asked about places for other hashes.
    #[inline]
    pub fn find(&self, hash: u64, is_sought: impl FnMut(u32) -> bool) -> Option<u32> {
        self.locate(hash, is_sought).map(|(at, slot)| word(self.bucket(at), PLACES + slot))
    }

    /// The bucket and the slot.
    #[inline]
    fn locate(&self, hash: u64, mut is_sought: impl FnMut(u32) -> bool) -> Option<(usize, usize)> {
        for at in self.probe(hash) {
            let bucket = self.bucket(at);
            let mut slots = slots_with(bucket, tag(hash));
            let found = slots.find(|slot| is_sought(word(bucket, PLACES + slot)));
            if found.is_some() || word(bucket, OVERFLOW) == 0 {
                return found.map(|slot| (at, slot));
            }
        }
        None
    }

    /// The index is not full.
    pub fn insert(&mut self, hash: u64, place: u32) {
        self.len += 1;
        for at in self.probe(hash) {
            let bucket = self.bucket_mut(at);
            if let Some(slot) = slots_with(bucket, EMPTY).next() {
                bucket[slot] = tag(hash);
                return set_word(bucket, PLACES + slot, place);
            }
            set_word(bucket, OVERFLOW, word(bucket, OVERFLOW) + 1);
        }
    }

    /// Changes or removes a place that it has.
    pub fn relocate(&mut self, hash: u64, from: u32, to: Option<u32>) {
        let (at, slot) = self.locate(hash, |place| place == from).expect("it has the place");
        if let Some(to) = to {
            return set_word(self.bucket_mut(at), PLACES + slot, to);
        }
        self.bucket_mut(at)[slot] = EMPTY;
        self.len -= 1;
        for passed in self.probe(hash).take_while(|passed| *passed != at) {
            let bucket = self.bucket_mut(passed);
            set_word(bucket, OVERFLOW, word(bucket, OVERFLOW) - 1);
        }
    }
}
