//! Arguments that stand for content: the content itself, `@FILE`, or `-` for stdin.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::BytesMut;
use foreshore::limits::Limit;
use foreshore::{Error, Result};
use foreshore_import::Converter;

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

/// As [`text`], for one JSON value, which messages call `what`.
pub fn json(argument: &OsStr, limit: Limit, what: &str) -> Result<String> {
    let json = text(argument, limit)?;
    let checked = foreshore::json::validate(json.as_bytes());
    checked.map(|()| json).map_err(|error| hint_at_quoting(argument, error).context(what))
}

/// JSON that is typed on the command line is mostly broken by the shell, which eats its quotes.
pub fn hint_at_quoting(argument: &OsStr, error: Error) -> Error {
    let is_typed = !matches!(argument.as_bytes(), b"-" | [b'@', ..]);
    if !is_typed || !error.message().contains(foreshore::json::NOT_JSON) {
        return error;
    }
    let hint = r#"in a shell, put single quotes around it, as in '{"a": 1}' or '"some text"'"#;
    Error::new(error.kind(), format!("{error}; {hint}"))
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
    matches!(Converter::for_start(bytes, None), (Converter::AsciiSoFar, _))
        && str::from_utf8(bytes).is_ok()
}

/// Text as an editor or a shell saved it: UTF-8, UTF-16 or Windows-1252.
pub fn decode(mut bytes: Vec<u8>) -> Result<String> {
    let unreadable = |why: &str| Error::invalid(format!("{why}; save it again as UTF-8"));
    if !is_plain_utf8(&bytes) {
        let ((mut converter, mark_len), mut text) =
            (Converter::for_start(&bytes, None), BytesMut::new());
        let converted = converter.push(&bytes[mark_len..], true, &mut text);
        converted.map_err(|error| unreadable(error.message()))?;
        bytes = text.into();
    }
    String::from_utf8(bytes)
        .map_err(|_| unreadable("the text has bytes that do not fit the encoding of the rest"))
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
        assert!(decode(encoding_rs::WINDOWS_1251.encode("Москва").0.into()).is_err());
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
