//! A write buffer: the newest rows, in a hash table that is sorted only when something needs order.
//!
//! A memtable keeps its keys sorted as they come, which costs each write a search and its cache
//! misses. Most rows are never scanned while they are this new, so here a write only appends an entry
//! and notes it in a hash table. Entries are never removed, and each links to the one that it
//! replaces. So the buffer as it stood after any write is just a count of entries: a [`BufferView`].
//!
//! Each table's keys are sorted apart. Those of users' data wait for a scan, which has a thread of its
//! own. The other tables are also scanned by threads that must not stall, so the writer sorts them
//! in small steps.

mod sort;

use std::hash::BuildHasher;
use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use foldhash::fast::RandomState;
use foreshore_model::prefetch;
use foreshore_state::{Direction, Edit, KeyRange, Table};
use hashbrown::HashTable;
use hashbrown::hash_table::Entry::{Occupied, Vacant};
use parking_lot::{Mutex, MutexGuard, RwLock};

pub use self::sort::{Run, merge};
use self::sort::{SortedKeys, sorted_by_key};

/// What an entry takes beyond its key and row: itself, its slot, and its place once it is sorted.
const ENTRY_OVERHEAD: usize = 80;
/// Readers wait for a writer to index this many entries at most.
const ENTRIES_PER_LOCK: usize = 256;
/// How far ahead of a walk in key order its rows are prefetched.
const LOOKAHEAD: usize = 8;
/// The writer sorts a table's keys this many at a time, unless it is one of [`SORTED_BY_SCANS`].
const KEYS_PER_SORT: usize = 2048;
const SORTED_BY_SCANS: [Table; 3] = [Table::Item, Table::Chunk, Table::Field];
const TABLES: usize = 256;
const NONE: u32 = u32::MAX;

/// It counts no reference to its block, which would take two atomic operations for each row.
struct Entry {
    /// Where the key, and then the row, lie.
    block: u32,
    span: Range<u32>,
    key_len: u32,
    is_delete: bool,
    /// The numbers of the key's entries before and after this one, or [`NONE`].
    older: u32,
    newer: u32,
}

impl Entry {
    fn read<'a>(&self, blocks: &'a [Bytes]) -> Contents<'a> {
        let bytes = &blocks[self.block as usize][self.span.start as usize..self.span.end as usize];
        Contents { bytes, key_len: self.key_len, is_delete: self.is_delete }
    }
}

struct Contents<'a> {
    bytes: &'a [u8],
    key_len: u32,
    is_delete: bool,
}

impl Contents<'_> {
    fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len as usize]
    }

    fn row(&self) -> Option<&[u8]> {
        (!self.is_delete).then(|| &self.bytes[self.key_len as usize..])
    }
}

/// A key's newest entry. With the hash at hand, the table grows without reading any key.
#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    entry: u32,
}

/// The table wants bits at both ends.
fn widen(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

struct Index {
    /// Keys and rows, end to end.
    blocks: Vec<Bytes>,
    entries: Vec<Entry>,
    slots: HashTable<Slot>,
    /// By table, the first entry of each key.
    keys: Vec<Vec<u32>>,
    clears: Vec<KeyRange>,
}

impl Index {
    /// Returns the entry's table, if it is time for the writer to sort that.
    fn push(&mut self, hash: u32, key: &[u8], mut entry: Entry) -> Option<usize> {
        let number = self.entries.len() as u32;
        let is_key = |it: &Slot| {
            it.hash == hash && self.entries[it.entry as usize].read(&self.blocks).key() == key
        };
        let to_sort = match self.slots.entry(widen(hash), is_key, |slot| widen(slot.hash)) {
            Occupied(slot) => {
                entry.older = std::mem::replace(&mut slot.into_mut().entry, number);
                self.entries[entry.older as usize].newer = number;
                None
            }
            Vacant(slot) => {
                slot.insert(Slot { hash, entry: number });
                let table = table_of(key);
                self.keys[table].push(number);
                let is_due = self.keys[table].len().is_multiple_of(KEYS_PER_SORT)
                    && !SORTED_BY_SCANS.iter().any(|it| it.holds(key));
                is_due.then_some(table)
            }
        };
        self.entries.push(entry);
        to_sort
    }

    fn read(&self, number: u32) -> Contents<'_> {
        self.entries[number as usize].read(&self.blocks)
    }

    /// The last entry of each key among those that lead from one length to another.
    fn last_within(&self, span: &Range<Length>) -> impl Iterator<Item = &Entry> {
        let (start, end) = (span.start.entries, span.end.entries);
        self.entries[start as usize..end as usize].iter().filter(move |entry| entry.newer >= end)
    }
}

fn table_of(key: &[u8]) -> usize {
    key.first().map_or(0, |table| usize::from(*table))
}

struct Buffer {
    /// Only a write locks it for writing. A drain holds it for long, and must hold up no reader.
    index: RwLock<Index>,
    /// By table. Each is locked before the index.
    sorted: Vec<Mutex<SortedKeys>>,
    hasher: RandomState,
}

impl Buffer {
    fn hash(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    /// All the keys of a table, once the newest have been sorted in.
    fn sorted(&self, table: usize) -> MutexGuard<'_, SortedKeys> {
        let (mut sorted, mut keys) = (self.sorted[table].lock(), Vec::new());
        let count = self.index.read().keys[table].len();
        for start in (sorted.len()..count).step_by(ENTRIES_PER_LOCK) {
            let index = self.index.read();
            let numbers = index.keys[table][start..count].iter().take(ENTRIES_PER_LOCK);
            let entries = numbers.map(|number| &index.entries[*number as usize]);
            keys.extend(entries.map(|entry| {
                index.blocks[entry.block as usize].slice_ref(entry.read(&index.blocks).key())
            }));
        }
        sorted.add(keys);
        sorted
    }
}

/// How much had been written to a buffer at some moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Length {
    entries: u32,
    clears: usize,
}

/// A change, as RocksDB is to be given it.
pub enum Change<'a> {
    Row(&'a [u8], Option<&'a [u8]>),
    Clear(&'a KeyRange),
}

/// A buffer as it stood after some write. Only the newest view of a buffer may be written to.
#[derive(Clone)]
pub struct BufferView {
    buffer: Arc<Buffer>,
    length: Length,
    bytes: usize,
    /// The ranges in which the layers below are hidden, ascending and disjoint.
    cleared: Arc<[KeyRange]>,
}

impl BufferView {
    /// An empty buffer, with room for about as many entries as `previous` has.
    pub fn after(previous: Option<&Self>) -> Self {
        let expected = previous.map_or(0, |it| it.length.entries as usize);
        let index = Index {
            blocks: Vec::new(),
            entries: Vec::with_capacity(expected + expected / 8),
            slots: HashTable::with_capacity(expected),
            keys: vec![Vec::new(); TABLES],
            clears: Vec::new(),
        };
        let sorted = (0..TABLES).map(|_| Mutex::default()).collect();
        let buffer = Buffer { index: RwLock::new(index), sorted, hasher: RandomState::default() };
        let (length, cleared) = Default::default();
        Self { buffer: Arc::new(buffer), length, bytes: 0, cleared }
    }

    pub fn length(&self) -> Length {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == Length::default()
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn cleared(&self) -> &[KeyRange] {
        &self.cleared
    }

    pub fn write(&mut self, edits: &[Edit]) {
        for edits in edits.split_inclusive(|edit| matches!(edit, Edit::Clear(_))) {
            edits.chunks(ENTRIES_PER_LOCK).for_each(|edits| self.append(edits));
            if let Some(Edit::Clear(range)) = edits.last() {
                self.clear(range);
            }
        }
    }

    /// The rows are copied, since an edit's may be slices of something much larger.
    fn append(&mut self, edits: &[Edit]) {
        let rows = edits.iter().filter_map(|edit| match edit {
            Edit::Put(key, row) => Some((&key[..], Some(&row[..]))),
            Edit::Delete(key) => Some((&key[..], None)),
            Edit::Clear(_) => None,
        });
        let bytes = rows.clone().map(|(key, row)| key.len() + row.map_or(0, <[u8]>::len)).sum();
        let mut copy = BytesMut::with_capacity(bytes);
        for (key, row) in rows.clone() {
            copy.extend_from_slice(key);
            copy.extend_from_slice(row.unwrap_or_default());
        }
        let mut index = self.buffer.index.write();
        let (block, mut end, mut to_sort) = (index.blocks.len() as u32, 0, Vec::new());
        index.blocks.push(copy.freeze());
        for (key, row) in rows {
            let start = end;
            end += (key.len() + row.map_or(0, <[u8]>::len)) as u32;
            let entry = Entry {
                block,
                span: start..end,
                key_len: key.len() as u32,
                is_delete: row.is_none(),
                older: NONE,
                newer: NONE,
            };
            to_sort.extend(index.push(self.buffer.hash(key), key, entry));
        }
        self.length.entries = index.entries.len() as u32;
        self.bytes += size_of::<Bytes>() + bytes + edits.len() * ENTRY_OVERHEAD;
        drop(index);
        to_sort.into_iter().for_each(|table| drop(self.buffer.sorted(table)));
    }

    /// Deletes the buffer's own rows one by one, so that only the layers below need the range.
    fn clear(&mut self, range: &KeyRange) {
        if range.is_empty() {
            return;
        }
        let keys = merge(self.runs(range), Direction::Forward);
        let live = keys.filter(|key| self.get(key, |_| ()).flatten().is_some());
        let deletes = Vec::from_iter(live.map(Edit::Delete));
        self.write(&deletes);
        self.buffer.index.write().clears.push(range.clone());
        self.length.clears += 1;
        self.cleared = union(self.cleared.iter().chain([range])).into();
    }

    /// None if the layers below have to be asked. Otherwise what `read` makes of the row, if any.
    pub fn get<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Option<Option<T>> {
        let (hash, index) = (self.buffer.hash(key), self.buffer.index.read());
        let is_key = |it: &Slot| it.hash == hash && index.read(it.entry).key() == key;
        let mut number = index.slots.find(widen(hash), is_key).map_or(NONE, |slot| slot.entry);
        while number != NONE {
            if number < self.length.entries {
                return Some(index.read(number).row().map(read));
            }
            number = index.entries[number as usize].older;
        }
        self.cleared.iter().any(|it| it.start <= key && key < it.end).then_some(None)
    }

    /// The keys in `range` that have an entry, in this view or a later one. No two runs share a key.
    pub fn runs(&self, range: &KeyRange) -> Vec<Run> {
        let mut runs = Vec::new();
        let tables = (table_of(&range.start)..TABLES).take_while(|it| [*it as u8][..] < range.end);
        for table in tables {
            runs.extend(self.buffer.sorted(table).within(range));
        }
        runs
    }

    /// Gives `each` the changes that lead from one length to another: the clears, and then the last
    /// row of each key, in key order. The buffer must be one that is written no more.
    pub fn changes(&self, span: Range<Length>, mut each: impl FnMut(Change)) {
        let index = self.buffer.index.read();
        let clears = union(&index.clears[span.start.clears..span.end.clears]);
        clears.iter().for_each(|range| each(Change::Clear(range)));

        let last = index.last_within(&span).map(|entry| entry.read(&index.blocks));
        let sorted = sorted_by_key(last, |entry| entry.key());
        for (at, entry) in sorted.iter().enumerate() {
            if let Some(later) = sorted.get(at + LOOKAHEAD) {
                prefetch(&later.bytes[..later.bytes.len().min(256)]);
            }
            each(Change::Row(entry.key(), entry.row()));
        }
    }

    /// The bytes of the keys and rows that [`Self::changes`] gives, and how many rows.
    pub fn size_of_changes(&self, span: Range<Length>) -> (usize, usize) {
        let index = self.buffer.index.read();
        let last = index.last_within(&span);
        last.fold((0, 0), |(bytes, rows), entry| (bytes + entry.span.len(), rows + 1))
    }
}

/// The same keys as `ranges`, none of which is empty, as ascending disjoint ranges.
fn union<'a>(ranges: impl IntoIterator<Item = &'a KeyRange>) -> Vec<KeyRange> {
    let mut ranges = Vec::from_iter(ranges.into_iter().cloned());
    ranges.sort_by(|a, b| a.start.cmp(&b.start));
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches && next.end > kept.end {
            kept.end = take(&mut next.end);
        }
        touches
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer_of(table: Table, keys: u64) -> BufferView {
        let mut buffer = BufferView::after(None);
        buffer
            .write(&Vec::from_iter((0..keys).map(|n| Edit::Put(table.numbered(n), "row".into()))));
        buffer
    }

    #[test]
    fn a_scan_and_a_get_do_not_wait_for_a_drain() {
        let buffer = buffer_of(Table::Item, 1);
        let mut scanned = 0;
        buffer.changes(Length::default()..buffer.length(), |_| {
            scanned += merge(buffer.runs(&Table::Item.range()), Direction::Forward).count();
            assert_eq!(buffer.get(&Table::Item.numbered(0), <[u8]>::len), Some(Some(3)));
        });
        assert_eq!(scanned, 1);
    }

    #[test]
    fn the_writer_sorts_outcomes_and_leaves_items_to_scans() {
        for (table, sorted) in [(Table::Outcome, 2 * KEYS_PER_SORT), (Table::Item, 0)] {
            let view = buffer_of(table, 2 * KEYS_PER_SORT as u64 + 1_000);
            assert_eq!(view.buffer.sorted[table as usize].lock().len(), sorted);
        }
    }
}
