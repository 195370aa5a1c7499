//! Decides, from all of its cells, whether a column of a table holds numbers or text.
//!
//! A column holds numbers if every cell that is not blank is a plain number, which is one that
//! loses nothing as JSON: `15.50` is plain, and `01234`, `+33612` and `$5` are not. A column has
//! one type, so a single cell of any other kind makes all of it text.

use std::borrow::Cow;

use foreshore_model::Result;

use crate::cells::Cells;
use crate::error::{Notify, RowError, at_line};
use crate::header::Header;
use crate::infer::Evidence;
use crate::infer::number::{Numbers, ambiguous, implied_mark, readings, to_json_number};
use crate::options::{Decimal, Options};
use crate::text::{is_digits, shown};

pub struct Types {
    /// `None` for a column that is text whatever it holds.
    columns: Vec<Option<Profile>>,
    stated: Option<Decimal>,
    /// Spreadsheets write semicolons where the comma is the decimal mark.
    has_semicolons: bool,
}

/// Statistics on the cells of one column.
#[derive(Default)]
struct Profile {
    title: String,
    /// `--number` names the column, so it serves only as evidence of the file's decimal mark.
    is_declared: bool,
    filled: u64,
    /// The cells that are plain numbers.
    plain: u64,
    /// The cells that `--number` could read.
    numeric: u64,
    /// Some cell has a leading zero.
    has_code: bool,
    /// Some cell is not plain with a decimal comma.
    refutes_comma: bool,
    mark: Evidence<Decimal>,
    /// The first cell with a point or a comma, and its line.
    first_fraction: Option<(u64, String)>,
    /// The first cell that is not a plain number, as a message shows it, and its line.
    first_other: Option<(u64, String)>,
    /// The decision: the column holds numbers with this mark.
    numbers: Option<Decimal>,
}

impl Types {
    pub fn new(header: &Header, options: &Options, text: &[usize], numbers: &[usize]) -> Self {
        let profile = |(at, (title, name)): (usize, (&String, &String))| {
            let is_declared = numbers.contains(&at);
            let title = if title.is_empty() { name } else { title }.clone();
            let is_text = !is_declared && (text.contains(&at) || names_an_id(&title));
            (!is_text).then(|| Profile { title, is_declared, ..Profile::default() })
        };
        Self {
            columns: header.titles.iter().zip(&header.names).enumerate().map(profile).collect(),
            stated: options.decimal,
            has_semicolons: header.dialect.delimiter == b';',
        }
    }

    pub fn observe(&mut self, cells: &Cells, line: u64, numbers: &Numbers) {
        for (profile, cell) in self.columns.iter_mut().zip(cells.iter()) {
            if let Some(profile) = profile.as_mut().filter(|_| !numbers.is_null(cell)) {
                profile.observe(cell.trim(), line);
            }
        }
    }

    /// The decimal mark for a column that does not show its own. Commas alone do not settle it,
    /// since `1,2` may be a list.
    pub fn file_mark(&self) -> Option<Decimal> {
        let mut marks = Evidence::None;
        for profile in self.columns.iter().flatten().filter(|it| it.numeric == it.filled) {
            match profile.mark {
                Evidence::Mixed => return None,
                mark => marks.add(mark.answer()),
            }
        }
        match (marks, self.has_semicolons) {
            (Evidence::None, false) | (Evidence::Unanimous(Decimal::Point), _) => {
                Some(Decimal::Point)
            }
            (Evidence::Unanimous(Decimal::Comma), true) => Some(Decimal::Comma),
            _ => None,
        }
    }

    pub fn resolve(&mut self, notify: &Notify) -> Result<()> {
        let file_mark = self.file_mark();
        for profile in self.columns.iter_mut().flatten().filter(|it| !it.is_declared) {
            profile.numbers = profile.decide(self.stated, file_mark, self.has_semicolons)?;
            let is_mostly_numeric = !profile.has_code && 2 * profile.numeric >= profile.filled;
            if let Some((line, cell)) = &profile.first_other
                && profile.numbers.is_none()
                && is_mostly_numeric
            {
                let flag = if profile.numeric == profile.filled { "--number" } else { "--null" };
                notify(format!(
                    "column {} is stored as text, since line {line} has {cell}; \
                     for numbers, see {flag}",
                    shown(&profile.title)
                ));
            }
        }
        Ok(())
    }

    pub fn infers_comma(&self) -> bool {
        let has_commas = |profile: &Profile| profile.numbers == Some(Decimal::Comma);
        self.stated.is_none() && self.columns.iter().flatten().any(has_commas)
    }

    pub fn mixed_columns(&self) -> impl Iterator<Item = &str> {
        let is_mixed = |it: &&Profile| !it.is_declared && it.numbers.is_none() && it.plain > 0;
        self.columns.iter().flatten().filter(is_mixed).map(|profile| &*profile.title)
    }

    /// The cell as a number or null, if its column holds numbers.
    pub fn json<'a>(
        &self,
        at: usize,
        cell: &'a str,
        numbers: &Numbers,
    ) -> Result<Option<Cow<'a, str>>, RowError> {
        let Some(mark) = self.columns[at].as_ref().and_then(|profile| profile.numbers) else {
            return Ok(None);
        };
        let cell = cell.trim();
        let json = match mark {
            _ if numbers.is_null(cell) => Some("null".into()),
            Decimal::Point => is_plain(cell).then_some(cell.into()),
            Decimal::Comma => with_comma(cell).map(Cow::from),
        };
        json.map(Some).ok_or_else(|| RowError::new("the file changed during the import"))
    }
}

impl Profile {
    fn observe(&mut self, cell: &str, line: u64) {
        self.filled += 1;
        let is_plain = is_plain(cell);
        let may_be_number = || !cell.contains(|c: char| c.is_alphabetic() && !"eE".contains(c));
        let is_numeric =
            is_plain || (may_be_number() && readings(cell).iter().any(Option::is_some));
        self.plain += u64::from(is_plain);
        self.numeric += u64::from(is_numeric);
        self.has_code |= cell.len() > 1 && cell.starts_with('0') && is_digits(cell);
        if !is_plain {
            self.first_other.get_or_insert_with(|| (line, shown(cell)));
        }
        let has_mark = is_numeric && cell.contains(['.', ',']);
        if has_mark || !is_plain {
            self.refutes_comma = self.refutes_comma || !is_numeric || with_comma(cell).is_none();
        }
        if has_mark {
            self.first_fraction.get_or_insert_with(|| (line, cell.into()));
            // Most cells can only confirm what is known.
            if !(is_plain && self.mark.answer() == Some(Decimal::Point)) {
                self.mark.add(implied_mark(cell));
            }
        }
    }

    /// The decimal mark, if the column holds numbers.
    fn decide(
        &self,
        stated: Option<Decimal>,
        file_mark: Option<Decimal>,
        has_semicolons: bool,
    ) -> Result<Option<Decimal>> {
        let fits_point = self.filled > 0 && self.plain == self.filled;
        let Some((line, fraction)) = &self.first_fraction else {
            return Ok(fits_point.then_some(Decimal::Point));
        };
        let fits_comma = !self.refutes_comma && (fits_point || has_semicolons || stated.is_some());
        match stated.or(self.mark.answer()).or(file_mark) {
            Some(Decimal::Point) => Ok(fits_point.then_some(Decimal::Point)),
            Some(Decimal::Comma) => Ok(fits_comma.then_some(Decimal::Comma)),
            None if !fits_comma => Ok(fits_point.then_some(Decimal::Point)),
            None => {
                let (title, why) = (shown(&self.title), ambiguous(fraction).why);
                Err(at_line(
                    *line,
                    format!("column {title}: {why}, or name the column with --text"),
                ))
            }
        }
    }
}

/// A number as JSON writes one. An exponent needs a point or a sign, since `12E3` is a code.
fn is_plain(cell: &str) -> bool {
    let has_digits = |text: &str| !text.is_empty() && is_digits(text);
    let unsigned = cell.strip_prefix('-').unwrap_or(cell);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit()) {
        return false;
    }
    let (digits, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, Some(exponent)),
        None => (unsigned, None),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    has_digits(whole)
        && has_digits(fraction)
        && (whole == "0" || !whole.starts_with('0'))
        && exponent.is_none_or(|exponent| {
            (digits.contains('.') || exponent.starts_with(['+', '-']))
                && cell.parse().is_ok_and(f64::is_finite)
        })
}

/// The JSON for a plain number with a decimal comma, as in `15,50`, `1.234` or `1.234.567,5`.
/// Several dots without a comma are as likely to be an address or a version.
fn with_comma(cell: &str) -> Option<String> {
    let dots = cell.matches('.').count();
    let is_grouped =
        || (dots == 1 || cell.contains(',')) && to_json_number(cell, Decimal::Comma).is_some();
    let json = cell.replace('.', "").replace(',', ".");
    (is_plain(&json) && (dots == 0 || is_grouped())).then_some(json)
}

/// Whether the last word of a title is "id", as in `user_id`, `Order ID` and `shopId`.
fn names_an_id(title: &str) -> bool {
    let last = title.rsplit(|c: char| !c.is_alphanumeric()).find(|word| !word.is_empty());
    last.is_some_and(|word| {
        let stem = word.strip_suffix("Id").or_else(|| word.strip_suffix("ID"));
        word.eq_ignore_ascii_case("id") || stem.is_some_and(|it| it.ends_with(char::is_lowercase))
    })
}
