//! Checks that a value is JSON without building it, so that it can be stored byte for byte.
//!
//! `serde_json` checks the syntax by skipping over the value, which accepts numbers of any size.
//! Skipping checks neither the encoding nor the depth, so a `Precheck` sees the bytes first.

use std::io::{self, BufReader, Read};

use serde::de::IgnoredAny;

pub use crate::filter::{Field, FieldReader, Kind, Step, Usage, for_each_child};
use crate::{Error, Result, limits};

/// What every refusal of bad syntax or encoding says.
pub const NOT_JSON: &str = "not valid JSON";

/// Accepts exactly one JSON value, in UTF-8, nested no deeper than [`limits::JSON_DEPTH`].
pub fn validate(json: &[u8]) -> Result<()> {
    // Most values have too few brackets to be too deep, and counting them is far the quicker.
    let brackets = json.iter().filter(|byte| matches!(byte, b'[' | b'{')).count();
    if brackets > limits::JSON_DEPTH.max || str::from_utf8(json).is_err() {
        Precheck::default().pass(json)?;
    }
    serde_json::from_slice(json).map(|IgnoredAny| ()).map_err(explain)
}

/// As [`validate`], in constant memory.
pub fn validate_reader(reader: impl Read) -> Result<()> {
    let checked = PrecheckedReader { reader, precheck: Precheck::default(), unchecked: Vec::new() };
    let buffered = BufReader::with_capacity(64 << 10, checked);
    serde_json::from_reader(buffered).map(|IgnoredAny| ()).map_err(explain)
}

fn explain(cause: serde_json::Error) -> Error {
    if !cause.is_io() {
        return Error::invalid(format!("{NOT_JSON}: {cause}"));
    }
    let unreadable = |cause| Error::internal(format!("cannot read the value: {cause}"));
    io::Error::from(cause).downcast().unwrap_or_else(unreadable)
}

/// Checks the encoding and the nesting depth of a text that may come in pieces.
#[derive(Default)]
struct Precheck {
    newlines: usize,
    column: usize,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Precheck {
    /// Returns how many bytes were checked: all except an incomplete character at the end.
    fn pass(&mut self, piece: &[u8]) -> Result<usize> {
        let fault = str::from_utf8(piece).err();
        let valid = fault.map_or(piece.len(), |fault| fault.valid_up_to());
        piece[..valid].iter().try_for_each(|byte| self.step(*byte))?;
        if fault.is_some_and(|fault| fault.error_len().is_some()) {
            self.column += 1;
            return Err(self.refuse(&format!("{NOT_JSON}: the text is not UTF-8")));
        }
        Ok(valid)
    }

    fn step(&mut self, byte: u8) -> Result<()> {
        self.column += 1;
        match byte {
            b'\n' => (self.newlines, self.column) = (self.newlines + 1, 0),
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'[' | b'{' if self.depth == limits::JSON_DEPTH.max => {
                return Err(self.refuse(limits::JSON_DEPTH.exceeded().message()));
            }
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        Ok(())
    }

    fn refuse(&self, why: &str) -> Error {
        Error::invalid(format!("{why} at line {} column {}", self.newlines + 1, self.column))
    }
}

struct PrecheckedReader<R> {
    reader: R,
    precheck: Precheck,
    unchecked: Vec<u8>,
}

impl<R: Read> Read for PrecheckedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.unchecked.extend_from_slice(&buffer[..len]);
        let passed = self.precheck.pass(&self.unchecked).map_err(io::Error::other)?;
        self.unchecked.drain(..passed);
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// Hands over one byte at a time, so that every character and escape is cut.
    struct OneByteReader<'a>(&'a [u8]);

    impl Read for OneByteReader<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }

    fn results(json: &[u8]) -> [Result<()>; 3] {
        [validate(json), validate_reader(json), validate_reader(OneByteReader(json))]
    }

    fn assert_accepted(json: &str) {
        assert_eq!(results(json.as_bytes()), [Ok(()), Ok(()), Ok(())], "{json}");
    }

    fn assert_refused(json: &[u8], words: &str) {
        for result in results(json) {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.message().contains(words), "{error}");
        }
    }

    #[test]
    fn any_one_value_is_accepted() {
        for json in ["0", " null\r\n", r#""é€🌊\u00e9""#, r#"{"a":[1,{"b":true}],"a":-0.5}"#] {
            assert_accepted(json);
        }
    }

    #[test]
    fn numbers_may_be_of_any_size() {
        assert_accepted(&format!("[1e99999,{}]", "9".repeat(1000)));
    }

    #[test]
    fn bad_syntax_is_refused_with_its_place() {
        assert_refused(b"{\n \"a\": x}", "line 2 column 7");
        for json in ["", "1 2", "[1,]", "{a:1}", "01", "NaN", "\"\t\"", r#""\x""#, "[1}"] {
            assert_refused(json.as_bytes(), "not valid JSON");
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        assert_refused(b"[\n\"caf\xe9\"]", "not UTF-8 at line 2 column 5");
        assert_refused(b"\"\xe2\x82", "not valid JSON");
        assert_refused(b"1\xe2\x82", "not valid JSON");
    }

    #[test]
    fn nesting_stops_at_the_limit() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_accepted(&nested(limits::JSON_DEPTH.max));
        let too_deep = nested(limits::JSON_DEPTH.max + 1);
        assert_refused(too_deep.as_bytes(), "limit of 100 levels at line 1 column 101");
    }

    #[test]
    fn siblings_and_brackets_in_strings_are_not_depth() {
        assert_accepted(&format!("[{}0]", "{},".repeat(500)));
        assert_accepted(&format!(r#"["\\","\"{}"]"#, "[".repeat(500)));
    }
}
