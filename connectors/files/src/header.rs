//! Finds a table's delimiter and header, and names its fields.
//!
//! The header is the first row that has the `--id` columns and is as wide as the rows below it.
//! Titles and comments above it are skipped. Anything else there may be data, and is an error.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use foreshore_model::{Error, Result};

use crate::cells::{Cells, Dialect};
use crate::error::{Notify, at_line};
use crate::input::TextWindow;
use crate::options::Options;
use crate::sheet::Layout;
use crate::text::{FENCE, fold, is_line_break, line_end, listed, shown, single_spaced};

/// The header is looked for in this many rows, or this many bytes if that comes first.
const SEARCH_ROWS: usize = 200;
pub const SEARCH_BYTES: usize = 1 << 20;
/// In order of preference.
const DELIMITERS: [u8; 4] = *b",\t;|";

pub struct Header {
    pub dialect: Dialect,
    /// The column titles as the file spells them. A title may be empty.
    pub titles: Vec<String>,
    /// The field that each column is stored as.
    pub names: Vec<String>,
    /// The lines that a file of rejected rows starts with.
    pub preamble: Bytes,
    /// How many cells most rows have, which trailing delimiters can make more than the titles.
    pub usual_cells: usize,
    /// Set if `export` wrote the table.
    pub sheet: Option<Layout>,
}

/// One possible delimiter, and the first non-blank rows as it splits them.
struct Candidate {
    dialect: Dialect,
    rows: Vec<(std::ops::Range<usize>, Cells)>,
}

impl Header {
    /// Leaves `text` at the first row of data.
    pub fn read(text: &mut TextWindow, options: &Options, notify: &Notify) -> Result<Self> {
        let declared = declared_delimiter(text)?;
        let delimiters = options.delimiter.or(declared).map_or(DELIMITERS.into(), |one| vec![one]);
        let (charset, first_line) = (text.charset, text.line());
        let start = text.peek(SEARCH_BYTES)?;
        let candidate = |delimiter| {
            Candidate::of(
                start,
                Dialect { delimiter, quotes: !options.no_quotes, trim: options.trim },
            )
        };
        // Of equals, `max_by_key` takes the last.
        let candidates: Vec<_> = delimiters.into_iter().rev().map(candidate).collect();
        let likeliest = candidates.iter().max_by_key(|candidate| candidate.usual(0, Cells::width));
        let likeliest = likeliest.expect("there is a delimiter to try");
        if !options.columns.is_empty() {
            let fits =
                |candidate: &&Candidate| candidate.usual(0, Cells::width) == options.columns.len();
            let fitting: Vec<_> = candidates.iter().filter(fits).collect();
            if let ([.., one, other], 2..) = (&fitting[..], options.columns.len()) {
                let [one, other] = [one, other].map(|it| char::from(it.dialect.delimiter));
                return Err(Error::invalid(format!(
                    "the rows have as many cells as --columns names when split at {other:?}, and \
                     also at {one:?}; say which with --delimiter"
                )));
            }
            let likeliest = fitting.last().unwrap_or(&likeliest);
            return Ok(Self::new(likeliest, 0, options.columns.clone(), options));
        }

        let sheet = candidates.iter().find_map(|candidate| Some((candidate, candidate.sheet()?)));
        let found = candidates
            .iter()
            .filter_map(|candidate| Some((candidate, candidate.header(&options.id)?)));
        let found = found.max_by_key(|(candidate, at)| candidate.rows[*at].1.width());
        let Some((candidate, at)) = sheet.as_ref().map(|(candidate, _)| (*candidate, 0)).or(found)
        else {
            // A header in another encoding cannot be read, and so is not found.
            let lines = start.iter().rposition(|byte| is_line_break(*byte));
            charset.check_lines(&start[..lines.unwrap_or(start.len())], first_line)?;
            return Err(likeliest.no_header(&options.id));
        };
        let (span, cells) = &candidate.rows[at];
        charset.check_lines(&start[..span.end], first_line)?;
        let titles = cells.iter().map(|title| title.trim().to_owned()).collect();
        let mut header = Self::new(candidate, at + 1, titles, options);
        header.dialect.trim |= cells.is_spaced();
        header.sheet = sheet.map(|(_, layout)| layout);

        let earlier = candidates.iter().filter_map(|candidate| candidate.first_naming(&options.id));
        let data = earlier.chain(candidate.first_data(&start[..span.start], cells.width())).min();
        if let Some(offset) = data.filter(|offset| *offset < span.start) {
            text.skip(offset);
            let data_line = text.line();
            text.skip(span.start - offset);
            let why = format!(
                "this seems to be the header, but line {data_line} above it may be part of a \
                 table too; import each table from a file of its own, with its header first, or \
                 pass --skip-lines {} to leave out all above this line",
                text.line() - 1
            );
            return Err(at_line(text.line(), why));
        }
        text.skip(span.start);
        let row = text.take(span.len());
        let declaration = declared.map(|delimiter| format!("sep={}\n", char::from(delimiter)));
        header.preamble =
            [declaration.unwrap_or_default().as_bytes(), &row.text, b"\n"].concat().into();
        if at > 0 {
            notify(format!("line {} is the header; what is above it is skipped", row.line));
        }
        let recased = |(title, name): &(&String, &String)| {
            title.chars().any(char::is_uppercase) && title != name
        };
        // Without --id the table is an export, whose fields keep their names.
        let first_recased = header.titles.iter().zip(&header.names).find(recased);
        if let Some((title, name)) = first_recased.filter(|_| !options.id.is_empty()) {
            let (title, name) = (shown(title), shown(name));
            notify(format!("column {title} is stored as field {name}; --keep-case keeps capitals"));
        }
        Ok(header)
    }

    fn new(
        candidate: &Candidate,
        first_row: usize,
        titles: Vec<String>,
        options: &Options,
    ) -> Self {
        Self {
            dialect: candidate.dialect,
            names: field_names(&titles, options.keep_case),
            titles,
            preamble: Bytes::new(),
            usual_cells: candidate.usual(first_row, Cells::len),
            sheet: None,
        }
    }

    pub fn column(&self, wanted: &str) -> Result<usize> {
        let among = |names: &[String]| position(names.iter().map(String::as_str), wanted);
        among(&self.titles).or_else(|| among(&self.names)).ok_or_else(|| {
            let columns = listed(self.titles.iter().map(String::as_str));
            Error::invalid(format!(
                "there is no column {}; the header has {columns}",
                shown(wanted)
            ))
        })
    }
}

impl Candidate {
    fn of(text: &[u8], dialect: Dialect) -> Self {
        let (mut rows, mut at) = (Vec::new(), 0);
        let ended = text.len() < SEARCH_BYTES;
        while rows.len() < SEARCH_ROWS && at < text.len() {
            let Some((len, cells)) = dialect.split(&text[at..], ended) else { break };
            let is_row = |cells: &Cells| cells.width() > 0 && !text[at..].starts_with(FENCE);
            rows.extend(cells.ok().filter(is_row).map(|cells| (at..at + len, cells)));
            at += len;
            at += text[at..].iter().take_while(|byte| is_line_break(**byte)).count();
        }
        Self { dialect, rows }
    }

    /// The most common `measure` of the rows from `first` on. Ties go to the smallest.
    fn usual(&self, first: usize, measure: fn(&Cells) -> usize) -> usize {
        let mut counts = HashMap::<usize, usize>::new();
        for (_, cells) in &self.rows[first..] {
            *counts.entry(measure(cells)).or_default() += 1;
        }
        let commonest = counts.into_iter().max_by_key(|(size, count)| (*count, usize::MAX - size));
        commonest.map_or(0, |(size, _)| size)
    }

    fn header(&self, id: &[String]) -> Option<usize> {
        let has_id = |cells: &Cells| id.iter().all(|name| position(cells.iter(), name).is_some());
        let mut candidates =
            (0..self.rows.len()).filter(|at| !id.is_empty() && has_id(&self.rows[*at].1));
        let first = candidates.clone().next();
        candidates.find(|at| self.rows[*at].1.width() >= self.usual(at + 1, Cells::width)).or(first)
    }

    /// Recognises an export, but only with commas: a spreadsheet that saves it with another
    /// delimiter also reformats its numbers.
    fn sheet(&self) -> Option<Layout> {
        Layout::of(&self.rows.first().filter(|_| self.dialect.delimiter == b',')?.1)
    }

    /// The offset of the first row that contains the names of all the `--id` columns.
    fn first_naming(&self, id: &[String]) -> Option<usize> {
        let names = |cells: &Cells| {
            id.iter().map(|name| fold(name)).all(|name| cells.iter().any(|it| fold(it) == name))
        };
        self.rows.iter().find(|(_, cells)| !id.is_empty() && names(cells)).map(|row| row.0.start)
    }

    /// The offset of the first line that could be data, above a header of this width.
    fn first_data(&self, above: &[u8], width: usize) -> Option<usize> {
        let mut at = 0;
        while at < above.len() {
            let (len, cells) = self.dialect.split(&above[at..], true)?;
            let line = &above[at..at + len];
            let is_title = |cells: Cells| {
                let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
                let is_labelled = filled == 2 && cells.bare(0).ends_with(':');
                filled == 0 || is_labelled || (filled < width && (filled == 1 || line[0] == b'#'))
            };
            if !(line.starts_with(b"# ") || line.starts_with(FENCE) || cells.is_ok_and(is_title)) {
                return Some(at);
            }
            at += len + 1;
        }
        None
    }

    fn no_header(&self, id: &[String]) -> Error {
        let width = self.usual(0, Cells::width);
        let Some((_, cells)) = self.rows.iter().find(|(_, cells)| cells.width() >= width) else {
            return Error::invalid(
                "the file is not CSV, TSV or JSON: no row can be read from its start",
            );
        };
        let columns = listed(cells.iter().take(cells.width()));
        Error::invalid(match id.iter().find(|name| position(cells.iter(), name).is_none()) {
            None => format!(
                "say which column identifies a row with --id; the header has {columns}. \
                 Only what `export` writes needs no --id"
            ),
            Some(name) => format!(
                "there is no column {}; the header seems to be {columns}. \
                 If the file has no header, name its columns with --columns; \
                 if it was split wrongly, pass --delimiter",
                shown(name)
            ),
        })
    }
}

/// Reads the `sep=;` line with which a file tells Excel its delimiter.
fn declared_delimiter(text: &mut TextWindow) -> Result<Option<u8>> {
    let start = text.peek(SEARCH_BYTES)?;
    let len = line_end(start).unwrap_or(start.len());
    let line = start[..len].strip_prefix(b"\"").unwrap_or(&start[..len]);
    let Some((keyword, [delimiter, rest @ ..])) = line.split_at_checked(4) else { return Ok(None) };
    let is_padding = |byte: &u8| byte == delimiter || b"\" ".contains(byte);
    let is_declaration = keyword.eq_ignore_ascii_case(b"sep=") && rest.iter().all(is_padding);
    let declared =
        Some(*delimiter).filter(|byte| is_declaration && byte.is_ascii() && *byte != b'"');
    text.skip(if declared.is_some() { len } else { 0 });
    Ok(declared)
}

/// Finds a name as it is spelled; failing that, in any case; failing that, by its letters and
/// digits alone, if only one has them.
fn position<'a>(mut names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let (folded, wanted_letters) = (fold(wanted), letters(wanted));
    let mut alike = names
        .clone()
        .enumerate()
        .filter(|(_, name)| !wanted_letters.is_empty() && letters(name) == wanted_letters);
    (names.clone().position(|name| name == wanted))
        .or_else(|| names.position(|name| !folded.is_empty() && fold(name) == folded))
        .or_else(|| alike.next().filter(|_| alike.next().is_none()).map(|(at, _)| at))
}

/// Distinct names that do not depend on how the titles were typed.
fn field_names(titles: &[String], keep_case: bool) -> Vec<String> {
    let mut spellings = HashMap::<String, HashSet<String>>::new();
    for title in titles {
        spellings.entry(fold(title)).or_default().insert(single_spaced(title));
    }
    let (mut taken, mut copies) = (HashSet::new(), HashMap::new());
    let name = |(at, title): (usize, &String)| {
        let base = match fold(title) {
            folded if folded.is_empty() => format!("column_{}", at + 1),
            // Case is all that tells `t` from `T`.
            folded if keep_case || spellings[&folded].len() > 1 => single_spaced(title),
            folded => folded,
        };
        let (mut name, copy) = (base.clone(), copies.entry(base.clone()).or_insert(1));
        while !taken.insert(name.clone()) {
            *copy += 1;
            name = format!("{base}_{copy}");
        }
        name
    };
    titles.iter().enumerate().map(name).collect()
}
