//! A Bloom filter that one thread can add to while others read it.

use std::borrow::Borrow;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;
use foreshore_model::prefetch;
use memmap2::{MmapMut, MmapRaw};

/// At this load, about one absent key in 200 gets past the filter.
const KEYS_PER_WORD: usize = 4;
const FIRST_WORDS: usize = 64;
const GROWTH: usize = 4;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// A large filter lies in huge pages, or each test would also wait for the page table.
#[derive(Debug)]
enum Words {
    Small(Box<[AtomicU64]>),
    Large(MmapRaw),
}

impl Words {
    fn zeroed(count: usize) -> Self {
        let bytes = count * size_of::<AtomicU64>();
        if bytes >= HUGE_PAGE_BYTES
            && let Ok(mapping) = MmapMut::map_anon(bytes)
        {
            // A hint, which a kernel without huge pages refuses.
            #[cfg(target_os = "linux")]
            mapping.advise(memmap2::Advice::HugePage).ok();
            return Self::Large(mapping.into());
        }
        Self::Small((0..count).map(|_| AtomicU64::new(0)).collect())
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    #[inline]
    #[expect(unsafe_code)]
    fn deref(&self) -> &[AtomicU64] {
        match self {
            Self::Small(words) => words,
            Self::Large(mapping) => {
                let count = mapping.len() / size_of::<AtomicU64>();
                // SAFETY: `self` keeps the mapping, which is writable, starts at a page, began as zeros,
                // and is touched only through these atomics.
                unsafe { slice::from_raw_parts(mapping.as_mut_ptr().cast::<AtomicU64>(), count) }
            }
        }
    }
}

/// All of a key's bits are in one word, so a test costs one cache miss. The filter orders no memory:
/// a key is sure to be seen only by a thread that has synchronised with the one that added it.
#[derive(Debug)]
pub struct BloomFilter {
    words: Words,
    hasher: RandomState,
}

impl BloomFilter {
    /// `words` is at least one.
    pub fn new(words: usize) -> Self {
        Self { words: Words::zeroed(words), hasher: RandomState::default() }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_in_huge_pages_has_its_own_keys_and_few_others() {
        let words = HUGE_PAGE_BYTES / size_of::<u64>() + 1;
        let filter = BloomFilter::new(words);
        assert!(matches!(filter.words, Words::Large(_)) && filter.words() == words);
        (0..10_000u32).for_each(|number| filter.add(&number.to_be_bytes()));
        let holds = |number: &u32| filter.may_hold(&number.to_be_bytes());
        assert_eq!((0..10_000).filter(holds).count(), 10_000);
        assert!((10_000..20_000).filter(holds).count() < 10);
    }
}
