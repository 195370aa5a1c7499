//! A Bloom filter that one thread can add to while others read it.

use std::borrow::Borrow;
use std::hash::BuildHasher;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;
use foreshore_model::prefetch;

/// At this load, about one absent key in 200 gets past the filter.
const KEYS_PER_WORD: usize = 4;
const FIRST_WORDS: usize = 64;
const GROWTH: usize = 4;

/// All of a key's bits are in one word, so a test costs one cache miss. The filter orders no memory:
/// a key is sure to be seen only by a thread that has synchronised with the one that added it.
#[derive(Debug)]
pub struct BloomFilter {
    words: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl BloomFilter {
    /// `words` is at least one.
    pub fn new(words: usize) -> Self {
        let words = (0..words).map(|_| AtomicU64::new(0)).collect();
        Self { words, hasher: RandomState::default() }
    }

    pub fn words(&self) -> usize {
        self.words.len()
    }

    /// A filter that holds `keys`, with room for several times as many.
    pub fn of<'a, K: Borrow<[u8]> + 'a>(keys: impl ExactSizeIterator<Item = &'a K>) -> Self {
        let filter = Self::new(FIRST_WORDS.max(keys.len() * GROWTH / KEYS_PER_WORD));
        keys.for_each(|key| filter.add(key.borrow()));
        filter
    }

    /// Whether a filter with this many keys should give way to a larger one.
    pub fn is_full(&self, keys: usize) -> bool {
        keys >= self.words.len() * KEYS_PER_WORD
    }

    pub fn add(&self, key: &[u8]) {
        let (word, bits) = self.locate(key);
        word.fetch_or(bits, Relaxed);
    }

    pub fn may_hold(&self, key: &[u8]) -> bool {
        let (word, bits) = self.locate(key);
        word.load(Relaxed) & bits == bits
    }

    /// A hint that `key` is about to be added or tested.
    pub fn prefetch(&self, key: &[u8]) {
        prefetch(slice::from_ref(self.locate(key).0));
    }

    #[inline]
    fn locate(&self, key: &[u8]) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one(key);
        let bits = (0..5).fold(0, |bits, n| bits | 1 << (hash >> (6 * n) & 63));
        (&self.words[(((hash >> 32) * self.words.len() as u64) >> 32) as usize], bits)
    }
}
