//! Items as CSV, for spreadsheets, and the way back.
//!
//! The header must go out before most items have been seen, so the first items choose the columns.
//! Whatever has no column of its own goes in `value`, as JSON, and so nothing is left out. So does
//! a field whose cell would read back as something else, such as null or the string `"90210"`.
//! Quoting could not mark those, because any program that saves the file again changes it.

use std::borrow::Cow;
use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore_json::fields::{Object, Text};
use foreshore_model::item_json::{as_text, write_json};
use foreshore_model::{Format, Item, json};

use crate::cells::Cells;
use crate::error::RowError;
use crate::text::shown;

const BASE64: &str = "base64:";
/// Prefixed to a field's title if its name would clash with a fixed column.
const FIELD_PREFIX: &str = "value.";
const BEFORE_FIELDS: [&str; 3] = ["id", "key", "timestamp"];
const AFTER_FIELDS: [&str; 3] = ["value", "expires_at", "vector"];
/// More fields than this are data, such as the keys of a map, and not columns.
const MAX_FIELDS: usize = 1_000;

pub struct Sheet {
    format: Format,
    /// The place of each field among the columns for fields.
    fields: HashMap<String, usize>,
}

impl Sheet {
    /// Has a column for each field of these items, in order of first appearance.
    pub fn fitting(items: &[Item], format: Format) -> Self {
        let mut sheet = Self::with_fields(&[], format);
        for object in items.iter().filter_map(|item| object(item, format)) {
            for name in object.names() {
                if sheet.fields.len() < MAX_FIELDS {
                    sheet.add(name);
                }
            }
        }
        sheet
    }

    pub fn with_fields(names: &[String], format: Format) -> Self {
        let mut sheet = Self { format, fields: HashMap::new() };
        names.iter().for_each(|name| sheet.add(name));
        sheet
    }

    fn add(&mut self, name: &str) {
        if !self.fields.contains_key(name) {
            self.fields.insert(name.into(), self.fields.len());
        }
    }

    pub fn write_header(&self, out: &mut Vec<u8>) {
        let mut titles = vec![Cow::from(""); self.fields.len()];
        for (name, at) in &self.fields {
            let is_own = |own: &&str| own.eq_ignore_ascii_case(name);
            let clashes = BEFORE_FIELDS.iter().chain(&AFTER_FIELDS).any(is_own)
                || name.starts_with(FIELD_PREFIX)
                || name.trim().is_empty();
            titles[*at] =
                if clashes { format!("{FIELD_PREFIX}{name}").into() } else { name.into() };
        }
        let titles = BEFORE_FIELDS
            .map(Cow::from)
            .into_iter()
            .chain(titles)
            .chain(AFTER_FIELDS.map(Cow::from));
        write_row(out, titles);
    }

    pub fn write_item(&self, out: &mut Vec<u8>, item: &Item) {
        let mut fields = vec![Cow::from(""); self.fields.len()];
        let value = match object(item, self.format) {
            Some(object) => self.spread(&object, &mut fields).into(),
            None => match str::from_utf8(&item.value) {
                Ok(json) if self.format == Format::Json => value_cell(json.trim()),
                _ => bytes_cell(&item.value),
            },
        };
        let expires_at = item.expires_at.map(|time| time.to_string()).unwrap_or_default();
        let mut vector = Vec::new();
        if let Some(components) = &item.vector {
            write_json(&mut vector, &components.components().collect::<Vec<_>>());
        }
        let before =
            [Cow::from(&item.id), bytes_cell(&item.key), item.timestamp.to_string().into()];
        let after = [value, expires_at.into(), String::from_utf8_lossy(&vector)];
        write_row(out, before.into_iter().chain(fields).chain(after));
    }

    /// Puts each field in its column, and returns an object of those that no cell holds exactly.
    fn spread<'a>(&self, object: &Object<'a>, columns: &mut [Cow<'a, str>]) -> String {
        let mut others = Vec::new();
        for (name, json) in &object.0 {
            let is_exact = self.fields.get(&**name).is_some_and(|at| {
                columns[*at] = cell(json.get());
                match json.get() {
                    "null" => false,
                    json if json.starts_with('"') => {
                        let text = &columns[*at];
                        !text.is_empty() && text != json && literal(text).is_none()
                    }
                    _ => true,
                }
            });
            if !is_exact {
                others.push(member(name, json.get()));
            }
        }
        if others.is_empty() { String::new() } else { format!("{{{}}}", others.join(",")) }
    }
}

/// The columns of a table that [`Sheet`] wrote.
#[derive(Clone)]
pub(crate) struct Layout {
    names: Vec<String>,
}

/// A row of such a table. Its times and vector are still text.
pub(crate) struct SheetItem<'a> {
    pub id: &'a str,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub timestamp: &'a str,
    pub expires_at: &'a str,
    pub vector: &'a str,
}

/// The cells of a row's fields, with what its `value` cell adds to them.
pub(crate) struct TypedCells<'a> {
    names: &'a [String],
    cells: &'a Cells,
    others: HashMap<Cow<'a, str>, &'a str>,
}

impl Layout {
    pub fn of(header: &Cells) -> Option<Self> {
        let titles = Vec::from_iter(header.iter().take(header.width()));
        let fields = titles.strip_prefix(&BEFORE_FIELDS)?.strip_suffix(&AFTER_FIELDS)?;
        let name = |title: &&str| {
            let title = unescaped(title);
            title.strip_prefix(FIELD_PREFIX).unwrap_or(title).to_owned()
        };
        Some(Self { names: fields.iter().map(name).collect() })
    }

    /// The cells under [`AFTER_FIELDS`].
    fn after<'a>(&self, cells: &'a Cells) -> [&'a str; 3] {
        [0, 1, 2].map(|at| cells.get(BEFORE_FIELDS.len() + self.names.len() + at))
    }

    pub fn fields<'a>(&'a self, cells: &'a Cells) -> TypedCells<'a> {
        let others = Object::parse(self.after(cells)[0]).map(|object| object.0);
        let others = others.into_iter().flatten().map(|(name, json)| (name, json.get()));
        TypedCells { names: &self.names, cells, others: others.collect() }
    }

    pub fn item<'a>(&self, cells: &'a Cells, format: Format) -> Result<SheetItem<'a>, RowError> {
        let [rest, expires_at, vector] = self.after(cells);
        let value = match format == Format::Bytes && self.names.is_empty() {
            true => read_bytes(rest)?,
            false => self.json(cells, rest)?.into(),
        };
        let (id, key, timestamp) = (cells.get(0), read_bytes(cells.get(1))?, cells.get(2));
        Ok(SheetItem { id, key, value, timestamp, expires_at, vector })
    }

    fn json(&self, cells: &Cells, rest: &str) -> Result<String, RowError> {
        let mut typed = self.fields(cells);
        let mut members = Vec::new();
        for (at, name) in (BEFORE_FIELDS.len()..).zip(&self.names) {
            members.extend(typed.get(at).map(|json| member(name, &json)));
            typed.others.remove(name.as_str());
        }
        let value = match Object::parse(rest) {
            Ok(others) => {
                let others = others.0.iter().filter(|(name, _)| typed.others.contains_key(name));
                members.extend(others.map(|(name, json)| member(name, json.get())));
                format!("{{{}}}", members.join(","))
            }
            Err(_) if rest.is_empty() => format!("{{{}}}", members.join(",")),
            Err(_) if !members.is_empty() => {
                return Err(RowError::new(
                    "column \"value\": a row that has fields needs a JSON object here, or nothing",
                ));
            }
            Err(_) if is_json(rest) => rest.into(),
            Err(_) => string(rest),
        };
        json::validate(value.as_bytes())?;
        Ok(value)
    }
}

impl<'a> TypedCells<'a> {
    /// Whether this column is that of a field which the item does not have.
    pub fn lacks(&self, at: usize) -> bool {
        let fields = BEFORE_FIELDS.len()..BEFORE_FIELDS.len() + self.names.len();
        fields.contains(&at) && self.cells.get(at).is_empty() && self.get(at).is_none()
    }

    /// The JSON in this column. `None` if it is not a field's, or the item lacks that field.
    pub fn get(&self, at: usize) -> Option<Cow<'a, str>> {
        let name = self.names.get(at.checked_sub(BEFORE_FIELDS.len())?)?;
        let text = self.cells.get(at);
        match self.others.get(name.as_str()).copied() {
            Some(json) if cell(json) == text => Some(json.into()),
            _ if text.is_empty() => None,
            // Someone has edited the cell, which stays text.
            Some(json) if json.starts_with('"') => Some(string(text).into()),
            _ => Some(literal(text).map_or_else(|| string(text).into(), Cow::from)),
        }
    }
}

/// The number, boolean, list or object that a field's cell stands for, unless it is text.
fn literal(cell: &str) -> Option<&str> {
    match cell {
        // As a spreadsheet saves them.
        "TRUE" => Some("true"),
        "FALSE" => Some("false"),
        _ if cell == "null" || cell.starts_with('"') || cell.trim() != cell => None,
        _ => is_json(cell).then_some(cell),
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn member(name: &str, json: &str) -> String {
    format!("{}:{json}", string(name))
}

/// A value that is not an object. A string keeps its quotes if it would read as JSON without them.
fn value_cell(json: &str) -> Cow<'_, str> {
    Some(cell(json)).filter(|text| !text.is_empty() && !is_json(text)).unwrap_or(json.into())
}

fn object(item: &Item, format: Format) -> Option<Object<'_>> {
    let json = (format == Format::Json).then(|| str::from_utf8(&item.value).ok())??;
    Object::parse(json).ok()
}

/// A string without its quotes, nothing for null, and any other JSON as written.
fn cell(json: &str) -> Cow<'_, str> {
    match serde_json::from_str::<Option<Text>>(json) {
        Ok(text) => text.map(|Text(text)| text).unwrap_or_default(),
        Err(_) => json.into(),
    }
}

fn bytes_cell(bytes: &[u8]) -> Cow<'_, str> {
    let text = as_text(bytes).filter(|text| !text.starts_with(BASE64));
    text.map_or_else(|| format!("{BASE64}{}", BASE64_STANDARD.encode(bytes)).into(), Cow::from)
}

fn read_bytes(cell: &str) -> Result<Vec<u8>, RowError> {
    let Some(encoded) = cell.strip_prefix(BASE64) else { return Ok(cell.into()) };
    let unreadable = |cause| RowError::new(format!("{} is not base64: {cause}", shown(cell)));
    BASE64_STANDARD.decode(encoded).map_err(unreadable)
}

fn write_row<'a>(out: &mut Vec<u8>, cells: impl Iterator<Item = Cow<'a, str>>) {
    for (at, cell) in cells.enumerate() {
        out.extend((at > 0).then_some(b','));
        // A spreadsheet may be set to split at semicolons or tabs, and an importer to trim.
        let quoted =
            cell.contains([',', ';', '\t', '"', '\r', '\n', '\u{feff}']) || cell.trim() != cell;
        out.extend(quoted.then_some(b'"'));
        out.extend(needs_escape(&cell).then_some(b'\''));
        out.extend_from_slice(
            if quoted { cell.replace('"', "\"\"").into() } else { cell }.as_bytes(),
        );
        out.extend(quoted.then_some(b'"'));
    }
    out.push(b'\n');
}

/// Text that already looks escaped is escaped again, so that [`unescaped`] can tell the two apart.
fn needs_escape(cell: &str) -> bool {
    may_be_formula(cell.trim_start_matches('\''))
}

/// A cell without the `'` that keeps it from running as a formula.
pub(crate) fn unescaped(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| needs_escape(rest)).unwrap_or(cell)
}

/// Whether a spreadsheet could take the cell for a formula.
fn may_be_formula(cell: &str) -> bool {
    let is_negative_number = cell.strip_prefix('-').is_some_and(|digits| {
        digits.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && digits.parse::<f64>().is_ok()
    });
    let visible = cell.trim_start_matches(|c: char| c.is_whitespace() || c.is_control());
    let opens_formula = visible.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    (opens_formula && !is_negative_number) || cell.starts_with(['\t', '\r'])
}

#[cfg(test)]
mod tests;
