//! One shard of the row cache: rows packed into a ring of blocks, and a hash table of their offsets.
//!
//! A general cache keeps an allocation, a key and links for each entry, which for a small row is as
//! much again. Here a row costs about 20 bytes beyond its own.
//!
//! Eviction is the CLOCK algorithm. Once the ring is full its blocks are swept in turn, and a row
//! stays only if it was read since its block was last swept. A full shard admits only a sample of
//! the rows that it misses. A row that is read often is soon among them, and the many that are read
//! once cost no eviction.

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foreshore_model::prefetch;

use super::arena::{Arena, BLOCK_BYTES, Block};
use super::index::Index;

/// A larger entry would leave too much of a block unused, and takes longer to copy than to find.
const LARGEST_ENTRY: usize = BLOCK_BYTES / 16;

/// How much of an entry a get loads before it knows the entry's length.
const PREFETCH_BYTES: usize = 256;
/// A full shard admits one miss in this many.
const ADMISSION_ODDS: u64 = 16;

/// An entry's header has a usage flag, the lengths of its key and row, and its revision. The key
/// and the row follow.
const HEADER: usize = 13;
const REMOVED: u8 = 0;
const IDLE: u8 = 1;
const READ: u8 = 2;

/// Counts a store's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub(super) u64);

/// Where an entry starts, as if the blocks lay end to end.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place(u32);

impl Place {
    fn new(block: usize, offset: usize) -> Self {
        Self((block * BLOCK_BYTES + offset) as u32)
    }

    fn split(self) -> (usize, usize) {
        (self.0 as usize / BLOCK_BYTES, self.0 as usize % BLOCK_BYTES)
    }
}

struct Entry<'a> {
    revision: Revision,
    key: &'a [u8],
    row: &'a [u8],
}

impl<'a> Entry<'a> {
    #[inline]
    fn parse(bytes: &'a [u8]) -> Self {
        let (header, rest) = bytes.split_first_chunk::<HEADER>().expect("an entry starts here");
        let [_, k0, k1, r0, r1, revision @ ..] = *header;
        let (key, rest) = rest.split_at(u16::from_ne_bytes([k0, k1]).into());
        let row = &rest[..u16::from_ne_bytes([r0, r1]).into()];
        Self { revision: Revision(u64::from_ne_bytes(revision)), key, row }
    }

    fn len(&self) -> usize {
        HEADER + self.key.len() + self.row.len()
    }

    /// Fills `out`, all but the first byte.
    fn write(&self, out: &mut [u8]) {
        let (header, rest) = out.split_at_mut(HEADER);
        header[1..3].copy_from_slice(&(self.key.len() as u16).to_ne_bytes());
        header[3..5].copy_from_slice(&(self.row.len() as u16).to_ne_bytes());
        header[5..].copy_from_slice(&self.revision.0.to_ne_bytes());
        let (key, row) = rest.split_at_mut(self.key.len());
        key.copy_from_slice(self.key);
        row.copy_from_slice(self.row);
    }
}

/// Brings the likeliest entry for each hash into the processor's cache. Within each loop no load
/// depends on an earlier turn's, so their misses overlap.
pub(super) fn prefetch_rows(wanted: &[(impl Deref<Target = Shard>, u64)]) {
    wanted.iter().for_each(|(shard, hash)| shard.index.prefetch(*hash));
    for (shard, hash) in wanted {
        shard.index.find(*hash, |_| true).into_iter().for_each(|at| shard.prefetch(Place(at)));
    }
}

/// Entries, end to end.
struct Entries {
    block: Block,
    len: usize,
}

pub(super) struct Shard {
    /// The place of each entry that has not been removed.
    index: Index,
    blocks: Vec<Entries>,
    /// The block that new entries go to.
    open: usize,
    /// Of the entries and the index together.
    max_blocks: usize,
    /// How many times a full shard has been asked to admit a row.
    draws: u64,
    hasher: RandomState,
    arena: Arc<Arena>,
}

impl Shard {
    /// Each `hash` that the shard is given must be `hasher`'s of the key.
    pub fn new(max_bytes: usize, hasher: RandomState, arena: Arc<Arena>) -> Self {
        let max_blocks = max_bytes.min(u32::MAX as usize) / BLOCK_BYTES;
        let (index, blocks, open, draws) = Default::default();
        Self { index, blocks, open, max_blocks, draws, hasher, arena }
    }

    pub fn clear(&mut self) {
        (self.index, self.blocks, self.open) = Default::default();
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        (self.max_blocks - self.free_blocks()) * BLOCK_BYTES
    }

    #[inline]
    pub fn get(&mut self, hash: u64, key: &[u8], revision: Revision) -> Option<&[u8]> {
        let place = self.find(hash, key)?;
        // A needless store would have the processor write the line back to memory.
        if *self.usage(place) != READ {
            *self.usage(place) = READ;
        }
        let entry = self.entry(place);
        (entry.revision <= revision).then_some(entry.row)
    }

    fn free_blocks(&self) -> usize {
        self.max_blocks - self.blocks.len() - self.index.blocks()
    }

    pub fn is_full(&self) -> bool {
        self.free_blocks() == 0
    }

    /// Whether a row that has just been missed is to be added.
    pub fn admits(&mut self) -> bool {
        if !self.is_full() {
            return true;
        }
        // Not every nth, which could always pass over a row that is read at a fixed period.
        self.draws += 1;
        let draw = self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        draw < u64::MAX / ADMISSION_ODDS
    }

    /// Keeps the row if there is room, or if one sweep makes some.
    pub fn add(&mut self, hash: u64, key: &[u8], row: &[u8], revision: Revision) {
        let entry = Entry { revision, key, row };
        if entry.len() > LARGEST_ENTRY || self.find(hash, key).is_some() {
            return;
        }
        if self.index.is_full() {
            self.grow_index();
        }
        if !self.has_room(entry.len()) {
            self.open_next_block();
        }
        if self.index.is_full() || !self.has_room(entry.len()) {
            return;
        }
        let Entries { block, len } = &mut self.blocks[self.open];
        let offset = std::mem::replace(len, *len + entry.len());
        block[offset] = IDLE;
        entry.write(&mut block[offset..*len]);
        self.index.insert(hash, Place::new(self.open, offset).0);
    }

    /// Updates or removes the row, if it is cached.
    pub fn replace(&mut self, hash: u64, key: &[u8], row: Option<&[u8]>, revision: Revision) {
        let Some(place) = self.find(hash, key) else { return };
        match row {
            Some(row) if row.len() == self.entry(place).row.len() => {
                let (entry, (block, offset)) = (Entry { revision, key, row }, place.split());
                entry.write(&mut self.blocks[block].block[offset..][..entry.len()]);
            }
            _ => {
                self.index.relocate(hash, place.0, None);
                *self.usage(place) = REMOVED;
                row.into_iter().for_each(|row| self.add(hash, key, row, revision));
            }
        }
    }

    /// The bytes from `place` to the end of its block.
    #[inline]
    fn bytes_from(&self, place: Place) -> &[u8] {
        let (block, offset) = place.split();
        &self.blocks[block].block[offset..]
    }

    #[inline]
    fn entry(&self, place: Place) -> Entry<'_> {
        Entry::parse(self.bytes_from(place))
    }

    #[inline]
    fn prefetch(&self, place: Place) {
        let bytes = self.bytes_from(place);
        prefetch(&bytes[..bytes.len().min(PREFETCH_BYTES)]);
    }

    #[inline]
    fn find(&self, hash: u64, key: &[u8]) -> Option<Place> {
        let has_key = |place| {
            self.prefetch(Place(place));
            self.entry(Place(place)).key == key
        };
        self.index.find(hash, has_key).map(Place)
    }

    #[inline]
    fn usage(&mut self, place: Place) -> &mut u8 {
        let (block, offset) = place.split();
        &mut self.blocks[block].block[offset]
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.blocks.get(self.open).is_some_and(|block| block.len + bytes <= BLOCK_BYTES)
    }

    fn new_block(&self) -> Option<Block> {
        if self.is_full() { None } else { self.arena.take() }
    }

    fn open_next_block(&mut self) {
        if let Some(block) = self.new_block() {
            self.open = self.blocks.len();
            self.blocks.push(Entries { block, len: 0 });
        } else if !self.blocks.is_empty() {
            self.open = (self.open + 1) % self.blocks.len();
            self.sweep(self.open);
        }
    }

    /// Doubles the index. If the shard has no other room for that, its last entries make way.
    fn grow_index(&mut self) {
        let wanted = self.index.blocks().max(1);
        let new = (0..wanted.min(self.free_blocks())).map_while(|_| self.arena.take());
        let mut taken = Vec::from_iter(new);
        let Some(kept) = self.blocks.len().checked_sub(wanted - taken.len()) else { return };
        taken.extend(self.blocks.drain(kept..).map(|entries| entries.block));
        self.index.clear_and_grow(taken);
        for (number, Entries { block, len }) in self.blocks.iter().enumerate() {
            let mut offset = 0;
            while offset < *len {
                let entry = Entry::parse(&block[offset..]);
                if block[offset] != REMOVED {
                    self.index
                        .insert(self.hasher.hash_one(entry.key), Place::new(number, offset).0);
                }
                offset += entry.len();
            }
        }
    }

    /// Moves the entries that have been read to the block's start, and forgets the others.
    fn sweep(&mut self, number: usize) {
        let (Entries { block, len }, mut next, mut kept) = (&mut self.blocks[number], 0, 0);
        while next < *len {
            let (from, to) = (Place::new(number, next).0, Place::new(number, kept).0);
            let entry = Entry::parse(&block[next..]);
            let (bytes, hash) = (entry.len(), self.hasher.hash_one(entry.key));
            match block[next] {
                REMOVED => {}
                READ => {
                    block.copy_within(next..next + bytes, kept);
                    self.index.relocate(hash, from, Some(to));
                    block[kept] = IDLE;
                    kept += bytes;
                }
                _ => self.index.relocate(hash, from, None),
            }
            next += bytes;
        }
        *len = kept;
    }
}
