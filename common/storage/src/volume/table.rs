//! A volume's table, and how it is replaced so that a crash leaves the old one or the new.
//!
//! There are two copies, which start in blocks 0 and 1. A commit flushes the files' bytes, overwrites
//! the first copy, flushes again, and overwrites the second. So one of them is always whole. They are
//! the same between commits, so that damage to one cannot bring back an earlier table, whose blocks
//! have since gone to other files.
//!
//! ```text
//! magic (8) | CRC-32 of the rest (4) | format (4) | commit's number (8) | length of the rows (4)
//!           | count of further blocks (4) | further blocks (4 each) | rows
//! ```

use std::io::{self, ErrorKind};

use foreshore_model::msgpack;

use super::blocks::{BLOCK_BYTES, Block, Blocks, HOLE, offset_of, runs};
use super::blocks_for;

const MAGIC: [u8; 8] = *b"FSHVOLUM";
const FORMAT: u32 = 1;
const CHECKED_FROM: usize = 12;
const HEADER_BYTES: usize = 32;
const COPIES: [Block; 2] = [0, 1];

pub struct Row {
    pub name: String,
    /// Its size and its blocks. None for a folder.
    pub file: Option<(u64, Vec<Block>)>,
}

/// A [`Row`] in MessagePack. Each run of blocks is the first of them, and their count.
type Stored<Name> = (Name, Option<(u64, Vec<(Block, u32)>)>);

pub fn encode_rows<'a>(
    rows: impl Iterator<Item = (&'a str, Option<(u64, &'a [Block])>)>,
) -> Vec<u8> {
    let as_runs = |blocks| runs(blocks).map(|run| (run[0], run.len() as u32)).collect();
    let stored: Vec<Stored<&str>> =
        rows.map(|(name, file)| (name, file.map(|(size, it)| (size, as_runs(it))))).collect();
    msgpack::to_vec(&stored).expect("it is plain data")
}

/// Claims the blocks that the rows name. None if the device lacks one, or they do not add up.
fn decode_rows(bytes: &[u8], blocks: &mut Blocks) -> Option<Vec<Row>> {
    let mut rows = Vec::new();
    for (name, file) in msgpack::from_slice::<Vec<Stored<String>>>(bytes).ok()? {
        let Some((size, runs)) = file else {
            rows.push(Row { name, file: None });
            continue;
        };
        let total: u64 = runs.iter().map(|(_, count)| u64::from(*count)).sum();
        if total != blocks_for(size).ok()? as u64 {
            return None;
        }
        let expand = |(first, count): (Block, u32)| {
            (0..count).map(move |at| if first == HOLE { HOLE } else { first.saturating_add(at) })
        };
        let list = Vec::from_iter(runs.into_iter().flat_map(expand));
        if !list.iter().all(|&block| block == HOLE || blocks.claim(block)) {
            return None;
        }
        rows.push(Row { name, file: Some((size, list)) });
    }
    Some(rows)
}

/// A copy that has passed its checksum.
struct Intact {
    format: u32,
    number: u64,
    further: Vec<Block>,
    rows: Vec<u8>,
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("it lies within the first block"))
}

/// None if the copy is torn or damaged. One that cannot be read may be the newer, so that is an error.
fn read_copy(blocks: &Blocks, first: Block) -> io::Result<Option<Intact>> {
    let mut bytes = vec![0; BLOCK_BYTES];
    if first < blocks.end() {
        blocks.read(offset_of(first), &mut bytes)?;
    }
    let (length, count) = (word(&bytes, 24) as usize, word(&bytes, 28) as usize);
    if !bytes.starts_with(&MAGIC) || count > (BLOCK_BYTES - HEADER_BYTES) / 4 {
        return Ok(None);
    }
    let further = Vec::from_iter((0..count).map(|at| word(&bytes, HEADER_BYTES + 4 * at)));
    if further.iter().any(|block| *block >= blocks.end()) {
        return Ok(None);
    }
    bytes.resize((1 + count) * BLOCK_BYTES, 0);
    for (block, out) in further.iter().zip(bytes.chunks_mut(BLOCK_BYTES).skip(1)) {
        blocks.read(offset_of(*block), out)?;
    }
    let start = HEADER_BYTES + 4 * count;
    let checked = bytes.get(CHECKED_FROM..start.saturating_add(length));
    let is_intact = checked.is_some_and(|checked| crc32fast::hash(checked) == word(&bytes, 8));
    Ok(is_intact.then(|| Intact {
        format: word(&bytes, 12),
        number: u64::from(word(&bytes, 16)) | u64::from(word(&bytes, 20)) << 32,
        further,
        rows: bytes[start..][..length].to_vec(),
    }))
}

fn damaged(how: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, how)
}

#[derive(Default)]
pub struct Table {
    /// Of the last commit.
    number: u64,
    /// Where each copy goes on after its first block.
    further: [Vec<Block>; 2],
}

impl Table {
    /// Reads the newer copy, claims every block that is in use, and repairs the other copy.
    pub fn open(blocks: &mut Blocks) -> io::Result<(Self, Vec<Row>)> {
        let copies = [read_copy(blocks, COPIES[0])?, read_copy(blocks, COPIES[1])?];
        let Some(newest) = copies.iter().flatten().max_by_key(|copy| copy.number) else {
            return Ok((Self::create(blocks)?, Vec::new()));
        };
        if newest.format > FORMAT {
            return Err(io::Error::other(format!(
                "it has format {}, from a later release; this one reads up to {FORMAT}, so upgrade \
                 Foreshore",
                newest.format
            )));
        }
        let current =
            copies.each_ref().map(|it| it.as_ref().filter(|it| it.number == newest.number));
        let further = current.map(|copy| copy.map(|it| it.further.clone()).unwrap_or_default());
        let has_own = COPIES.iter().chain(further.iter().flatten()).all(|it| blocks.claim(*it));
        let rows = decode_rows(&newest.rows, blocks).filter(|_| has_own);
        let rows = rows.ok_or_else(|| damaged("a part of it is missing"))?;

        // A process that was killed may have left a copy that is readable, and not yet durable.
        blocks.flush()?;
        let mut table = Self { number: newest.number, further };
        if let Some(other) = current.iter().position(Option::is_none) {
            table.make_room(blocks, other, &newest.rows)?;
            table.write_copy(blocks, other, &newest.rows)?;
        }
        blocks.trim().map(|()| (table, rows))
    }

    /// The device is new, unless it has a block that only a file could have taken.
    fn create(blocks: &mut Blocks) -> io::Result<Self> {
        if blocks.end() as usize > COPIES.len() {
            return Err(damaged("its table of files cannot be read"));
        }
        blocks.trim()?;
        blocks.allocate(COPIES.len())?;
        let mut table = Self::default();
        table.commit(blocks, &encode_rows(std::iter::empty())).map(|()| table)
    }

    /// The blocks that can be moved. The next commit fills them.
    pub fn blocks(&mut self) -> impl Iterator<Item = &mut Block> {
        self.further.iter_mut().flatten()
    }

    /// Makes `rows` and all that has been written durable, and frees the released blocks.
    pub fn commit(&mut self, blocks: &mut Blocks, rows: &[u8]) -> io::Result<()> {
        // First, so that a full device cannot leave the copies different.
        (0..COPIES.len()).try_for_each(|copy| self.make_room(blocks, copy, rows))?;
        self.number += 1;
        // This covers the last commit's second copy too.
        blocks.flush()?;
        self.write_copy(blocks, 0, rows)?;
        blocks.flush()?;
        blocks.free_released();
        self.write_copy(blocks, 1, rows)
    }

    fn make_room(&mut self, blocks: &mut Blocks, copy: usize, rows: &[u8]) -> io::Result<()> {
        let overflow = (HEADER_BYTES + rows.len()).saturating_sub(BLOCK_BYTES);
        let (count, further) = (overflow.div_ceil(BLOCK_BYTES - 4), &mut self.further[copy]);
        if HEADER_BYTES + 4 * count > BLOCK_BYTES {
            return Err(io::Error::other("its table of files is too large"));
        }
        further.extend(blocks.allocate(count.saturating_sub(further.len()))?);
        blocks.release(further.drain(count..));
        Ok(())
    }

    /// It writes whole blocks, so that no earlier name is left in them.
    fn write_copy(&self, blocks: &mut Blocks, copy: usize, rows: &[u8]) -> io::Result<()> {
        let further = &self.further[copy];
        let mut bytes =
            [&MAGIC[..], &[0; 4], &FORMAT.to_le_bytes(), &self.number.to_le_bytes()].concat();
        let lengths = [rows.len() as u32, further.len() as u32];
        bytes.extend(lengths.iter().chain(further).flat_map(|word| word.to_le_bytes()));
        bytes.extend_from_slice(rows);
        let checksum = crc32fast::hash(&bytes[CHECKED_FROM..]);
        bytes[MAGIC.len()..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
        bytes.resize((1 + further.len()) * BLOCK_BYTES, 0);
        let places = std::iter::once(&COPIES[copy]).chain(further);
        places.zip(bytes.chunks(BLOCK_BYTES)).try_for_each(|(at, it)| blocks.write_table(*at, it))
    }
}
