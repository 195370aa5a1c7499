//! Reads the rows of CSV and TSV, and checks each against the header.
//!
//! Blank rows and exact repeats of the header are skipped. A row that may not be data, such as a
//! row of totals or a second header, is an error that names the flag to pass.

use std::collections::HashSet;

use foreshore_model::Result;

use crate::cells::{Cells, Dialect, UNCLOSED};
use crate::error::{Notify, RowError, at_line};
use crate::header::Header;
use crate::input::TextWindow;
use crate::options::{Action, Options};
use crate::row::{Content, Row};
use crate::sheet::unescaped;
use crate::text::{BYTE_ORDER_MARK, FENCE, fold, is_line_break, line_end, shown};

/// Also how far an unclosed quote is followed.
const ROW_BYTES: usize = 16 << 20;
const TOTAL_LABELS: [&str; 8] =
    ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"];
/// Ends a file that DOS tools have handled.
const END_OF_FILE: &[u8] = b"\x1a";

/// A name without its case and spaces.
fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| !c.is_whitespace()).flat_map(char::to_uppercase)
}

pub struct Table {
    pub text: TextWindow,
    pub header: Header,
    /// The number of columns up to the last with a title.
    width: usize,
    /// The first of the `--id` columns.
    id: Option<usize>,
    /// Quotes are known to enclose cells, so a line break inside them is part of the cell.
    trusts_quotes: bool,
    pad_rows: bool,
    totals: Option<Action>,
    header_rows: Option<Action>,
    notify: Notify,
}

impl Table {
    pub fn open(mut text: TextWindow, options: &Options, notify: Notify) -> Result<Self> {
        let header = Header::read(&mut text, options, &notify)?;
        let is_sheet = header.sheet.is_some();
        Ok(Self {
            width: header.titles.iter().rposition(|it| !it.is_empty()).map_or(0, |at| at + 1),
            id: options.id.first().and_then(|id| header.column(id).ok()).filter(|_| !is_sheet),
            trusts_quotes: options.quotes || is_sheet,
            pad_rows: options.pad_rows,
            totals: options.totals,
            header_rows: options.header_rows,
            text,
            header,
            notify,
        })
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        while self.text.skip_while(is_line_break)?.is_some() {
            if self.text.peek(BYTE_ORDER_MARK.len())?.starts_with(BYTE_ORDER_MARK) {
                self.text.skip(BYTE_ORDER_MARK.len());
            }
            let (len, cells) = self.split()?;
            let origin = self.text.take(len);
            let mut cells = match cells {
                Ok(cells) if cells.width() == 0 => continue,
                Ok(_) if [FENCE, END_OF_FILE].contains(&origin.text.trim_ascii()) => continue,
                Ok(cells) if self.repeats_header(&cells) => {
                    (self.notify)(format!(
                        "line {} repeats the header, and is skipped",
                        origin.line
                    ));
                    continue;
                }
                // The rows below it would be stored under the wrong names, so none is read.
                Ok(cells) if self.is_like_header(&cells) => {
                    let why = format!(
                        "{} looks like a second header; import each table from a file of its own. \
                         Pass --header-rows skip if it names the same columns in the same order, \
                         or --header-rows keep if it is data",
                        shown(&String::from_utf8_lossy(&origin.text))
                    );
                    return Err(at_line(origin.line, why));
                }
                Ok(_) if self.quotes_span_rows(&origin.text) => Err(RowError::ambiguous(format!(
                    "a quote opens here and closes on line {}, around what look like rows; pass \
                     --no-quotes if quotes are ordinary characters in this file, or --quotes if \
                     this is one cell",
                    self.text.line()
                ))),
                Ok(cells) if self.totals != Some(Action::Keep) && self.is_totals(&cells)? => {
                    if self.totals == Some(Action::Skip) {
                        continue;
                    }
                    Err(RowError::ambiguous(format!(
                        "the last row, {}, looks like totals and not data; \
                         pass --totals skip or --totals keep",
                        shown(&String::from_utf8_lossy(&origin.text))
                    )))
                }
                cells => cells.and_then(|cells| self.check_shape(cells)),
            };
            if let (Ok(cells), Some(_)) = (&mut cells, &self.header.sheet) {
                cells.drop_prefixes(unescaped);
            }
            return Ok(Some(Row { origin, content: cells.map(Content::Cells) }));
        }
        Ok(None)
    }

    fn split(&mut self) -> Result<(usize, Result<Cells, RowError>)> {
        let dialect = self.header.dialect;
        if let Some(row) = self.text.search(ROW_BYTES, |text, ended| dialect.split(text, ended))? {
            return Ok(row);
        }
        let limit = foreshore_model::units::format_size(ROW_BYTES as u64);
        match self.text.line_len(ROW_BYTES)? {
            Some(len) => Ok((len, Err(RowError::new(UNCLOSED).context(format!("within {limit}"))))),
            None => Err(at_line(
                self.text.line(),
                format!("the row is over the limit of {limit}; import larger values as JSON Lines"),
            )),
        }
    }

    /// Whether the row repeats the header, as happens in concatenated files.
    fn repeats_header(&self, cells: &Cells) -> bool {
        let mut pairs = cells.iter().zip(&self.header.titles);
        cells.width() == self.width
            && match self.header_rows {
                None => self.width > 1 && pairs.all(|(cell, title)| cell.trim() == title),
                Some(Action::Skip) => pairs.all(|(cell, title)| fold(cell) == fold(title)),
                Some(Action::Keep) => false,
            }
    }

    /// Whether the id's title is in its own column, or anywhere along with another title. One match
    /// elsewhere proves little: `ID` is also Idaho.
    fn is_like_header(&self, cells: &Cells) -> bool {
        let Some(id) = self.id.filter(|_| self.header_rows != Some(Action::Keep)) else {
            return false;
        };
        let titles = &self.header.titles;
        // This runs for every row, so it allocates nothing.
        if !cells.iter().any(|cell| letters(cell).eq(letters(&titles[id]))) {
            return false;
        }
        let folded: HashSet<_> = cells.iter().map(fold).filter(|cell| !cell.is_empty()).collect();
        fold(cells.get(id)) == fold(&titles[id])
            || titles.iter().filter(|title| folded.contains(&fold(title))).count() > 1
    }

    /// Whether a row of several lines starts and ends with lines that are whole rows themselves.
    /// That is what two stray quotes, as in `"big` and `15"`, make of the rows between them.
    fn quotes_span_rows(&self, row: &[u8]) -> bool {
        let Some(first_len) = line_end(row).filter(|_| !self.trusts_quotes) else { return false };
        let last = row.rsplit(|byte| is_line_break(*byte)).next().unwrap_or_default();
        let Dialect { delimiter, trim, .. } = self.header.dialect;
        // A comma before a space is prose, unless the whole table is written so.
        let is_prose = |pair: &&[u8]| *pair == b", " && delimiter == b',' && !trim;
        let cells = |line: &[u8]| {
            line.split(|byte| *byte == delimiter).count() - line.windows(2).filter(is_prose).count()
        };
        let least = if self.pad_rows { self.width.min(2) } else { self.width };
        cells(&row[..first_len]) >= least && cells(last) >= least
    }

    /// A last row of a label such as "Total", then sums, with gaps where a column has no sum.
    fn is_totals(&mut self, cells: &Cells) -> Result<bool> {
        let mut filled = cells.iter().map(str::trim).filter(|cell| !cell.is_empty());
        let has_gaps = filled.clone().count() < self.width;
        let is_label = |cell: &str| TOTAL_LABELS.contains(&fold(cell).trim_end_matches(':'));
        let is_sum = |cell: &str| !cell.contains(char::is_alphabetic);
        if !(has_gaps && filled.next().is_some_and(is_label) && filled.all(is_sum)) {
            return Ok(false);
        }
        let delimiter = self.header.dialect.delimiter;
        let is_blank = |byte: &u8| *byte == delimiter || byte.is_ascii_whitespace();
        let is_last = |rest: &[u8], ended: bool| {
            if rest.iter().all(is_blank) { ended.then_some(true) } else { Some(false) }
        };
        Ok(self.text.search(ROW_BYTES, is_last)?.unwrap_or(false))
    }

    /// One cell too many or too few usually means that the others have shifted.
    fn check_shape(&self, cells: Cells) -> Result<Cells, RowError> {
        let Header { titles, usual_cells, dialect, .. } = &self.header;
        let advice = if cells.len() < self.width && !self.pad_rows {
            "add those that are missing, or pass --pad-rows to take the last ones as empty".into()
        } else if cells.width() > titles.len() || cells.len() > titles.len().max(*usual_cells) {
            format!("put quotes around any cell that holds {:?}", char::from(dialect.delimiter))
        } else {
            return Ok(cells);
        };
        let (found, expected) = (cells.len(), titles.len());
        let noun = if found == 1 { "cell" } else { "cells" };
        Err(RowError::new(format!(
            "the row has {found} {noun} and the header {expected}; {advice}"
        )))
    }
}
