//! Segments, and reading the records in them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt, io};

use bytes::Bytes;
use foreshore_model::{Error, Result};

use super::dir::{Dir, File};
use super::record::{Address, HEADER_BYTES, Header, Record};

/// One file, named `START-SALT.log` in hex. It ends where the next starts.
pub(super) struct Segment {
    pub start: Address,
    pub salt: u32,
    pub file: Arc<dyn File>,
    /// For error messages.
    pub path: String,
    is_damaged: AtomicBool,
}

impl Segment {
    pub fn open(dir: &dyn Dir, start: Address, salt: u32) -> Result<Arc<Self>> {
        let name = Self::name(start, salt);
        let path = format!("{dir}/{name}");
        let file = dir.open(&name).map_err(|cause| failed("open", &path, &cause))?;
        Ok(Arc::new(Self { start, salt, file, path, is_damaged: AtomicBool::new(false) }))
    }

    pub fn name(start: Address, salt: u32) -> String {
        format!("{start:016x}-{salt:08x}.log")
    }

    pub fn parse_name(name: &str) -> Option<(Address, u32)> {
        let (start, salt) = name.strip_suffix(".log")?.split_once('-')?;
        Some((Address::from_str_radix(start, 16).ok()?, u32::from_str_radix(salt, 16).ok()?))
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(|cause| failed("read", &self.path, &cause))
    }

    pub fn read(&self, from: Address, bytes: usize) -> Result<Bytes> {
        let mut buffer = vec![0; bytes];
        match self.file.read(from - self.start, &mut buffer) {
            Ok(()) => Ok(buffer.into()),
            // A bad sector, a file system that checks its own sums, or a file that is cut short.
            Err(cause) => {
                Err(Error::internal(format!("{}: {cause}", self.corrupt(from).message())))
            }
        }
    }

    pub fn corrupt(&self, at: Address) -> Error {
        self.is_damaged.store(true, Relaxed);
        let (path, offset) = (&self.path, at - self.start);
        Error::internal(format!("{path} is corrupt: the record at byte {offset} cannot be read"))
    }
}

pub(super) fn failed(doing: &str, path: impl fmt::Display, cause: &io::Error) -> Error {
    Error::internal(format!("cannot {doing} {path}: {cause}"))
}

/// The records that had been synced at one moment. It is cloned in constant time, and keeps its
/// segments readable, and their space in use, after the log has removed them.
#[derive(Clone, Default)]
pub struct Reader {
    pub(super) segments: Arc<Vec<Arc<Segment>>>,
    pub(super) end: Address,
}

impl Reader {
    /// The address of the first record.
    pub fn start(&self) -> Address {
        self.segments.first().map_or(self.end, |first| first.start)
    }

    /// The address after the last record.
    pub fn end(&self) -> Address {
        self.end
    }

    /// Where the first segment ends, unless it is also the last.
    pub fn first_segment_end(&self) -> Option<Address> {
        self.segments.get(1).map(|second| second.start)
    }

    /// The part before `end`, which a truncation at `end` or later leaves readable.
    pub fn until(mut self, end: Address) -> Self {
        self.end = self.end.min(end).max(self.start());
        while self.segments.last().is_some_and(|last| last.start > self.end) {
            Arc::make_mut(&mut self.segments).pop();
        }
        self
    }

    /// Whether the opening, or a read through any reader, has met damage in one of these segments.
    pub fn has_met_damage(&self) -> bool {
        self.segments.iter().any(|segment| segment.is_damaged.load(Relaxed))
    }

    /// The segment that holds `address`, and how many of its bytes are from there on.
    fn locate(&self, address: Address) -> Result<(&Segment, u64)> {
        if !(self.start()..self.end).contains(&address) {
            return Err(Error::internal(format!("{self:?} has no record at {address}")));
        }
        let next = self.segments.partition_point(|segment| segment.start <= address);
        let end = self.segments.get(next).map_or(self.end, |next| next.start);
        Ok((&self.segments[next - 1], end - address))
    }

    /// Part of a record, for a caller that has kept that part's CRC-32.
    pub fn read_part(&self, from: Address, bytes: usize, checksum: u32) -> Result<Bytes> {
        let (segment, _) = self.locate(from)?;
        let part = segment.read(from, bytes)?;
        if crc32fast::hash(&part) == checksum { Ok(part) } else { Err(segment.corrupt(from)) }
    }

    /// The record at `from`, and as many more of its segment as fit in `max_bytes` with it. None at
    /// the end of the log.
    pub fn read(&self, from: Address, max_bytes: usize) -> Result<Vec<Record>> {
        if from == self.end {
            return Ok(Vec::new());
        }
        let (segment, left) = self.locate(from)?;
        let read = |bytes: usize| segment.read(from, left.min(bytes as u64) as usize);

        let mut bytes = read(max_bytes.max(HEADER_BYTES))?;
        let first = Header::decode(&bytes, from, segment.salt);
        let first_bytes = first.ok_or_else(|| segment.corrupt(from))?.record_bytes();
        if first_bytes > bytes.len() {
            bytes = read(first_bytes)?;
        }
        let (mut records, mut offset) = (Vec::new(), 0);
        while let Some(address) = Some(from + offset as u64)
            && let Some(header) = Header::decode(&bytes[offset..], address, segment.salt)
            && let Some(record) = header.record(&bytes, offset, address)
        {
            records.push(record);
            offset += header.record_bytes();
        }
        // A later record that is damaged is reported by the read that starts at it.
        if records.is_empty() { Err(segment.corrupt(from)) } else { Ok(records) }
    }

    /// Every record from `from` on, read `step_bytes` at a time. It ends after an error.
    pub fn scan(&self, from: Address, step_bytes: usize) -> impl Iterator<Item = Result<Record>> {
        let (mut next, mut records) = (Some(from), Vec::new().into_iter());
        std::iter::from_fn(move || {
            if records.len() == 0 {
                match self.read(next.take()?, step_bytes) {
                    Ok(read) => {
                        next = read.last().map(|last| last.span.end);
                        records = read.into_iter();
                    }
                    Err(error) => return Some(Err(error)),
                }
            }
            records.next().map(Ok)
        })
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the log from {} to {}", self.start(), self.end)
    }
}
