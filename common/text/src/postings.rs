//! A posting list: the documents that have one term, in order, with where each has it.
//!
//! ```text
//! list    block..., header..., the number of postings (u32)
//! block   up to 128 records, then their positions, in as few bits as the block needs
//! record  document - the block's first, repeats so far in the block, the document's length
//! header  first and last document, the block's offset (u32 each), four bit widths (u8 each),
//!         the greatest frequency (u32), the least length for each of six frequencies (u16 each)
//! ```
//!
//! A document's *frequency* is how many times it has the term, and its *repeats* are one fewer.
//! Within a block every record has the same width and none depends on those before it, so a cursor
//! searches a block in place and never unpacks it.
//!
//! A header's frequencies and lengths are its *impacts*. They bound the score of every document in
//! the block, whatever the statistics of the search, so that a search can pass over the block.

use crate::bm25::{Score, Weight};

/// Where a cursor is once it has passed the last document.
pub(crate) const END: u32 = u32::MAX;

const BLOCK: usize = 128;
/// Frequencies from this one up share an impact.
const IMPACTS: usize = 6;

type Header = [u8; 32];

// The fields of a header, in units of four bytes.
const FIRST: usize = 0;
const LAST: usize = 1;
const OFFSET: usize = 2;
const WIDTHS: usize = 3;
const MAX_FREQUENCY: usize = 4;
const LENGTHS: usize = 5;

#[inline]
fn field(header: &Header, field: usize) -> u32 {
    u32::from_le_bytes(header.as_chunks::<4>().0[field])
}

/// The most that a document of this block can score.
fn bound(header: &Header, weight: Weight) -> Score {
    let lengths = header[4 * LENGTHS..].as_chunks::<2>().0.iter().map(|it| u16::from_le_bytes(*it));
    let frequencies = (1..IMPACTS as u32).chain([field(header, MAX_FREQUENCY)]);
    let impacts = frequencies.zip(lengths).filter(|(_, length)| *length > 0);
    impacts.map(|(frequency, length)| weight.score(frequency, length.into())).max().unwrap_or(0)
}

#[derive(Clone, Copy)]
pub(crate) struct Posting {
    pub document: u32,
    /// At least 1.
    pub frequency: u32,
    pub length: u32,
}

#[derive(Default)]
pub(crate) struct ListWriter {
    blocks: Vec<u8>,
    headers: Vec<u8>,
    count: u32,
    /// These two are of the block that is being filled.
    postings: Vec<Posting>,
    positions: Vec<u32>,
}

impl ListWriter {
    /// Documents must ascend. A list has a position for every occurrence, or has none at all.
    pub fn push(&mut self, posting: Posting, positions: impl IntoIterator<Item = u32>) {
        self.count += 1;
        self.postings.push(posting);
        self.positions.extend(positions);
        if self.postings.len() == BLOCK {
            self.close_block();
        }
    }

    /// Returns the list, which is no bytes if it is empty, and starts another.
    pub fn finish(&mut self) -> Vec<u8> {
        self.close_block();
        if self.count > 0 {
            self.blocks.append(&mut self.headers);
            self.blocks.extend(std::mem::take(&mut self.count).to_le_bytes());
        }
        std::mem::take(&mut self.blocks)
    }

    fn close_block(&mut self) {
        let Some(first) = self.postings.first().map(|it| it.document) else { return };
        let (mut last, mut repeats, mut max_frequency, mut max_length) = (first, 0, 0, 0);
        for posting in &self.postings {
            last = posting.document;
            repeats += posting.frequency - 1;
            max_frequency = max_frequency.max(posting.frequency);
            max_length = max_length.max(posting.length);
        }
        // A position takes at least a bit, so that a list's size bounds the work of reading it.
        let max_position = self.positions.iter().max().map_or(0, |it| (*it).max(1));
        let widths = [last - first, repeats, max_length, max_position]
            .map(|max| (u32::BITS - max.leading_zeros()) as u8);
        let offset = self.blocks.len() as u32;
        let fields = [first, last, offset, u32::from_le_bytes(widths), max_frequency];
        self.headers.extend(fields.into_iter().flat_map(u32::to_le_bytes));
        self.headers.extend(least_lengths(&self.postings).into_iter().flat_map(u16::to_le_bytes));

        let (mut bits, mut repeats) = (BitWriter { out: &mut self.blocks, held: 0, len: 0 }, 0);
        for Posting { document, frequency, length } in self.postings.drain(..) {
            repeats += frequency - 1;
            bits.push(document - first, widths[0]);
            bits.push(repeats, widths[1]);
            bits.push(length, widths[2]);
        }
        self.positions.drain(..).for_each(|position| bits.push(position, widths[3]));
        bits.finish();
    }
}

/// For each frequency, the least length of a document that has it. Zero if none has, or if one that
/// is no longer has a higher frequency.
fn least_lengths(postings: &[Posting]) -> [u16; IMPACTS] {
    let mut least = [u32::MAX; IMPACTS];
    for posting in postings {
        let least = &mut least[IMPACTS.min(posting.frequency as usize) - 1];
        *least = posting.length.clamp(1, u16::MAX.into()).min(*least);
    }
    let (mut kept, mut least_above) = ([0; IMPACTS], u32::MAX);
    for (kept, length) in kept.iter_mut().zip(least).rev() {
        if length < least_above {
            (*kept, least_above) = (length as u16, length);
        }
    }
    kept
}

struct BitWriter<'a> {
    out: &'a mut Vec<u8>,
    held: u64,
    len: u8,
}

impl BitWriter<'_> {
    #[inline]
    fn push(&mut self, value: u32, width: u8) {
        self.held |= u64::from(value) << self.len;
        self.len += width;
        if self.len >= 32 {
            self.out.extend((self.held as u32).to_le_bytes());
            (self.held, self.len) = (self.held >> 32, self.len - 32);
        }
    }

    fn finish(self) {
        self.out.extend_from_slice(&self.held.to_le_bytes()[..usize::from(self.len.div_ceil(8))]);
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct List<'a> {
    bytes: &'a [u8],
    headers: &'a [Header],
    count: u32,
}

impl<'a> List<'a> {
    /// Empty if the bytes are too few.
    pub fn new(bytes: &'a [u8]) -> Self {
        let Some((rest, count)) = bytes.split_last_chunk::<4>() else { return Self::default() };
        let count = u32::from_le_bytes(*count);
        let header_bytes = (count as usize).div_ceil(BLOCK) * size_of::<Header>();
        let Some(start) = rest.len().checked_sub(header_bytes) else { return Self::default() };
        Self { bytes, headers: rest[start..].as_chunks().0, count }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn cursor(self) -> Cursor<'a> {
        let mut cursor =
            Cursor { list: self, number: 0, block: Block::default(), at: 0, document: END };
        cursor.enter(0);
        cursor
    }

    fn block(&self, number: usize) -> Option<Block<'a>> {
        let header = self.headers.get(number)?;
        let widths = field(header, WIDTHS).to_le_bytes().map(usize::from);
        Some(Block {
            bytes: self.bytes.get(field(header, OFFSET) as usize..)?,
            first: field(header, FIRST),
            last: field(header, LAST),
            len: BLOCK.min(self.count as usize - number * BLOCK),
            widths,
            stride: widths[0] + widths[1] + widths[2],
        })
    }

    /// Checks all that a cursor relies on, for a stored list in a segment of this many documents.
    /// Wrong lengths, impacts or positions can only give wrong scores.
    pub fn is_valid(&self, documents: u32) -> bool {
        let (mut offset, mut least) = (0u64, 0u64);
        for (number, header) in self.headers.iter().enumerate() {
            let Some(block) = self.block(number) else { return false };
            if u64::from(field(header, OFFSET)) != offset
                || block.widths.iter().any(|width| *width > 32)
                || block.widths[3] == 0
                || block.distance(0) != 0
            {
                return false;
            }
            let mut repeats = 0;
            for at in 0..block.len {
                let document = u64::from(block.first) + u64::from(block.distance(at));
                if document < least || block.repeats(at) < repeats {
                    return false;
                }
                (least, repeats) = (document + 1, block.repeats(at));
            }
            if least != u64::from(block.last) + 1 || block.last >= documents {
                return false;
            }
            let positions = (block.len as u64 + u64::from(repeats)) * block.widths[3] as u64;
            offset += ((block.len * block.stride) as u64 + positions).div_ceil(8);
        }
        let trailer = size_of_val(self.headers) + size_of::<u32>();
        self.count > 0 && offset + trailer as u64 == self.bytes.len() as u64
    }
}

#[derive(Clone, Copy, Default)]
struct Block<'a> {
    /// To the end of the list, whose headers make it safe to read eight bytes at a time.
    bytes: &'a [u8],
    first: u32,
    last: u32,
    len: usize,
    widths: [usize; 4],
    /// The bits in a record.
    stride: usize,
}

impl Block<'_> {
    #[inline]
    fn read(&self, bit: usize, width: usize) -> u32 {
        let bytes = self.bytes.get(bit / 8..).and_then(<[u8]>::first_chunk::<8>);
        let word = bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes));
        ((word >> (bit % 8)) & ((1u64 << width) - 1)) as u32
    }

    /// From the block's first document to that of a record.
    #[inline]
    fn distance(&self, at: usize) -> u32 {
        self.read(at * self.stride, self.widths[0])
    }

    #[inline]
    fn repeats(&self, at: usize) -> u32 {
        self.read(at * self.stride + self.widths[0], self.widths[1])
    }

    #[inline]
    fn repeats_before(&self, at: usize) -> u32 {
        if at == 0 { 0 } else { self.repeats(at - 1) }
    }

    #[inline]
    fn length(&self, at: usize) -> u32 {
        self.read(at * self.stride + self.widths[0] + self.widths[1], self.widths[2])
    }
}

/// A place in a list. It only moves forwards.
pub(crate) struct Cursor<'a> {
    list: List<'a>,
    /// The block's index in the list, and the record's in the block.
    number: usize,
    at: usize,
    block: Block<'a>,
    /// The document that it is at, or [`END`].
    pub document: u32,
}

impl Cursor<'_> {
    fn enter(&mut self, number: usize) {
        let block = self.list.block(number);
        self.document = block.map_or(END, |block| block.first);
        (self.number, self.at, self.block) = (number, 0, block.unwrap_or_default());
    }

    #[inline]
    pub fn advance(&mut self) {
        if self.at + 1 < self.block.len {
            self.at += 1;
            self.document = self.block.first + self.block.distance(self.at);
        } else {
            self.enter(self.number + 1);
        }
    }

    /// Moves to the first document that is not before `target`, and returns it.
    #[inline]
    pub fn seek(&mut self, target: u32) -> u32 {
        if self.document < target {
            self.advance();
            if self.document < target {
                self.search(target);
            }
        }
        self.document
    }

    fn search(&mut self, target: u32) {
        if self.block.last < target {
            let later = &self.list.headers[self.number + 1..];
            let is_before = |header: &Header| field(header, LAST) < target;
            // The target is usually near, so gallop.
            let mut reach = 1;
            while later.get(reach - 1).is_some_and(is_before) {
                reach *= 2;
            }
            let skipped = later[..reach.min(later.len())].partition_point(is_before);
            self.enter(self.number + 1 + skipped);
            if self.document >= target {
                return;
            }
        }
        let wanted = target - self.block.first;
        let (mut low, mut high) = (self.at + 1, self.block.len - 1);
        while low < high {
            let middle = low.midpoint(high);
            if self.block.distance(middle) < wanted { low = middle + 1 } else { high = middle }
        }
        (self.at, self.document) = (low, self.block.first + self.block.distance(low));
    }

    /// How many postings it has passed.
    pub fn passed(&self) -> u32 {
        (self.number * BLOCK + self.at).min(self.list.count as usize) as u32
    }

    #[inline]
    pub fn posting(&self) -> Posting {
        let (block, at) = (&self.block, self.at);
        let frequency = 1 + block.repeats(at) - block.repeats_before(at);
        Posting { document: self.document, frequency, length: block.length(at) }
    }

    /// Where its document has the term, in ascending order.
    pub fn positions(&self) -> impl Iterator<Item = u32> {
        let (block, at) = (&self.block, self.at);
        let (start, width) = (block.len * block.stride, block.widths[3]);
        let indexes = at + block.repeats_before(at) as usize..at + 1 + block.repeats(at) as usize;
        indexes.map(move |index| block.read(start + index * width, width))
    }

    /// The most that any document from here up to `end` can score.
    pub fn bound(&self, end: u32, weight: Weight) -> Score {
        if self.document >= end {
            return 0;
        }
        let headers = self.list.headers[self.number..].iter();
        let within = headers.take_while(|header| field(header, FIRST) < end);
        within.map(|header| bound(header, weight)).max().unwrap_or(0)
    }
}
