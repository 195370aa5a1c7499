//! Rows in aligned columns. They are printed a few at a time, so a listing of any length streams.

use foreshore::Result;
use foreshore::units::format_size;
use unicode_width::UnicodeWidthStr;

use crate::output;

/// One long cell overflows rather than pushing its whole column apart.
const WIDEST_COLUMN: usize = 48;
/// How much of a value a terminal is shown in a listing.
const PREVIEW_BYTES: usize = 512;

pub struct Table {
    /// Until the first row has been printed.
    header: Option<Vec<String>>,
    rows: Vec<Vec<String>>,
    /// The text in `rows`.
    bytes: usize,
    /// Columns only ever widen.
    widths: Vec<usize>,
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        let widths = header.iter().map(|name| name.len()).collect();
        Self {
            header: Some(header.iter().map(|name| (*name).into()).collect()),
            rows: Vec::new(),
            bytes: 0,
            widths,
        }
    }

    /// Makes room in the first columns, for rows that will be printed one by one.
    #[must_use]
    pub fn widened(mut self, widths: &[usize]) -> Self {
        self.widths.iter_mut().zip(widths).for_each(|(width, least)| *width = *least.max(width));
        self
    }

    /// Prints names and values, one pair to a line, leaving out those with no value.
    pub fn print_fields(fields: &[(&str, Option<String>)]) -> Result<()> {
        let mut table = Self { header: None, rows: Vec::new(), bytes: 0, widths: vec![0; 2] };
        for (name, value) in fields {
            if let Some(value) = value {
                table.push([*name, value]);
            }
        }
        table.print()
    }

    /// Adds a row. Cells beyond the last column are left out.
    pub fn push(&mut self, cells: impl IntoIterator<Item: AsRef<[u8]>>) {
        let measure = |(cell, width): (_, &mut usize)| {
            let cell = output::escape(AsRef::as_ref(&cell), &[]);
            self.bytes += cell.len();
            *width = cell.width().min(WIDEST_COLUMN).max(*width);
            cell
        };
        self.rows.push(cells.into_iter().zip(&mut self.widths).map(measure).collect());
    }

    /// Whether the rows that wait, to be aligned with later ones, are enough to print.
    pub fn is_full(&self) -> bool {
        self.bytes >= foreshore::limits::PAGE_BYTES
    }

    /// Prints the rows added since the last time.
    pub fn print(&mut self) -> Result<()> {
        output::write(self.render().as_bytes())
    }

    /// The text of the rows added since the last time.
    pub fn render(&mut self) -> String {
        let header = self.header.take_if(|_| !self.rows.is_empty());
        let mut text = String::with_capacity(std::mem::take(&mut self.bytes));
        for row in header.into_iter().chain(self.rows.drain(..)) {
            let mut gap = 0;
            for (cell, width) in row.iter().zip(&self.widths) {
                if !cell.is_empty() {
                    text.extend(std::iter::repeat_n(' ', std::mem::take(&mut gap)));
                    text.push_str(cell);
                }
                gap += width.saturating_sub(cell.width()) + 2;
            }
            text.push('\n');
        }
        text
    }
}

/// A value as a cell: cut short if it is long and a person is reading.
pub fn preview(value: &[u8]) -> Vec<u8> {
    if value.len() <= PREVIEW_BYTES || !output::is_terminal() {
        return value.into();
    }
    let rest = format!("... ({} in all)", format_size(value.len() as u64));
    [&value[..PREVIEW_BYTES], rest.as_bytes()].concat()
}

/// A cell that may have nothing to show.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_what_a_terminal_shows() {
        let mut table = Table::new(&["ID", "KEY", "VALUE"]);
        table.push(["東京", "", "1"]);
        table.push(["a\n", "k", ""]);
        assert_eq!(table.render(), "ID    KEY  VALUE\n東京       1\na\\n   k\n");
    }

    #[test]
    fn the_header_comes_once_and_only_with_a_row() {
        let mut table = Table::new(&["ID"]);
        assert_eq!(table.render(), "");
        table.push(["a"]);
        assert_eq!(table.render(), "ID\na\n");
        table.push(["b"]);
        assert_eq!(table.render(), "b\n");
    }
}
