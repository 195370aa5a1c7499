//! The file as a stream of UTF-8 text that can be read several times.
//!
//! A [`Source`] holds the stored bytes. A pipe is copied to a temporary file as it is first read.
//! For a regular file the length is fixed on opening, so rows appended later cannot escape the
//! checks.
//!
//! A [`TextWindow`] is one pass over a source. It unpacks gzip, converts the encoding, counts
//! lines, and buffers the text so that a parser can look ahead.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use foreshore_model::{Error, Result};
use tempfile::SpooledTempFile;

use crate::encoding::Charset;
use crate::text::{is_line_break, line_end};

/// A pipe that gives no more than this needs no temporary file.
const MEMORY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Source(Rc<RefCell<Storage>>);

enum Storage {
    File { file: File, span: Range<u64> },
    Pipe { copy: SpooledTempFile, copied: u64, rest: Box<dyn Read> },
}

impl Source {
    /// Reads from the file's current offset.
    pub fn file(mut file: File) -> Self {
        // Virtual files, such as those in /proc, report a length of zero.
        let stored = file.metadata().ok().filter(|it| it.is_file() && it.len() > 0);
        match stored.zip(file.stream_position().ok()) {
            Some((stored, start)) => Self::new(Storage::File { file, span: start..stored.len() }),
            None => Self::pipe(file),
        }
    }

    pub fn pipe(bytes: impl Read + 'static) -> Self {
        let copy = SpooledTempFile::new(MEMORY_BYTES);
        Self::new(Storage::Pipe { copy, copied: 0, rest: Box::new(bytes) })
    }

    fn new(bytes: Storage) -> Self {
        Self(Rc::new(RefCell::new(bytes)))
    }

    /// `offset` must not be past the bytes that have been read so far.
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match &mut *self.0.borrow_mut() {
            Storage::File { file, span } => {
                let start = file.seek(SeekFrom::Start(span.start + offset))?;
                let left = span.end.saturating_sub(start);
                match file.take(left).read(buffer)? {
                    0 if left > 0 && !buffer.is_empty() => {
                        Err(io::Error::other("it became shorter during the import"))
                    }
                    len => Ok(len),
                }
            }
            Storage::Pipe { copy, copied, rest } => {
                copy.seek(SeekFrom::Start(offset))?;
                if offset < *copied {
                    return copy.read(buffer);
                }
                let len = rest.read(buffer)?;
                if len == 0 && !buffer.is_empty() {
                    // A terminal would wait for more on the next pass.
                    *rest = Box::new(io::empty());
                }
                copy.write_all(&buffer[..len])
                    .map_err(|it| io::Error::other(temp_file_message(it)))?;
                *copied += len as u64;
                Ok(len)
            }
        }
    }
}

pub(crate) fn temp_file_message(cause: io::Error) -> String {
    format!("cannot use a temporary file: {cause}; set TMPDIR to a folder with room")
}

const CHUNK_BYTES: u64 = 64 << 10;
const GZIP: &[u8] = b"\x1f\x8b";

/// The magic numbers of formats that cannot be imported, each with advice.
const UNSUPPORTED_FORMATS: [(&[u8], &str); 9] = [
    (b"PK\x03\x04", "an Excel workbook or a zip archive; save the sheet as CSV, or unzip it"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"),
    (b"PAR1\x15", "Parquet; convert it to CSV or JSON Lines"),
    (b"SQLite format 3\0", "an SQLite database; dump the table as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it in through zstdcat"),
    (b"\xfd7zXZ\0", "compressed with xz; pipe it in through xzcat"),
    (b"BZh91AY&SY", "compressed with bzip2; pipe it in through bzcat"),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32; save it as UTF-8"),
];

struct SourceReader {
    source: Source,
    offset: Rc<Cell<u64>>,
}

impl Read for SourceReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read_at(buffer, self.offset.get())?;
        self.offset.update(|offset| offset + len as u64);
        Ok(len)
    }
}

fn read_chunk(source: &mut impl Read) -> Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
    source.take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(|cause| {
        Error::invalid(match cause.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
                format!("the gzip data is damaged or cut short ({cause}); copy the file again")
            }
            _ => format!("cannot read it: {cause}"),
        })
    })?;
    Ok(chunk)
}

/// A row's place in the file, and its text.
#[derive(Clone, Debug)]
pub struct Origin {
    pub line: u64,
    /// The approximate offset of its end in the stored file, for showing progress.
    pub end: u64,
    pub text: Bytes,
}

/// Shorter rows are copied out, so that they do not pin the window's memory.
const MIN_SHARED_BYTES: usize = 1 << 20;

pub struct TextWindow {
    decoded: Box<dyn Read>,
    pub charset: Charset,
    /// How much of the file, as it is stored, has been read.
    file_bytes: Rc<Cell<u64>>,
    window: BytesMut,
    ended: bool,
    /// How many bytes of text have been consumed.
    passed: u64,
    line: u64,
    after_return: bool,
}

impl TextWindow {
    pub fn open(source: &Source, named: Option<&'static Encoding>) -> Result<Self> {
        let file_bytes = Rc::default();
        let mut bytes: Box<dyn Read> =
            Box::new(SourceReader { source: source.clone(), offset: Rc::clone(&file_bytes) });
        let mut start = read_chunk(&mut bytes)?;
        if start.starts_with(GZIP) {
            bytes = Box::new(MultiGzDecoder::new(Cursor::new(start).chain(bytes)));
            start = read_chunk(&mut bytes)?;
        }
        if let Some((_, what)) =
            UNSUPPORTED_FORMATS.iter().find(|(magic, _)| start.starts_with(magic))
        {
            return Err(Error::invalid(format!("the file is {what}")));
        }
        let charset = Charset::of(&start, named)?;
        let decoded = Box::new(charset.reader(Cursor::new(start).chain(bytes)));
        let (window, ended, passed, after_return) = Default::default();
        Ok(Self { decoded, charset, file_bytes, window, ended, passed, line: 1, after_return })
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    /// At least `len` bytes of what comes next, or all of it.
    pub fn peek(&mut self, len: usize) -> Result<&[u8]> {
        while self.window.len() < len && !self.ended {
            let chunk = read_chunk(&mut self.decoded)?;
            self.window.extend_from_slice(&chunk);
            self.ended = chunk.is_empty();
        }
        Ok(&self.window)
    }

    /// Widens the window until `find` has an answer, giving up once `limit` bytes were too few.
    /// `find` is told whether the window reaches the end of the file.
    pub fn search<T>(
        &mut self,
        limit: usize,
        find: impl Fn(&[u8], bool) -> Option<T>,
    ) -> Result<Option<T>> {
        loop {
            let found = find(&self.window, self.ended);
            let len = self.window.len();
            if found.is_some() || self.ended || len >= limit {
                return Ok(found);
            }
            // Geometric growth keeps the total time of the repeated searches linear.
            self.peek(limit.min(len + len / 2 + 1))?;
        }
    }

    /// The length of the rest of this line, unless it is over `limit`.
    pub fn line_len(&mut self, limit: usize) -> Result<Option<usize>> {
        self.search(limit, |text, ended| line_end(text).or(ended.then_some(text.len())))
    }

    pub fn take(&mut self, len: usize) -> Origin {
        let line = self.line;
        self.pass(len);
        let text = self.window.split_to(len);
        let text =
            if len < MIN_SHARED_BYTES { Bytes::copy_from_slice(&text) } else { text.freeze() };
        let share = self.passed as f64 / (self.passed + self.window.len() as u64) as f64;
        Origin { line, end: (share * self.file_bytes.get() as f64) as u64, text }
    }

    pub fn skip(&mut self, len: usize) {
        self.pass(len);
        bytes::Buf::advance(&mut self.window, len);
    }

    /// Returns the first byte that is not skipped.
    pub fn skip_while(&mut self, skip: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        loop {
            let len = self.peek(1)?.iter().take_while(|byte| skip(**byte)).count();
            self.skip(len);
            if self.ended || !self.window.is_empty() {
                return Ok(self.window.first().copied());
            }
        }
    }

    pub fn skip_lines(&mut self, count: u64) -> Result<()> {
        while self.line <= count && self.skip_while(|byte| !is_line_break(byte))?.is_some() {
            let len = if self.peek(2)?.starts_with(b"\r\n") { 2 } else { 1 };
            self.skip(len);
        }
        Ok(())
    }

    fn pass(&mut self, len: usize) {
        self.passed += len as u64;
        for &byte in &self.window[..len] {
            self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.after_return));
            self.after_return = byte == b'\r';
        }
    }
}
