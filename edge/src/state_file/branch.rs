//! A branch of the B-tree, arranged so that a search waits for few of the processor's cache lines.

use smallvec::SmallVec;

use super::format::{Page, Pointer};

const HEADS_PER_CACHE_LINE: usize = 8;

pub struct Branch {
    /// What all its keys start with.
    prefix: SmallVec<[u8; 32]>,
    /// The [`head`] of each key's rest. These decide most searches.
    heads: Box<[u64]>,
    pub children: Box<[Pointer]>,
    /// The rests, end to end, and the range of each.
    rests: Box<[u8]>,
    ranges: Box<[(u32, u32)]>,
}

/// The first eight bytes, as a number. Where two heads differ, they sort as the keys do.
fn head(key: &[u8]) -> u64 {
    let padded = || std::array::from_fn(|at| key.get(at).copied().unwrap_or(0));
    u64::from_be_bytes(key.first_chunk().copied().unwrap_or_else(padded))
}

impl Branch {
    pub fn new(page: &Page<&[u8]>) -> Self {
        let (first, last) = (page.key(0), page.key(page.count - 1));
        let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        let rests = Vec::from_iter((0..page.count).map(|index| &page.key(index)[shared..]));
        let ranges = rests.iter().scan(0, |end, rest| {
            let start = std::mem::replace(end, *end + rest.len() as u32);
            Some((start, *end))
        });
        Self {
            prefix: first[..shared].into(),
            heads: rests.iter().map(|rest| head(rest)).collect(),
            children: page.children().collect(),
            ranges: ranges.collect(),
            rests: rests.concat().into(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let keys = self.prefix.len() + size_of_val(&*self.heads) + self.rests.len();
        keys + size_of_val(&*self.ranges) + size_of_val(&*self.children)
    }

    /// The child to look under for `key`.
    pub fn position(&self, key: &[u8]) -> usize {
        let Some(rest) = key.strip_prefix(&*self.prefix) else {
            return if key < &*self.prefix { 0 } else { self.heads.len() };
        };
        // Not a binary search, which would wait for one cache line after another.
        let sought = head(rest);
        let (lines, _) = self.heads.as_chunks::<HEADS_PER_CACHE_LINE>();
        let passed = lines.iter().filter(|[.., last]| *last < sought).count();
        let start = passed * HEADS_PER_CACHE_LINE;
        let line = self.heads[start..].iter().take(HEADS_PER_CACHE_LINE);
        let index = start + line.filter(|head| **head < sought).count();
        if self.heads.get(index) != Some(&sought) {
            return index;
        }
        let is_less = |&(start, end): &(u32, u32)| &self.rests[start as usize..end as usize] < rest;
        index + self.ranges[index..].partition_point(is_less)
    }
}
