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

use foldhash::fast::RandomState;
use foreshore_model::prefetch;
use hashbrown::HashTable;

const BLOCK_BYTES: usize = 32 << 10;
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
    fn at(blocks: &'a [Vec<u8>], place: Place) -> Self {
        let (block, offset) = place.split();
        let (header, rest) =
            blocks[block][offset..].split_first_chunk::<HEADER>().expect("an entry starts here");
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

/// Brings the likeliest entry for each hash into the processor's cache. No load
/// depends on an earlier turn's, so their misses overlap.
pub(super) fn prefetch_rows(wanted: &[(impl Deref<Target = Shard>, u64)]) {
    for (shard, hash) in wanted {
        if let Some((block, offset)) = shard.places.iter_hash(*hash).next().map(|it| it.split()) {
            let bytes = &shard.blocks[block][offset..];
            prefetch(&bytes[..bytes.len().min(PREFETCH_BYTES)]);
        }
    }
}

pub(super) struct Shard {
    places: HashTable<Place>,
    blocks: Vec<Vec<u8>>,
    /// The block that new entries go to.
    open: usize,
    max_bytes: usize,
    /// How many times a full shard has been asked to admit a row.
    draws: u64,
    hasher: RandomState,
}

impl Shard {
    /// Each `hash` that the shard is given must be `hasher`'s of the key.
    pub fn new(max_bytes: usize, hasher: RandomState) -> Self {
        let max_bytes = max_bytes.min(u32::MAX as usize);
        Self { places: HashTable::new(), blocks: Vec::new(), open: 0, max_bytes, draws: 0, hasher }
    }

    pub fn clear(&mut self) {
        (self.places, self.blocks, self.open) = Default::default();
    }

    pub fn bytes(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES + self.places.allocation_size()
    }

    pub fn get(&mut self, hash: u64, key: &[u8], revision: Revision) -> Option<&[u8]> {
        let place = *self.places.find(hash, |place| {
            let (block, offset) = place.split();
            let bytes = &self.blocks[block][offset..];
            prefetch(&bytes[..bytes.len().min(PREFETCH_BYTES)]);
            Entry::at(&self.blocks, *place).key == key
        })?;
        // A needless store would have the processor write the line back to memory.
        if *self.usage(place) != READ {
            *self.usage(place) = READ;
        }
        let entry = Entry::at(&self.blocks, place);
        (entry.revision <= revision).then_some(entry.row)
    }

    pub fn is_full(&self) -> bool {
        self.bytes() + BLOCK_BYTES > self.max_bytes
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
        if !self.has_room(entry.len()) {
            self.open_next_block();
        }
        if !self.has_room(entry.len()) {
            return;
        }
        let block = &mut self.blocks[self.open];
        let offset = block.len();
        block.resize(offset + entry.len(), IDLE);
        entry.write(&mut block[offset..]);
        let rehash = |place: &Place| self.hasher.hash_one(Entry::at(&self.blocks, *place).key);
        self.places.insert_unique(hash, Place::new(self.open, offset), rehash);
    }

    /// Updates or removes the row, if it is cached.
    pub fn replace(&mut self, hash: u64, key: &[u8], row: Option<&[u8]>, revision: Revision) {
        let Some(place) = self.find(hash, key) else { return };
        match row {
            Some(row) if row.len() == Entry::at(&self.blocks, place).row.len() => {
                let (entry, (block, offset)) = (Entry { revision, key, row }, place.split());
                entry.write(&mut self.blocks[block][offset..][..entry.len()]);
            }
            _ => {
                self.relocate(hash, place, None);
                *self.usage(place) = REMOVED;
                row.into_iter().for_each(|row| self.add(hash, key, row, revision));
            }
        }
    }

    fn find(&self, hash: u64, key: &[u8]) -> Option<Place> {
        self.places.find(hash, |place| Entry::at(&self.blocks, *place).key == key).copied()
    }

    fn usage(&mut self, place: Place) -> &mut u8 {
        let (block, offset) = place.split();
        &mut self.blocks[block][offset]
    }

    fn relocate(&mut self, hash: u64, from: Place, to: Option<Place>) {
        let listed = self.places.find_entry(hash, |place| *place == from);
        match (listed, to) {
            (Ok(listed), Some(to)) => *listed.into_mut() = to,
            (Ok(listed), None) => drop(listed.remove()),
            (Err(_), _) => unreachable!("an entry is in the table until it is removed"),
        }
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.blocks.get(self.open).is_some_and(|block| block.len() + bytes <= BLOCK_BYTES)
    }

    fn open_next_block(&mut self) {
        // The table grows by doubling, and may have just taken the room of some blocks.
        while self.bytes() > self.max_bytes && !self.blocks.is_empty() {
            self.sweep(self.blocks.len() - 1, |_| false);
            self.blocks.pop();
        }
        if !self.is_full() {
            self.open = self.blocks.len();
            self.blocks.push(Vec::with_capacity(BLOCK_BYTES));
        } else if !self.blocks.is_empty() {
            self.open = (self.open + 1) % self.blocks.len();
            self.sweep(self.open, |usage| usage == READ);
        }
    }

    /// Moves the entries that stay to the block's start, and forgets the others.
    fn sweep(&mut self, block: usize, stays: impl Fn(u8) -> bool) {
        let (mut next, mut kept) = (0, 0);
        while next < self.blocks[block].len() {
            let (from, to) = (Place::new(block, next), Place::new(block, kept));
            let entry = Entry::at(&self.blocks, from);
            let (len, hash) = (entry.len(), self.hasher.hash_one(entry.key));
            match *self.usage(from) {
                REMOVED => {}
                usage if stays(usage) => {
                    self.blocks[block].copy_within(next..next + len, kept);
                    self.relocate(hash, from, Some(to));
                    *self.usage(to) = IDLE;
                    kept += len;
                }
                _ => self.relocate(hash, from, None),
            }
            next += len;
        }
        self.blocks[block].truncate(kept);
    }
}
