//! A window that slides over the decoded text and counts the lines that it leaves behind.

use bytes::{Buf, Bytes, BytesMut};
use foreshore_model::Result;

use super::Origin;
use super::decode::Decoded;
use super::encoding::Charset;

/// Shorter rows are copied out, so that they do not pin the window's memory.
const SHARED_FROM: usize = 1 << 20;

pub struct Text {
    source: Decoded,
    window: BytesMut,
    ended: bool,
    /// The bytes of text behind the window.
    passed: u64,
    line: u64,
    after_return: bool,
}

impl Text {
    pub fn new(source: Decoded) -> Self {
        Self {
            source,
            window: BytesMut::new(),
            ended: false,
            passed: 0,
            line: 1,
            after_return: false,
        }
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn charset(&self) -> Charset {
        self.source.charset
    }

    /// At least `len` bytes of what comes next, or all of it.
    pub fn peek(&mut self, len: usize) -> Result<&[u8]> {
        while self.window.len() < len && !self.ended {
            self.ended = !self.source.read(&mut self.window)?;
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
            // Growing by a fraction keeps the repeated searches linear in all.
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
        let text = if len < SHARED_FROM { Bytes::copy_from_slice(&text) } else { text.freeze() };
        let share = self.passed as f64 / (self.passed + self.window.len() as u64) as f64;
        Origin { line, end: (share * self.source.file_bytes() as f64) as u64, text }
    }

    pub fn skip(&mut self, len: usize) {
        self.pass(len);
        self.window.advance(len);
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

/// Left inside a file when several are joined.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Opens and closes text that was copied out of Markdown.
pub const FENCE: &[u8] = b"```";

pub fn is_line_break(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

pub fn line_end(text: &[u8]) -> Option<usize> {
    text.iter().position(|byte| is_line_break(*byte))
}
