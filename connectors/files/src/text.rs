//! Small helpers for lines, names and the text of messages, shared by every stage.

/// Can appear in the middle of a file that was concatenated from several.
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Opens and closes text that was copied out of Markdown.
pub const FENCE: &[u8] = b"```";

pub fn is_line_break(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

pub fn line_end(text: &[u8]) -> Option<usize> {
    text.iter().position(|byte| is_line_break(*byte))
}

pub fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The form in which column names are compared: lower case, with single spaces.
pub fn fold(name: &str) -> String {
    single_spaced(name).to_lowercase()
}

pub fn single_spaced(name: &str) -> String {
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Formats a user's text for a message: quoted, escaped and truncated.
pub fn shown(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

pub fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MAX_NAMES: usize = 30;
    let name = |(at, name)| if at < MAX_NAMES { shown(name) } else { "...".into() };
    names.take(MAX_NAMES + 1).enumerate().map(name).collect::<Vec<_>>().join(", ")
}
