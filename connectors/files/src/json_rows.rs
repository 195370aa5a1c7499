//! Reads the rows of a JSON file: values one after another or inside an array, in any layout.
//!
//! serde finds where each row ends, so a broken row is noticed at its first wrong byte. Reading
//! then resumes at the next line, or after the row's closing bracket.

use foreshore_json::fields::fault;
use foreshore_model::{Error, Result, json, limits};
use serde::de::IgnoredAny;

use crate::error::{RowError, at_line};
use crate::input::TextWindow;
use crate::row::{Content, Row};
use crate::text::{BYTE_ORDER_MARK, FENCE, is_line_break};

/// An exported value can take three times its size: once as JSON, and once more, escaped, as text.
const ROW_BYTES: usize = 3 * limits::VALUE.max + (1 << 20);
/// How far to look for the closing bracket of a broken row.
const RECOVERY_BYTES: usize = 16 << 20;
const COMMENTS: [&[u8]; 3] = [b"//", b"#", FENCE];

pub struct JsonRows {
    pub text: TextWindow,
    /// The line on which the array that is being read opened.
    array: Option<u64>,
    /// A row has stood outside any array, so a `[` is a row too.
    bare_rows: bool,
}

pub fn looks_like_json(start: &[u8]) -> bool {
    let is_content = |line: &&[u8]| !line.is_empty() && !is_comment(line);
    let lines = start.split(|byte| is_line_break(*byte)).map(<[u8]>::trim_ascii).filter(is_content);
    let mut tokens = lines.clone().flatten().filter(|byte| !byte.is_ascii_whitespace());
    // A table's header may start with a bracket too, as in `[id],[name]`.
    let opens_well = matches!(
        (tokens.next(), tokens.next()),
        (Some(b'{'), Some(b'"' | b'\'' | b'}')) | (Some(b'['), Some(b'{' | b'[' | b']'))
    );
    // The first line of JSON Lines may be a bad one.
    let is_object = |line: &[u8]| line.starts_with(b"{\"") && json::validate(line).is_ok();
    opens_well || lines.take(3).any(is_object)
}

fn is_comment(line: &[u8]) -> bool {
    COMMENTS.iter().any(|mark| line.starts_with(mark))
}

impl JsonRows {
    pub fn new(text: TextWindow) -> Self {
        Self { text, array: None, bare_rows: false }
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        while let Some(byte) = self.text.skip_while(|b| b.is_ascii_whitespace() || b == b',')? {
            let start = self.text.peek(BYTE_ORDER_MARK.len())?;
            let len = match (byte, self.array) {
                _ if start.starts_with(BYTE_ORDER_MARK) => BYTE_ORDER_MARK.len(),
                _ if is_comment(start) => self.rest_of_line()?,
                (b'[', None) if !self.bare_rows => {
                    self.array = Some(self.text.line());
                    1
                }
                (b']', Some(_)) => {
                    self.array = None;
                    1
                }
                _ => return self.row().map(Some),
            };
            self.text.skip(len);
        }
        match self.array {
            Some(line) => Err(at_line(
                self.text.line(),
                format!("the file is cut short: the [ on line {line} is never closed"),
            )),
            None => Ok(None),
        }
    }

    fn row(&mut self) -> Result<Row> {
        self.bare_rows |= self.array.is_none();
        let value = self.text.search(ROW_BYTES, value_len)?.ok_or_else(|| self.too_long())?;
        if let Ok(len) = value
            && (self.array.is_some() || self.ends_cleanly(len)?)
        {
            return Ok(Row { origin: self.text.take(len), content: Ok(Content::Json) });
        }
        let len = self.broken_len()?;
        let origin = self.text.take(len);
        Ok(Row { content: Err(RowError::new(diagnose(&origin.text))), origin })
    }

    /// Whether the value of this length is followed by a line end or another row.
    fn ends_cleanly(&mut self, len: usize) -> Result<bool> {
        let after = &self.text.peek(len + 64)?[len..];
        let next = after.iter().find(|byte| !b" \t,".contains(byte));
        Ok(next.is_none_or(|byte| b"\r\n{/#".contains(byte)))
    }

    fn broken_len(&mut self) -> Result<usize> {
        if self.array.is_none() {
            let len = self.rest_of_line()?;
            if self.text.peek(len)?[..len].trim_ascii() != b"{" {
                return Ok(len);
            }
        }
        if let Some(Some(len)) = self.text.search(RECOVERY_BYTES, |text, _| bracketed_len(text))? {
            return Ok(len);
        }
        let why = diagnose(self.text.peek(0)?);
        let advice = "the row has no clear end, so none after it can be read";
        Err(at_line(self.text.line(), format!("{why}; {advice}")))
    }

    fn rest_of_line(&mut self) -> Result<usize> {
        self.text.line_len(ROW_BYTES)?.ok_or_else(|| self.too_long())
    }

    fn too_long(&self) -> Error {
        at_line(self.text.line(), limits::VALUE.exceeded())
    }
}

/// The length of the value at the start of `text`; `None` if more text could change the answer.
fn value_len(text: &[u8], ended: bool) -> Option<serde_json::Result<usize>> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
    let value = values.next()?.map(|_| values.byte_offset());
    let read = value.as_ref().map_or_else(|error| offset(text, error), |len| *len);
    (read < text.len() || ended).then_some(value)
}

/// Quotes what led up to the error, which says more than a column in a file of one line.
fn diagnose(row: &[u8]) -> String {
    match serde_json::from_slice::<IgnoredAny>(row) {
        Ok(_) => "not valid JSON: the value runs into what follows it".into(),
        Err(error) if error.is_eof() => "not valid JSON: the row is cut short".into(),
        Err(error) => {
            let end = offset(row, &error);
            let near = String::from_utf8_lossy(&row[end.saturating_sub(30)..end]);
            let fault = non_json_syntax(row, end).map_or_else(|| fault(&error), Into::into);
            format!("not valid JSON: {fault}, at the end of {near:?}")
        }
    }
}

/// Names what Python or JavaScript allows and JSON does not, if that is what ends at `end`.
fn non_json_syntax(row: &[u8], end: usize) -> Option<&'static str> {
    let (before, rest) = row.split_at(end.saturating_sub(1));
    let starts = |words: &[&str]| words.iter().any(|word| rest.starts_with(word.as_bytes()));
    if starts(&["NaN", "Infinity"]) {
        Some("JSON has no NaN or Infinity; write null instead")
    } else if starts(&["True", "False", "None"]) {
        Some("JSON writes true, false and null, where Python has True, False and None")
    } else if starts(&["'", "“"]) {
        Some("JSON strings are in straight double quotes")
    } else if starts(&["}", "]"]) && before.trim_ascii_end().ends_with(b",") {
        Some("JSON has no comma before a closing bracket")
    } else {
        None
    }
}

/// How much of `text` was read before the error.
fn offset(text: &[u8], error: &serde_json::Error) -> usize {
    let lines = text.split_inclusive(|byte| *byte == b'\n').take(error.line().saturating_sub(1));
    text.len().min(lines.map(<[u8]>::len).sum::<usize>() + error.column())
}

/// The length of an object by its brackets alone: `None` if it goes on, and `Some(None)` if they
/// do not match.
fn bracketed_len(text: &[u8]) -> Option<Option<usize>> {
    let (mut closers, mut in_string, mut escaped) = (Vec::new(), false, false);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'"' => in_string = !in_string,
            b'\n' | b'\r' if in_string => return Some(None),
            _ if in_string => escaped = byte == b'\\',
            b',' | b']' if closers.is_empty() => return Some(Some(at)),
            b'{' => closers.push(b'}'),
            b'[' => closers.push(b']'),
            b'}' | b']' if closers.pop() != Some(byte) => return Some(None),
            b'}' | b']' if closers.is_empty() => return Some(Some(at + 1)),
            _ => {}
        }
    }
    None
}
