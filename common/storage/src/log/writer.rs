//! Opening a log, appending to it, and cutting it at either end.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use foreshore_model::{Result, sort_by};

use super::dir::Dir;
use super::reader::{Reader, Segment, failed};
use super::record::{Address, HEADER_BYTES, Header};
use super::recovery::{Found, SyncMark, scan_segment};

/// A sync that grows a file has to commit the file system's journal too. So a write that passes the
/// end of the file adds zeros for later ones to overwrite: as many as the segment holds, within these
/// bounds. `fallocate` would not do, as the first write to each block still changes the extent tree.
const PREALLOCATE_BYTES: (u64, u64) = (16 << 10, 256 << 10);
/// A write this large gains less from zeros than they cost.
const LARGE_WRITE_BYTES: usize = 128 << 10;
/// The most buffer that is kept between writes.
const KEPT_BUFFER_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// A segment ends with the write that takes it to this size.
    pub segment_bytes: u64,
    /// A random number, for the checksums of new segments.
    pub salt: u32,
}

/// The one writer of a log. After a failure it refuses every change, since a disk that recovered
/// would otherwise get a log with a hole.
pub struct Log {
    dir: Arc<dyn Dir>,
    config: Config,
    synced: Reader,
    mark: SyncMark,
    /// Where the last segment's file ends, zeros included.
    allocated: Address,
    /// The next write. Its headers are blank until the sync.
    buffer: Vec<u8>,
    headers: Vec<Header>,
    health: Result<()>,
}

impl Log {
    /// Opens the log in `dir`, or starts one, and gives `visit` all that is in it. A torn write is
    /// dropped. If `visit` fails, no segment has been changed.
    ///
    /// If `visit` accepts damage, that is found again at each opening until its segment is removed.
    pub fn open(
        dir: Arc<dyn Dir>,
        config: Config,
        mut visit: impl FnMut(Found) -> Result<()>,
    ) -> Result<Self> {
        let names = dir.list().map_err(|cause| failed("list", &dir, &cause))?;
        let mut found = Vec::from_iter(names.iter().filter_map(|name| Segment::parse_name(name)));
        sort_by(&mut found, Ord::cmp);
        if found.is_empty() {
            found.push((0, config.salt));
        }
        let open = |&(start, salt)| Segment::open(&*dir, start, salt);
        let mut segments = found.iter().map(open).collect::<Result<Vec<_>>>()?;
        let (mark, mut end) = (SyncMark::open(&*dir)?, 0);
        for (number, segment) in segments.iter().enumerate() {
            let next = segments.get(number + 1).map(|next| next.start);
            end = scan_segment(segment, next.unwrap_or_else(|| mark.read()), next, &mut visit)?;
        }
        // The end of the log has been lost. Its addresses are not used again.
        if let Some(last) = segments.last()
            && last.start + last.size()? < end
        {
            segments.push(Segment::open(&*dir, end, config.salt)?);
        }
        let mut log = Self {
            dir,
            config,
            synced: Reader { segments: Arc::new(segments), end },
            mark,
            allocated: end,
            buffer: Vec::new(),
            headers: Vec::new(),
            health: Ok(()),
        };
        // A process that was killed may have left writes that are readable, and not yet durable.
        log.change("open", |log| log.cut_last_segment().and_then(|()| log.dir.sync()))?;
        log.mark.write(end).ok();
        Ok(log)
    }

    /// All that is synced.
    pub fn reader(&self) -> &Reader {
        &self.synced
    }

    /// Where the next record will go.
    pub fn end(&self) -> Address {
        self.synced.end + self.buffer.len() as u64
    }

    /// How much is synced in the segment that is being written.
    pub fn last_segment_bytes(&self) -> u64 {
        self.synced.end - self.last_segment().start
    }

    /// Adds a record to the next write. Its payload is `parts`, joined.
    pub fn append(&mut self, kind: u8, parts: &[&[u8]]) -> Range<Address> {
        let (start, payload_offset) = (self.end(), self.buffer.len() + HEADER_BYTES);
        self.buffer.resize(payload_offset, 0);
        parts.iter().for_each(|part| self.buffer.extend_from_slice(part));
        let payload = &self.buffer[payload_offset..];
        self.headers.push(Header {
            begins_write: self.headers.is_empty(),
            ends_write: false,
            kind,
            length: payload.len().try_into().expect("every record is bounded far below 4 GiB"),
            checksum: crc32fast::hash(payload),
        });
        start..self.end()
    }

    /// Makes the records appended since the last sync durable, all or none.
    pub fn sync(&mut self) -> Result<()> {
        let Some(last) = self.headers.last_mut() else { return self.health.clone() };
        last.ends_write = true;
        if self.last_segment_bytes() >= self.config.segment_bytes {
            self.start_segment()?;
        }
        self.change("write to", Self::write)?;
        // If this fails the mark is behind, which is safe.
        self.mark.write(self.synced.end).ok();
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        let (segment, from, end) = (self.last_segment().clone(), self.synced.end, self.end());
        let mut offset = 0;
        for header in self.headers.drain(..) {
            let encoded = header.encode(from + offset as u64, segment.salt);
            self.buffer[offset..][..HEADER_BYTES].copy_from_slice(&encoded);
            offset += header.record_bytes();
        }
        if end > self.allocated {
            let (used, (least, most)) = (end - segment.start, PREALLOCATE_BYTES);
            let room = self.config.segment_bytes.saturating_sub(used);
            if self.buffer.len() < LARGE_WRITE_BYTES {
                self.buffer.append(&mut vec![0; used.clamp(least, most).min(room) as usize]);
            }
            self.allocated = self.end();
        }
        segment.file.write(from - segment.start, &self.buffer)?;
        segment.file.sync()?;
        self.synced.end = end;
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BUFFER_BYTES);
        Ok(())
    }

    /// Ends the last segment unless it is empty, so that all that is synced can be removed.
    pub fn start_segment(&mut self) -> Result<()> {
        let end = self.synced.end;
        if end == self.last_segment().start {
            return Ok(());
        }
        self.health.clone()?;
        let next = Segment::open(&*self.dir, end, self.config.salt);
        let next = next.inspect_err(|error| self.health = Err(error.clone()))?;
        self.change("write to", |log| {
            let last = log.last_segment();
            last.file.resize(end - last.start).and_then(|()| log.dir.sync())
        })?;
        Arc::make_mut(&mut self.synced.segments).push(next);
        self.allocated = end;
        Ok(())
    }

    /// Removes each segment that ends at or before `address`, other than the last.
    pub fn remove_before(&mut self, address: Address) -> Result<()> {
        while self.synced.first_segment_end().is_some_and(|end| end <= address) {
            self.remove_segment(0)?;
        }
        Ok(())
    }

    /// Drops the record at `from` and all after it. Nothing may be waiting for a sync, and no
    /// earlier [`Reader`] may read from there on.
    pub fn truncate(&mut self, from: Address) -> Result<()> {
        assert!(self.headers.is_empty(), "a truncation must follow a sync");
        assert!(from >= self.synced.start(), "a truncation must be within the log");
        if from >= self.synced.end {
            return Ok(());
        }
        self.change("truncate", |log| log.mark.write(from).and_then(|()| log.mark.0.sync()))?;
        while self.last_segment().start > from {
            self.remove_segment(self.synced.segments.len() - 1)?;
        }
        self.synced.end = from;
        self.change("truncate", Self::cut_last_segment)
    }

    /// Each removal is synced by itself, so that a crash leaves no gap between segments.
    fn remove_segment(&mut self, number: usize) -> Result<()> {
        let Segment { start, salt, .. } = *self.synced.segments[number];
        let name = Segment::name(start, salt);
        self.change("remove from", |log| log.dir.remove(&name).and_then(|()| log.dir.sync()))?;
        Arc::make_mut(&mut self.synced.segments).remove(number);
        Ok(())
    }

    fn cut_last_segment(&mut self) -> io::Result<()> {
        self.allocated = self.synced.end;
        let last = self.last_segment();
        last.file.resize(self.synced.end - last.start)?;
        last.file.sync()
    }

    fn last_segment(&self) -> &Arc<Segment> {
        self.synced.segments.last().expect("the last segment is never removed")
    }

    fn change(&mut self, doing: &str, io: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        self.health.clone()?;
        self.health = io(self).map_err(|cause| failed(doing, &self.dir, &cause));
        self.health.clone()
    }
}
