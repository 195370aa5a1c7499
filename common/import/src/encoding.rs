//! Converts text to UTF-8, a piece at a time, from whatever an editor or a shell saved it as.
//!
//! ASCII reads the same in UTF-8 and Windows-1252, so the choice between them waits for the first
//! byte that is not ASCII, however late it comes. Bytes that then do not fit the encoding are
//! passed on as invalid UTF-8, for the reader to refuse as much as it must.

use bytes::BytesMut;
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use foreshore_model::{Error, Result};

const NEVER_UTF8: u8 = 0xff;

pub enum Converter {
    AsciiSoFar,
    Utf8,
    Other(Decoder),
}

impl Converter {
    /// For a text that starts so. Also gives the length of its byte order mark, to be skipped.
    pub fn for_start(start: &[u8], named: Option<&'static Encoding>) -> (Self, usize) {
        let (marked, mark_len) = Encoding::for_bom(start).unzip();
        let encoding = marked.or(named).or_else(|| unmarked_utf16(start));
        (encoding.map_or(Self::AsciiSoFar, Self::reading), mark_len.unwrap_or(0))
    }

    fn reading(encoding: &'static Encoding) -> Self {
        if encoding == UTF_8 {
            Self::Utf8
        } else {
            Self::Other(encoding.new_decoder_without_bom_handling())
        }
    }

    /// Whether converting `piece` will settle the encoding.
    pub fn chooses_by(&self, piece: &[u8]) -> bool {
        matches!(self, Self::AsciiSoFar) && !piece.is_ascii()
    }

    pub fn push(&mut self, piece: &[u8], last: bool, out: &mut BytesMut) -> Result<()> {
        if self.chooses_by(piece) {
            *self = Self::reading(utf8_or_western(piece)?);
        }
        match self {
            Self::AsciiSoFar | Self::Utf8 => out.extend_from_slice(piece),
            Self::Other(decoder) => convert(decoder, piece, last, out),
        }
        Ok(())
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
        return Err(Error::invalid("the text is neither UTF-8 nor Western European"));
    }
    Ok(WINDOWS_1252)
}
