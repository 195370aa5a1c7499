//! Unpacks a file and converts it to UTF-8. Bytes that do not fit its encoding cost only their row.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use bytes::BytesMut;
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use foreshore_model::{Error, Result};

use super::Notify;
use crate::Converter;

const PIECE: u64 = 64 << 10;
const GZIP: &[u8] = b"\x1f\x8b";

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
    converter: Converter,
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
        let mut this = Self {
            source,
            file_bytes,
            piece: Vec::new(),
            converter: Converter::AsciiSoFar,
            notify,
        };
        this.read_piece()?;
        if this.piece.starts_with(GZIP) {
            let packed = Cursor::new(std::mem::take(&mut this.piece)).chain(this.source);
            this.source = Box::new(MultiGzDecoder::new(packed));
            this.read_piece()?;
        }
        if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| this.piece.starts_with(magic)) {
            return Err(Error::invalid(format!("the file is {what}")));
        }
        let mark_len;
        (this.converter, mark_len) = Converter::for_start(&this.piece, named);
        this.piece.drain(..mark_len);
        Ok(this)
    }

    /// How much of the file, as it is stored, has been read.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.get()
    }

    /// Appends some more of the text, and returns whether any may follow.
    pub fn read(&mut self, out: &mut BytesMut) -> Result<bool> {
        self.read_piece()?;
        let chooses = self.converter.chooses_by(&self.piece);
        if chooses {
            self.read_piece()?;
        }
        let last = self.piece.is_empty();
        self.converter.push(&self.piece, last, out).map_err(|error| {
            Error::invalid(format!(
                "{error}; name its encoding, as in --encoding windows-1251, gbk, shift_jis or euc-kr"
            ))
        })?;
        if chooses && matches!(self.converter, Converter::Other(_)) {
            (self.notify)(
                "the file is not UTF-8, so it is read as Windows-1252; \
                 if letters come out wrong, import it again with --encoding"
                    .into(),
            );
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
