//! Reading a log at a start: finding its end, and any damage before that.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{Error, Result};

use super::dir::{Dir, File};
use super::reader::{Segment, failed};
use super::record::{Address, Header, Record};

/// The unit in which a segment is read if it cannot be read whole.
const BLOCK_BYTES: usize = 4096;

/// What opening a log finds, in order.
#[derive(Debug)]
pub enum Found {
    Record(Record),
    Damage(Damage),
}

/// Records that were synced, and cannot be read. The rest of their write is still reported.
#[derive(Debug)]
pub struct Damage {
    pub span: Range<Address>,
    /// Names the file.
    pub error: Error,
}

/// The sync mark: an address through which the log was synced, and that address with its bits
/// inverted.
pub(super) struct SyncMark(pub Arc<dyn File>);

impl SyncMark {
    pub const NAME: &str = "synced";

    pub fn open(dir: &dyn Dir) -> Result<Self> {
        dir.open(Self::NAME).map(Self).map_err(|cause| failed("open the sync mark in", dir, &cause))
    }

    /// Zero if it is new, or damaged itself.
    pub fn read(&self) -> Address {
        let mut halves = [[0; 8]; 2];
        self.0.read(0, halves.as_flattened_mut()).map_or(0, |()| decode_sync_mark(halves))
    }

    pub fn write(&self, address: Address) -> std::io::Result<()> {
        self.0.write(0, [address, !address].map(u64::to_le_bytes).as_flattened())
    }
}

/// A mark is a number and its inverse. Zero if they do not match.
pub fn decode_sync_mark(halves: [[u8; 8]; 2]) -> u64 {
    let [number, inverse] = halves.map(u64::from_le_bytes);
    if number == !inverse { number } else { 0 }
}

/// The first `size` bytes of `segment`, and the parts of them that the disk could not read.
fn read_readable(segment: &Segment, size: usize) -> (Bytes, Vec<Range<usize>>) {
    let (mut bytes, mut unreadable) = (vec![0; size], Vec::new());
    if segment.file.read(0, &mut bytes).is_err() {
        for (offset, block) in (0..).step_by(BLOCK_BYTES).zip(bytes.chunks_mut(BLOCK_BYTES)) {
            if segment.file.read(offset as u64, block).is_err() {
                block.fill(0);
                unreadable.push(offset..offset + block.len());
            }
        }
    }
    (bytes.into(), unreadable)
}

/// Reports what is in `segment`, of which all before `synced` is known to have been synced. `next`
/// is where the next segment starts. Returns the address after its last finished write.
pub(super) fn scan_segment(
    segment: &Segment,
    mut synced: Address,
    next: Option<Address>,
    visit: &mut impl FnMut(Found) -> Result<()>,
) -> Result<Address> {
    let (start, salt, size) = (segment.start, segment.salt, segment.size()?);
    let size = next.map_or(size, |next| size.min(next - start));
    let (bytes, unreadable) = read_readable(segment, size as usize);
    let address = |offset: usize| start + offset as u64;
    // What cannot be read may have been synced, so it is never dropped as a torn write.
    synced = synced.max(unreadable.last().map_or(0, |block| address(block.end)));
    let header_at = |offset: usize| {
        let header = Header::decode(&bytes[offset..], address(offset), salt)?;
        let end = offset + header.record_bytes();
        unreadable.iter().all(|block| block.end <= offset || end <= block.start).then_some(header)
    };
    let record_at = |offset| header_at(offset)?.record(&bytes, offset, address(offset));

    let (mut offset, mut end, mut write) = (0, start, Vec::new());
    loop {
        if let Some(header) = header_at(offset)
            && let Some(record) = header.record(&bytes, offset, address(offset))
        {
            // A truncation can take away the end of a write. What is left of it counts as finished.
            if header.begins_write {
                write.drain(..).try_for_each(&mut *visit)?;
                end = address(offset);
            }
            offset += header.record_bytes();
            write.push(Found::Record(record));
            if header.ends_write || address(offset) <= synced {
                write.drain(..).try_for_each(&mut *visit)?;
                end = address(offset);
            }
            continue;
        }
        let mut later = offset + 1..bytes.len();
        if address(offset) >= synced {
            let begins_write = |at: &usize| header_at(*at).is_some_and(|it| it.begins_write);
            let Some(later_write) = later.clone().find(begins_write) else { return Ok(end) };
            synced = address(later_write);
        }
        let resume = later.find(|at| record_at(*at).is_some()).map(address);
        let span = address(offset)..resume.map_or(synced, |resume| resume.min(synced));
        end = span.end;
        write.push(Found::Damage(Damage { error: segment.corrupt(span.start), span }));
        write.drain(..).try_for_each(&mut *visit)?;
        if end >= address(bytes.len()) {
            return Ok(end);
        }
        offset = (end - start) as usize;
    }
}
