//! Arguments that stand for content: the content itself, `@FILE`, or `-` for stdin.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use foreshore::limits::Limit;
use foreshore::{Error, Result};

const TICKET: Limit = Limit { what: "ticket", unit: "bytes", max: 64 << 10 };

/// The bytes of `CONTENT`, `@FILE` or `-`.
pub fn content(argument: &OsStr, limit: Limit) -> Result<Vec<u8>> {
    match argument.as_bytes() {
        b"-" => read_file(argument.as_ref(), limit),
        [b'@', path @ ..] => read_file(OsStr::from_bytes(path).as_ref(), limit),
        literal => limit.check(literal.len()).map(|()| literal.into()),
    }
}

/// As [`content`], for text.
pub fn text(argument: &OsStr, limit: Limit) -> Result<String> {
    decode(content(argument, limit)?)
}

pub fn ticket(argument: &OsStr) -> Result<String> {
    Ok(text(argument, TICKET)?.trim().into())
}

/// What to call a file, or `-`, in a message.
pub fn name(path: &Path) -> String {
    if path == "-" { "stdin".into() } else { path.display().to_string() }
}

/// A whole file, or stdin for `-`. Reading stops at the limit.
pub fn read_file(path: &Path, limit: Limit) -> Result<Vec<u8>> {
    let unreadable = |cause| Error::invalid(format!("cannot read {}: {cause}", name(path)));
    let check = |len| limit.check(len).map_err(|error| error.context(name(path)));
    let mut bytes = Vec::new();
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path).map_err(unreadable)?;
        let len = file.metadata().map_err(unreadable)?.len().try_into().unwrap_or(usize::MAX);
        check(len)?;
        bytes.reserve(len);
        Box::new(file)
    };
    check(source.take(limit.max as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?)?;
    Ok(bytes)
}

/// A text file whose lines all end in `\n`, whatever they were saved with.
pub fn read_lines(path: &Path, limit: Limit) -> Result<String> {
    let text = decode(read_file(path, limit)?).map_err(|error| error.context(name(path)))?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Whether [`decode`] would leave these bytes as they are.
pub fn is_plain_utf8(bytes: &[u8]) -> bool {
    marked_encoding(bytes).is_none() && str::from_utf8(bytes).is_ok()
}

/// Text as an editor or a shell saved it: UTF-8, UTF-16 or Windows-1252.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let damaged = |encoding: &str| {
        Error::invalid(format!("the text is damaged {encoding}; save it again as UTF-8"))
    };
    if let Some((encoding, mark)) = marked_encoding(&bytes) {
        let text = encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
        return text.map(Into::into).ok_or_else(|| damaged(encoding.name()));
    }
    String::from_utf8(bytes).or_else(|error| {
        // Windows-1252 can read anything, so it is not tried on text that is UTF-8 in part.
        if error.as_bytes().utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) {
            return Err(damaged("UTF-8"));
        }
        Ok(WINDOWS_1252.decode_without_bom_handling(error.as_bytes()).0.into())
    })
}

/// The encoding that the first bytes give away, and the length of its byte order mark.
fn marked_encoding(bytes: &[u8]) -> Option<(&'static Encoding, usize)> {
    Encoding::for_bom(bytes).or(match bytes {
        [1..=255, 0, ..] => Some((UTF_16LE, 0)),
        [0, 1..=255, ..] => Some((UTF_16BE, 0)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(order).collect()
        };
        for bytes in [
            "café €".into(),
            "\u{feff}café €".into(),
            b"caf\xe9 \x80".into(),
            utf16("\u{feff}café €", u16::to_le_bytes),
            utf16("\u{feff}café €", u16::to_be_bytes),
            utf16("café €", u16::to_le_bytes),
        ] {
            assert_eq!(decode(bytes).unwrap(), "café €");
        }
    }

    #[test]
    fn damaged_text_is_not_guessed_at() {
        assert!(decode(b"caf\xc3\xa9 caf\xe9".into()).is_err());
        assert!(decode(b"\xff\xfea\0b".into()).is_err());
    }

    #[test]
    fn content_past_the_limit_is_refused_even_without_an_end() {
        let limit = Limit { what: "value", unit: "bytes", max: 3 };
        assert_eq!(content("abc".as_ref(), limit).unwrap(), b"abc");
        for argument in ["abcd", "@/dev/zero"] {
            let error = content(argument.as_ref(), limit).unwrap_err();
            assert!(error.message().contains("limit of 3 bytes"), "{error}");
        }
    }
}
