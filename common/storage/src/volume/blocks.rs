//! A device as a series of blocks, and which of them are free.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use crate::log::File;

/// Tests have small ones, so that a few bytes make many blocks and a table of several.
pub const BLOCK_BYTES: usize = if cfg!(test) { 128 } else { 32 << 10 };

pub type Block = u32;

/// Stands for a block of zeros in a file. The first block is the table's, so no file has it.
pub const HOLE: Block = 0;

pub fn offset_of(block: Block) -> u64 {
    u64::from(block) * BLOCK_BYTES as u64
}

/// Splits a file's blocks into runs: of holes, or of neighbours on the device.
pub fn runs(blocks: &[Block]) -> impl Iterator<Item = &[Block]> {
    blocks.chunk_by(|&a, &b| b == if a == HOLE { HOLE } else { a + 1 })
}

/// The runs of `count` bytes that start `skip` into `blocks`, and end in the last of them. Each is
/// where it starts on the device, unless it is a hole, and which of the bytes it has.
pub fn extents(
    blocks: &[Block],
    mut skip: usize,
    count: usize,
) -> impl Iterator<Item = (Option<u64>, Range<usize>)> {
    let mut end = 0;
    runs(blocks).map(move |run| {
        let (start, skip) = (end, std::mem::take(&mut skip));
        end = count.min(start + run.len() * BLOCK_BYTES - skip);
        ((run[0] != HOLE).then(|| offset_of(run[0]) + skip as u64), start..end)
    })
}

pub struct Blocks {
    device: Arc<dyn File>,
    /// How many the device has.
    end: Block,
    free: BTreeSet<Block>,
    /// Given up since the last commit, whose table may still name them.
    released: Vec<Block>,
    /// A file's bytes have been written since the last flush.
    is_written: bool,
    failure: Option<String>,
}

impl Blocks {
    /// All are free until they are claimed.
    pub fn open(device: Arc<dyn File>) -> io::Result<Self> {
        let end = Block::try_from(device.size()? / BLOCK_BYTES as u64);
        let end = end.map_err(|_| ErrorKind::FileTooLarge)?;
        let (free, released) = ((0..end).collect(), Vec::new());
        Ok(Self { device, end, free, released, is_written: false, failure: None })
    }

    pub fn end(&self) -> Block {
        self.end
    }

    /// How many are neither free nor released.
    pub fn used(&self) -> Block {
        self.end - (self.free.len() + self.released.len()) as Block
    }

    /// Takes this very block. False unless it was free.
    pub fn claim(&mut self, block: Block) -> bool {
        self.free.remove(&block)
    }

    /// Takes the lowest free blocks, and grows the device by as many as are lacking. Only those are
    /// known to be zeros.
    pub fn allocate(&mut self, count: usize) -> io::Result<Vec<Block>> {
        let lacking = count.saturating_sub(self.free.len());
        if lacking > 0 {
            let end = self.end.checked_add(lacking as Block).ok_or(ErrorKind::FileTooLarge)?;
            self.device.resize(offset_of(end))?;
            self.free.extend(self.end..end);
            self.end = end;
        }
        Ok(std::iter::from_fn(|| self.free.pop_first()).take(count).collect())
    }

    pub fn release(&mut self, blocks: impl IntoIterator<Item = Block>) {
        self.released.extend(blocks.into_iter().filter(|block| *block != HOLE));
    }

    pub fn has_released(&self) -> bool {
        !self.released.is_empty()
    }

    /// Only once a table that lacks them is durable.
    pub fn free_released(&mut self) {
        self.free.extend(std::mem::take(&mut self.released));
    }

    /// Copies a block to the lowest free one, and releases it.
    pub fn relocate(&mut self, from: Block) -> io::Result<Block> {
        let mut bytes = vec![0; BLOCK_BYTES];
        self.read(offset_of(from), &mut bytes)?;
        let to = self.allocate(1)?[0];
        let written = self.write(offset_of(to), &bytes);
        self.release([if written.is_ok() { from } else { to }]);
        written.map(|()| to)
    }

    /// Cuts the free blocks, and any part of one, off the end of the device.
    pub fn trim(&mut self) -> io::Result<()> {
        let end = (0..self.end).rfind(|block| !self.free.contains(block)).map_or(0, |it| it + 1);
        if self.device.size()? > offset_of(end) {
            self.device.resize(offset_of(end)).inspect_err(|cause| self.fail(cause))?;
            self.free.split_off(&end);
            self.end = end;
            self.flush()?;
        }
        Ok(())
    }

    pub fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.device.read(offset, out)
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.is_written = true;
        self.device.write(offset, bytes)
    }

    /// Fills a block with zeros, from this byte on.
    pub fn clear(&mut self, block: Block, from: usize) -> io::Result<()> {
        self.write(offset_of(block) + from as u64, &vec![0; BLOCK_BYTES - from])
    }

    /// After a failure the volume takes no more changes, since it is left with one good table.
    pub fn write_table(&mut self, block: Block, bytes: &[u8]) -> io::Result<()> {
        self.device.write(offset_of(block), bytes).inspect_err(|cause| self.fail(cause))
    }

    /// After a failure the volume takes no more changes, since earlier writes may have been dropped.
    pub fn flush(&mut self) -> io::Result<()> {
        self.is_written = false;
        self.device.sync().inspect_err(|cause| self.fail(cause))
    }

    pub fn flush_if_written(&mut self) -> io::Result<()> {
        if self.is_written { self.flush() } else { Ok(()) }
    }

    pub fn fail(&mut self, cause: impl ToString) {
        self.failure.get_or_insert_with(|| cause.to_string());
    }

    pub fn check_writable(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))
    }
}
