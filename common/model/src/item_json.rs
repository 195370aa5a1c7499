//! The one JSON form of an item: what `--json`, `export` and a forked edge write, and `import`
//! reads.
//!
//! ```text
//! {"id":"a","key":"","value":{"n":1},"timestamp":1767225600000000,"version":"..."}
//! ```
//!
//! The form loses nothing. Bytes that are not text go in `key_base64` or `value_base64` instead.
//! A JSON value whose whitespace cannot stand in one line is compacted, so that `value` is always
//! the JSON itself, and its exact text follows in `value_text`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::{Format, Item};

/// Appends one object on one line, without a newline.
pub fn write_item(out: &mut Vec<u8>, item: &Item, format: Format) {
    out.extend_from_slice(b"{\"id\":");
    write_json(out, &item.id);
    write_bytes(out, "key", &item.key);
    match format {
        // No JSON is empty, so the read was for keys only.
        Format::Json if item.value.is_empty() => {}
        Format::Json => write_document(out, &item.value),
        Format::Bytes => write_bytes(out, "value", &item.value),
    }
    write_field(out, "timestamp", &item.timestamp);
    write_field(out, "version", &item.version.to_string());
    if let Some(expires_at) = item.expires_at {
        write_field(out, "expires_at", &expires_at);
    }
    if let Some(vector) = &item.vector {
        write_field(out, "vector", &vector.components().collect::<Vec<_>>());
    }
    if item.pending {
        write_field(out, "pending", &true);
    }
    out.push(b'}');
}

pub fn write_json(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("plain data serialises into memory");
}

/// Appends a comma and a field.
pub fn write_field(out: &mut Vec<u8>, name: &str, value: &(impl Serialize + ?Sized)) {
    out.push(b',');
    write_json(out, name);
    out.push(b':');
    write_json(out, value);
}

/// As text, or in the field `NAME_base64`.
pub fn write_bytes(out: &mut Vec<u8>, name: &str, bytes: &[u8]) {
    match as_text(bytes) {
        Some(text) => write_field(out, name, text),
        None => write_field(out, &format!("{name}_base64"), &BASE64_STANDARD.encode(bytes)),
    }
}

fn write_document(out: &mut Vec<u8>, json: &[u8]) {
    out.extend_from_slice(b",\"value\":");
    if json.trim_ascii().len() == json.len() && !has_line_break(json) {
        out.extend_from_slice(json);
    } else {
        out.extend(compact(json));
        write_field(out, "value_text", &String::from_utf8_lossy(json));
    }
}

/// The bytes as a string, if they are UTF-8 with no control characters but tabs and line breaks.
pub fn as_text(bytes: &[u8]) -> Option<&str> {
    let is_text = |byte: &u8| !byte.is_ascii_control() || b"\t\n\r".contains(byte);
    str::from_utf8(bytes).ok().filter(|_| bytes.iter().all(is_text))
}

pub fn has_line_break(text: &[u8]) -> bool {
    text.contains(&b'\n') || text.contains(&b'\r')
}

/// Valid JSON without the whitespace between its tokens.
pub fn compact(json: &[u8]) -> impl Iterator<Item = u8> {
    let (mut in_string, mut escaped) = (false, false);
    json.iter().copied().filter(move |&byte| {
        in_string ^= byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        in_string || !byte.is_ascii_whitespace()
    })
}
