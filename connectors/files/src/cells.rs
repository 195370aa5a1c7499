//! Splits one row of delimited text into cells.
//!
//! `csv` and `csv-core` accept any misplaced quote, so an unclosed one silently joins the rest of
//! the file into one cell. Nor do they say whether a cell was quoted, which decides whether its
//! spaces are kept. A check in front of them would have to find every cell, which is the whole job.
//! Here a misquoted row is an error, and only that row is lost.

use crate::error::RowError;
use crate::text::{is_line_break, line_end};

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
    /// Whether to remove the spaces around unquoted cells.
    pub trim: bool,
}

pub struct Cells {
    /// Every cell, each followed by one byte so that no character can span two.
    text: String,
    cells: Vec<Cell>,
}

struct Cell {
    span: std::ops::Range<usize>,
    quoted: bool,
    indented: bool,
}

impl Cells {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// Empty past the end of the row.
    pub fn get(&self, at: usize) -> &str {
        self.cells.get(at).map_or("", |cell| &self.text[cell.span.clone()])
    }

    /// The cell, trimmed unless it was quoted.
    pub fn bare(&self, at: usize) -> &str {
        let quoted = self.cells.get(at).is_some_and(|cell| cell.quoted);
        if quoted { self.get(at) } else { self.get(at).trim() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.len()).map(|at| self.get(at))
    }

    /// The number of cells up to the last that is not blank.
    pub fn width(&self) -> usize {
        (0..self.len()).rfind(|at| !self.get(*at).trim().is_empty()).map_or(0, |at| at + 1)
    }

    /// Replaces each cell with the suffix of it that `shorten` returns.
    pub fn drop_prefixes(&mut self, shorten: fn(&str) -> &str) {
        for Cell { span, .. } in &mut self.cells {
            span.start = span.end - shorten(&self.text[span.clone()]).len();
        }
    }

    /// Whether the row is written `a, b, c`.
    pub fn is_spaced(&self) -> bool {
        let mut rest = self.cells.iter().take(self.width()).skip(1);
        rest.clone().any(|cell| cell.indented) && rest.all(|cell| cell.indented || cell.quoted)
    }
}

enum Quoted {
    /// The offsets of the closing quote, and of the delimiter or line end after it.
    Closed(usize, usize),
    /// Text that happens to start with a quotation: `"Jaws" poster`.
    Literal,
    Misquoted(&'static str),
}

pub const UNCLOSED: &str = "a quote is opened and never closed; close it, \
    or pass --no-quotes if quotes are ordinary characters in this file";
const UNDOUBLED: &str = "a quoted cell has a quote inside it; double that one (\"\"), \
    or pass --no-quotes if quotes are ordinary characters in this file";

impl Dialect {
    /// Returns the length of the first row of `text`, without its line end, and its cells. Returns
    /// `None` if more text is needed; `ended` says that there is none. A misquoted row ends with
    /// the line on which the bad quote opens.
    pub fn split(self, text: &[u8], ended: bool) -> Option<(usize, Result<Cells, RowError>)> {
        let to_end = |found: Option<usize>, from: usize| {
            found.map(|len| from + len).or(ended.then_some(text.len()))
        };
        let (mut joined, mut cells, mut at) = (Vec::with_capacity(256), Vec::with_capacity(16), 0);
        loop {
            let first = at + self.spaces(&text[at..]);
            let quoting = match text.get(first) {
                Some(b'"') if self.quotes => self.quoted(text, first + 1, ended)?,
                _ => Quoted::Literal,
            };
            let start = joined.len();
            let end = match quoting {
                Quoted::Misquoted(why) => {
                    return Some((
                        to_end(line_end(&text[first..]), first)?,
                        Err(RowError::new(why)),
                    ));
                }
                Quoted::Closed(close, end) => {
                    let mut doubled = false;
                    joined.extend(text[first + 1..close].iter().filter(|byte| {
                        doubled = **byte == b'"' && !doubled;
                        !doubled
                    }));
                    end
                }
                Quoted::Literal => {
                    let end = to_end(self.cell_end(&text[at..]), at)?;
                    let cell = &text[at..end];
                    joined.extend_from_slice(if self.trim { cell.trim_ascii() } else { cell });
                    end
                }
            };
            let quoted = matches!(quoting, Quoted::Closed(..));
            cells.push(Cell { span: start..joined.len(), quoted, indented: first > at });
            joined.push(b',');
            if text.get(end) != Some(&self.delimiter) {
                let text = String::from_utf8(joined).map_err(|_| RowError::not_utf8());
                return Some((end, text.map(|text| Cells { text, cells })));
            }
            if cells.len() == MAX_CELLS {
                let why = format!("the row is over the limit of {MAX_CELLS} cells");
                return Some((to_end(line_end(&text[end..]), end)?, Err(RowError::new(why))));
            }
            at = end + 1;
        }
    }

    fn quoted(self, text: &[u8], start: usize, ended: bool) -> Option<Quoted> {
        let mut close = start;
        loop {
            let Some(len) = text[close..].iter().position(|byte| *byte == b'"') else {
                return ended.then_some(Quoted::Misquoted(UNCLOSED));
            };
            close += len;
            if text.get(close + 1) != Some(&b'"') {
                break;
            }
            close += 2;
        }
        let after = close + 1 + self.spaces(&text[close + 1..]);
        let tail = self.cell_end(&text[after..]).or(ended.then_some(text.len() - after))?;
        Some(if tail == 0 {
            Quoted::Closed(close, after)
        } else if text[after..after + tail].ends_with(b"\"")
            && line_end(&text[start..close]).is_none()
        {
            Quoted::Misquoted(UNDOUBLED)
        } else if self.cell_end(&text[start..close]).is_some() {
            Quoted::Misquoted(UNCLOSED)
        } else {
            Quoted::Literal
        })
    }

    fn spaces(self, text: &[u8]) -> usize {
        text.iter().take_while(|byte| **byte == b' ' && self.delimiter != b' ').count()
    }

    fn cell_end(self, text: &[u8]) -> Option<usize> {
        text.iter().position(|byte| *byte == self.delimiter || is_line_break(*byte))
    }
}

/// Room for the longest vector, and for a spreadsheet's every column.
const MAX_CELLS: usize = 65_536;
