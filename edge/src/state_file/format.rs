//! The parts of redb's file format (version 3) that checking and searching a page need.
//!
//! A redb file is a Merkle tree. Its header points to two trees of table definitions, one for the
//! user's tables and one for redb's own. A definition points to its table's root, and a branch to
//! its children. Every pointer includes the checksum of the page that it points to.
//!
//! ```text
//! branch   2, pad, count (2), pad (4), child checksums (16 each), child numbers (8 each),
//!          key ends (4 each), keys
//! leaf     1, pad, count (2), key ends (4 each), value ends (4 each), keys, values
//! ```
//!
//! Numbers are little-endian. A branch has one child more than it has keys, and each key is at
//! least as great as every key under the child before it. Keys or values of a fixed width have no
//! list of ends. A value in the table of rows ends with a checksum that is Foreshore's own.

use std::io;

use foreshore_model::sort_by;
use twox_hash::XxHash3_128;

/// A page is this long, or this times a power of two.
pub const PAGE: usize = 4096;
pub const HEADER_BYTES: usize = 320;

const VERSION: u8 = 3;
const LEAF: u8 = 1;
const BRANCH: u8 = 2;
const CHECKSUM_BYTES: usize = 16;

pub type Checksum = [u8; CHECKSUM_BYTES];

fn checksum(bytes: &[u8]) -> Checksum {
    XxHash3_128::oneshot(bytes).to_le_bytes()
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn length(bytes: &[u8], at: usize) -> Option<usize> {
    array(bytes, at).map(|length| u32::from_le_bytes(length) as usize)
}

pub fn corrupt(how: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how.into())
}

/// The row as it is stored: followed by the CRC of its key and itself.
pub fn with_checksum<'a>(key: &[u8], row: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    buffer.extend_from_slice(key);
    buffer.extend_from_slice(row);
    buffer.extend(crc32fast::hash(buffer).to_le_bytes());
    &buffer[key.len()..]
}

/// The reverse of [`with_checksum`]. None if the checksum is wrong.
pub fn without_checksum<'a>(key: &[u8], stored: &'a [u8]) -> Option<&'a [u8]> {
    let (row, checksum) = stored.split_last_chunk()?;
    let mut crc = crc32fast::Hasher::new();
    crc.update(key);
    crc.update(row);
    (crc.finalize().to_le_bytes() == *checksum).then_some(row)
}

/// Where a page is, and what it must hash to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pointer {
    /// From the top: the size's exponent in 5 bits, 19 unused, the region in 20, the index in 20.
    number: u64,
    pub checksum: Checksum,
}

impl Pointer {
    /// The root of a tree, which is empty if the byte at `flag` is zero.
    fn root(bytes: &[u8], flag: usize, at: usize) -> Option<Self> {
        let (number, checksum) = (u64::from_le_bytes(array(bytes, at)?), array(bytes, at + 8)?);
        (bytes[flag] != 0).then_some(Self { number, checksum })
    }

    pub fn offset(self) -> u64 {
        const MASK: u64 = (1 << 20) - 1;
        let order = self.number >> 59;
        let (region, index) = (self.number >> 20 & MASK, self.number & MASK >> order);
        // The header has the first page.
        (1 + (region << 20) + (index << order)) * PAGE as u64
    }

    pub fn size(self) -> usize {
        PAGE << (self.number >> 59)
    }
}

/// The trees of table definitions, as of the last commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Commit {
    pub user_tables: Option<Pointer>,
    pub system_tables: Option<Pointer>,
    transaction: u64,
}

impl Commit {
    /// The header has two slots for commits, and a bit that says which is the last.
    pub fn last(header: &[u8; HEADER_BYTES]) -> io::Result<Self> {
        Self::in_slot(header, header[9] & 1)
    }

    /// The commits in both slots, unless they are damaged. The newer is first.
    pub fn readable(header: &[u8; HEADER_BYTES]) -> Vec<Self> {
        let mut commits = Vec::from_iter((0..2).flat_map(|slot| Self::in_slot(header, slot)));
        sort_by(&mut commits, |a, b| b.transaction.cmp(&a.transaction));
        commits
    }

    fn in_slot(header: &[u8; HEADER_BYTES], slot: u8) -> io::Result<Self> {
        let slot = &header[64 + 128 * usize::from(slot)..][..128];
        let (fields, stored) = slot.split_at(slot.len() - CHECKSUM_BYTES);
        if checksum(fields) != stored {
            return Err(corrupt("its header fails its checksum"));
        }
        if fields[0] != VERSION {
            return Err(io::Error::other(format!("redb's format {} is unknown", fields[0])));
        }
        let (user_tables, system_tables) = (Pointer::root(slot, 1, 8), Pointer::root(slot, 2, 40));
        let transaction = array(slot, 104).map_or(0, u64::from_le_bytes);
        Ok(Self { user_tables, system_tables, transaction })
    }
}

/// The lengths of a table's keys and values, where they are fixed.
#[derive(Clone, Copy, Default)]
pub struct Widths {
    key: Option<usize>,
    value: Option<usize>,
}

/// A value in a tree of table definitions.
pub struct Definition {
    pub root: Option<Pointer>,
    pub widths: Widths,
}

impl Definition {
    /// As much of one as is parsed.
    pub const BYTES: usize = 52;

    pub fn parse(bytes: &[u8]) -> Self {
        let width = |flag: usize| length(bytes, flag + 1).filter(|_| bytes[flag] != 0);
        Self {
            root: Pointer::root(bytes, 9, 10),
            widths: Widths { key: width(42), value: width(47) },
        }
    }
}

/// A branch or a leaf. Its accessors may panic unless its checksum has been found right.
pub struct Page<B> {
    bytes: B,
    /// Where its unused end starts.
    end: usize,
    widths: Widths,
    /// How many keys it has.
    pub count: usize,
    /// Where the list of key ends starts, and where the keys do.
    key_ends: usize,
    keys: usize,
}

impl Page<&[u8]> {
    /// How long a page of rows says that it is. None if its `start` is too short to tell.
    pub fn used_bytes(start: &[u8]) -> Option<usize> {
        Page::parse_lists(start, Widths::default()).map(|page| page.end)
    }
}

impl Page<Vec<u8>> {
    pub fn heap_bytes(&self) -> usize {
        self.bytes.capacity()
    }
}

impl<B: AsRef<[u8]>> Page<B> {
    /// None if the page's lengths are impossible.
    pub fn parse(bytes: B, widths: Widths) -> Option<Self> {
        Self::parse_lists(bytes, widths).filter(|page| page.end <= page.bytes().len())
    }

    fn parse_lists(bytes: B, widths: Widths) -> Option<Self> {
        let count = usize::from(u16::from_le_bytes(array(bytes.as_ref(), 2)?));
        let ends = |width: Option<usize>| if width.is_some() { 0 } else { 4 * count };
        let (key_ends, value_ends) = match bytes.as_ref()[0] {
            _ if count == 0 => return None,
            LEAF => (4, ends(widths.value)),
            BRANCH => (8 + (CHECKSUM_BYTES + 8) * (count + 1), 0),
            _ => return None,
        };
        let keys = key_ends + ends(widths.key) + value_ends;
        bytes.as_ref().get(..keys)?;
        let page = Self { bytes, end: keys, widths, count, key_ends, keys };
        let end = if page.is_leaf() { page.value_start(count) } else { page.key_start(count) };
        Some(Self { end, ..page })
    }

    fn bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    pub fn borrowed(&self) -> Page<&[u8]> {
        let Self { end, widths, count, key_ends, keys, .. } = *self;
        Page { bytes: self.bytes(), end, widths, count, key_ends, keys }
    }

    pub fn checksum(&self) -> Checksum {
        checksum(&self.bytes()[..self.end])
    }

    pub fn is_leaf(&self) -> bool {
        self.bytes()[0] == LEAF
    }

    fn listed_end(&self, list: usize, index: usize) -> usize {
        length(self.bytes(), list + 4 * index).expect("the lists lie within the page")
    }

    fn key_start(&self, index: usize) -> usize {
        match (self.widths.key, index) {
            (Some(width), _) => self.keys + width * index,
            (None, 0) => self.keys,
            (None, _) => self.listed_end(self.key_ends, index - 1),
        }
    }

    fn value_start(&self, index: usize) -> usize {
        match (self.widths.value, index) {
            (Some(width), _) => self.key_start(self.count) + width * index,
            (None, 0) => self.key_start(self.count),
            (None, _) => self.listed_end(self.keys - 4 * self.count, index - 1),
        }
    }

    /// It does not panic, even in a damaged page.
    pub fn first_key(&self) -> Option<&[u8]> {
        self.bytes().get(self.keys..self.key_start(1))
    }

    pub fn key(&self, index: usize) -> &[u8] {
        &self.bytes()[self.key_start(index)..self.key_start(index + 1)]
    }

    /// Of a leaf.
    pub fn value(&self, index: usize) -> &[u8] {
        &self.bytes()[self.value_start(index)..self.value_start(index + 1)]
    }

    /// A key and its value in a leaf that may be damaged. None if their lengths are impossible.
    pub fn entry(&self, index: usize) -> Option<(&[u8], &[u8])> {
        let key = self.bytes().get(self.key_start(index)..self.key_start(index + 1))?;
        Some((key, self.bytes().get(self.value_start(index)..self.value_start(index + 1))?))
    }

    /// Of a branch.
    pub fn child(&self, index: usize) -> Pointer {
        let numbers = 8 + CHECKSUM_BYTES * (self.count + 1);
        let parts = array(self.bytes(), numbers + 8 * index)
            .zip(array(self.bytes(), 8 + CHECKSUM_BYTES * index));
        let (number, checksum) = parts.expect("the children lie within the page");
        Pointer { number: u64::from_le_bytes(number), checksum }
    }

    /// None, for a leaf.
    pub fn children(&self) -> impl Iterator<Item = Pointer> {
        (0..if self.is_leaf() { 0 } else { self.count + 1 }).map(|index| self.child(index))
    }

    /// How many of its keys are less than `key`. In a branch, that is the child to look under.
    pub fn position(&self, key: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            if self.key(middle) < key { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// The value that a leaf has for `key`.
    pub fn find(&self, key: &[u8]) -> Option<&[u8]> {
        let index = self.position(key);
        (index < self.count && self.key(index) == key).then(|| self.value(index))
    }
}
