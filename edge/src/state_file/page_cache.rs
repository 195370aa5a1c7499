//! The pages that were used last, by their checksums.
//!
//! A checksum names a page's content, so an entry is never stale, and serves every commit that has
//! that page. Entries go to the younger of two generations. When that is full the older is dropped,
//! so a page stays for as long as it is used once in each generation.

use std::collections::HashMap;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::format::{Checksum, Page};

pub type SharedPage = Arc<Page<Vec<u8>>>;

type Generation = HashMap<Checksum, SharedPage, RandomState>;

pub struct PageCache {
    generation_bytes: usize,
    generations: Mutex<Generations>,
}

#[derive(Default)]
struct Generations {
    young: Generation,
    young_bytes: usize,
    old: Generation,
}

impl PageCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { generation_bytes: max_bytes / 2, generations: Mutex::default() }
    }

    pub fn get(&self, checksum: Checksum) -> Option<SharedPage> {
        let mut generations = self.generations.lock();
        if let Some(page) = generations.young.get(&checksum) {
            return Some(page.clone());
        }
        let page = generations.old.remove(&checksum)?;
        drop(generations);
        self.insert(checksum, page.clone());
        Some(page)
    }

    pub fn insert(&self, checksum: Checksum, page: SharedPage) {
        let bytes = page.heap_bytes();
        if bytes > self.generation_bytes {
            return;
        }
        // Declared first, so that its pages are freed outside the lock.
        let _evicted;
        let mut generations = self.generations.lock();
        if generations.young_bytes + bytes > self.generation_bytes {
            let old = std::mem::take(&mut generations.young);
            let aged = Generations { old, ..Generations::default() };
            _evicted = std::mem::replace(&mut *generations, aged);
        }
        generations.young_bytes += bytes;
        generations.young.insert(checksum, page);
    }
}

#[cfg(test)]
mod tests {
    use super::super::format::{PAGE, Widths};
    use super::*;

    #[test]
    fn a_page_in_use_outlasts_a_scan_and_the_cache_keeps_to_its_size() {
        let mut bytes = vec![0; PAGE];
        bytes[..14].copy_from_slice(&[1, 0, 1, 0, 13, 0, 0, 0, 14, 0, 0, 0, b'k', b'v']);
        let page = Arc::new(Page::parse(bytes, Widths::default()).unwrap());
        let cache = PageCache::new(8 * PAGE);
        for n in 0..100 {
            cache.insert([n; 16], page.clone());
            assert!(cache.get([0; 16]).is_some() && Arc::strong_count(&page) <= 1 + 8);
        }
        assert!(cache.get([1; 16]).is_none() && cache.get([99; 16]).is_some());
    }
}
