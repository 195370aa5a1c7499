//! The bytes of the file, which an import reads more than once.
//!
//! A pipe is copied to a temporary file as it is first read. Of an ordinary file, every pass reads
//! the bytes that it had at the start, so that rows added meanwhile cannot escape the checks.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::rc::Rc;

use tempfile::SpooledTempFile;

/// A pipe that gives no more than this needs no temporary file.
const MEMORY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Source(Rc<RefCell<Bytes>>);

enum Bytes {
    File { file: File, span: Range<u64> },
    Pipe { copy: SpooledTempFile, copied: u64, rest: Box<dyn Read> },
}

impl Source {
    /// From the file's present offset on.
    pub fn file(mut file: File) -> Self {
        // Files that the system makes up as they are read claim to be empty.
        let stored = file.metadata().ok().filter(|it| it.is_file() && it.len() > 0);
        match stored.zip(file.stream_position().ok()) {
            Some((stored, start)) => Self::new(Bytes::File { file, span: start..stored.len() }),
            None => Self::pipe(file),
        }
    }

    pub fn pipe(bytes: impl Read + 'static) -> Self {
        let copy = SpooledTempFile::new(MEMORY_BYTES);
        Self::new(Bytes::Pipe { copy, copied: 0, rest: Box::new(bytes) })
    }

    fn new(bytes: Bytes) -> Self {
        Self(Rc::new(RefCell::new(bytes)))
    }

    /// `offset` is no further than what has been read before.
    pub(crate) fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match &mut *self.0.borrow_mut() {
            Bytes::File { file, span } => {
                let start = file.seek(SeekFrom::Start(span.start + offset))?;
                let left = span.end.saturating_sub(start);
                match file.take(left).read(buffer)? {
                    0 if left > 0 && !buffer.is_empty() => {
                        Err(io::Error::other("it became shorter during the import"))
                    }
                    len => Ok(len),
                }
            }
            Bytes::Pipe { copy, copied, rest } => {
                copy.seek(SeekFrom::Start(offset))?;
                if offset < *copied {
                    return copy.read(buffer);
                }
                let len = rest.read(buffer)?;
                if len == 0 && !buffer.is_empty() {
                    // A terminal would wait for more on the next pass.
                    *rest = Box::new(io::empty());
                }
                copy.write_all(&buffer[..len]).map_err(|it| io::Error::other(no_room(it)))?;
                *copied += len as u64;
                Ok(len)
            }
        }
    }
}

pub(crate) fn no_room(cause: io::Error) -> String {
    format!("cannot use a temporary file: {cause}; set TMPDIR to a folder with room")
}
