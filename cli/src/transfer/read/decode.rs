//! Unpacks a file and converts it to UTF-8.
//!
//! ASCII reads the same in UTF-8 and Windows-1252, so the choice between them waits for the first
//! byte that is not ASCII, however late it comes. Bytes that then do not fit the encoding are
//! passed on as invalid UTF-8, and cost only their row.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use bytes::BytesMut;
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use flate2::read::MultiGzDecoder;
use foreshore::{Error, Result};

use super::Notify;

const PIECE: u64 = 64 << 10;
const GZIP: &[u8] = b"\x1f\x8b";
const NEVER_UTF8: u8 = 0xff;

/// Files that people mistake for ones that can be imported, by their first bytes.
const FOREIGN: [(&[u8], &str); 9] = [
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

enum State {
    AsciiSoFar,
    Utf8,
    Converting(Decoder),
}

struct Counted<R>(R, Rc<Cell<u64>>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|len| self.1.update(|count| count + *len as u64))
    }
}

pub struct Decoded {
    source: Box<dyn Read>,
    file_bytes: Rc<Cell<u64>>,
    /// Read, and not yet converted.
    piece: Vec<u8>,
    state: State,
    notify: Notify,
}

impl Decoded {
    pub fn open(
        source: impl Read + 'static,
        named: Option<&'static Encoding>,
        notify: Notify,
    ) -> Result<Self> {
        let file_bytes = Rc::default();
        let source = Box::new(Counted(source, Rc::clone(&file_bytes)));
        let mut this =
            Self { source, file_bytes, piece: Vec::new(), state: State::AsciiSoFar, notify };
        this.read_piece()?;
        if this.piece.starts_with(GZIP) {
            let packed = Cursor::new(std::mem::take(&mut this.piece)).chain(this.source);
            this.source = Box::new(MultiGzDecoder::new(packed));
            this.read_piece()?;
        }
        if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| this.piece.starts_with(magic)) {
            return Err(Error::invalid(format!("the file is {what}")));
        }
        let (marked, mark_len) = Encoding::for_bom(&this.piece).unzip();
        this.piece.drain(..mark_len.unwrap_or(0));
        if let Some(encoding) = marked.or(named).or_else(|| unmarked_utf16(&this.piece)) {
            this.state = State::reading(encoding);
        }
        Ok(this)
    }

    /// How much of the file, as it is stored, has been read.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.get()
    }

    /// Appends some more of the text, and returns whether any may follow.
    pub fn read(&mut self, out: &mut BytesMut) -> Result<bool> {
        self.read_piece()?;
        if matches!(self.state, State::AsciiSoFar) && !self.piece.is_ascii() {
            self.read_piece()?;
            let encoding = utf8_or_western(&self.piece)?;
            if encoding != UTF_8 {
                (self.notify)(
                    "the file is not UTF-8, so it is read as Windows-1252; \
                     if letters come out wrong, import it again with --encoding"
                        .into(),
                );
            }
            self.state = State::reading(encoding);
        }
        let last = self.piece.is_empty();
        match &mut self.state {
            State::AsciiSoFar | State::Utf8 => out.extend_from_slice(&self.piece),
            State::Converting(decoder) => convert(decoder, &self.piece, last, out),
        }
        self.piece.clear();
        Ok(!last)
    }

    fn read_piece(&mut self) -> Result<usize> {
        self.source.by_ref().take(PIECE).read_to_end(&mut self.piece).map_err(|cause| {
            Error::invalid(match cause.kind() {
                io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
                    format!("the gzip data is damaged or cut short ({cause}); copy the file again")
                }
                _ => format!("cannot read it: {cause}"),
            })
        })
    }
}

impl State {
    fn reading(encoding: &'static Encoding) -> Self {
        if encoding == UTF_8 {
            Self::Utf8
        } else {
            Self::Converting(encoding.new_decoder_without_bom_handling())
        }
    }
}

fn convert(decoder: &mut Decoder, mut piece: &[u8], last: bool, out: &mut BytesMut) {
    let mut buffer = [0; 8 << 10];
    loop {
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(piece, &mut buffer, last);
        out.extend_from_slice(&buffer[..written]);
        piece = &piece[read..];
        match result {
            DecoderResult::InputEmpty => return,
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(..) => out.extend_from_slice(&[NEVER_UTF8]),
        }
    }
}

/// In UTF-16, every delimiter and line end has a zero byte, always on the same side.
fn unmarked_utf16(start: &[u8]) -> Option<&'static Encoding> {
    let line_end = start.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(start.len());
    if !start.iter().take(line_end + 2).any(|byte| *byte == 0) {
        return None;
    }
    let zeros = |side| start.iter().skip(side).step_by(2).filter(|byte| **byte == 0).count();
    match (zeros(0), zeros(1)) {
        (first, second) if second > 4 * first => Some(UTF_16LE),
        (first, second) if first > 4 * second => Some(UTF_16BE),
        _ => None,
    }
}

/// Text in another encoding is almost never valid UTF-8 by chance. Among the others, Western text
/// has its accents singly or in pairs, where Cyrillic, Greek or Chinese has whole words of them.
fn utf8_or_western(piece: &[u8]) -> Result<&'static Encoding> {
    let (mut valid, mut invalid) = (0, 0);
    for chunk in piece.utf8_chunks() {
        valid += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += usize::from(!chunk.invalid().is_empty());
    }
    if valid >= invalid {
        return Ok(UTF_8);
    }
    let runs = piece.split(u8::is_ascii).map(<[u8]>::len);
    if 2 * runs.clone().filter(|len| *len >= 4).sum::<usize>() > runs.sum() {
        return Err(Error::invalid(
            "the text is neither UTF-8 nor Western European; name its encoding, \
             as in --encoding windows-1251, gbk, shift_jis or euc-kr",
        ));
    }
    Ok(WINDOWS_1252)
}
