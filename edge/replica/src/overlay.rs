//! Overlays that index the log.
//!
//! Every row that an edge has yet to flush is in its log already. So an overlay holds only each
//! row's key and its [`Location`] there, and takes about a hundred bytes a row whatever the row's
//! size. The newest records are also kept in memory. That spares most reads the system call, and
//! lets the replica read what it has appended and not yet synced.
//!
//! There are two kinds of [`Index`]: a memtable for replicated rows, and a persistent tree for the
//! edge's own.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::{ControlFlow, Deref};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{
    Direction, KeyRange, Row, RowVisitor, SharedOverlay, Snapshot, join, join_in_place,
};
use foreshore_storage::log::{Address, Reader};
use parking_lot::RwLock;

/// With its length and the enum's tag, a key of this size takes 40 bytes.
const INLINE_KEY_BYTES: usize = 38;
/// What a row takes in an index: up to 64 bytes, in tree nodes that are from half to wholly full.
pub(crate) const INDEX_ENTRY_BYTES: usize = 112;
/// What a record takes in memory beyond its bytes.
const RECENT_ENTRY_BYTES: usize = 128;

/// The location of each row by its key, with `None` for a removed one.
pub(crate) trait Index {
    /// None if the index says nothing of this key.
    fn entry(&self, key: &[u8]) -> Option<Option<Location>>;

    fn entries(
        &self,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = (Key, Option<Location>)>;
}

/// The index of the edge's own rows. Unlike a memtable, it shrinks when they are removed.
pub(crate) type RowIndex = SharedOverlay<Key, Location>;

impl Index for RowIndex {
    fn entry(&self, key: &[u8]) -> Option<Option<Location>> {
        self.get(key).copied()
    }

    fn entries(
        &self,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = (Key, Option<Location>)> {
        direction.walk(within(self, &range)).map(|(key, entry)| (key.clone(), *entry))
    }
}

/// A copy of a key. A short one lies in the tree's node, which is then searched and copied without
/// following pointers.
#[derive(Clone)]
pub(crate) enum Key {
    Inline(u8, [u8; INLINE_KEY_BYTES]),
    Shared(Arc<[u8]>),
}

impl Key {
    pub fn new(key: &[u8]) -> Self {
        let mut inline = [0; INLINE_KEY_BYTES];
        let Some(used) = inline.get_mut(..key.len()) else { return Self::Shared(key.into()) };
        used.copy_from_slice(key);
        Self::Inline(key.len() as u8, inline)
    }

    pub fn to_bytes(&self) -> Bytes {
        Bytes::copy_from_slice(self)
    }

    /// The memory that an index takes for a row with this key.
    pub fn weight(&self) -> usize {
        match self {
            Self::Inline(..) => INDEX_ENTRY_BYTES,
            Self::Shared(key) => INDEX_ENTRY_BYTES + 2 * size_of::<usize>() + key.len(),
        }
    }
}

impl Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            // Both are padded with zeros, so neither need be cut to its length.
            (Self::Inline(len, bytes), Self::Inline(other_len, other_bytes)) => {
                match <[u8]>::cmp(bytes, other_bytes) {
                    Ordering::Equal => len.cmp(other_len),
                    unequal => unequal,
                }
            }
            _ => (**self).cmp(other),
        }
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Key {}

/// Where a row lies within a record. It has its own checksum, so that reading one row of a large
/// batch does not mean reading them all.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    address: NonZeroU64,
    len: u32,
    checksum: u32,
}

impl Location {
    pub fn new(address: Address, row: &[u8]) -> Self {
        let address = NonZeroU64::new(address).expect("a record's header comes first");
        Self { address, len: row.len() as u32, checksum: crc32fast::hash(row) }
    }

    pub fn address(self) -> Address {
        self.address.get()
    }

    pub fn bytes(self) -> usize {
        self.len as usize
    }
}

/// The entries of `index` in `range`.
pub(crate) fn within<'a>(
    index: &'a RowIndex,
    range: &KeyRange,
) -> impl DoubleEndedIterator<Item = (&'a Key, &'a Option<Location>)> + use<'a> {
    let keys = (!range.is_empty() && !index.is_empty())
        .then(|| Key::new(&range.start)..Key::new(&range.end));
    keys.map(|keys| index.range(keys)).into_iter().flatten()
}

/// The newest batches and rows, in the order of their addresses.
#[derive(Default)]
pub(crate) struct RecentRecords {
    records: VecDeque<(Address, Bytes)>,
    bytes: usize,
}

impl RecentRecords {
    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push(&mut self, address: Address, bytes: Bytes) {
        self.bytes += bytes.len() + RECENT_ENTRY_BYTES;
        self.records.push_back((address, bytes));
    }

    pub fn pop_oldest(&mut self) -> Option<Bytes> {
        let (_, oldest) = self.records.pop_front()?;
        self.bytes -= oldest.len() + RECENT_ENTRY_BYTES;
        Some(oldest)
    }

    fn get(&self, address: Address, len: usize) -> Option<Bytes> {
        self.records.front().filter(|(oldest, _)| *oldest <= address)?;
        let later = self.records.partition_point(|(start, _)| *start <= address);
        let (start, bytes) = &self.records[later - 1];
        let row = bytes.get(usize::try_from(address - start).ok()?..)?.get(..len)?;
        Some(bytes.slice_ref(row))
    }
}

/// Reads rows by their locations. It is cloned in constant time.
#[derive(Clone, Default)]
pub(crate) struct RowReader {
    pub synced: Reader,
    /// Shared by the clones, so that an old one keeps no record in memory. All that are not yet
    /// synced are among them, so a clone that is to read those must not outlast their sync.
    pub recent: Arc<RwLock<RecentRecords>>,
}

impl RowReader {
    /// The result is a copy, so whoever keeps it keeps no batch alive.
    pub fn read(&self, location: Location) -> Result<Bytes> {
        let (address, len) = (location.address(), location.bytes());
        if len == 0 {
            return Ok(Bytes::new());
        }
        let in_memory = self.recent.read().get(address, len);
        match in_memory {
            Some(row) => Ok(Bytes::copy_from_slice(&row)),
            None => self.read_synced(location),
        }
    }

    /// Reads a row from the disk, even if it is in memory. It must be synced, and not empty.
    pub fn read_synced(&self, Location { address, len, checksum }: Location) -> Result<Bytes> {
        self.synced.read_part(address.get(), len as usize, checksum)
    }

    /// None for a removed row.
    pub fn read_entry(&self, entry: Option<Location>) -> Result<Option<Bytes>> {
        entry.map(|location| self.read(location)).transpose()
    }

    /// Scans the rows of `index` on top of `older`, which is a scan of the same range.
    pub fn scan_over(
        &self,
        index: &impl Index,
        older: impl Iterator<Item = Result<Row>>,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Result<Row>> {
        let newer = index.entries(range, direction).map(|(key, at)| (key.to_bytes(), at));
        join(older, newer, direction).filter_map(|joined| {
            let row = joined.and_then(|(key, older, newer)| {
                let row = newer.map_or(Ok(older), |entry| self.read_entry(entry))?;
                Ok(row.map(|row| (key, row)))
            });
            row.transpose()
        })
    }

    /// As [`Self::scan_over`], forwards, for rows that are only lent.
    fn visit_over(
        &self,
        index: &impl Index,
        older: impl FnOnce(&mut RowVisitor) -> Result<()>,
        range: KeyRange,
        visit: &mut RowVisitor,
    ) -> Result<()> {
        let mut newer = index.entries(range, Direction::Forward).peekable();
        if newer.peek().is_none() {
            return older(visit);
        }
        join_in_place(older, newer, |key, older, newer| match (newer, older) {
            (Some(Some(location)), _) => visit(key, &self.read(location)?),
            (None, Some(row)) => visit(key, row),
            _ => Ok(ControlFlow::Continue(())),
        })
    }
}

/// From the top: the newest rows, the rows that are being flushed, and the file that both go to.
#[derive(Clone)]
pub(crate) struct Levels<I, F> {
    pub fresh: I,
    pub flushing: I,
    pub file: Option<F>,
}

impl<I: Index, F: Snapshot> Levels<I, F> {
    pub fn get(&self, reader: &RowReader, key: &[u8]) -> Result<Option<Bytes>> {
        match self.fresh.entry(key).or_else(|| self.flushing.entry(key)) {
            Some(entry) => reader.read_entry(entry),
            None => self.file.as_ref().map_or(Ok(None), |file| file.get(key)),
        }
    }

    pub fn scan(
        &self,
        reader: &RowReader,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Result<Row>> {
        let mut stored = self.file.as_ref().map(|file| file.scan(range.clone(), direction));
        let stored = std::iter::from_fn(move || stored.as_mut()?.next());
        let older = reader.scan_over(&self.flushing, stored, range.clone(), direction);
        reader.scan_over(&self.fresh, older, range, direction)
    }

    pub fn visit(&self, reader: &RowReader, range: KeyRange, visit: &mut RowVisitor) -> Result<()> {
        let stored = |rows: &mut RowVisitor| {
            self.file.as_ref().map_or(Ok(()), |file| file.visit(range.clone(), rows))
        };
        let older =
            |rows: &mut RowVisitor| reader.visit_over(&self.flushing, stored, range.clone(), rows);
        reader.visit_over(&self.fresh, older, range.clone(), visit)
    }
}
