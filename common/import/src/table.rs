//! The rows of CSV and TSV, held to the shape of their header.

use foreshore_model::Result;

use super::cells::{Cells, UNCLOSED};
use super::header::{Header, fold};
use super::options::Totals;
use super::text::{BYTE_ORDER_MARK, FENCE, Text, is_line_break};
use super::{Content, Fault, Notify, Options, Row, at_line, shown};

/// Also how far an unclosed quote is followed.
const ROW_BYTES: usize = 16 << 20;
const TOTAL_LABELS: [&str; 8] =
    ["total", "totals", "grand total", "sum", "summe", "gesamt", "totale", "totaal"];
/// Ends a file that DOS tools have handled.
const END_OF_FILE: &[u8] = b"\x1a";

pub struct Table {
    text: Text,
    header: Header,
    /// The number of columns up to the last with a title.
    width: usize,
    pad_rows: bool,
    totals: Option<Totals>,
    notify: Notify,
}

impl Table {
    pub fn open(mut text: Text, options: &Options, notify: Notify) -> Result<Self> {
        let header = Header::read(&mut text, options, &notify)?;
        let width =
            header.titles.iter().rposition(|title| !title.is_empty()).map_or(0, |at| at + 1);
        Ok(Self { text, header, width, pad_rows: options.pad_rows, totals: options.totals, notify })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        while self.text.skip_while(is_line_break)?.is_some() {
            if self.text.peek(BYTE_ORDER_MARK.len())?.starts_with(BYTE_ORDER_MARK) {
                self.text.skip(BYTE_ORDER_MARK.len());
            }
            let (len, cells) = self.split()?;
            let origin = self.text.take(len);
            let cells = match cells {
                Ok(cells) if cells.width() == 0 => continue,
                Ok(_) if [FENCE, END_OF_FILE].contains(&origin.text.trim_ascii()) => continue,
                Ok(cells) if self.repeats_header(&cells) => {
                    (self.notify)(format!(
                        "line {} repeats the header, and is skipped",
                        origin.line
                    ));
                    continue;
                }
                Ok(cells) if self.totals != Some(Totals::Keep) && self.is_totals(&cells)? => {
                    if self.totals == Some(Totals::Skip) {
                        continue;
                    }
                    Err(Fault::ambiguous(format!(
                        "the last row, {}, looks like totals and not data; \
                         pass --totals skip or --totals keep",
                        shown(&String::from_utf8_lossy(&origin.text))
                    )))
                }
                cells => cells.and_then(|cells| self.check_shape(cells)),
            };
            return Ok(Some(Row { origin, content: cells.map(Content::Cells) }));
        }
        Ok(None)
    }

    fn split(&mut self) -> Result<(usize, Result<Cells, Fault>)> {
        let dialect = self.header.dialect;
        if let Some(row) = self.text.search(ROW_BYTES, |text, ended| dialect.split(text, ended))? {
            return Ok(row);
        }
        let limit = foreshore_model::units::format_size(ROW_BYTES as u64);
        match self.text.line_len(ROW_BYTES)? {
            Some(len) => Ok((len, Err(Fault::new(UNCLOSED).context(format!("within {limit}"))))),
            None => Err(at_line(
                self.text.line(),
                format!("the row is over the limit of {limit}; import larger values as JSON Lines"),
            )),
        }
    }

    /// As it does in files that were joined end to end.
    fn repeats_header(&self, cells: &Cells) -> bool {
        let mut pairs = cells.iter().zip(&self.header.titles);
        self.width > 1
            && cells.width() == self.width
            && pairs.all(|(cell, title)| cell.trim() == title)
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
    fn check_shape(&self, cells: Cells) -> Result<Cells, Fault> {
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
        Err(Fault::new(format!("the row has {found} {noun} and the header {expected}; {advice}")))
    }
}
