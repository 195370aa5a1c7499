//! Bytes to text: UTF-8, or what a byte-order mark or `--encoding` says. Nothing is guessed.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use foreshore_model::{Error, Result};

use crate::text::{is_line_break, line_end};

/// The encoding that a file is read in.
#[derive(Clone, Copy)]
pub struct Charset(&'static Encoding);

impl Charset {
    /// Chooses the encoding from a file's first bytes. A byte-order mark overrules `--encoding`.
    pub fn of(start: &[u8], named: Option<&'static Encoding>) -> Result<Self> {
        let stated = Encoding::for_bom(start).map(|(marked, _)| marked).or(named);
        let charset = Self(stated.unwrap_or(UTF_8));
        // UTF-16 without a mark can be valid UTF-8, but is full of zero bytes.
        let first_line = line_end(start).map_or(start.len(), |end| start.len().min(end + 2));
        match stated.is_none() && start[..first_line].contains(&0) {
            true => Err(charset.mismatch().context("line 1")),
            false => Ok(charset),
        }
    }

    /// Converts to UTF-8. The output must still pass [`Self::check`].
    pub fn reader<R: Read>(self, bytes: R) -> impl Read + use<R> {
        DecodeReaderBytesBuilder::new()
            .encoding(Some(self.0).filter(|encoding| *encoding != UTF_8))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes)
    }

    /// The decoder passes UTF-8 on unchecked, and puts U+FFFD for bad bytes of any other encoding.
    pub fn check(self, decoded: &[u8]) -> Result<&str> {
        let is_intact = |text: &&str| self.0 == UTF_8 || !text.contains('\u{fffd}');
        str::from_utf8(decoded).ok().filter(is_intact).ok_or_else(|| self.mismatch())
    }

    /// As [`Self::check`], naming the line at fault.
    pub fn check_lines(self, decoded: &[u8], first_line: u64) -> Result<&str> {
        self.check(decoded).map_err(|error| {
            let lines = decoded.split_inclusive(|byte| is_line_break(*byte));
            let good = lines.take_while(|line| self.check(line).is_ok()).map(<[u8]>::len).sum();
            let before = String::from_utf8_lossy(&decoded[..good]).replace("\r\n", "\n");
            let line = first_line + before.matches(['\r', '\n']).count() as u64;
            error.context(format_args!("line {line}"))
        })
    }

    fn mismatch(self) -> Error {
        Error::invalid(format!(
            "the text is not valid {}; name its encoding with --encoding, such as windows-1252 \
             (Western Europe), windows-1250 (Central Europe), windows-1251 (Cyrillic), macintosh, \
             shift_jis, gbk, euc-kr or utf-16le, or save it as UTF-8",
            self.0.name()
        ))
    }
}

/// The text of a whole file.
pub fn decode(bytes: &[u8], named: Option<&'static Encoding>) -> Result<String> {
    let (charset, mut text) = (Charset::of(bytes, named)?, Vec::with_capacity(bytes.len()));
    charset.reader(bytes).read_to_end(&mut text).expect("memory can be read");
    charset.check_lines(&text, 1)?;
    Ok(String::from_utf8(text).expect("it was checked"))
}

/// Parses the value of `--encoding`.
pub fn encoding_named(label: &str) -> Result<&'static Encoding, &'static str> {
    let known = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    known(label)
        .or_else(|| known(&label.replace(['-', '_'], "")))
        .ok_or("use a name like utf-8, utf-16le, windows-1252, macintosh or shift_jis")
}

#[cfg(test)]
mod tests {
    use encoding_rs::{SHIFT_JIS, UTF_16LE, WINDOWS_1252};

    use super::*;

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn a_mark_or_the_flag_gives_the_encoding_and_the_mark_comes_first() {
        for (bytes, named) in [
            ("café €".into(), None),
            ("\u{feff}café €".into(), None),
            ("\u{feff}café €".into(), Some(WINDOWS_1252)),
            (b"caf\xe9 \x80".into(), Some(WINDOWS_1252)),
            (utf16("\u{feff}café €", u16::to_le_bytes), None),
            (utf16("\u{feff}café €", u16::to_be_bytes), Some(WINDOWS_1252)),
            (utf16("café €", u16::to_le_bytes), Some(UTF_16LE)),
        ] {
            assert_eq!(decode(&bytes, named).unwrap(), "café €", "{bytes:?}");
        }
        assert_eq!(decode("\u{fffd}".as_bytes(), None).unwrap(), "\u{fffd}");
        assert_eq!(decode(b"\xff\xfe", None).unwrap(), "");
    }

    #[test]
    fn bytes_that_do_not_fit_are_refused_and_never_replaced() {
        for (bytes, named, line) in [
            (&b"a\r\nb\rcaf\xe9\n"[..], None, 3),
            (b"\xef\xbb\xbfcaf\xe9", None, 1),
            (b"caf\xe9", Some(UTF_8), 1),
            (b"a\0b\0", None, 1),
            (b"\xff\xfea\0\n\0b", None, 2),
            (b"\xff\xfe\x00\xd8a\0", None, 1),
            (b"a\n\x82", Some(SHIFT_JIS), 2),
        ] {
            let error = decode(bytes, named).unwrap_err().to_string();
            assert!(error.starts_with(&format!("line {line}: ")), "{bytes:?}: {error}");
            assert!(error.contains("--encoding") && error.contains("windows-1250"), "{error}");
        }
    }
}
