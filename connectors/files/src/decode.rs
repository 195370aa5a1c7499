//! One pass over a file: unpacks it and converts it to UTF-8.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::rc::Rc;

use bytes::BytesMut;
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use foreshore_model::{Error, Result};

use crate::Source;
use crate::encoding::Charset;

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

struct Pass {
    source: Source,
    offset: Rc<Cell<u64>>,
}

impl Read for Pass {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read_at(buffer, self.offset.get())?;
        self.offset.update(|offset| offset + len as u64);
        Ok(len)
    }
}

pub struct Decoded {
    text: Box<dyn Read>,
    file_bytes: Rc<Cell<u64>>,
    pub charset: Charset,
}

impl Decoded {
    pub fn open(source: &Source, named: Option<&'static Encoding>) -> Result<Self> {
        let file_bytes = Rc::default();
        let mut bytes: Box<dyn Read> =
            Box::new(Pass { source: source.clone(), offset: Rc::clone(&file_bytes) });
        let mut start = read_piece(&mut bytes)?;
        if start.starts_with(GZIP) {
            bytes = Box::new(MultiGzDecoder::new(Cursor::new(start).chain(bytes)));
            start = read_piece(&mut bytes)?;
        }
        if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Error::invalid(format!("the file is {what}")));
        }
        let charset = Charset::of(&start, named)?;
        Ok(Self {
            text: Box::new(charset.reader(Cursor::new(start).chain(bytes))),
            file_bytes,
            charset,
        })
    }

    /// How much of the file, as it is stored, has been read.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes.get()
    }

    /// Appends some more of the text, and returns whether any may follow.
    pub fn read(&mut self, out: &mut BytesMut) -> Result<bool> {
        let piece = read_piece(&mut self.text)?;
        out.extend_from_slice(&piece);
        Ok(!piece.is_empty())
    }
}

fn read_piece(source: &mut impl Read) -> Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE as usize);
    source.take(PIECE).read_to_end(&mut piece).map_err(|cause| {
        Error::invalid(match cause.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput => {
                format!("the gzip data is damaged or cut short ({cause}); copy the file again")
            }
            _ => format!("cannot read it: {cause}"),
        })
    })?;
    Ok(piece)
}
