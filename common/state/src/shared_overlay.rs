//! An overlay that each view can hold while the writer goes on adding to it.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use foldhash::fast::RandomState;
use imbl::OrdMap;

use crate::{KeyRange, Layer};

/// At this load, about one absent key in 200 gets past the filter.
const KEYS_PER_WORD: usize = 4;
const FIRST_WORDS: usize = 64;
const GROWTH: usize = 4;

/// An [`Overlay`](crate::Overlay) that is cloned in constant time.
#[derive(Clone, Debug, Default)]
pub struct SharedOverlay {
    rows: OrdMap<Bytes, Option<Bytes>>,
    /// Spares most reads the search. Clones share it: a key that only another has does no harm.
    filter: Option<Arc<Filter>>,
}

impl SharedOverlay {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Bytes, &Option<Bytes>)> {
        self.rows.iter()
    }

    pub fn insert(&mut self, key: Bytes, row: Option<Bytes>) {
        let words = self.filter.as_ref().map_or(0, |filter| filter.words.len());
        if self.rows.len() >= words * KEYS_PER_WORD {
            let larger = Filter::new(FIRST_WORDS.max(words * GROWTH));
            self.rows.keys().for_each(|key| larger.add(key));
            self.filter = Some(Arc::new(larger));
        }
        self.filter.iter().for_each(|filter| filter.add(&key));
        self.rows.insert(key, row);
    }
}

impl Layer for SharedOverlay {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        self.filter.as_ref()?.may_hold(key).then(|| self.rows.get(key))?
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        self.rows.range(range)
    }
}

/// A Bloom filter that keeps all of a key's bits in one word. Handing a clone of the overlay to
/// another thread is what makes its bits visible there.
#[derive(Debug)]
struct Filter {
    /// A power of two of them.
    words: Box<[AtomicU64]>,
    hasher: RandomState,
}

impl Filter {
    fn new(words: usize) -> Self {
        let words = (0..words).map(|_| AtomicU64::new(0)).collect();
        Self { words, hasher: RandomState::default() }
    }

    fn add(&self, key: &[u8]) {
        let (word, bits) = self.locate(key);
        word.fetch_or(bits, Relaxed);
    }

    fn may_hold(&self, key: &[u8]) -> bool {
        let (word, bits) = self.locate(key);
        word.load(Relaxed) & bits == bits
    }

    fn locate(&self, key: &[u8]) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one(key);
        let bits = (0..5).fold(0, |bits, n| bits | 1 << (hash >> (6 * n) & 63));
        (&self.words[(hash >> 32) as usize & (self.words.len() - 1)], bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clone_finds_just_its_own_keys_however_the_filter_has_grown() {
        let key = |n: u32| Bytes::copy_from_slice(&n.to_be_bytes());
        let (mut overlay, mut clones) = (SharedOverlay::default(), Vec::new());
        for n in 0..5_000 {
            if n % 500 == 0 {
                clones.push((n, overlay.clone()));
            }
            overlay.insert(key(n), None);
        }
        for (count, clone) in clones {
            assert!((0..5_000).all(|n| clone.lookup(&key(n)).is_some() == (n < count)));
        }
    }
}
