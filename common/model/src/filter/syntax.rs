//! Finds where the members of an object and the elements of a list begin and end.
//!
//! A value is checked once, when it is written. Reading it only has to find boundaries, which takes
//! a fraction of the work of parsing: a string is skipped eight bytes at a time, and a nested value
//! by counting its brackets. Text that is not JSON gives `None` or meaningless boundaries, and
//! never a panic.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserializer;
use serde::de::{self, Visitor};

/// Calls `visit` with the name of each member of an object, and the place of its value.
#[inline]
pub(super) fn members(object: &[u8], mut visit: impl FnMut(&[u8], Range<usize>)) -> Option<()> {
    let (mut byte, mut at) = token(object, after(object, 0, b'{')?)?;
    if byte == b'}' {
        return Some(());
    }
    while byte == b'"' {
        let (name_end, has_escapes) = string_end(object, at + 1)?;
        let value = value_at(object, after(object, name_end, b':')?)?;
        let end = value.end;
        let unescaped;
        let name = if has_escapes {
            unescaped = unescape(&object[at..name_end])?;
            unescaped.as_bytes()
        } else {
            &object[at + 1..name_end - 1]
        };
        visit(name, value);
        match token(object, end)? {
            (b',', comma) => (byte, at) = token(object, comma + 1)?,
            (last, _) => return (last == b'}').then_some(()),
        }
    }
    None
}

/// Calls `visit` with the index and the place of each element of a list.
pub(super) fn elements(list: &[u8], visit: &mut dyn FnMut(usize, Range<usize>)) -> Option<()> {
    let (mut at, mut index) = (after(list, 0, b'[')?, 0);
    if token(list, at)?.0 == b']' {
        return Some(());
    }
    loop {
        let value = value_at(list, at)?;
        let (next, place) = token(list, value.end)?;
        visit(index, value);
        if next != b',' {
            return (next == b']').then_some(());
        }
        (at, index) = (place + 1, index + 1);
    }
}

/// The first byte from `at` on that is not white space, and its place.
#[inline(always)]
fn token(json: &[u8], mut at: usize) -> Option<(u8, usize)> {
    loop {
        let byte = *json.get(at)?;
        if byte > b' ' {
            return Some((byte, at));
        }
        at += 1;
    }
}

/// The place after the next token, which must be `expected`.
#[inline(always)]
fn after(json: &[u8], at: usize, expected: u8) -> Option<usize> {
    token(json, at).and_then(|(byte, at)| (byte == expected).then_some(at + 1))
}

/// The place of the next value, which is inside an object or a list.
#[inline(always)]
fn value_at(json: &[u8], at: usize) -> Option<Range<usize>> {
    let (first, start) = token(json, at)?;
    let end = match first {
        b'"' => string_end(json, start + 1)?.0,
        b'{' | b'[' => nested_end(json, start + 1)?,
        _ => {
            // Every byte of a number, `true`, `false` and `null` is one of these.
            let belongs = |byte: &u8| matches!(byte, b'+' | b'-'..=b'Z' | b'a'..=b'z');
            start + json[start..].iter().position(|byte| !belongs(byte))?
        }
    };
    Some(start..end)
}

/// From inside a string, the place after its closing quote, and whether it has escapes.
#[inline(always)]
fn string_end(json: &[u8], mut at: usize) -> Option<(usize, bool)> {
    let mut has_escapes = false;
    loop {
        at = quote_or_backslash(json, at)?;
        if json[at] == b'"' {
            return Some((at + 1, has_escapes));
        }
        (at, has_escapes) = (at + 2, true);
    }
}

#[inline(always)]
fn quote_or_backslash(json: &[u8], mut at: usize) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The lowest bit that is set is in the first byte that equals `byte`.
    let find = |word: u64, byte: u8| {
        let differences = word ^ (ONES * u64::from(byte));
        differences.wrapping_sub(ONES) & !differences & (ONES << 7)
    };
    while let Some(bytes) = json.get(at..)?.first_chunk() {
        let word = u64::from_le_bytes(*bytes);
        let found = find(word, b'"') | find(word, b'\\');
        if found != 0 {
            return Some(at + found.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    json[at..].iter().position(|byte| matches!(byte, b'"' | b'\\')).map(|len| at + len)
}

/// From just inside an object or a list, the place after its closing bracket.
fn nested_end(json: &[u8], mut at: usize) -> Option<usize> {
    let mut depth = 1_usize;
    while depth > 0 {
        let byte = *json.get(at)?;
        at += 1;
        match byte {
            b'"' => at = string_end(json, at)?.0,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
    Some(at)
}

/// The text of a JSON string, given with its quotes. It is borrowed unless it has escapes.
#[inline]
pub(super) fn text(string: &[u8]) -> Option<Cow<'_, str>> {
    match string_end(string, 1)? {
        (end, _) if end != string.len() => None,
        (end, false) => str::from_utf8(&string[1..end - 1]).ok().map(Cow::Borrowed),
        (_, true) => unescape(string).map(Cow::Owned),
    }
}

/// The string is read as bytes because JSON allows half a surrogate pair, which must not hide the
/// rest of the value.
#[cold]
fn unescape(string: &[u8]) -> Option<String> {
    struct Lossy;

    impl Visitor<'_> for Lossy {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string")
        }

        fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }

    serde_json::Deserializer::from_slice(string).deserialize_bytes(Lossy).ok()
}
