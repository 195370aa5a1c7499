//! Results on stdout and notes on stderr, with stored text kept from acting on a terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};

use foreshore::{Error, Result};

pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// Writes to stdout as is.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    check_written(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

/// A closed pipe means that the reader wants no more, so it ends the command with success.
pub fn check_written(result: io::Result<()>) -> Result<()> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        result => result.map_err(|cause| Error::internal(format!("cannot write output: {cause}"))),
    }
}

/// Prints one line of human-readable text.
pub fn line(text: impl Display) -> Result<()> {
    write((escape(text.to_string().as_bytes(), &[]) + "\n").as_bytes())
}

pub fn json(object: &serde_json::Value) -> Result<()> {
    write(format!("{object}\n").as_bytes())
}

pub fn json_text(mut object: Vec<u8>) -> Result<()> {
    object.push(b'\n');
    write(&object)
}

/// Prints a value: exactly to a pipe or file, and escaped to a terminal. JSON gets a newline.
pub fn value(value: &[u8], is_json: bool) -> Result<()> {
    if is_terminal() {
        write(escape(value, &['\n', '\t']).as_bytes())?;
    } else {
        write(value)?;
    }
    if (is_json || is_terminal()) && !value.ends_with(b"\n") { write(b"\n") } else { Ok(()) }
}

/// Tells the user something that is not a result.
pub fn note(text: impl Display) {
    // If stderr has gone, there is nowhere left to say so.
    let _ = writeln!(io::stderr(), "{}", escape(text.to_string().as_bytes(), &['\n']));
}

pub fn warn(text: impl Display) {
    note(format_args!("warning: {text}"));
}

/// Escapes bytes that are not UTF-8, and characters that move the cursor or reorder a line.
pub fn escape(bytes: &[u8], keep: &[char]) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_unsafe(c) && !keep.contains(&c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        write!(text, "{}", chunk.invalid().escape_ascii()).expect("a string takes any text");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_escaped_can_act_on_a_terminal() {
        let text = "é\x1b[2J\r\n\u{9b}\u{202e}\"".as_bytes();
        assert_eq!(escape(text, &[]), r#"é\u{1b}[2J\r\n\u{9b}\u{202e}""#);
        assert_eq!(escape(b"a\xff\n\t", &['\n']), "a\\xff\n\\t");
    }
}
