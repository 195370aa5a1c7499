//! Arguments that give content: the content itself, `@FILE`, or `-` for stdin.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use foreshore::limits::Limit;
use foreshore::{Error, Result};
use foreshore_files::Encoding;

const TICKET: Limit = Limit { what: "ticket", unit: "bytes", max: 64 << 10 };

/// The global flag `--encoding`, which holds for every text file that the command reads.
pub static ENCODING: OnceLock<&'static Encoding> = OnceLock::new();

/// The file that `@FILE` or `-` names.
fn path_of(argument: &OsStr) -> Option<&Path> {
    match argument.as_bytes() {
        b"-" => Some(argument.as_ref()),
        [b'@', path @ ..] => Some(OsStr::from_bytes(path).as_ref()),
        _ => None,
    }
}

/// The bytes of `CONTENT`, `@FILE` or `-`.
pub fn content(argument: &OsStr, limit: Limit) -> Result<Vec<u8>> {
    match path_of(argument) {
        Some(path) => read_file(path, limit),
        None => limit.check(argument.len()).map(|()| argument.as_bytes().into()),
    }
}

/// As [`content`], for text.
pub fn text(argument: &OsStr, limit: Limit) -> Result<String> {
    text_of(argument, content(argument, limit)?)
}

/// Decodes the [`content`] of this argument. `--encoding` is for files, and not for what is typed.
pub fn text_of(argument: &OsStr, content: Vec<u8>) -> Result<String> {
    match path_of(argument) {
        Some(path) => decode(content).map_err(|error| error.context(name(path))),
        None => String::from_utf8(content).map_err(|_| {
            Error::invalid("the argument is not UTF-8; pass it as @FILE, with --encoding")
        }),
    }
}

/// Whether [`text_of`] would leave these bytes as they are.
pub fn is_plain_utf8(bytes: &[u8]) -> bool {
    ENCODING.get().is_none()
        && !bytes.contains(&0)
        && str::from_utf8(bytes).is_ok_and(|text| !text.starts_with('\u{feff}'))
}

/// As [`text`], for one JSON value, which messages call `what`.
pub fn json(argument: &OsStr, limit: Limit, what: &str) -> Result<String> {
    let json = text(argument, limit)?;
    let checked = foreshore::json::validate(json.as_bytes());
    checked.map(|()| json).map_err(|error| hint_at_quoting(argument, error).context(what))
}

/// Adds a hint to an error about typed JSON, whose usual cause is that the shell removed its quotes.
pub fn hint_at_quoting(argument: &OsStr, error: Error) -> Error {
    if path_of(argument).is_some() || !error.message().contains(foreshore::json::NOT_JSON) {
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

/// The text of a file: UTF-8, unless a byte-order mark or `--encoding` says otherwise.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    foreshore_files::decode(&bytes, ENCODING.get().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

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
